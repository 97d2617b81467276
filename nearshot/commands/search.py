"""The `search`, `classify` and `export` commands."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nearshot.commands.options import (
    PATH_TYPE,
    add_directory_options,
    device_option,
    json_option,
    open_library,
)
from nearshot.commands.output import (
    escape_control_characters,
    format_count,
    format_link,
    format_links,
    print_json,
    print_message,
    quote_path,
)
from nearshot.commands.photo_arguments import (
    PHOTOS_METAVAR,
    PhotoListCommand,
    reject_paths_in_text,
)
from nearshot.commands.serializers import serialize_classifications, serialize_search_result
from nearshot.errors import NotFound, UsageError
from nearshot.paths import make_absolute

if TYPE_CHECKING:
    from nearshot.library.api import Library
    from nearshot.retrieval.hits import Hit

_DEFAULT_HIT_COUNT = 20
_MAX_EXTRA_PATHS_PER_HIT = 3


@click.command("search", cls=PhotoListCommand)
@click.argument("words", nargs=-1, metavar="[TEXT]")
@click.option(
    "--like",
    multiple=True,
    type=PATH_TYPE,
    metavar=PHOTOS_METAVAR,
    help="Positive examples: photos or directories. Repeatable.",
)
@click.option(
    "--not",
    "avoid",
    multiple=True,
    metavar="TEXT",
    help="Negative text, subtracted from the query vector. Repeatable.",
)
@click.option(
    "--unlike",
    multiple=True,
    type=PATH_TYPE,
    metavar=PHOTOS_METAVAR,
    help="Negative examples: photos or directories. Repeatable.",
)
@click.option(
    "--queries",
    "queries_path",
    type=PATH_TYPE,
    metavar="FILE",
    help="Run one text query per line of FILE.",
)
@add_directory_options
@click.option(
    "--after",
    metavar="DATE",
    help="Only photos taken in or after DATE, such as 2024, 2024-06 or 2024-06-30.",
)
@click.option("--before", metavar="DATE", help="Only photos taken before the start of DATE.")
@click.option(
    "--camera", metavar="TEXT", help="Only photos whose camera make or model contains TEXT."
)
@click.option(
    "-n",
    "hit_count",
    type=click.IntRange(1),
    metavar="N",
    help=f"Number of hits.  [default: {_DEFAULT_HIT_COUNT}]",
)
@click.option(
    "--all", "all_matches", is_flag=True, help="Return all hits above the model's match threshold."
)
@click.option(
    "--sort",
    type=click.Choice(["score", "date"]),
    default="score",
    show_default=True,
    help="Sort key of the hits, descending.",
)
@click.option("--paths", "paths_only", is_flag=True, help="Print only paths, one per line.")
@click.option(
    "-0", "null_terminated", is_flag=True, help="Print only NUL-terminated paths, for xargs -0."
)
@click.option("--preview", "show_previews", is_flag=True, help="Draw thumbnails in the terminal.")
@device_option
@json_option
def search_photos(
    words: tuple[str, ...],
    queries_path: str | None,
    hit_count: int | None,
    all_matches: bool,
    paths_only: bool,
    null_terminated: bool,
    show_previews: bool,
    device: str,
    as_json: bool,
    **search_options: Any,
) -> None:
    """Search by text, by example photos, or both.

    Photos are ranked by cosine similarity to the query. With `--device auto`, a single query
    without --in runs on the CPU, which starts faster than a GPU.

    \b
    Examples:
      nearshot search "a dog on a beach" --in ~/Pictures
      nearshot search --like cat.jpg --not sofa --after 2023
      nearshot search receipt --all --paths -0 | xargs -0 ls -l
    """
    paths_only = paths_only or null_terminated
    _check_mutually_exclusive({"-n": hit_count, "--all": all_matches})
    _check_mutually_exclusive({"TEXT": words, "--queries": queries_path})
    _check_mutually_exclusive(
        {"--json": as_json, "--paths": paths_only, "--preview": show_previews}
    )
    reject_paths_in_text(words, "--like")
    texts = _read_query_texts(queries_path) if queries_path else [" ".join(words) or None]
    limit = None if all_matches else (hit_count or _DEFAULT_HIT_COUNT)
    if device == "auto" and not queries_path and not search_options["folders"]:
        device = "cpu"  # The CPU answers one query in less time than importing torch takes.

    library = open_library(device, preload_text=any(texts))
    hits_per_query = library.search_each(texts, limit=limit, **search_options)
    for text, hits in zip(texts, hits_per_query, strict=True):
        if as_json:
            print_json(serialize_search_result(text, hits))
        elif paths_only:
            _print_paths(hits, terminator=b"\0" if null_terminated else b"\n")
        else:
            if queries_path:
                click.secho(escape_control_characters(text or ""), bold=True)
            _print_hits(library, hits, show_previews)


@click.command("classify")
@click.argument("labels", nargs=-1, required=True, metavar="LABEL...")
@add_directory_options
@device_option
@json_option
def classify_photos(
    labels: tuple[str, ...], folders: tuple[str, ...], refresh: bool, device: str, as_json: bool
) -> None:
    """Classify every photo zero-shot.

    Each photo gets the LABEL with the highest cosine similarity. Pass at least two labels.

    \b
    Example:
      nearshot classify "a receipt" "a screenshot" "a photo of people" --in ~/Downloads
    """
    escaped_labels = {label: escape_control_characters(label) for label in labels}
    label_width = max(map(len, escaped_labels.values()))
    padded_labels = {label: text.ljust(label_width) for label, text in escaped_labels.items()}
    library = open_library(device, preload_text=True)
    for batch in library.classify_in_batches(labels, folders=folders, refresh=refresh):
        if as_json:
            print_json(*serialize_classifications(batch))
            continue
        rows = zip(batch.labels, batch.scores, format_links(batch.paths), strict=True)
        lines = [f"{padded_labels[label]}  {score:6.3f}  {link}" for label, score, link in rows]
        click.echo("\n".join(lines))


@click.command("export")
@click.argument("output_path", type=PATH_TYPE, metavar="FILE.npz")
@json_option
def export_embeddings(output_path: str, as_json: bool) -> None:
    """Export embeddings to a NumPy .npz file.

    It holds the arrays `paths` and `vectors`, with one row per indexed file.

    \b
    Example:
      nearshot export vectors.npz
    """
    row_count = open_library().export(output_path)
    if as_json:
        print_json({"path": make_absolute(output_path), "files": row_count})
    else:
        click.echo(f"Wrote {format_count(row_count, 'vector')} to {format_link(output_path)}.")


def _check_mutually_exclusive(values_by_flag: dict[str, object]) -> None:
    """Raise `UsageError` if more than one of the flags has a truthy value."""
    used_flags = [flag for flag, value in values_by_flag.items() if value]
    if len(used_flags) > 1:
        raise UsageError(f"{' and '.join(used_flags)} cannot be used together. Choose one.")


def _read_query_texts(queries_path: str) -> Sequence[str | None]:
    from nearshot.datasets.labels import read_queries

    return read_queries(Path(queries_path))


def _print_paths(hits: Sequence[Hit], terminator: bytes) -> None:
    """Print each hit's path: quoted on a terminal, and otherwise as its raw bytes."""
    is_terminal = sys.stdout.isatty()
    paths = [quote_path(hit.path) if is_terminal else hit.path for hit in hits]
    click.echo(b"".join(os.fsencode(path) + terminator for path in paths), nl=False)


