"""Photo directories of a chosen size, derived from flickr8k and cached in the work directory."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

from PIL import Image

from benchmarks.support.cache import get_or_create
from benchmarks.support.reporting import log_status

CAMERA_IMAGE_SIZE = (4000, 3000)
CAMERA_JPEG_QUALITY = 90
SAMPLE_QUERY = "a dog on a beach"  # The text of timed searches. flickr8k has matches for it.


def get_flickr_directory(data_directory: Path) -> Path:
    """Return the directory of the 1,000 flickr8k photos, which are 224×224 JPEGs."""
    return data_directory / "flickr8k/photos"


def list_flickr_photos(data_directory: Path) -> list[Path]:
    """Return the flickr8k photos, sorted by name."""
    return sorted(get_flickr_directory(data_directory).iterdir())


def load_flickr_images(data_directory: Path) -> list[Image.Image]:
    """Decode the flickr8k photos to RGB, in the order of `list_flickr_photos`."""
    return [Image.open(path).convert("RGB") for path in list_flickr_photos(data_directory)]


def count_files(directory: Path) -> int:
    """Return the number of entries in a flat photo directory."""
    return len(list(directory.iterdir()))


def prepare_subset(photo_count: int, source_directory: Path, work_directory: Path) -> Path:
    """Return a directory with the first `photo_count` files of `source_directory`, by name.

    If `source_directory` has no more files than that, it is returned itself.
    """
    paths = sorted(source_directory.iterdir())
    if photo_count >= len(paths):
        return source_directory

    def copy_subset(output_directory: Path) -> None:
        output_directory.mkdir()
        for path in paths[:photo_count]:
            shutil.copyfile(path, output_directory / path.name)

    subset_name = f"{source_directory.name}-first-{photo_count}"
    return get_or_create(work_directory / subset_name, copy_subset)


def prepare_large_photos(photo_count: int, data_directory: Path, work_directory: Path) -> Path:
    """Return a directory of distinct 12 MP JPEGs, each a random mosaic of flickr8k photos."""

    def write_mosaics(output_directory: Path) -> None:
        log_status(f"Generating {photo_count} large photos")
        output_directory.mkdir()
        write_mosaic = partial(_write_mosaic, load_flickr_images(data_directory), output_directory)
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            list(executor.map(write_mosaic, range(photo_count)))

    return get_or_create(work_directory / f"mosaics-{photo_count}", write_mosaics)


def prepare_rotated_photos(photo_count: int, data_directory: Path, work_directory: Path) -> Path:
    """Return a directory of distinct small photos: flickr8k, rotated one more degree per repeat."""

    def write_rotations(output_directory: Path) -> None:
        output_directory.mkdir()
        source_paths = list_flickr_photos(data_directory)
        for index in range(photo_count):
            degrees, source_index = divmod(index, len(source_paths))
            with Image.open(source_paths[source_index]) as image:
                image.rotate(degrees).save(output_directory / f"{index:06}.jpg")

    return get_or_create(work_directory / f"rotated-{photo_count}", write_rotations)


def _write_mosaic(tiles: Sequence[Image.Image], output_directory: Path, seed: int) -> None:
    rng = Random(seed)
    mosaic = Image.new("RGB", CAMERA_IMAGE_SIZE)
    for top in range(0, mosaic.height, tiles[0].height):
        for left in range(0, mosaic.width, tiles[0].width):
            mosaic.paste(rng.choice(tiles), (left, top))
    mosaic.save(output_directory / f"{seed:04}.jpg", quality=CAMERA_JPEG_QUALITY)
