"""Exact k-nearest-neighbor search by inner product, on NumPy arrays and in bounded memory.

The CPU path uses NumPy instead of `faiss.knn` and `faiss.ResultHeap`, so that a cold search does
not pay for importing FAISS. FAISS is imported only for a GPU search. No catalog is needed.
"""

import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nearshot.arrays import Ids, Scores, Vectors

_MAX_SCORES_PER_BLOCK = 1 << 22  # Bounds the score matrix in memory.
_QUERIES_PER_BLOCK = 512  # Enough for a matrix product to run at full speed.

_GPU_MIN_QUERY_COUNT = 256  # The CPU answers fewer queries before the vectors could be copied.
_GPU_MAX_K = 2048  # A limit of FAISS.
_GPU_TILE_BYTES = 1 << 29  # Leaves most of the memory to a model that is being trained.
_GPU_PROBE_TIMEOUT_SECONDS = 120
_GPU_PROBE_PROGRAM = (
    "import faiss, numpy; rows = numpy.eye(8, dtype='float32');"
    "faiss.knn_gpu(faiss.StandardGpuResources(), rows, rows, 1)"
)

_gpu_lock = threading.Lock()  # FAISS's GPU resources are not thread-safe.


class SearchResult(NamedTuple):
    """The top `k` matches of each query, best first. Both arrays have shape `(query_count, k)`.

    A row with fewer than `k` matches is padded with the score -inf and the id -1.
    """

    scores: Scores
    ids: Ids


def search_knn(queries: Vectors, vectors: Vectors, k: int, device: str = "cpu") -> SearchResult:
    """Find the `k` rows of `vectors` that have the largest inner product with each query.

    Args:
        queries: Shape `(query_count, dimension)`.
        vectors: Shape `(vector_count, dimension)`.
        k: The number of matches per query. It may exceed `vector_count`.
        device: With "auto" or "cuda", a large batch of queries runs on a GPU if FAISS can use one.

    Returns:
        The matches, with row indices into `vectors` as their ids.
    """
    queries = np.ascontiguousarray(queries, np.float32)
    vectors = np.ascontiguousarray(vectors, np.float32)
    if len(queries) == 0 or len(vectors) == 0 or k == 0:
        return create_empty_result(len(queries), k)
    if should_use_gpu(len(queries), k, device):
        with suppress(RuntimeError):  # For example, out of memory. The CPU gives the same result.
            gpu_result = _search_on_gpu(queries, vectors, min(k, len(vectors)))
            return merge_results([gpu_result], len(queries), k)
    block_results = [
        _search_on_cpu(queries[start : start + _QUERIES_PER_BLOCK], vectors, k)
        for start in range(0, len(queries), _QUERIES_PER_BLOCK)
    ]
    return concatenate_results(block_results)


def search_knn_batches(
    queries: Vectors, batches: Iterable[tuple[Ids, Vectors]], k: int, device: str = "cpu"
) -> SearchResult:
    """Run `search_knn` over a stream of `(ids, vectors)` batches, and return those ids."""

    def search_batch(ids: Ids, vectors: Vectors) -> SearchResult:
        scores, row_indices = search_knn(queries, vectors, min(k, len(ids)), device)
        return SearchResult(scores, ids[row_indices])

    return merge_results((search_batch(ids, vectors) for ids, vectors in batches), len(queries), k)


def create_empty_result(query_count: int, k: int) -> SearchResult:
    """Return a result that consists only of padding."""
    scores = np.full((query_count, k), -np.inf, np.float32)
    return SearchResult(scores, np.full((query_count, k), -1, np.int64))


def merge_results(results: Iterable[SearchResult], query_count: int, k: int) -> SearchResult:
    """Return the top `k` of several results for the same queries. Ties go to the smaller id."""
    scores, ids = create_empty_result(query_count, k)
    query_indices = np.arange(query_count)[:, None]
    for result in results:
        scores = np.hstack([scores, result.scores])
        ids = np.hstack([ids, result.ids])
        top_columns = np.lexsort((ids, -scores))[:, :k]
        scores = scores[query_indices, top_columns]
        ids = ids[query_indices, top_columns]
    return SearchResult(scores, ids)


def concatenate_results(results: Sequence[SearchResult]) -> SearchResult:
    """Join the results of consecutive batches of queries, which share the same `k`."""
    scores = np.concatenate([result.scores for result in results])
    return SearchResult(scores, np.concatenate([result.ids for result in results]))


def should_use_gpu(query_count: int, k: int, device: str) -> bool:
    """Return whether `search_knn` runs a search of this size on a GPU."""
    if query_count < _GPU_MIN_QUERY_COUNT or k > _GPU_MAX_K:
        return False
    search_device, _ = choose_search_device(device)
    return search_device == "cuda"


@cache
def choose_search_device(device: str) -> tuple[str, str]:
    """Return where batches of queries run ("cpu" or "cuda") for a `--device` value, and why."""
    if device == "cpu":
        return "cpu", "the CPU was requested"
    if sys.platform != "linux":
        return "cpu", "faiss-gpu exists only for Linux"
    import faiss

    if not hasattr(faiss, "StandardGpuResources"):
        return "cpu", "faiss-gpu is not installed"
    if not faiss.get_num_gpus():
        return "cpu", "faiss-gpu finds no GPU"
    if not _run_gpu_probe():
        return "cpu", "a faiss-gpu probe search failed on this GPU"
    return "cuda", "a faiss-gpu probe search ran on the GPU"


def _run_gpu_probe() -> bool:
    """Search once in a child process, since FAISS aborts on a GPU that it has no kernels for."""
    command = [sys.executable, "-P", "-c", _GPU_PROBE_PROGRAM]
    try:
        subprocess.run(command, capture_output=True, check=True, timeout=_GPU_PROBE_TIMEOUT_SECONDS)
    except subprocess.SubprocessError:
        return False
    return True


def _search_on_cpu(queries: Vectors, vectors: Vectors, k: int) -> SearchResult:
    vectors_per_block = max(_MAX_SCORES_PER_BLOCK // len(queries), k)

    def search_block(start: int) -> SearchResult:
        """Return the block's top `k`, unsorted."""
        scores = queries @ vectors[start : start + vectors_per_block].T
        block_k = min(k, scores.shape[1])
        top_columns = np.argpartition(scores, -block_k)[:, -block_k:]
        return SearchResult(np.take_along_axis(scores, top_columns, axis=1), top_columns + start)

    block_starts = range(0, len(vectors), vectors_per_block)
    return merge_results(map(search_block, block_starts), len(queries), k)


def _search_on_gpu(queries: Vectors, vectors: Vectors, k: int) -> SearchResult:
    import faiss

    with _gpu_lock:
        scores, row_indices = faiss.knn_gpu(
            _get_gpu_resources(),
            queries,
            vectors,
            k,
            metric=faiss.METRIC_INNER_PRODUCT,
            vectorsMemoryLimit=_GPU_TILE_BYTES,
            queriesMemoryLimit=_GPU_TILE_BYTES,
        )
    return SearchResult(scores, row_indices)


@cache
def _get_gpu_resources() -> Any:
    import faiss

    resources = faiss.StandardGpuResources()
    resources.setTempMemory(_GPU_TILE_BYTES)
    return resources
