"""Options that several commands share, and opening the library that `--library` selects."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from nearshot.commands.output import print_log_messages, show_progress
from nearshot.paths import resolve_library_directory

if TYPE_CHECKING:
    from nearshot.library.api import Library

PATH_TYPE = click.Path(readable=False)
"""Gives a parameter shell completion, but no checks: `Library` validates with better messages."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print results as JSON Lines.")
device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    show_default=True,
    help="Device that runs the model. `auto` selects a GPU if one is available.",
)


def add_directory_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add `--in` and `--no-refresh` to `command`, as the parameters `folders` and `refresh`."""
    in_option = click.option(
        "--in",
        "folders",
        type=PATH_TYPE,
        metavar="DIR",
        multiple=True,
        help="Index this directory, then use only its photos. Repeatable.  [default: all photos]",
    )
    no_refresh_option = click.option(
        "--no-refresh",
        "refresh",
        flag_value=False,
        default=True,
        help="Do not index the --in directories first.",
    )
    return in_option(no_refresh_option(command))


def add_labeled_dataset_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add `--folders`, `--captions` and `--pairs` to `command`, as parameters of those names."""
    folders_option = click.option(
        "--folders",
        type=PATH_TYPE,
        metavar="DIR",
        help="Classes: one subdirectory per class, whose name is the class text.",
    )
    captions_option = click.option(
        "--captions",
        type=PATH_TYPE,
        metavar="FILE",
        help="Captions: CSV or JSON Lines with the columns image and caption.",
    )
    pairs_option = click.option(
        "--pairs",
        type=PATH_TYPE,
        metavar="FILE",
        help="Labeled pairs: CSV or JSON Lines with the columns a, b and same.",
    )
    return folders_option(captions_option(pairs_option(command)))


def open_library(device: str = "auto", *, preload_text: bool = False) -> Library:
    """Open the library of `--library` until the command ends, and print its log messages.

    Args:
        device: The value of `--device`.
        preload_text: Start loading the text encoder on another thread first, so that it overlaps
            with importing SQLAlchemy and opening the catalog.
    """
    click_context = click.get_current_context()
    click_context.with_resource(print_log_messages())
    library_path = click_context.find_root().params["library"]

    preloaded_encoder = None
    if preload_text:
        from nearshot.encoders.preload import preload_text_encoder

        preloaded_encoder = preload_text_encoder(resolve_library_directory(library_path), device)

    from nearshot.library.api import Library

    library = Library(
        library_path, device=device, progress=show_progress, preloaded_encoder=preloaded_encoder
    )
    return click_context.with_resource(library)
