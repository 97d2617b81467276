"""The `duplicates` and `compare` commands."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from nearshot.commands.options import (
    PATH_TYPE,
    add_directory_options,
    device_option,
    json_option,
    open_library,
)
from nearshot.commands.output import (
    format_bytes,
    format_count,
    format_link,
    print_json,
    print_message,
    quote_path,
)
from nearshot.commands.serializers import serialize_comparison, serialize_duplicate_group
from nearshot.errors import UsageError

if TYPE_CHECKING:
    from pathlib import Path

    from nearshot.duplicates.removal.results import Outcome, Plan, SkippedFile
    from nearshot.duplicates.types import Group


@click.command("duplicates")
@add_directory_options
@click.option("--similar", is_flag=True, help="Also group different shots of a scene (bursts).")
@click.option(
    "--keep-in", type=PATH_TYPE, metavar="DIR", help="Prefer this directory's files as keepers."
)
@click.option("--trash", is_flag=True, help="Move the redundant files to the system trash.")
@click.option(
    "--move-to", type=PATH_TYPE, metavar="DIR", help="Move the redundant files below DIR."
)
@click.option("--yes", is_flag=True, help="Move the files without asking for confirmation.")
@device_option
@json_option
def find_duplicates(
    folders: tuple[str, ...],
    refresh: bool,
    similar: bool,
    keep_in: str | None,
    trash: bool,
    move_to: str | None,
    yes: bool,
    device: str,
    as_json: bool,
) -> None:
    """Find duplicates, and optionally remove redundant files.

    Only identical files and copies (re-encoded or resized) are redundant. Edits and similar shots
    are listed, and can be removed individually in `nearshot serve`. Files are moved, never
    deleted, and `nearshot restore` undoes a removal.

    \b
    Examples:
      nearshot duplicates --in ~/Pictures
      nearshot duplicates --in ~/Downloads --keep-in ~/Pictures --trash
    """
    if trash and move_to is not None:
        raise UsageError("--trash and --move-to cannot be used together. Choose one.")
    if move_to == "":
        raise UsageError("--move-to is empty. Pass a directory.")
    library = open_library(device)
    groups = library.duplicates(folders=folders, refresh=refresh, similar=similar, keep_in=keep_in)
    for group in groups:
        if as_json:
            print_json(serialize_duplicate_group(group))
        else:
            _print_group(group)
    if not trash and move_to is None:
        print_message(_summarize_groups(groups))
        return

    plan = library.plan_removal(groups, folders=folders, keep_in=keep_in)
    _print_plan(plan)
    if not plan.removals:
        return
    destination = "the trash" if move_to is None else quote_path(move_to)
    if not yes:
        _confirm_removal(plan, destination)
    outcome = library.remove(plan, move_to=move_to)
    _print_outcome(outcome, destination)


@click.command("compare")
@click.argument("photo_paths", nargs=2, type=PATH_TYPE, metavar="PHOTO PHOTO")
@device_option
@json_option
def compare_photos(photo_paths: tuple[str, str], device: str, as_json: bool) -> None:
    """Compare two photos.

    Prints the kind of duplicate, if any, and the Euclidean distance of their embeddings (0 to 2).
    The photos need not be indexed.

    \b
    Example:
      nearshot compare IMG_0001.jpg ~/Downloads/beach.jpg
    """
    comparison = open_library(device).compare(*photo_paths)
    if as_json:
        print_json(serialize_comparison(comparison))
        return
    click.echo(f"duplicate  {comparison.kind or 'no'}")
    click.echo(f"distance   {comparison.distance:.3f}")
    if comparison.same is not None:
        click.echo(f"same       {'yes' if comparison.same else 'no'}")


def _print_group(group: Group) -> None:
    """Print `group` as a tree, with each member indented below the file that it duplicates."""
    depths_by_path: dict[Path, int] = {}
    for member in group.members:
        depth = 0 if member.of is None else depths_by_path[member.of] + 1
        depths_by_path[member.path] = depth
        details = [f"{member.width}×{member.height}", format_bytes(member.size)]
        if member.offline:
            details.append("offline")
        if member is group.keep:
            details.append(group.reason)
        label = "  " * depth + (member.kind or "keep")
        click.echo(f"{label:14}{format_link(member.path)}  ({', '.join(details)})")
    click.echo()


def _summarize_groups(groups: Sequence[Group]) -> str:
    if not groups:
        return "No duplicates were found."
    counts_by_kind: Counter[str | None] = Counter()
    for group in groups:
        counts_by_kind.update(member.kind for member in group.others)
    kind_summary = ", ".join(f"{count:,} {kind}" for kind, count in counts_by_kind.most_common())
    summary = f"{format_count(len(groups), 'group')}: {kind_summary}."
    freeable_bytes = sum(group.freeable for group in groups)
    if freeable_bytes:
        return f"{summary} --trash would free {format_bytes(freeable_bytes)}."
    return f"{summary} --trash would remove no file."


def _print_plan(plan: Plan) -> None:
    _print_skipped_files(plan.held)
    if not plan.removals:
        print_message("No redundant files to move.")
        return
    print_message("Files to move:")
    for total in plan.by_folder():
        file_count = format_count(total.files, "file")
        size = format_bytes(total.size)
        print_message(f"  {file_count:>12}  {size:>10}  {quote_path(total.folder)}")
    sidecar_paths: set[Path] = set()
    for removal in plan.removals:
        sidecar_paths.update(removal.sidecars)
    if sidecar_paths:
        sidecar_count = format_count(len(sidecar_paths), "sidecar")
        print_message(f"  and {sidecar_count}, of which the keepers have identical copies")


def _print_skipped_files(skipped_files: Iterable[SkippedFile]) -> None:
    """Print one line per reason, with the first path and the number of others."""
    paths_by_reason: dict[str, list[Path]] = defaultdict(list)
    for skipped in skipped_files:
        paths_by_reason[skipped.reason].append(skipped.file.path)
    for reason, (first_path, *other_paths) in paths_by_reason.items():
        suffix = f" (and {len(other_paths):,} more)" if other_paths else ""
        print_message(f"Skipping {quote_path(first_path)}{suffix}: {reason}.")


def _confirm_removal(plan: Plan, destination: str) -> None:
    """Prompt for confirmation, and abort the command if the user declines."""
    if not sys.stdin.isatty():
        raise UsageError("Nothing was moved: stdin is not a terminal. Add --yes to confirm.")
    file_count = format_count(len(plan.removals), "file")
    question = f"Move {file_count} ({format_bytes(plan.size)}) to {destination}?"
    click.confirm(question, abort=True, err=True)


def _print_outcome(outcome: Outcome, destination: str) -> None:
    for skipped in outcome.held:
        print_message(f"Skipped {quote_path(skipped.file.path)}: {skipped.reason}.")
    summary = f"{format_count(len(outcome.moved), 'file')} ({format_bytes(outcome.size)})"
    sidecar_count = sum(len(moved_file.sidecars) for moved_file in outcome.moved)
    if sidecar_count:
        summary += f" and {format_count(sidecar_count, 'sidecar')}"
    print_message(f"Moved {summary} to {destination}.")
    if outcome.moved:
        print_message(f"Removal log: {quote_path(outcome.log)}")
        print_message(f"To undo this removal: nearshot restore {outcome.run_id}")
