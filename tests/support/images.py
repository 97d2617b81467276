"""Small synthetic images: equal for one seed, and clearly different between seeds."""

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag


def make_image(seed, size=(96, 64)):
    """Return a 6x4 grid of random colors, upscaled to `size`."""
    colors = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    return Image.fromarray(colors).resize(size, Image.Resampling.BICUBIC)


def save_image(path, seed, size=(96, 64), taken=None, camera=None, **save_options):
    """Save `make_image(seed, size)` and return `path`. `taken` is like "2024:06:30 12:00:00"."""
    if taken or camera:
        exif = Image.Exif()
        if taken:
            exif.get_ifd(IFD.Exif)[Tag.DateTimeOriginal] = taken
        if camera:
            exif[Tag.Model] = camera
        save_options["exif"] = exif
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(seed, size).save(path, **save_options)
    return path
