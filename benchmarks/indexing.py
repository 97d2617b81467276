"""Throughput and peak memory of `nearshot index` on a new library, compared with other tools.

Every time is that of a whole command on all cores, including start-up. The default model, the fast
model and rclip alternate for `--rounds` rounds. The slow fp32 baselines run once on `--sample`
photos, and the remaining photos are extrapolated from their steady-state rate. The `memory` part
shows whether peak memory grows with the number of photos.
"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from benchmarks.data.photo_directories import (
    count_files,
    get_flickr_directory,
    prepare_large_photos,
    prepare_rotated_photos,
    prepare_subset,
)
from benchmarks.peers.rclip import Rclip, rclip_option
from benchmarks.support import timing
from benchmarks.support.cache import get_or_create
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import ResultTable, log_status, print_results
from benchmarks.support.timing import CommandRun
from nearshot.encoders import checkpoints
from nearshot.encoders.checkpoints import DEFAULT_MODEL_NAME, FAST_VARIANT

ONNX_SCRIPT = Path(__file__).parent / "peers/onnx_baseline.py"
TRANSFORMERS_SCRIPT = Path(__file__).parent / "peers/transformers_baseline.py"
PART_NAMES = ("small", "large", "memory")
MEMORY_PHOTO_COUNTS = (500, 3000)


@click.command()
@data_option
@work_option
@rclip_option
@click.option(
    "--part",
    "parts",
    type=click.Choice(PART_NAMES),
    multiple=True,
    default=PART_NAMES,
    help="Run only these parts.",
)
@click.option("--small", "small_photo_count", default=500, help="Number of 224 px photos.")
@click.option("--large", "large_photo_count", default=300, help="Number of 12 MP photos.")
@click.option(
    "--sample",
    "sample_size",
    type=click.IntRange(min=16),
    default=48,
    help="Photos that the fp32 baselines embed. The rest is extrapolated.",
)
@click.option(
    "--rounds", "round_count", type=click.IntRange(min=1), default=3, help="Runs per command."
)
@json_option
def command(
    data_directory: Path,
    work_directory: Path,
    rclip_executable: Path | None,
    parts: tuple[str, ...],
    small_photo_count: int,
    large_photo_count: int,
    sample_size: int,
    round_count: int,
    as_json: bool,
) -> None:
    """Measure indexing throughput and peak memory."""
    rclip = None
    if rclip_executable:
        rclip = Rclip.prepare(rclip_executable, work_directory, "indexing")
    flickr_directory = get_flickr_directory(data_directory)
    warmup_directory = prepare_subset(2, flickr_directory, work_directory)
    for model_name in (DEFAULT_MODEL_NAME, FAST_VARIANT):
        # Downloading and converting a model happens only once, so it is not timed.
        _index_new_library(model_name, warmup_directory, work_directory)

    def compare_on(photo_directory: Path) -> ResultTable:
        return _compare_indexers(photo_directory, work_directory, rclip, sample_size, round_count)

    results = {}
    if "small" in parts:
        directory = prepare_subset(small_photo_count, flickr_directory, work_directory)
        results["small photos"] = compare_on(directory)
    if "large" in parts:
        directory = prepare_large_photos(large_photo_count, data_directory, work_directory)
        results["12 MP JPEGs"] = compare_on(directory)
    if "memory" in parts:
        results["memory"] = {}
        for photo_count in MEMORY_PHOTO_COUNTS:
            directory = prepare_rotated_photos(photo_count, data_directory, work_directory)
            run = _index_new_library(DEFAULT_MODEL_NAME, directory, work_directory)
            results["memory"][f"{photo_count} photos"] = {"peak_mb": run.peak_mb}
    print_results(results, as_json)


def _compare_indexers(
    photo_directory: Path,
    work_directory: Path,
    rclip: Rclip | None,
    sample_size: int,
    round_count: int,
) -> ResultTable:
    checkpoint_directory = checkpoints.fetch_checkpoint(checkpoints.DEFAULT_CHECKPOINT)
    onnx_path = get_or_create(
        work_directory / "vision.onnx",
        partial(timing.run_command, sys.executable, ONNX_SCRIPT, "export", checkpoint_directory),
    )
    runners = {
        "nearshot": partial(
            _index_new_library, DEFAULT_MODEL_NAME, photo_directory, work_directory
        ),
        "nearshot fast": partial(_index_new_library, FAST_VARIANT, photo_directory, work_directory),
    }
    if rclip:
        runners["rclip"] = partial(rclip.rebuild_index, photo_directory)
    run_baseline = partial(_extrapolate_baseline, photo_directory, work_directory, sample_size)

    for path in photo_directory.iterdir():
        path.read_bytes()  # Fills the page cache, so that the first command is not penalized.
    photo_count = count_files(photo_directory)
    log_status(f"Indexing {photo_count} photos")
    timings = timing.compare_commands(runners, round_count, warm_up=False)
    timings["ONNX Runtime fp32"] = run_baseline(ONNX_SCRIPT, onnx_path).to_row()
    timings["transformers fp32"] = run_baseline(TRANSFORMERS_SCRIPT, checkpoint_directory).to_row()
    return {
        name: {
            "photos/s": photo_count / row["seconds"],
            "peak_mb": row["peak_mb"],
            "default model speedup": row["seconds"] / timings["nearshot"]["seconds"],
            "fast model speedup": row["seconds"] / timings["nearshot fast"]["seconds"],
        }
        for name, row in timings.items()
    }


def _index_new_library(model_name: str, photo_directory: Path, work_directory: Path) -> CommandRun:
    """Index `photo_directory` into a temporary library, and check that every file was embedded."""
    with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
        library_path = Path(temporary_directory, "library")
        arguments = ["index", photo_directory, "--model", model_name, "--json"]
        run = timing.run_nearshot(library_path, *arguments)
    [index_report] = run.parse_json_lines()
    if index_report["embedded"] != count_files(photo_directory):
        raise click.ClickException(
            f"nearshot did not embed every file in {photo_directory}: {index_report}"
        )
    return run


def _extrapolate_baseline(
    photo_directory: Path, work_directory: Path, sample_size: int, script: Path, model_path: Path
) -> CommandRun:
    """Run `script` on a sample, and add the remaining photos' time. Start-up counts only once."""
    sample_directory = prepare_subset(sample_size, photo_directory, work_directory)
    output_path = work_directory / f"{script.stem}.npy"
    run = timing.run_command(
        sys.executable, script, "photos", model_path, sample_directory, output_path
    )
    remaining_count = count_files(photo_directory) - count_files(sample_directory)
    seconds_per_photo = float(run.stdout)
    return replace(run, seconds=run.seconds + remaining_count * seconds_per_photo)
