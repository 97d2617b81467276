"""Search the index segments of one model, and the catalog for vectors that they do not cover."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nearshot.arrays import Ids, Mask, Vectors
from nearshot.errors import NearshotError
from nearshot.store import photos, segments
from nearshot.store.database import Store
from nearshot.store.segments import SegmentRecord, VectorIdRange
from nearshot.vector_index import builder, knn
from nearshot.vector_index.builder import FlatSegment, LoadedSegment, VectorSource
from nearshot.vector_index.knn import SearchResult

if TYPE_CHECKING:
    from nearshot.vector_index.quantizer import PQSegment

_MAX_UNINDEXED_VECTORS = 2000  # A search reads this many from the catalog without indexing them.
_QUERIES_PER_SCAN = 256

# The cost model of `_is_exact_search_faster`, per vector.
_CATALOG_READ_NANOSECONDS = 6000
_EXACT_SCORE_NANOSECONDS = 12
_PQ_SCORE_NANOSECONDS = 3.5


class SegmentProblem(NamedTuple):
    """A difference between a stored segment and the catalog."""

    segment: SegmentRecord
    description: str
    has_valid_file: bool
    """If true, the file passes its checksum but has the wrong photos."""


class VectorIndex:
    """Cosine search over every photo that a model's encoder has embedded. It is thread-safe.

    Photos that currently have no file are included. The segments are a cache of the catalog: a
    search rebuilds them if they are out of date and the library lock is free.

    Args:
        store: The library.
        model_id: The model that owns the segments.
        encoder_id: The encoder whose stored embeddings are indexed.
        dimension: The dimension of the model's embeddings.
        adapt_vectors: Maps the encoder's embeddings to the model's, by applying its head.
        load_calibration_queries: Returns text embeddings to calibrate PQ segments on.
        device: The `--device` value for large batches of queries.
    """

    def __init__(
        self,
        store: Store,
        model_id: int,
        encoder_id: int,
        dimension: int,
        adapt_vectors: Callable[[Vectors], Vectors],
        load_calibration_queries: Callable[[], Vectors] | None = None,
        device: str = "cpu",
    ) -> None:
        self._store = store
        self._model_id = model_id
        self._device = device
        self._source = VectorSource(
            store, model_id, encoder_id, dimension, adapt_vectors, load_calibration_queries
        )
        self._lock = threading.Lock()
        # Both are replaced and never mutated, so a running search can keep using the old ones.
        self._loaded_segments: dict[SegmentRecord, LoadedSegment] = {}
        self._gaps: list[VectorIdRange] = []

    def search(self, queries: Vectors, k: int, allowed_ids: Ids | None = None) -> SearchResult:
        """Find the `k` photos with the highest cosine similarity to each query.

        The scores are exact. For PQ segments, the set of hits is approximate.

        Args:
            queries: L2-normalized, with shape `(query_count, dimension)`.
            k: The number of hits per query.
            allowed_ids: The photo ids to search, or None for all photos.

        Returns:
            `(query_count, k)` scores and photo ids. A short row is padded with the id -1.
        """
        queries = np.ascontiguousarray(queries, np.float32)
        if len(queries) == 0 or k == 0:
            return knn.create_empty_result(len(queries), k)
        loaded_segments, catalog_ranges = self._refresh_segments()

        flat_batches = []
        pq_segments = {}
        for record, loaded in loaded_segments.items():
            if isinstance(loaded, FlatSegment):
                flat_batches.append((loaded.photo_ids, loaded.vectors))
            else:
                pq_segments[record] = loaded
        pq_photo_count = sum(record.photo_count for record in pq_segments)
        if pq_segments and _is_exact_search_faster(len(queries), k, pq_photo_count, self._device):
            catalog_ranges = catalog_ranges + [record.id_range for record in pq_segments]
            pq_segments = {}

        batches: Iterable[tuple[Ids, Vectors]]
        batches = chain(flat_batches, *map(self._source.iter_range, catalog_ranges))
        allowed_mask = None
        if allowed_ids is not None:
            allowed_mask = _build_id_mask(allowed_ids)
            batches = _filter_batches(batches, allowed_mask)
        results = [knn.search_knn_batches(queries, batches, k, self._device)]
        if pq_segments:
            results.append(self._search_pq(list(pq_segments.values()), queries, k, allowed_mask))
        return knn.merge_results(results, len(queries), k)

    def load_segments(self) -> None:
        """Load the segments now, updating them as a search would, so the first search is fast."""
        self._refresh_segments()

    def update_segments(self) -> None:
        """Apply additions and deletions, and repair damage. The caller holds the library lock."""
        builder.update_segments(self._source)

    def find_problems(self) -> list[SegmentProblem]:
        """Compare every stored segment with the catalog, without changing either."""
        problems = []
        for segment in segments.list_segments(self._store, self._model_id):
            loaded = builder.load_segment(self._store, segment)
            if loaded is None:
                description = "a file is missing or damaged"
                problems.append(SegmentProblem(segment, description, has_valid_file=False))
                continue
            catalog_ids, _ = self._source.get_segment_photo_ids(segment.id_range)
            mismatch_count = len(np.setxor1d(catalog_ids, loaded.photo_ids))
            if mismatch_count > 0:
                description = f"it differs from the catalog in {mismatch_count:,} photo(s)"
                problems.append(SegmentProblem(segment, description, has_valid_file=True))
        return problems

    def schedule_repairs(self, problems: Iterable[SegmentProblem]) -> None:
        """Make the next update repair `problems`. It does nothing in a read-only library."""
        if self._store.is_read_only:
            return
        for problem in problems:
            if problem.has_valid_file:  # An update detects an invalid file by itself.
                segments.mark_segment_stale(self._store, problem.segment)

    def _refresh_segments(self) -> tuple[dict[SegmentRecord, LoadedSegment], list[VectorIdRange]]:
        """Return the segments to search and the gaps between them, updating them if needed."""
        with self._lock:
            is_up_to_date = self._reload_segments()
            if not is_up_to_date:
                # The library may be busy, read-only or full. Gaps are slower, but still correct.
                library_lock = self._store.acquire_lock("updating the vector index", wait=False)
                with suppress(NearshotError, OSError), library_lock:
                    self.update_segments()
                self._reload_segments()
            return self._loaded_segments, self._gaps

    def _reload_segments(self) -> bool:
        """Load the valid segments that the catalog lists. Return whether no update is needed."""
        records = segments.list_segments(self._store, self._model_id)
        loaded_segments = {}
        for record in records:
            if record.is_stale:
                continue
            loaded = self._loaded_segments.get(record) or builder.load_segment(self._store, record)
            if loaded is not None:
                loaded_segments[record] = loaded
        self._loaded_segments = loaded_segments
        self._gaps = segments.find_gaps(loaded_segments, photos.get_last_vector_id(self._store))
        unindexed_count = sum(gap.id_count for gap in self._gaps)
        return len(loaded_segments) == len(records) and unindexed_count <= _MAX_UNINDEXED_VECTORS

    def _search_pq(
        self, pq_segments: Sequence[PQSegment], queries: Vectors, k: int, allowed_mask: Mask | None
    ) -> SearchResult:
        """Select candidates by their PQ codes, and rerank them with the catalog's vectors."""
        from nearshot.vector_index.quantizer import select_rerank_candidates

        query_results = []
        for start in range(0, len(queries), _QUERIES_PER_SCAN):
            query_batch = queries[start : start + _QUERIES_PER_SCAN]
            candidates = select_rerank_candidates(pq_segments, query_batch, k, allowed_mask)
            for query, candidate_ids in zip(query_batch, candidates, strict=True):
                candidate_batches = self._source.iter_photos(candidate_ids)
                query_results.append(knn.search_knn_batches(query[None], candidate_batches, k))
        return knn.concatenate_results(query_results)


