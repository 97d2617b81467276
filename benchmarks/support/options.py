"""The click options that benchmarks share: `--data`, `--work` and `--json`."""

import tempfile
from pathlib import Path

import click

from benchmarks.support.cache import compute_code_hash
from benchmarks.support.reporting import log_status


def _create_work_directory(
    ctx: click.Context, _parameter: click.Parameter, work_root: Path | None
) -> Path:
    """Create and return `WORK/code-HASH`, so that changed code never reuses a cached result."""
    if work_root is None:
        temporary_directory = tempfile.TemporaryDirectory(prefix="nearshot-benchmark-")
        work_root = Path(ctx.with_resource(temporary_directory))
    work_directory = work_root / f"code-{compute_code_hash()}"
    work_directory.mkdir(parents=True, exist_ok=True)
    for directory in sorted(work_root.glob("code-*")):
        if directory != work_directory:
            log_status(f"{directory} belongs to another version of the code. You can delete it.")
    return work_directory


def get_work_root(work_directory: Path) -> Path:
    """Return the value of `--work`, for files that do not depend on nearshot's code."""
    return work_directory.parent


data_option = click.option(
    "--data",
    "data_directory",
    required=True,
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="The directory of datasets that docs/benchmarks.md describes.",
)
work_option = click.option(
    "--work",
    "work_directory",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    callback=_create_work_directory,
    help="Cache results here for later runs of the same code. Default: a temporary directory.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
