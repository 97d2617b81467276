"""The search use case: validate the request, refresh its directories, embed and rank."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from numbers import Integral
from typing import Any

from nearshot.errors import UsageError
from nearshot.indexer.scan.roots import resolve_directories
from nearshot.library.directories import refresh_directories, require_photos
from nearshot.paths import make_absolute
from nearshot.registry.context import LibraryContext
from nearshot.retrieval.filters import FILTER_NAMES, SearchFilter
from nearshot.retrieval.hits import Hit, sort_hits_by_date
from nearshot.retrieval.query import MAX_QUERY_TERMS, Query, build_queries
from nearshot.retrieval.query_images import QueryImage
from nearshot.retrieval.ranking import NO_THRESHOLD_MESSAGE, rank_photos
from nearshot.retrieval.texts import validate_query_text
from nearshot.store.file_queries import FileFilter

QUERY_BATCH_SIZE = 256
"""The number of texts that are embedded and ranked together."""

_OPTION_NAMES = ("like", "avoid", "unlike", *FILTER_NAMES, "refresh", "limit", "sort")


@dataclass(frozen=True)
class SearchRequest:
    """The options that apply to every text of a search."""

    like: Sequence[QueryImage] = ()
    """Positive example images."""
    avoid: Sequence[str] = ()
    """Negative texts."""
    unlike: Sequence[QueryImage] = ()
    """Negative example images."""
    search_filter: SearchFilter = field(default_factory=SearchFilter)
    refresh: bool = True
    """Whether to index the filter's directories before searching."""
    limit: int | None = 20
    """The number of hits, or None for all hits above the model's match threshold."""
    sort: str = "score"


def build_search_request(options: Mapping[str, Any]) -> SearchRequest:
    """Build a request from the keyword arguments of `Library.search`.

    Raises:
        UsageError: `options` has an unknown key.
    """
    filter_options = {}
    request_options = {}
    for name, value in options.items():
        if name not in _OPTION_NAMES:
            raise UsageError(f"Unknown search option {name!r}. Use {', '.join(_OPTION_NAMES)}.")
        if name in FILTER_NAMES:
            filter_options[name] = value
        else:
            request_options[name] = value
    return SearchRequest(search_filter=SearchFilter(**filter_options), **request_options)


def search_photos(
    context: LibraryContext, texts: Sequence[str | None], request: SearchRequest
) -> Iterator[list[Hit]]:
    """Return an iterator over the hits of each of `texts`, in order.

    Validation and indexing happen during this call. Ranking happens as the iterator is consumed.

    Args:
        context: The open library.
        texts: Query texts. None or a blank text searches by `request.like` alone.
        request: The options for all texts.

    Raises:
        UsageError: A text or an option is invalid.
        NearshotError: No photo is indexed in the requested directories.
    """
    query_texts = [_validate_optional_text(text) for text in texts]
    request = _expand_example_directories(request)
    _validate_query_terms(query_texts, request)
    _validate_options(request)
    negative_texts = [validate_query_text(text) for text in request.avoid]
    directories = resolve_directories(context.store, request.search_filter.folders)
    file_filter = request.search_filter.build_file_filter(directories)

    if request.refresh:
        refresh_directories(context, directories)
    require_photos(context.store, directories)

    def build_query_batch(start: int) -> list[Query]:
        text_batch = query_texts[start : start + QUERY_BATCH_SIZE]
        return build_queries(context, text_batch, request.like, negative_texts, request.unlike)

    # The first batch is built eagerly, so that an unreadable example also raises from this call.
    first_batch = build_query_batch(0)
    later_starts = range(QUERY_BATCH_SIZE, len(query_texts), QUERY_BATCH_SIZE)
    query_batches = chain([first_batch], map(build_query_batch, later_starts))
    return _rank_query_batches(context, query_batches, file_filter, request)


def _rank_query_batches(
    context: LibraryContext,
    query_batches: Iterable[list[Query]],
    file_filter: FileFilter,
    request: SearchRequest,
) -> Iterator[list[Hit]]:
    for queries in query_batches:
        for hits in rank_photos(context, queries, file_filter, request.limit):
            yield sort_hits_by_date(hits) if request.sort == "date" else hits


def _validate_optional_text(text: str | None) -> str | None:
    """Return the normalized `text`, or None if it is None or blank."""
    if text is None or (isinstance(text, str) and not text.strip()):
        return None
    return validate_query_text(text)


def _expand_example_directories(request: SearchRequest) -> SearchRequest:
    """Replace each directory in `like` and `unlike` with the photos below it."""
    if not request.like and not request.unlike:
        return request  # A text-only search skips the import.
    from nearshot.datasets.labels import expand_directories

    return replace(
        request, like=expand_directories(request.like), unlike=expand_directories(request.unlike)
    )


def _validate_query_terms(texts: Sequence[str | None], request: SearchRequest) -> None:
    if None in texts and not request.like:
        raise UsageError("The query is empty. Pass a text, or an example photo with --like.")
    term_count = len(request.like) + len(request.avoid) + len(request.unlike)
    if term_count > MAX_QUERY_TERMS:
        raise UsageError(
            f"--like, --not and --unlike take at most {MAX_QUERY_TERMS:,} values in total, "
            f"got {term_count:,}."
        )
    for example in (*request.like, *request.unlike):
        if isinstance(example, str | os.PathLike) and not os.path.isfile(make_absolute(example)):
            raise UsageError(f"There is no file {os.fspath(example)}. Pass the path of a photo.")


def _validate_options(request: SearchRequest) -> None:
    for directory in request.search_filter.folders:
        if not isinstance(directory, str | os.PathLike):
            raise UsageError(f"folders must be paths, got {type(directory).__name__}.")
    if request.limit is None:
        if request.like or request.unlike or request.avoid:
            raise UsageError(NO_THRESHOLD_MESSAGE)
    elif not isinstance(request.limit, Integral):
        raise UsageError(f"limit must be an integer or None, got {request.limit!r}.")
    elif request.limit < 1:
        raise UsageError(f"limit must be at least 1, got {request.limit}.")
    if request.sort not in ("score", "date"):
        raise UsageError(f"sort must be 'score' or 'date', got {request.sort!r}.")
