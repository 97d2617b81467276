"""The `index` and `forget` commands."""

from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from nearshot.commands.options import PATH_TYPE, device_option, json_option, open_library
from nearshot.commands.output import (
    escape_control_characters,
    format_count,
    print_json,
    print_message,
    quote_path,
)
from nearshot.commands.serializers import serialize_index_report

if TYPE_CHECKING:
    from nearshot.indexer.runner import IndexReport


@click.command("index")
@click.argument("directories", nargs=-1, type=PATH_TYPE, metavar="[DIR]...")
@click.option(
    "--exclude",
    "exclude_patterns",
    multiple=True,
    metavar="GLOB",
    help="Exclude matching paths (.gitignore syntax), in this and later runs. Repeatable.",
)
@click.option("--clear-excludes", is_flag=True, help="Delete the stored --exclude patterns.")
@click.option("--watch", is_flag=True, help="Keep running, and index changes as they occur.")
@click.option(
    "--model",
    "model_name",
    metavar="NAME|DIR",
    help="Switch to this model, like `models use`.  [default: keep the models in use]",
)
@click.option(
    "--ray",
    "ray_address",
    metavar="ADDRESS",
    help="Embed on this Ray cluster; `local` starts one.  [default: embed in this process]",
)
@device_option
@json_option
def index_directories(
    directories: tuple[str, ...],
    exclude_patterns: tuple[str, ...],
    clear_excludes: bool,
    watch: bool,
    model_name: str | None,
    ray_address: str | None,
    device: str,
    as_json: bool,
) -> None:
    """Index directories of photos.

    Without DIR, every registered directory is refreshed. Only new content is embedded. The library
    can be searched during a run, and an interrupted run loses no committed work.

    \b
    Examples:
      nearshot index ~/Pictures /mnt/nas/photos
      nearshot index ~/Pictures --exclude Screenshots --exclude '*.gif'
      nearshot index --watch
    """
    library = open_library(device)
    report = library.index(
        *directories,
        exclude=exclude_patterns,
        clear_excludes=clear_excludes,
        model=model_name,
        ray=ray_address,
    )
    _print_report(report, as_json)
    if watch:
        print_message("Watching for changes. Press Ctrl-C to stop.")
        with suppress(KeyboardInterrupt):
            for report in library.watch(*directories):
                _print_report(report, as_json)


@click.command("forget")
@click.argument("directory", type=PATH_TYPE, metavar="DIR")
@json_option
def forget_directory(directory: str, as_json: bool) -> None:
    """Erase a directory's data from the library.

    This deletes its paths, embeddings, thumbnails and marks. The files in DIR are not modified.

    \b
    Example:
      nearshot forget ~/Pictures/private
    """
    file_count = open_library().forget(directory)
    if as_json:
        print_json({"files": file_count})
    else:
        click.echo(f"Forgot {format_count(file_count, 'file')}.")


def _print_report(report: IndexReport, as_json: bool) -> None:
    if as_json:
        print_json(serialize_index_report(report))
        return

    click.echo(
        f"Files: {report.added:,} added, {report.changed:,} changed, {report.moved:,} moved, "
        f"{report.unchanged:,} unchanged, {report.missing:,} missing. "
        f"Embedded {format_count(report.embedded, 'photo')}."
    )
    if report.excluded:
        click.echo(
            f"Excluded {format_count(report.excluded, 'indexed file')}, and deleted the thumbnails "
            "of photos that have no other file. `nearshot forget DIR` also erases their "
            "embeddings, marks and paths."
        )
    if report.ignored:
        ignored_files = format_count(report.ignored, "file")
        click.echo(f"Ignored {ignored_files}: excluded, or without a photo extension.")
    if report.skipped:
        skipped_files = format_count(len(report.skipped), "file")
        click.echo(f"Skipped {skipped_files} (`nearshot status` lists the paths):")
    counts_by_reason = Counter(skipped_file.reason for skipped_file in report.skipped)
    for reason, file_count in counts_by_reason.most_common():
        click.echo(f"  {file_count:>6,}  {escape_control_characters(reason)}")
    for directory in report.offline:
        click.echo(f"Offline (its photos stay indexed): {quote_path(directory)}")