def _print_hits(library: Library, hits: Sequence[Hit], show_previews: bool) -> None:
    for hit in hits:
        _print_hit(hit)
        if show_previews:
            _print_preview(library, hit)
    if not hits:
        print_message("No photo matches.")
    elif all(hit.match is False for hit in hits):
        print_message("No photo reaches the match threshold. These are the nearest.")


def _print_hit(hit: Hit) -> None:
    line = f"{hit.score:6.3f}  {hit.taken:%Y-%m-%d}  {format_link(hit.path)}"
    is_weak = hit.match is False  # None means that the query has no match threshold.
    if is_weak:
        line += " (weak)"
    if hit.offline:
        line += " (offline)"
    if hit.provisional:
        line += " (provisional)"
    click.secho(line, dim=True if is_weak else None)

    for path in hit.also[:_MAX_EXTRA_PATHS_PER_HIT]:
        click.echo(f"{'also':>18}  {format_link(path)}")
    omitted_count = len(hit.also) - _MAX_EXTRA_PATHS_PER_HIT
    if omitted_count > 0:
        click.echo(f"{'and':>18}  {omitted_count:,} more")


def _print_preview(library: Library, hit: Hit) -> None:
    from nearshot.commands.preview import print_image

    with suppress(NotFound):
        print_image(library.thumbnail(hit.id))
