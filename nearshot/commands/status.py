"""The `status` command."""

from typing import TYPE_CHECKING

import click

from nearshot.commands.models import print_models
from nearshot.commands.options import device_option, json_option, open_library
from nearshot.commands.output import (
    escape_control_characters,
    format_count,
    format_link,
    print_json,
)
from nearshot.commands.serializers import serialize_status

if TYPE_CHECKING:
    from nearshot.library.status import Status
    from nearshot.store.roots import RootDirectory


@click.command("status")
@click.option(
    "--check",
    is_flag=True,
    help="Also verify the catalog and the vector indexes. Exit with status 1 on a problem.",
)
@device_option
@json_option
def show_status(check: bool, device: str, as_json: bool) -> None:
    """Show counts, models, directories and skipped files.

    \b
    Example:
      nearshot status --check
    """
    status = open_library(device).status(check=check)
    if as_json:
        print_json(serialize_status(status))
    else:
        _print_status(status)
    if status.problems:
        click.get_current_context().exit(1)


def _print_status(status: Status) -> None:
    photo_count = format_count(status.photos, "photo")
    click.echo(f"Library:     {format_link(status.library)}")
    click.echo(f"Indexed:     {photo_count} in {format_count(status.files, 'file')}")
    if status.pending:
        click.echo(f"Pending:     {format_count(status.pending, 'file')}. Run `nearshot index`.")
    click.echo(f"Device:      {status.device}, because {status.device_reason}")
    click.echo(f"k-NN device: {status.search_device}, because {status.search_device_reason}")
    click.echo("\nModels:")
    print_models(status.models)

    root_lines = [_format_root_directory(root) for root in status.folders]
    _print_section("Directories", root_lines or ["None. Add one with `nearshot index DIR`."])
    skipped_lines = [
        f"{format_link(skipped.path)}: {escape_control_characters(skipped.reason)}"
        for skipped in status.skipped
    ]
    _print_section("Skipped", skipped_lines)
    damaged_lines = [format_link(path) for path in status.damaged]
    _print_section("Damaged (indexed from the part that decodes)", damaged_lines)
    if status.problems is not None:
        problem_lines = [escape_control_characters(problem) for problem in status.problems]
        _print_section("Problems", problem_lines or ["None."])


def _format_root_directory(root: RootDirectory) -> str:
    line = f"{format_link(root.path)}  {format_count(root.files, 'file')}"
    if root.offline:
        line += ", offline"
    if root.exclude:
        line += f", excluding {escape_control_characters(', '.join(root.exclude))}"
    return line


def _print_section(title: str, lines: list[str]) -> None:
    """Print `title` and the indented `lines`, or nothing if there are no lines."""
    if lines:
        click.echo("\n  ".join([f"\n{title}:", *lines]))
