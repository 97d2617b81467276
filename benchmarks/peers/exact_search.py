"""Exhaustive search: ground truth for recall, and the latency of FAISS's flat index."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import faiss
import numpy as np

from benchmarks.support.timing import time_call_ms
from nearshot.arrays import Ids, Mask, Scores, Vectors

IdPredicate = Callable[[Ids], Mask]
"""Returns which photo ids pass a search filter."""

VECTORS_PER_SHARD = 250_000  # Far larger than a CPU cache, and small enough for any machine's RAM.
TIMED_QUERY_COUNT = 5
SCORE_TIE_TOLERANCE = 1e-6


def search_exhaustively(
    queries: Vectors,
    batches: Iterable[tuple[Ids, Vectors]],
    predicates: Mapping[str, IdPredicate],
    k: int,
) -> tuple[dict[str, Scores], float]:
    """Compute the exact top-k scores, and time `IndexFlatIP`, in one pass over `batches`.

    A whole flat index may not fit in memory, so it is built and timed one shard at a time.

    Args:
        queries: `(query_count, dimension)` embeddings.
        batches: All photo ids and their embeddings.
        predicates: The filters to compute ground truth for, by name.
        k: The number of neighbors.

    Returns:
        For each filter, unordered `(query_count, k)` scores, padded with `-inf`. Also the latency
        of one unfiltered query in milliseconds: the sum of the shards' medians.
    """
    top_scores = {name: np.full((len(queries), k), -np.inf, np.float32) for name in predicates}
    flat_index = faiss.IndexFlatIP(queries.shape[1])

    def time_shard_ms() -> float:
        return statistics.median(
            time_call_ms(partial(flat_index.search, query[None], k))
            for query in queries[:TIMED_QUERY_COUNT]
        )

    latency_ms = 0.0
    for photo_ids, vectors in batches:
        scores = queries @ vectors.T
        for name, predicate in predicates.items():
            candidate_scores = np.hstack([top_scores[name], scores[:, predicate(photo_ids)]])
            top_scores[name] = np.partition(candidate_scores, -k)[:, -k:]
        if flat_index.ntotal >= VECTORS_PER_SHARD:
            latency_ms += time_shard_ms()
            flat_index.reset()
        flat_index.add(vectors)
    return top_scores, latency_ms + time_shard_ms()


def compute_recall(hit_scores: Scores, exact_top_scores: Scores) -> float:
    """Return one query's recall from exact scores. A hit that ties with the k-th best counts."""
    expected_scores = exact_top_scores[np.isfinite(exact_top_scores)]
    if len(expected_scores) == 0:
        return 1.0
    correct_count = (hit_scores >= expected_scores.min() - SCORE_TIE_TOLERANCE).sum()
    return float(correct_count / len(expected_scores))
