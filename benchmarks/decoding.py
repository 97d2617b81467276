"""The cost and fidelity of the indexer's reduced-size decoding, for each image format.

- `speed`: the CPU time of each step before the encoder, and of a full-resolution decode.
- `vectors`: the cosine between the embeddings of the reduced and the full-resolution decode.
- `memory`: the time and peak memory that a 100 to 366 MP file adds to a process that reads it.

The files are real samples, and conversions of one 12 MP photo.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pillow_heif
import pillow_jxl  # noqa: F401  (registers Pillow's JPEG XL encoder)
from PIL import Image

from benchmarks.support import timing
from benchmarks.support.cache import get_or_create
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import ResultRow, ResultTable, print_results
from nearshot.encoders import checkpoints
from nearshot.encoders.base import Encoder
from nearshot.encoders.factory import create_encoder
from nearshot.media.files import compute_digest
from nearshot.media.reader import read_image
from nearshot.media.thumbnails import decode_thumbnail, encode_thumbnail
from nearshot.media.transforms import ResizeTransform

PART_NAMES = ("speed", "vectors", "memory")
TRANSFORM = ResizeTransform(224, 224, Image.Resampling.BILINEAR)
SOURCE_PHOTO = "camera/jpeg/Nikon D90.jpg"  # 12 MP
REPEAT_COUNT = 3

SAMPLE_PATTERNS = {
    "JPEG, 224 px": "flickr8k/**/10*.jpg",
    "JPEG, 2 MP": "formats/orientation/*_[16].jpg",
    "JPEG, 8 to 16 MP": "camera/*/*.[jJ][pP][gG]",
    "HEIC, 12 MP": "camera/heic/*",
    "RAW, 4 MP, with a preview": "formats/raw/*.CRW",
    "RAW, 1 MP, demosaiced": "formats/raw/*.KDC",
}
"""Glob patterns below `--data`, by row name."""

CONVERSION_OPTIONS: dict[str, dict[str, Any]] = {
    "baseline.jpg": {"quality": 92},
    "progressive.jpg": {"quality": 92, "progressive": True},
    "photo.png": {"compress_level": 3},
    "lossy.webp": {"quality": 85, "method": 2},
    "photo.gif": {},
    "lzw.tif": {"compression": "tiff_lzw"},
    "photo.bmp": {},
    "no-thumbnail.heic": {"quality": 50, "enc_params": {"preset": "ultrafast"}},
    "photo.avif": {"quality": 60, "speed": 10},
    "lossy.jxl": {"quality": 85, "effort": 3, "lossless_jpeg": False},
    "from-jpeg.jxl": {"effort": 3, "lossless_jpeg": True},
}
"""Pillow's save options for each conversion of `SOURCE_PHOTO`, by file name."""

HUGE_FILES: dict[str, tuple[tuple[int, int], dict[str, Any]]] = {
    "200mp-baseline.jpg": ((16320, 12240), {"quality": 92}),
    "200mp-progressive.jpg": ((16320, 12240), {"quality": 92, "progressive": True}),
    "366mp-baseline.jpg": ((22000, 16640), {"quality": 92}),
    "100mp.png": ((11648, 8736), {"compress_level": 1}),
    "100mp.tif": ((11648, 8736), {}),
}
"""The image size and the save options of each file of the `memory` part, by file name."""

READ_IMAGE_PROGRAM = f"""
import pathlib, sys
from nearshot.media.reader import read_image
read_image(pathlib.Path(sys.argv[1]), {TRANSFORM.min_short_side})
"""


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PART_NAMES))
@data_option
@work_option
@json_option
def command(
    parts: tuple[str, ...], data_directory: Path, work_directory: Path, as_json: bool
) -> None:
    """Measure decoding time, embedding fidelity and memory. By default all parts run."""
    parts = parts or PART_NAMES
    source_path = data_directory / SOURCE_PHOTO
    output_directory = work_directory / "decoding"
    paths_by_format = {
        name: sorted(data_directory.glob(pattern)) for name, pattern in SAMPLE_PATTERNS.items()
    }
    for file_name, save_options in CONVERSION_OPTIONS.items():
        write_file = partial(_convert_photo, source_path, save_options)
        paths_by_format[file_name] = [get_or_create(output_directory / file_name, write_file)]

    results = {}
    if "speed" in parts:
        results["CPU ms per photo"] = {
            name: _measure_speed(paths) for name, paths in paths_by_format.items()
        }
    if "vectors" in parts:
        encoder = create_encoder(checkpoints.DEFAULT_CHECKPOINT, "cpu")
        results["reduced vs. full decode"] = {
            name: _measure_fidelity(encoder, paths) for name, paths in paths_by_format.items()
        }
    if "memory" in parts:
        small_path = paths_by_format["JPEG, 224 px"][0]
        results["huge files"] = _measure_huge_files(source_path, small_path, output_directory)
    print_results(results, as_json)


