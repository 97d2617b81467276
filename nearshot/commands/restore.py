"""The `restore` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from nearshot.commands.options import json_option, open_library
from nearshot.commands.output import (
    escape_control_characters,
    format_count,
    format_link,
    print_json,
    print_message,
    quote_path,
)
from nearshot.commands.serializers import serialize_removal_run, serialize_restore_report
from nearshot.errors import NearshotError, UsageError

if TYPE_CHECKING:
    from nearshot.duplicates.removal.restore import RemovalRun, RestoreReport


@click.command("restore")
@click.argument("run_id", required=False)
@click.option("--list", "list_runs", is_flag=True, help="List the removals and their run ids.")
@json_option
def restore_files(run_id: str | None, list_runs: bool, as_json: bool) -> None:
    """Undo a removal of duplicates.

    RUN_ID defaults to the most recent removal that is not yet restored. Files are moved back from
    the trash or the --move-to directory, with their timestamps and marks. No file is overwritten.

    \b
    Examples:
      nearshot restore
      nearshot restore --list
    """
    if list_runs and run_id is not None:
        raise UsageError("RUN_ID and --list cannot be used together. Choose one.")
    library = open_library()
    if list_runs:
        _print_runs(library.list_removals(), as_json)
        return

    report = library.restore_files(run_id)
    _print_report(report, as_json)
    if report.failed:
        raise NearshotError(
            f"{format_count(len(report.failed), 'file')} could not be restored. Retry with "
            f"`nearshot restore {report.run_id}`."
        )


def _print_report(report: RestoreReport, as_json: bool) -> None:
    if as_json:
        print_json(serialize_restore_report(report))
    else:
        for path in report.restored:
            click.echo(format_link(path))
    for failure in report.failed:
        print_message(f"Cannot restore {quote_path(failure.path)}: {failure.reason}.")
    if report.restored or report.failed:
        restored_files = format_count(len(report.restored), "file")
        print_message(f"Restored {restored_files} of removal {report.run_id}.")
    else:
        print_message(f"Removal {report.run_id} was already restored.")


def _print_runs(runs: Sequence[RemovalRun], as_json: bool) -> None:
    if not runs:
        print_message("No duplicates have been removed.")
    for run in runs:
        if as_json:
            print_json(serialize_removal_run(run))
            continue
        destination = "the trash" if run.to is None else quote_path(run.to)
        summary = f"{format_count(run.file_count, 'file')} to {destination}"
        if run.restored_count == run.file_count:
            summary += " (restored)"
        elif run.restored_count:
            summary += f" ({run.restored_count:,} restored)"
        run_id = escape_control_characters(run.run_id)
        click.echo(f"{run_id:20}  {run.time:%Y-%m-%d %H:%M}  {summary}")