def delete_unused_segments(store: Store, active_model_ids: Collection[int]) -> None:
    """Delete the segments of inactive models, and any that may still contain forgotten photos.

    The caller holds the library lock.
    """
    segments.delete_unused_rows(store, active_model_ids)
    segments.delete_orphan_files(store)


def _is_exact_search_faster(query_count: int, k: int, photo_count: int, device: str) -> bool:
    """Return whether one pass over the catalog costs less than a PQ scan and rerank per query."""
    score_cost = 0 if knn.should_use_gpu(query_count, k, device) else _EXACT_SCORE_NANOSECONDS
    exact_cost = photo_count * (_CATALOG_READ_NANOSECONDS + query_count * score_cost)
    expected_candidate_count = 100 + 6 * k
    rerank_cost = expected_candidate_count * _CATALOG_READ_NANOSECONDS
    pq_cost = query_count * (photo_count * _PQ_SCORE_NANOSECONDS + rerank_cost)
    return exact_cost < pq_cost


def _build_id_mask(photo_ids: Ids) -> Mask:
    """Return a mask that is true at `photo_ids`. Its last element stands for all larger ids."""
    mask = np.zeros(np.max(photo_ids, initial=0) + 2, np.bool_)
    mask[photo_ids] = True
    return mask


def _filter_batches(
    batches: Iterable[tuple[Ids, Vectors]], allowed_mask: Mask
) -> Iterator[tuple[Ids, Vectors]]:
    for photo_ids, vectors in batches:
        is_allowed = allowed_mask.take(photo_ids, mode="clip")
        if is_allowed.all():  # Avoids a copy of the batch.
            yield photo_ids, vectors
        else:
            yield photo_ids[is_allowed], vectors[is_allowed]
