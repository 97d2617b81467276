"""Filtered top-k search of the vector index, with reranking by the user's marks."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np

from nearshot.arrays import Ids
from nearshot.errors import UsageError
from nearshot.registry.context import LibraryContext
from nearshot.retrieval.hits import Hit, ResultGroup, ScoredGroup, build_hits, group_results
from nearshot.retrieval.query import Query
from nearshot.store import file_queries, photos
from nearshot.store.database import Store
from nearshot.store.file_queries import FileFilter

NO_THRESHOLD_MESSAGE = (
    "Listing all matches needs a plain text query, and a model with a calibrated match threshold. "
    "Request a number of hits instead."
)
INITIAL_MATCH_COUNT = 200
"""The first k to try when a query requests all of its matches."""
MAX_POSTFILTER_CANDIDATES = 1000
"""Above this k, listing the photos that pass a filter is cheaper than filtering the results."""
_EXTRA_CANDIDATES = 2  # Photos without a file, and RAW companions, produce no hit of their own.


def rank_photos(
    context: LibraryContext, queries: Iterable[Query], file_filter: FileFilter, limit: int | None
) -> Iterator[list[Hit]]:
    """Yield the hits of each query, best first, among the photos that pass `file_filter`.

    Args:
        context: The open library.
        queries: The queries from `build_queries`.
        file_filter: A photo is eligible if one of its files passes.
        limit: The maximum hit count, or None for all hits that reach the match threshold.

    Raises:
        UsageError: If `limit` is None and a query has no match threshold.
    """
    store = context.store
    get_allowed_ids = cache(partial(file_queries.get_photo_ids, store, file_filter))
    for query in queries:
        if limit is None and query.match_threshold is None:
            raise UsageError(NO_THRESHOLD_MESSAGE)
        scores_by_photo, groups = _search_index(context, query, file_filter, get_allowed_ids, limit)
        if query.marks:
            scored_groups = _rerank_with_marks(store, query, file_filter, groups)[:limit]
        else:
            scored_groups = []
            for group in groups[:limit]:
                score = scores_by_photo[group.photo_id]
                scored_groups.append(ScoredGroup(group, score, _is_match(query, score)))
        yield build_hits(store, scored_groups)


def list_newest_photos(store: Store, file_filter: FileFilter, limit: int, offset: int) -> list[Hit]:
    """Return `limit` hits by descending capture time, after skipping `offset`. Scores are 0."""
    group_count = offset + limit
    file_count = group_count
    while True:  # Identical files and RAW pairs share a group, so more files may be needed.
        photo_ids = file_queries.list_newest_photo_ids(store, file_filter, file_count)
        groups = group_results(store, list(dict.fromkeys(photo_ids)), file_filter)
        if len(photo_ids) < file_count or len(groups) >= group_count:
            page = groups[offset:][:limit]
            return build_hits(store, [ScoredGroup(group, score=0) for group in page])
        file_count *= 2


def _search_index(
    context: LibraryContext,
    query: Query,
    file_filter: FileFilter,
    get_allowed_ids: Callable[[], Ids],
    limit: int | None,
) -> tuple[dict[int, float], list[ResultGroup]]:
    """Search with a growing k, until enough results pass `file_filter` or none are left.

    Results are filtered after the search (post-filtering). If the filter proves selective, the
    search is restricted to `get_allowed_ids()` instead (pre-filtering).

    Returns:
        The score of each candidate by photo id, and the passing groups in rank order.
    """
    vector_index = context.registry.get_vector_index(query.model)
    vector, min_score, required_count = query.vector, -np.inf, None
    if limit is not None:
        required_count = limit + len(query.marks)
        if query.feedback_vector is not None:
            vector = query.feedback_vector
    elif query.match_threshold is not None:
        # The threshold is calibrated for `query.vector`, not for the feedback vector.
        min_score = query.match_threshold

    max_k = photos.get_last_vector_id(context.store) + 1
    k = (required_count or INITIAL_MATCH_COUNT) + _EXTRA_CANDIDATES
    allowed_ids = None
    while True:
        k = min(k, max_k)
        [scores], [photo_ids] = vector_index.search(vector[None], k, allowed_ids)
        is_candidate = (photo_ids >= 0) & (scores >= min_score)  # Missing results have id -1.
        candidate_ids = photo_ids[is_candidate].tolist()
        scores_by_photo = dict(zip(candidate_ids, scores[is_candidate].tolist(), strict=True))
        groups = group_results(context.store, list(scores_by_photo), file_filter)

        is_exhausted = len(scores_by_photo) < k or k == max_k
        if is_exhausted or (required_count and len(groups) >= required_count):
            return scores_by_photo, groups

        # Twice the k that the observed pass rate predicts for `target_count` groups.
        target_count = required_count or 2 * k
        next_k = 2 * k * target_count // max(len(groups), 1)
        is_selective = not groups or (next_k > MAX_POSTFILTER_CANDIDATES and 2 * len(groups) < k)
        if allowed_ids is None and is_selective:
            allowed_ids = get_allowed_ids()
        else:
            k = next_k


def _rerank_with_marks(
    store: Store, query: Query, file_filter: FileFilter, groups: list[ResultGroup]
) -> list[ScoredGroup]:
    """Put photos marked right first, drop those marked wrong, and score by the feedback vector."""
    right_photo_ids = [photo_id for photo_id, is_right in query.marks.items() if is_right]
    candidate_ids = dict.fromkeys(right_photo_ids + [group.photo_id for group in groups])
    stored_ids, stored_vectors = photos.load_vectors(store, query.model.encoder_id, candidate_ids)
    if not len(stored_ids) or query.feedback_vector is None:
        return []
    photo_ids = stored_ids.tolist()
    vectors = query.model.adapt_image_embeddings(stored_vectors)
    original_scores = dict(zip(photo_ids, (vectors @ query.vector).tolist(), strict=True))
    feedback_scores = dict(zip(photo_ids, (vectors @ query.feedback_vector).tolist(), strict=True))
    photo_ids.sort(key=lambda photo_id: (not query.marks.get(photo_id), -feedback_scores[photo_id]))

    scored_groups = []
    for group in group_results(store, photo_ids, file_filter):
        group_marks = {query.marks.get(file.photo_id) for file in group.files}
        if False in group_marks:
            continue
        mark = True if True in group_marks else None
        # A photo that is marked right reaches any threshold.
        is_match = _is_match(query, np.inf if mark else original_scores[group.photo_id])
        scored_groups.append(ScoredGroup(group, feedback_scores[group.photo_id], is_match, mark))
    return scored_groups


def _is_match(query: Query, score: float) -> bool | None:
    if query.match_threshold is None:
        return None
    return bool(score >= query.match_threshold)
