"""Run every benchmark in sequence, each in its own process.

By default a benchmark runs once, with no arguments. A module overrides that with `PUBLISHED_RUNS`,
a list of argument lists such as `[["--photos", "100000"], ["--photos", "1000000"]]`.
"""

import importlib
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import click

from benchmarks.__main__ import BenchmarkGroup
from benchmarks.peers.rclip import rclip_option
from benchmarks.support.options import data_option, get_work_root, work_option


@click.command()
@data_option
@work_option
@rclip_option
@click.option("--skip", "skipped_names", multiple=True, metavar="NAME", help="Skip this benchmark.")
@click.option("--dry-run", is_flag=True, help="Print the commands without running them.")
@click.pass_context
def command(
    ctx: click.Context,
    data_directory: Path,
    work_directory: Path,
    rclip_executable: Path | None,
    skipped_names: tuple[str, ...],
    dry_run: bool,
) -> None:
    """Reproduce every published CPU measurement."""
    benchmark_names = BenchmarkGroup().list_commands(ctx)
    unknown_names = sorted(set(skipped_names) - set(benchmark_names))
    if unknown_names:
        raise click.UsageError(
            f"--skip names no benchmark: {', '.join(unknown_names)}. "
            f"Choose from {', '.join(benchmark_names)}."
        )
    shared_options = {
        "--data": data_directory,
        "--work": get_work_root(work_directory),
        "--rclip": rclip_executable,
    }
    failed_names = []
    for name in benchmark_names:
        if name == ctx.info_name or name in skipped_names:
            continue
        for arguments in _list_published_runs(name, shared_options):
            click.secho(f"$ python -m benchmarks {' '.join(arguments)}", bold=True)
            if dry_run:
                continue
            if subprocess.call([sys.executable, "-m", "benchmarks", *arguments]) != 0:
                failed_names.append(name)
    if failed_names:
        raise click.ClickException(f"Failed benchmarks: {', '.join(failed_names)}.")


def _list_published_runs(name: str, shared_options: Mapping[str, Path | None]) -> list[list[str]]:
    """Return the arguments of each run of benchmark `name`, with the shared options it accepts."""
    module = importlib.import_module(f"benchmarks.{name}")
    accepted_flags = {flag for parameter in module.command.params for flag in parameter.opts}
    options = [
        f"{flag}={path}" for flag, path in shared_options.items() if path and flag in accepted_flags
    ]
    return [[name, *arguments, *options] for arguments in getattr(module, "PUBLISHED_RUNS", [[]])]
