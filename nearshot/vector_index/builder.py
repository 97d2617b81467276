"""Build, merge and repair a model's index segments, so that they match the catalog.

As in an LSM tree, new vectors form a new segment, which absorbs the small segments before it. So
there are few segments, and each vector is rewritten only a few times. Each PQ segment is trained
on its own photos, so its quantizer stays valid when the library drifts to other subjects.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from nearshot.arrays import Ids, Vectors, iter_batches
from nearshot.progress import logger
from nearshot.store import photos, segments
from nearshot.store.database import Store
from nearshot.store.segments import SegmentArrays, SegmentRecord, VectorIdRange

if TYPE_CHECKING:
    from nearshot.vector_index.quantizer import PQSegment

# Photo counts, tuned with `python -m benchmarks scale`.
_MAX_FIRST_FLAT_SEGMENT_SIZE = 20_000  # Up to here, exact search is as fast and needs no FAISS.
_MAX_LATER_FLAT_SEGMENT_SIZE = 4000  # Lower, since its search time adds to that of the first.
_MAX_SEGMENT_SIZE = 250_000  # Bounds the memory of a build, and the cost of one corrupt file.
_MERGE_SIZE_RATIO = 4  # A segment merges into the next unless it is over this many times as large.


@dataclass(frozen=True, eq=False)
class FlatSegment:
    """A loaded segment of uncompressed vectors, which is searched exactly."""

    photo_ids: Ids
    vectors: Vectors

    @classmethod
    def from_arrays(cls, arrays: SegmentArrays) -> Self:
        """Copy a segment out of its stored arrays."""
        return cls(photo_ids=arrays["ids"].copy(), vectors=arrays["vectors"].copy())

    def to_arrays(self) -> SegmentArrays:
        """Return the arrays to store. Their names are part of the file format."""
        return {"ids": self.photo_ids, "vectors": self.vectors}

    def copy_without(self, photo_ids: Ids) -> Self:
        """Return a copy of the segment that lacks `photo_ids`."""
        is_retained = ~np.isin(self.photo_ids, photo_ids)
        return type(self)(self.photo_ids[is_retained], self.vectors[is_retained])


type LoadedSegment = FlatSegment | PQSegment


@dataclass(frozen=True, eq=False)
class VectorSource:
    """Reads one model's photo embeddings from the catalog."""

    store: Store
    model_id: int
    encoder_id: int
    dimension: int
    adapt_vectors: Callable[[Vectors], Vectors]
    """Maps the encoder's stored embeddings to the model's, by applying its head."""
    load_calibration_queries: Callable[[], Vectors] | None

    @cached_property
    def calibration_queries(self) -> Vectors:
        """Text embeddings to calibrate PQ segments on. They are loaded on first use."""
        if self.load_calibration_queries is None:
            return np.empty((0, self.dimension), np.float32)
        return self.load_calibration_queries()

    def iter_range(self, id_range: VectorIdRange) -> Iterator[tuple[Ids, Vectors]]:
        """Yield batches of photo ids and embeddings for a range of vector ids."""
        batches = photos.iter_vector_batches(
            self.store, self.encoder_id, id_range.after_id, id_range.last_id
        )
        for photo_ids, vectors in batches:
            yield photo_ids, self.adapt_vectors(vectors)

    def iter_photos(self, photo_ids: Ids) -> Iterator[tuple[Ids, Vectors]]:
        """Yield batches of ids and embeddings for those of `photo_ids` that have an embedding."""
        for requested_ids in iter_batches(photo_ids):
            ids, vectors = photos.load_vectors(self.store, self.encoder_id, requested_ids.tolist())
            if len(ids) > 0:
                yield ids, self.adapt_vectors(vectors)

    def get_segment_photo_ids(self, id_range: VectorIdRange) -> tuple[Ids, VectorIdRange]:
        """Return the first photos of `id_range` that fit in one segment, and their own range."""
        photo_ids, last_id = segments.get_photo_ids_in_range(
            self.store, self.encoder_id, id_range.after_id, id_range.last_id, _MAX_SEGMENT_SIZE
        )
        return photo_ids, VectorIdRange(id_range.after_id, last_id)


def load_segment(store: Store, segment: SegmentRecord) -> LoadedSegment | None:
    """Load a segment into memory, or return None if its file is missing or corrupt."""
    arrays = segments.map_segment_arrays(store, segment)
    if arrays is None:
        return None
    if "vectors" in arrays:
        return FlatSegment.from_arrays(arrays)
    from nearshot.vector_index.quantizer import PQSegment

    return PQSegment.from_arrays(arrays)