def _measure_speed(paths: list[Path]) -> ResultRow:
    """Return the CPU milliseconds of each step, averaged over `paths`."""
    rows = []
    for path in paths:
        image = read_image(path, TRANSFORM.min_short_side).image
        row = {
            "hash": _time_cpu_ms(partial(compute_digest, path)),
            "decode": _time_cpu_ms(partial(read_image, path, TRANSFORM.min_short_side)),
            "resize": _time_cpu_ms(partial(TRANSFORM, image)),
            "thumbnail": _time_cpu_ms(partial(encode_thumbnail, image)),
        }
        row["total"] = sum(row.values())
        row["full decode"] = _time_cpu_ms(partial(read_image, path), repeat_count=1)
        rows.append(row)
    return {column: statistics.mean(row[column] for row in rows) for column in rows[0]}


def _time_cpu_ms(function: Callable[[], object], repeat_count: int = REPEAT_COUNT) -> float:
    """Return the median CPU time of all threads. Indexing has no idle core for codec threads."""
    cpu_seconds = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        function()
        cpu_seconds.append(time.process_time() - start_time)
    return 1000 * statistics.median(cpu_seconds)


def _measure_fidelity(encoder: Encoder, paths: list[Path]) -> ResultRow:
    cosines, thumbnail_long_sides = [], []
    for path in paths:
        reduced_image = read_image(path, TRANSFORM.min_short_side).image
        full_image = read_image(path).image
        pixels = np.stack([TRANSFORM(reduced_image), TRANSFORM(full_image)])
        reduced_vector, full_vector = encoder.embed_pixels(pixels)
        cosines.append(float(reduced_vector @ full_vector))
        thumbnail = decode_thumbnail(encode_thumbnail(reduced_image))
        thumbnail_long_sides.append(max(thumbnail.size))
    return {
        "files": len(paths),
        "mean cosine": statistics.mean(cosines),
        "min cosine": min(cosines),
        "min thumbnail px": min(thumbnail_long_sides),
    }


def _measure_huge_files(source_path: Path, small_path: Path, output_directory: Path) -> ResultTable:
    """Read each huge file in a new process, and subtract the cost of reading `small_path`."""
    baseline_run = timing.run_command(sys.executable, "-c", READ_IMAGE_PROGRAM, small_path)
    table = {}
    for file_name, (size, save_options) in HUGE_FILES.items():
        write_file = partial(_write_tiled_photo, source_path, size, save_options)
        path = get_or_create(output_directory / file_name, write_file)
        run = timing.run_command(sys.executable, "-c", READ_IMAGE_PROGRAM, path)
        table[file_name] = {
            "file_mb": path.stat().st_size / 1e6,
            "added_peak_mb": run.peak_mb - baseline_run.peak_mb,
            "seconds": run.seconds - baseline_run.seconds,
        }
    return table


def _convert_photo(source_path: Path, save_options: dict[str, Any], output_path: Path) -> None:
    pillow_heif.register_heif_opener()
    Image.open(source_path).save(output_path, **save_options)


def _write_tiled_photo(
    source_path: Path, size: tuple[int, int], save_options: dict[str, Any], output_path: Path
) -> None:
    """Tile the source to `size`. An upscaled photo would compress better than a real one."""
    tile = Image.open(source_path)
    canvas = Image.new("RGB", size)
    for top in range(0, canvas.height, tile.height):
        for left in range(0, canvas.width, tile.width):
            canvas.paste(tile, (left, top))
    canvas.save(output_path, **save_options)
