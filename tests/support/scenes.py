"""Textured test images, which geometric verification needs, and a writer for photo metadata."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag
from skimage import data

_KEYWORD_XMP_TEMPLATE = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:subject>{}</dc:subject></rdf:Description></rdf:RDF>
</x:xmpmeta>"""


@cache
def load_sample_photo(name):
    """Return a photo that scikit-image ships: "astronaut", "chelsea", "coffee" or "rocket"."""
    return Image.fromarray(getattr(data, name)())


@cache
def make_scene(seed, size=(320, 240)):
    """Return a dead leaves image (Lee et al. 2001): overlapping discs with a photo's statistics."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", size, "gray")
    draw = ImageDraw.Draw(image)
    radii = 2 + rng.pareto(1.5, size[0] * size[1] // 60) * 4
    for radius in sorted(radii, reverse=True):
        color = (rng.integers(50, 200) + rng.integers(-25, 25, 3)).tolist()
        draw.circle(tuple(rng.uniform(0, size)), min(radius, 50), tuple(color))
    return add_grain(image.filter(ImageFilter.GaussianBlur(1)), seed, 1.5)


def add_grain(image, seed, sigma):
    """Return `image` with Gaussian luma noise of `sigma` levels."""
    grain = np.random.default_rng(seed).normal(0, sigma, (image.height, image.width, 1))
    return Image.fromarray(np.clip(np.asarray(image) + grain.round(), 0, 255).astype(np.uint8))


def resize_image(image, scale):
    """Return `image` resized by the factor `scale` with a Lanczos kernel."""
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, Image.Resampling.LANCZOS)


def save_photo(
    path, image, quality=92, taken=None, rating=None, keyword=None, latitude=None, **options
):
    """Save `image` with metadata, create missing directories, and return `path`.

    `taken` is an EXIF time with an optional fraction, such as "2024:06:30 12:00:00.25". `options`
    are passed to Pillow.
    """
    exif = Image.Exif()
    if taken:
        timestamp, _, fraction = taken.partition(".")
        exif.get_ifd(IFD.Exif)[Tag.DateTimeOriginal] = timestamp
        if fraction:
            exif.get_ifd(IFD.Exif)[Tag.SubsecTimeOriginal] = fraction
    if rating:
        exif[Tag.Rating] = rating
    if latitude:
        coordinates = {GPS.GPSLatitude: (latitude, 0, 0), GPS.GPSLongitude: (9, 0, 0)}
        exif.get_ifd(IFD.GPSInfo).update(coordinates)
    if keyword:
        options["xmp"] = _KEYWORD_XMP_TEMPLATE.format(keyword).encode()
    if taken or rating or latitude:
        options["exif"] = exif
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=quality, **options)
    return path


def summarize_groups(groups):
    """Return `{keeper's file name: {duplicate's file name: kind}}`."""
    summary = {}
    for group in groups:
        summary[group.keep.path.name] = {member.path.name: member.kind for member in group.others}
    return summary