def update_segments(source: VectorSource) -> None:
    """Cover every vector with a valid segment. The caller holds the library lock.

    Each segment is committed separately, so the next call resumes an interrupted update.
    """
    store = source.store
    valid_segments = []
    for segment in segments.list_segments(store, source.model_id):
        repaired_segment = _repair_segment(source, segment)
        if repaired_segment is None:
            segments.delete_segment_row(store, source.model_id, segment)
        else:
            valid_segments.append(repaired_segment)

    gaps = segments.find_gaps(valid_segments, photos.get_last_vector_id(store))
    if sum(gap.id_count for gap in gaps) > _MAX_SEGMENT_SIZE:
        logger.info("Building the vector index. This happens once, and can take several minutes.")
    for gap in gaps:
        new_photo_ids, _ = source.get_segment_photo_ids(gap)
        after_id = _find_merge_start(valid_segments, gap.after_id, len(new_photo_ids))
        while after_id < gap.last_id:
            photo_ids, id_range = source.get_segment_photo_ids(VectorIdRange(after_id, gap.last_id))
            _save_segment(source, id_range, _build_segment(source, photo_ids, id_range))
            after_id = id_range.last_id
    segments.delete_orphan_files(store)


def _repair_segment(source: VectorSource, segment: SegmentRecord) -> SegmentRecord | None:
    """Rewrite a stale segment without its forgotten photos. Return None if it must be rebuilt."""
    if not segment.is_stale:
        is_intact = segments.map_segment_arrays(source.store, segment) is not None
        return segment if is_intact else None
    loaded = load_segment(source.store, segment)
    if loaded is None:
        return None
    catalog_ids, _ = source.get_segment_photo_ids(segment.id_range)
    # After it has lost most of its photos, its type and its quantizer may no longer be suitable.
    has_lost_most_photos = 2 * len(catalog_ids) < segment.photo_count
    if has_lost_most_photos or not np.isin(catalog_ids, loaded.photo_ids).all():
        return None
    forgotten_ids = np.setdiff1d(loaded.photo_ids, catalog_ids)
    return _save_segment(source, segment.id_range, loaded.copy_without(forgotten_ids))


def _find_merge_start(
    sorted_segments: Sequence[SegmentRecord], after_id: int, photo_count: int
) -> int:
    """Return the `after_id` of a new segment once it has absorbed the small segments before it."""
    for segment in reversed(sorted_segments):
        max_merged_count = min(_MERGE_SIZE_RATIO * photo_count, _MAX_SEGMENT_SIZE // 2)
        if segment.last_id == after_id and segment.photo_count <= max_merged_count:
            after_id = segment.after_id
            photo_count += segment.photo_count
    return after_id


def _build_segment(source: VectorSource, photo_ids: Ids, id_range: VectorIdRange) -> LoadedSegment:
    is_first = id_range.after_id == 0
    max_flat_size = _MAX_FIRST_FLAT_SEGMENT_SIZE if is_first else _MAX_LATER_FLAT_SEGMENT_SIZE
    if len(photo_ids) <= max_flat_size:
        return _concatenate_batches(source.iter_range(id_range), source.dimension)
    from nearshot.vector_index.quantizer import TRAINING_SAMPLE_SIZE, build_pq_segment

    sample_ids = np.random.default_rng(0).permutation(photo_ids)[:TRAINING_SAMPLE_SIZE]
    sample = _concatenate_batches(source.iter_photos(sample_ids), source.dimension).vectors
    return build_pq_segment(sample, source.iter_range(id_range), source.calibration_queries)


def _concatenate_batches(batches: Iterable[tuple[Ids, Vectors]], dimension: int) -> FlatSegment:
    id_batches: list[Ids] = [np.empty(0, np.int64)]
    vector_batches: list[Vectors] = [np.empty((0, dimension), np.float32)]
    for photo_ids, vectors in batches:
        id_batches.append(photo_ids)
        vector_batches.append(vectors)
    return FlatSegment(np.concatenate(id_batches), np.concatenate(vector_batches))


def _save_segment(
    source: VectorSource, id_range: VectorIdRange, loaded: LoadedSegment
) -> SegmentRecord:
    return segments.save_segment(
        source.store, source.model_id, id_range, len(loaded.photo_ids), loaded.to_arrays()
    )
