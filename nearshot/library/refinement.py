"""Replaces provisional vectors before a query: all that it covers, or only its best hits."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from nearshot.indexer import stages
from nearshot.indexer.index_updates import build_indexes
from nearshot.progress import logger
from nearshot.registry.context import LibraryContext
from nearshot.retrieval.query import Query
from nearshot.retrieval.ranking import rank_groups
from nearshot.retrieval.shortlist import refine_shortlist
from nearshot.store.database import LibraryBusyError, ReadOnlyError
from nearshot.store.file_queries import FileFilter

_LOCK_PURPOSE = "refining provisional embeddings"


def finish_second_stage(
    context: LibraryContext, file_filter: FileFilter, *, wait: bool = True
) -> None:
    """Give every photo that passes `file_filter` its exact vector, and warn about any exception.

    Photos stay provisional if they are offline or unreadable, if the library is read-only, or if
    `wait` is false and another run holds the lock.
    """
    if stages.list_provisional_photos(context, file_filter, online_only=True):
        try:
            with context.store.acquire_lock(_LOCK_PURPOSE, wait=wait):
                stages.run_second_stage(context, file_filter)
                build_indexes(context, context.registry.get_active_models())
        except (LibraryBusyError, ReadOnlyError) as error:
            logger.warning(str(error))
    remaining_count = stages.count_provisional_photos(context, file_filter)
    if remaining_count:
        logger.warning(
            f"{remaining_count:,} photo(s) still have provisional embeddings, so their results are "
            "approximate. To finish, run `nearshot index` while their files are readable."
        )


def refine_best_hits(
    context: LibraryContext, queries: Sequence[Query], file_filter: FileFilter, limit: int
) -> None:
    """Embed the shortlist of `queries` exactly, and report how many provisional photos remain.

    This never waits for the lock, and Ctrl-C skips it. Hits then stay flagged as provisional.
    """
    for encoder_id in stages.list_provisional_photos(context, file_filter, online_only=True):
        encoder_queries = [query for query in queries if query.model.encoder_id == encoder_id]
        with (
            suppress(LibraryBusyError, ReadOnlyError, KeyboardInterrupt),
            context.store.acquire_lock(_LOCK_PURPOSE, wait=False),
        ):
            _refine_encoder_shortlist(context, encoder_id, encoder_queries, file_filter, limit)
    remaining_count = stages.count_provisional_photos(context, file_filter)
    if remaining_count:
        logger.info(
            f"{remaining_count:,} photo(s) still have provisional embeddings, which are less "
            "accurate. To finish indexing, run `nearshot index`."
        )


def _refine_encoder_shortlist(
    context: LibraryContext,
    encoder_id: int,
    queries: Sequence[Query],
    file_filter: FileFilter,
    limit: int,
) -> None:
    def rank_candidates(hit_count: int) -> Iterator[dict[int, int]]:
        for scored_groups in rank_groups(context, queries, file_filter, hit_count):
            yield {
                scored.group.photo_id: rank
                for rank, scored in enumerate(scored_groups)
                if scored.is_provisional and not scored.group.files[0].is_offline
            }

    def refine_photos(photo_ids: list[int]) -> None:
        stages.refine_photos(context, encoder_id, np.array(photo_ids), "Refining the best hits")
        build_indexes(context, context.registry.get_active_models())

    refine_shortlist(rank_candidates, refine_photos, limit)
