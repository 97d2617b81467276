"""The `mark`, `marks` and `unmark` commands."""

import click

from nearshot.commands.options import PATH_TYPE, device_option, json_option, open_library
from nearshot.commands.output import (
    escape_control_characters,
    format_count,
    format_link,
    print_json,
    print_message,
)
from nearshot.commands.photo_arguments import (
    PHOTOS_METAVAR,
    PhotoListCommand,
    reject_paths_in_text,
)
from nearshot.commands.serializers import serialize_mark, serialize_pair_mark
from nearshot.errors import UsageError


@click.command("mark", cls=PhotoListCommand)
@click.argument("arguments", nargs=-1, type=PATH_TYPE, metavar="TEXT | PHOTO PHOTO")
@click.option(
    "--right",
    "right_paths",
    multiple=True,
    type=PATH_TYPE,
    metavar=PHOTOS_METAVAR,
    help="Photos or directories that match TEXT.",
)
@click.option(
    "--wrong",
    "wrong_paths",
    multiple=True,
    type=PATH_TYPE,
    metavar=PHOTOS_METAVAR,
    help="Photos or directories that do not match TEXT.",
)
@click.option("--same", is_flag=True, help="Label the two photos as duplicates.")
@click.option("--different", is_flag=True, help="Label the two photos as non-duplicates.")
@device_option
def add_marks(
    arguments: tuple[str, ...],
    right_paths: tuple[str, ...],
    wrong_paths: tuple[str, ...],
    same: bool,
    different: bool,
    device: str,
) -> None:
    """Label photos for a query, or label a pair of photos.

    A mark applies immediately, and stays with its photo when the file moves. `nearshot train` uses
    all marks as training data.

    \b
    Examples:
      nearshot mark "our cat" --right miso.jpg --wrong neighbor.jpg
      nearshot mark --different IMG_0001.jpg IMG_0002.jpg
    """
    if not same and not different:
        reject_paths_in_text(arguments, "--right or --wrong")
        photo_count = open_library(device).mark(" ".join(arguments), right_paths, wrong_paths)
        print_message(f"Marked {format_count(photo_count, 'photo')}.")
        return

    if same and different:
        raise UsageError("--same and --different cannot be used together. Choose one.")
    flag = "--same" if same else "--different"
    if right_paths or wrong_paths:
        raise UsageError(f"{flag} takes two photos only. Omit --right and --wrong.")
    if len(arguments) != 2:
        raise UsageError(f"{flag} takes two photos, got {len(arguments)}.")
    path_a, path_b = arguments
    open_library(device).mark_pair(path_a, path_b, same)
    print_message(f"Marked the pair as {'same' if same else 'different'}.")


@click.command("marks")
@click.argument("text", required=False)
@json_option
def list_marks(text: str | None, as_json: bool) -> None:
    """List the marks for a query, or all marks.

    \b
    Example:
      nearshot marks "our cat"
    """
    library = open_library()
    text_marks = library.marks(text)
    pair_marks = [] if text else library.pair_marks()
    if as_json:
        for mark in text_marks:
            print_json(serialize_mark(mark))
        for pair_mark in pair_marks:
            print_json(serialize_pair_mark(pair_mark))
        return

    for mark in text_marks:
        label = "right" if mark.right else "wrong"
        click.echo(f"{label:9}  {escape_control_characters(mark.text)}  {format_link(mark.path)}")
    for pair_mark in pair_marks:
        label = "same" if pair_mark.same else "different"
        click.echo(f"{label:9}  {format_link(pair_mark.a)}  {format_link(pair_mark.b)}")
    if not text_marks and not pair_marks:
        print_message("No marks found. Add some with `nearshot mark`.")


@click.command("unmark")
@click.argument("arguments", nargs=-1, required=True, type=PATH_TYPE, metavar="TEXT [PHOTO]...")
@click.option(
    "--pair", "is_pair", is_flag=True, help="Remove the mark on a pair: pass two photos, no TEXT."
)
def remove_marks(arguments: tuple[str, ...], is_pair: bool) -> None:
    """Remove marks.

    Without PHOTO, every mark for TEXT is removed.

    \b
    Examples:
      nearshot unmark "our cat" neighbor.jpg
      nearshot unmark --pair IMG_0001.jpg IMG_0002.jpg
    """
    if is_pair:
        if len(arguments) != 2:
            raise UsageError(f"--pair takes two photos, got {len(arguments)}.")
        removed_count = open_library().unmark_pair(*arguments)
    else:
        text, *paths = arguments
        removed_count = open_library().unmark(text, paths or None)
    print_message(f"Removed {format_count(removed_count, 'mark')}.")
