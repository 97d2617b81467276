"""Wall time and peak memory of one text query in a new process, compared with rclip.

The library holds the 1,000 flickr8k photos, and rclip's index holds as many random vectors. The
commands alternate, after one warm-up round, and the median time is reported. `nearshot --help` and
an empty Python program show the cost of start-up alone.
"""

import sys
from functools import partial
from pathlib import Path

import click

from benchmarks.data.photo_directories import SAMPLE_QUERY, count_files, get_flickr_directory
from benchmarks.peers.rclip import Rclip, rclip_option
from benchmarks.support import timing
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import print_results


@click.command()
@data_option
@work_option
@rclip_option
@click.option(
    "--rounds", "round_count", type=click.IntRange(min=1), default=9, help="Runs per command."
)
@json_option
def command(
    data_directory: Path,
    work_directory: Path,
    rclip_executable: Path | None,
    round_count: int,
    as_json: bool,
) -> None:
    """Measure the time and memory of one query on 1,000 photos, in a new process."""
    photo_directory = get_flickr_directory(data_directory)
    library_path = timing.index_directories(work_directory / "flickr8k.nearshot", photo_directory)
    query_runners = {"nearshot": partial(timing.run_nearshot, library_path, "search", SAMPLE_QUERY)}
    if rclip_executable:
        rclip = Rclip.prepare(rclip_executable, work_directory, "cold-start")
        rclip.fill_index(photo_directory, count_files(photo_directory))
        query_runners["rclip"] = partial(rclip.run_search, SAMPLE_QUERY, photo_directory)
    query_table = timing.compare_commands(query_runners, round_count)
    for row in query_table.values():
        row["nearshot speedup"] = row["seconds"] / query_table["nearshot"]["seconds"]

    executable = timing.prepare_nearshot_executable()
    startup_runners = {
        "nearshot --help": partial(timing.run_command, executable, "--help"),
        "empty Python program": partial(timing.run_command, sys.executable, "-c", ""),
    }
    startup_table = timing.compare_commands(startup_runners, round_count)
    print_results({"one query": query_table, "start-up": startup_table}, as_json)
