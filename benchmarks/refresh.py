"""The cost of rescanning a large, unchanged directory tree, and of a renamed directory.

`nearshot index` on the large tree alternates with the same command on a single file, which gives
the start-up time, and with a bare `scandir` and `stat` walk, which is the lower bound. No timed
command embeds anything, so the libraries use a tiny model.
"""

import shutil
import sys
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path

import click
from PIL import Image

from benchmarks.support import timing
from benchmarks.support.cache import get_or_create
from benchmarks.support.options import json_option, work_option
from benchmarks.support.reporting import ResultRow, print_results
from benchmarks.support.timing import CommandRun
from tests.support import tiny_models

FILES_PER_DIRECTORY = 250
ROUND_COUNT = 7

BARE_WALK_PROGRAM = """
import os, sys, time
start_time = time.perf_counter()
stack = [sys.argv[1]]
while stack:
    for entry in os.scandir(stack.pop()):
        if entry.is_dir():
            stack.append(entry.path)
        else:
            entry.stat()
print(time.perf_counter() - start_time)
"""


@click.command()
@work_option
@click.option("--files", "file_count", default=100_000, help="Files in the unchanged tree.")
@click.option("--renamed", "renamed_count", default=10_000, help="Photos in the renamed directory.")
@json_option
def command(work_directory: Path, file_count: int, renamed_count: int, as_json: bool) -> None:
    """Measure a rescan of unchanged files, and of a renamed directory."""
    work_directory /= f"refresh-{file_count}-{renamed_count}"
    checkpoint_directory = get_or_create(work_directory / "model", tiny_models.make_siglip)
    large_tree = get_or_create(
        work_directory / "large", partial(_write_tiny_jpegs, file_count, renamed_count)
    )
    single_file_tree = get_or_create(work_directory / "single", partial(_write_tiny_jpegs, 1, 1))
    large_library = work_directory / "large-library"
    single_file_library = work_directory / "single-library"
    for library_path, tree in (large_library, large_tree), (single_file_library, single_file_tree):
        timing.run_nearshot(library_path, "index", tree, "--model", checkpoint_directory)

    runners = {
        "bare walk": partial(_run_bare_walk, large_tree),
        "start-up": partial(timing.run_nearshot, single_file_library, "index"),
        "refresh": partial(timing.run_nearshot, large_library, "index"),
    }
    timings = timing.compare_commands(runners, ROUND_COUNT)
    seconds = {name: row["seconds"] for name, row in timings.items()}
    scan_seconds = seconds["refresh"] - seconds["start-up"]
    results = {
        "seconds": seconds,
        "(refresh - start-up) / bare walk": scan_seconds / seconds["bare walk"],
        "rename": _measure_rename(large_library, work_directory / "renamed", renamed_count),
    }
    print_results(results, as_json)


def _write_tiny_jpegs(file_count: int, distinct_count: int, output_directory: Path) -> None:
    """Write copies of a 32×32 JPEG. Trailing bytes give them `distinct_count` distinct digests."""
    buffer = BytesIO()
    Image.new("RGB", (32, 32), "teal").save(buffer, "JPEG")
    for index in range(file_count):
        path = output_directory / f"{index // FILES_PER_DIRECTORY:04}" / f"IMG_{index:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(buffer.getvalue() + b"%d" % (index % distinct_count))


def _run_bare_walk(directory: Path) -> CommandRun:
    """Return the walk's own time, without the interpreter's start-up."""
    run = timing.run_command(sys.executable, "-c", BARE_WALK_PROGRAM, directory)
    return replace(run, seconds=float(run.stdout))


def _measure_rename(library_path: Path, root_directory: Path, photo_count: int) -> ResultRow:
    """Index new photos, rename their directory, and time the rescan. Then forget them again."""
    shutil.rmtree(root_directory, ignore_errors=True)
    _write_tiny_jpegs(photo_count, photo_count, root_directory / "before")
    timing.run_nearshot(library_path, "index", root_directory)
    (root_directory / "before").rename(root_directory / "after")
    run = timing.run_nearshot(library_path, "index", root_directory, "--json")
    timing.run_nearshot(library_path, "forget", root_directory)
    [index_report] = run.parse_json_lines()
    return {
        "seconds": run.seconds,
        "moved": index_report["moved"],
        "embedded": index_report["embedded"],
    }
