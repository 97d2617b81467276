"""Product-quantized segments at 128 bytes per vector, and the selection of rerank candidates.

Text queries are far from all photo embeddings, so an IVF index that probes only the nearest cells
loses half of their hits. These codes are scanned exhaustively instead, with FAISS's 4-bit PQ fast
scan (André et al. 2015). The estimated scores only select candidates, which are rescored exactly.

The constants were tuned with `python -m benchmarks scale`.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import faiss
import numpy as np
from numpy.typing import NDArray

from nearshot.arrays import Ids, Mask, Scores, Vectors
from nearshot.store.segments import SegmentArrays
from nearshot.vector_index.knn import search_knn_batches

TRAINING_SAMPLE_SIZE = 8192
"""The number of vectors that `build_pq_segment` should be trained on."""

_PROJECTED_DIMENSION = 512
_SUBVECTOR_DIMENSION = 2
_SUBQUANTIZER_COUNT = _PROJECTED_DIMENSION // _SUBVECTOR_DIMENSION
_BITS_PER_CODE = 4
_CODEBOOK_SAMPLE_SIZE = 256  # Vectors, each of which gives `_SUBQUANTIZER_COUNT` k-means points.
_QUERY_PHOTO_WEIGHT = 0.1  # The weight of the photo distribution in the assumed query distribution.

_CALIBRATION_K_VALUES = (10, 50)
_CALIBRATION_RECALL = 0.998  # On the calibration queries. It leaves a margin for 0.99 on others.
_CALIBRATION_PHOTO_COUNT = 128

_scan_executor = ThreadPoolExecutor()  # Shared, so that a search does not wait for new threads.


class _ScanResult(NamedTuple):
    estimates: Scores  # (query_count, depth), best first
    photo_ids: Ids  # (query_count, depth), padded with -1
    query_norms: Scores  # (query_count, 1), after the projection. The error scales with them.


@dataclass(frozen=True, eq=False)
class PQSegment:
    """A loaded segment of PQ codes.

    It estimates the score `q · x` as `q · mean + (q @ query_projection) · decode(code(x))`.
    """

    mean: Vectors
    """The `(dimension,)` mean of the training sample."""
    query_projection: Vectors
    """Shape `(dimension, _PROJECTED_DIMENSION)`."""
    faiss_index: Any
    """An `IndexIVFPQFastScan` with a single inverted list, whose ids are photo ids."""
    error_bound: float = 0
    """The error of an estimate, in either direction, per unit norm of the projected query.

    It is an empirical quantile from calibration, not a strict bound.
    """

    @classmethod
    def from_arrays(cls, arrays: SegmentArrays) -> Self:
        """Copy a segment out of its stored arrays."""
        return cls(
            mean=arrays["centre"].copy(),
            query_projection=arrays["to_query"].copy(),
            faiss_index=_deserialize_index(arrays["codes"]),
            error_bound=float(arrays["doubt"]),
        )

    def to_arrays(self) -> SegmentArrays:
        """Return the arrays to store. Their names are part of the file format."""
        return {
            "doubt": np.array(self.error_bound),
            "centre": self.mean,
            "to_query": self.query_projection,
            "codes": faiss.serialize_index(self.faiss_index),
        }

    @property
    def photo_ids(self) -> Ids:
        """A copy of the ids in the segment."""
        photo_count = self.faiss_index.ntotal
        if photo_count == 0:
            return np.empty(0, np.int64)
        return np.array(faiss.rev_swig_ptr(self.faiss_index.invlists.get_ids(0), photo_count))

    def copy_without(self, photo_ids: Ids) -> Self:
        """Return a copy of the segment that lacks `photo_ids`."""
        _limit_openmp_threads()
        copy = self.from_arrays(self.to_arrays())
        copy.faiss_index.remove_ids(photo_ids)
        return copy

    def scan_codes(self, queries: Vectors, depth: int, id_selector: Any = None) -> _ScanResult:
        """Return the top `depth` estimates per query, among the photos in a FAISS `IDSelector`."""
        _limit_openmp_threads()
        # Unoptimized einsum avoids BLAS for a single query. BLAS threads would keep spinning after
        # such a small product, and compete with the threads of the scan.
        projected_queries = np.einsum(
            "qd,dp->qp", queries, self.query_projection, optimize=len(queries) > 1
        )
        centered_estimates, photo_ids = self.faiss_index.search(
            projected_queries,
            min(depth, self.faiss_index.ntotal),
            params=faiss.SearchParametersIVF(sel=id_selector),
        )
        estimates = centered_estimates + (queries @ self.mean)[:, None]
        return _ScanResult(
            estimates=np.where(photo_ids < 0, -np.inf, estimates),
            photo_ids=photo_ids,
            query_norms=np.linalg.norm(projected_queries, axis=1, keepdims=True),
        )


def select_rerank_candidates(
    segments: Sequence[PQSegment], queries: Vectors, k: int, allowed_mask: Mask | None
) -> list[Ids]:
    """Return, for each query, the ids of the photos that may be among its top `k`.

    Every estimate becomes an interval of plus or minus its segment's error bound. A photo is
    discarded only if `k` intervals lie entirely above its own, so a query with clear winners gets
    few candidates, and one with many close scores gets many.

    Args:
        segments: At least one segment.
        queries: Shape `(query_count, dimension)`.
        k: The number of hits that the caller needs per query.
        allowed_mask: Indexed by photo id, or None to allow all photos.
    """
    id_selector = None
    if allowed_mask is not None:
        id_selector = faiss.IDSelectorBitmap(np.packbits(allowed_mask, bitorder="little"))
    depth = _get_scan_depth(k)
    # Each segment was calibrated alone. With more segments, more estimates are too high by chance.
    segment_count_factor = max(1.0, len(segments) / 4) ** 0.15

    def compute_intervals(segment: PQSegment) -> tuple[Scores, Scores, Ids]:
        scan = segment.scan_codes(queries, depth, id_selector)
        errors = segment_count_factor * segment.error_bound * scan.query_norms
        return scan.estimates - errors, scan.estimates + errors, scan.photo_ids

    # FAISS parallelizes over queries, so a single query is parallelized over segments here.
    if len(queries) == 1 and len(segments) > 1:
        intervals = list(_scan_executor.map(compute_intervals, segments))
    else:
        intervals = [compute_intervals(segment) for segment in segments]
    lower_bounds, upper_bounds, photo_ids = map(np.hstack, zip(*intervals, strict=True))

    # Thousands of copies of one image all tie, so the count has a limit that grows with the index.
    max_candidate_count = max(2, len(segments) // 4) * depth
    thresholds = np.maximum(
        _get_kth_largest(lower_bounds, k), _get_kth_largest(upper_bounds, max_candidate_count)
    )
    is_candidate = (upper_bounds >= thresholds[:, None]) & (photo_ids >= 0)
    return [row_ids[row_mask] for row_ids, row_mask in zip(photo_ids, is_candidate, strict=True)]


def build_pq_segment(
    sample: Vectors, batches: Iterable[tuple[Ids, Vectors]], text_queries: Vectors
) -> PQSegment:
    """Train a quantizer, encode `batches` in one pass, and calibrate the error bound.

    Args:
        sample: A random sample of the vectors in `batches`, in random order.
        batches: The photo ids and vectors of the segment.
        text_queries: `(text_count, dimension)` calibration queries, which may be empty. Some
            vectors of `sample` are calibration queries too.
    """
    _limit_openmp_threads()
    mean = sample.mean(axis=0)
    photo_projection, query_projection = _fit_projections(sample, mean)
    faiss_index = _train_empty_index((sample[:_CODEBOOK_SAMPLE_SIZE] - mean) @ photo_projection)

    def encode_and_yield_batches() -> Iterator[tuple[Ids, Vectors]]:
        for photo_ids, vectors in batches:
            faiss_index.add_with_ids((vectors - mean) @ photo_projection, photo_ids)
            yield photo_ids, vectors

    # The same pass over the vectors encodes them and finds the exact neighbors for calibration.
    queries = np.concatenate([text_queries, sample[:_CALIBRATION_PHOTO_COUNT]])
    exact = search_knn_batches(queries, encode_and_yield_batches(), max(_CALIBRATION_K_VALUES))
    segment = PQSegment(mean, query_projection, faiss_index)
    error_bound = _calibrate_error_bound(segment, queries, exact.ids, len(text_queries))
    return replace(segment, error_bound=error_bound)


def _fit_projections(sample: Vectors, mean: Vectors) -> tuple[Vectors, Vectors]:
    """Return `(dimension, _PROJECTED_DIMENSION)` projections for centered photos and for queries.

    Together they preserve inner products along the principal axes. The quantization error of a
    score is the product of the photo variance and the query variance, which is smallest when the
    two sides share the photos' uneven spectrum equally. A random rotation then equalizes the
    variance of the coordinates.
    """
    dimension = sample.shape[1]
    photo_covariance = np.cov(sample.T, bias=True)
    photo_second_moment = photo_covariance + np.outer(mean, mean)
    query_second_moment = np.eye(dimension) / dimension + _QUERY_PHOTO_WEIGHT * photo_second_moment
    query_cholesky = np.linalg.cholesky(query_second_moment)

    # PCA of the photos, in the basis in which the queries are white. Eigenvalues are ascending.
    variances, axes = np.linalg.eigh(query_cholesky.T @ photo_covariance @ query_cholesky)
    variances = variances[-_PROJECTED_DIMENSION:]
    axes = axes[:, -_PROJECTED_DIMENSION:]
    min_variance = 1e-8 * variances[-1] + 1e-20
    scales = np.maximum(variances, min_variance) ** 0.25

    gaussian = np.random.default_rng(0).normal(size=(_PROJECTED_DIMENSION, len(scales)))
    rotation = np.linalg.qr(gaussian).Q.T
    photo_projection = query_cholesky @ (axes / scales) @ rotation
    query_projection = np.linalg.solve(query_cholesky.T, axes * scales) @ rotation
    return photo_projection.astype(np.float32), query_projection.astype(np.float32)


def _train_empty_index(projected_sample: Vectors) -> Any:
    """Return a trained FAISS index with no vectors.

    After the rotation all subvectors have the same distribution, so they share one codebook.
    """
    kmeans = faiss.Kmeans(
        _SUBVECTOR_DIMENSION,
        2**_BITS_PER_CODE,
        max_points_per_centroid=2048,
        min_points_per_centroid=1,
    )
    kmeans.train(projected_sample.reshape(-1, _SUBVECTOR_DIMENSION))
    # Unlike `IndexPQFastScan`, an IVF index with one list supports ids and filters in FAISS 1.15.
    coarse_quantizer = faiss.IndexFlatIP(_PROJECTED_DIMENSION)
    coarse_quantizer.add(np.zeros((1, _PROJECTED_DIMENSION), np.float32))
    index = faiss.IndexIVFPQFastScan(
        coarse_quantizer,
        _PROJECTED_DIMENSION,
        coarse_quantizer.ntotal,
        _SUBQUANTIZER_COUNT,
        _BITS_PER_CODE,
        coarse_quantizer.metric_type,
    )
    codebooks = np.tile(kmeans.centroids.ravel(), _SUBQUANTIZER_COUNT)
    faiss.copy_array_to_vector(codebooks, index.pq.centroids)
    index.is_trained = True
    return index


def _calibrate_error_bound(
    segment: PQSegment, queries: Vectors, exact_neighbor_ids: Ids, text_query_count: int
) -> float:
    """Return the smallest error bound with which the candidates reach `_CALIBRATION_RECALL`.

    The recall must hold separately for the first `text_query_count` queries and for the others.
    """
    scan = segment.scan_codes(queries, _get_scan_depth(max(_CALIBRATION_K_VALUES)))
    # (query_count, neighbor_count, depth)
    is_match = exact_neighbor_ids[:, :, None] == scan.photo_ids[:, None, :]
    is_match[:, :, -1] = True  # A neighbor that the scan missed has at most the last estimate.
    neighbor_estimates = np.take_along_axis(scan.estimates, is_match.argmax(axis=2), axis=1)

    error_bound = 0.0
    for k in _CALIBRATION_K_VALUES:
        kth_estimates = scan.estimates[:, :k][:, -1:]
        # A neighbor is a candidate if its interval touches that of the k-th estimate.
        shortfalls = kth_estimates - neighbor_estimates[:, :k]
        required_bounds = shortfalls / (2 * scan.query_norms + 1e-20)
        for group_bounds in np.split(required_bounds, [text_query_count]):
            if len(group_bounds) > 0:
                quantile = np.quantile(group_bounds, _CALIBRATION_RECALL, method="higher")
                error_bound = max(error_bound, float(quantile))
    return error_bound


def _get_kth_largest(scores: Scores, k: int) -> Scores:
    """Return the `k`-th largest value of each row, or the smallest if the row is shorter."""
    k = min(k, scores.shape[1])
    return np.partition(scores, -k)[:, -k]


def _get_scan_depth(k: int) -> int:
    """Return the number of estimates to fetch from each segment for a top-`k` search."""
    return 1024 + 4 * k


def _deserialize_index(serialized: NDArray[np.uint8]) -> Any:
    """Do what `faiss.deserialize_index` does, without its extra copy of the whole buffer."""
    offset = 0

    def read_bytes(size: int) -> bytes:
        nonlocal offset
        block = serialized[offset : offset + size]
        offset += size
        return block.tobytes()

    return faiss.read_index(faiss.PyCallbackIOReader(read_bytes))


def _limit_openmp_threads() -> None:
    """On macOS, keep FAISS from starting OpenMP workers for the calling thread.

    The FAISS and torch wheels each bundle libomp there, and parallel regions crash once both are
    loaded (faiss-wheels issue 73). Segments are still scanned in parallel, by Python threads.
    """
    if sys.platform == "darwin":
        faiss.omp_set_num_threads(1)
