"""Wall time and peak memory of `evaluate --captions` and `train --captions` on a very large file.

The default model would take a day to embed a million captions on two cores, so the encoder is a
tiny one with random weights and the default model's embedding dimension. The photos are generated.
Each command runs once, in that order, on a copy of the indexed library.
"""

import csv
from functools import partial
from pathlib import Path

import click
import numpy as np
from PIL import Image

from benchmarks.support import timing
from benchmarks.support.cache import copy_library, get_or_create
from benchmarks.support.options import json_option, work_option
from benchmarks.support.reporting import log_status, print_results
from tests.support import tiny_models

CAPTIONS_PER_PHOTO = 5
PHOTOS_PER_DIRECTORY = 1000
EMBEDDING_DIMENSION = 768
# With a random encoder the miner searches its whole pool, so a small batch size limits the run to
# 64,000 samples.
OPTIONS_BY_COMMAND = {"evaluate": [], "train": ["--batch-size", "4"]}


@click.command()
@work_option
@click.option(
    "--rows", "row_count", type=click.IntRange(min=1000), default=1_000_000, help="Caption rows."
)
@json_option
def command(work_directory: Path, row_count: int, as_json: bool) -> None:
    """Measure evaluation, and head training with mining and validation, on many captions."""
    checkpoint_directory = get_or_create(
        work_directory / f"tiny-clip-{EMBEDDING_DIMENSION}",
        partial(tiny_models.make_clip, dimension=EMBEDDING_DIMENSION),
    )
    dataset_directory = get_or_create(
        work_directory / f"captions-{row_count}",
        partial(_write_captioned_photos, row_count // CAPTIONS_PER_PHOTO),
    )

    def index_dataset(library_path: Path) -> None:
        log_status("Indexing")
        timing.run_nearshot(
            library_path, "index", dataset_directory, "--model", checkpoint_directory
        )

    indexed_path = get_or_create(work_directory / f"captions-{row_count}.nearshot", index_dataset)
    captions_path = dataset_directory / "captions.csv"
    table = {}
    with copy_library(indexed_path) as library_path:
        for command_name, options in OPTIONS_BY_COMMAND.items():
            log_status(f"Running {command_name}")
            arguments = [command_name, "--captions", captions_path, *options]
            table[command_name] = timing.run_nearshot(library_path, *arguments).to_row()
    print_results({f"{row_count:,} rows": table}, as_json)


def _write_captioned_photos(photo_count: int, output_directory: Path) -> None:
    """Write upscaled random 4×4 images, and a `captions.csv` with distinct captions for each."""
    log_status(f"Generating {photo_count:,} photos")
    rng = np.random.default_rng(0)
    image_size = (tiny_models.IMAGE_SIZE, tiny_models.IMAGE_SIZE)
    output_directory.mkdir()
    with (output_directory / "captions.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "caption"])
        for photo_index in range(photo_count):
            relative_path = f"{photo_index // PHOTOS_PER_DIRECTORY}/{photo_index}.jpg"
            path = output_directory / relative_path
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize(image_size).save(path)
            for caption_index in range(CAPTIONS_PER_PHOTO):
                writer.writerow([relative_path, f"{photo_index} take {caption_index}"])
