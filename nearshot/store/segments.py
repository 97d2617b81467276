"""Storage of vector index segments: immutable `.npy` files, each with a row in the catalog.

Vector ids only grow, so a segment covers a range of them, and the vectors after the last segment
are not yet indexed. A file is written before its row, so one transaction swaps segments atomically.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from sqlalchemy import Connection, Select, bindparam, delete, func, insert, select, update

from nearshot.arrays import Ids
from nearshot.store.database import Store
from nearshot.store.photos import parse_concatenated_ids
from nearshot.store.schema import models, segments, vectors

type SegmentArrays = Mapping[str, NDArray[Any]]
"""The named arrays in a segment file."""

_FORMAT_VERSION = 1  # It seeds the checksum, so a file of another format counts as corrupt.


class VectorIdRange(NamedTuple):
    """The vector ids in (after_id, last_id]."""

    after_id: int
    last_id: int

    @property
    def id_count(self) -> int:
        """The number of ids in the range, including those of deleted vectors."""
        return self.last_id - self.after_id


class SegmentRecord(NamedTuple):
    """One model's index of the vectors whose ids are in (after_id, last_id]."""

    after_id: int
    last_id: int
    photo_count: int
    checksum: str
    """The hash of the file's content, which is also the file's name."""
    is_stale: bool = False
    """Whether it may differ from the catalog, such as by containing deleted vectors."""

    @property
    def id_range(self) -> VectorIdRange:
        """The range of vector ids that the segment covers."""
        return VectorIdRange(self.after_id, self.last_id)


# Every search runs this query, so it is built only once.
_SELECT_MODEL_SEGMENTS = (
    select(segments)
    .where(segments.c.model_id == bindparam("model_id"))
    .order_by(segments.c.after_id)
)


def list_segments(store: Store, model_id: int) -> list[SegmentRecord]:
    """Return a model's segments in the order of their vector ids."""
    with store.open_connection() as connection:
        return [
            SegmentRecord(
                after_id=row.after_id,
                last_id=row.last_id,
                photo_count=row.photo_count,
                checksum=row.checksum,
                is_stale=row.is_stale,
            )
            for row in connection.execute(_SELECT_MODEL_SEGMENTS, {"model_id": model_id})
        ]


def find_gaps(
    sorted_segments: Collection[SegmentRecord], last_vector_id: int
) -> list[VectorIdRange]:
    """Return the ranges within (0, last_vector_id] that `sorted_segments` do not cover."""
    gaps = []
    covered_id = 0
    for segment in sorted_segments:
        if covered_id < segment.after_id:
            gaps.append(VectorIdRange(covered_id, segment.after_id))
        covered_id = segment.last_id
    if covered_id < last_vector_id:
        gaps.append(VectorIdRange(covered_id, last_vector_id))
    return gaps


def get_photo_ids_in_range(
    store: Store, encoder_id: int, after_id: int, last_id: int, max_count: int
) -> tuple[Ids, int]:
    """Look up an encoder's first `max_count` vectors with ids in (after_id, last_id].

    Returns:
        Their photo ids, and the end of the range that they cover. That is `last_id`, unless
        `max_count` was reached.
    """
    is_in_range = (vectors.c.id > after_id) & (vectors.c.id <= last_id)
    first_vectors = (
        select(vectors.c.id, vectors.c.photo_id)
        .where(vectors.c.encoder_id == encoder_id, is_in_range)
        .order_by(vectors.c.id)
        .limit(max_count)
        .subquery()
    )
    query = select(func.group_concat(first_vectors.c.photo_id), func.max(first_vectors.c.id))
    with store.open_connection() as connection:
        concatenated_ids, max_vector_id = connection.execute(query).one()
    photo_ids = parse_concatenated_ids(concatenated_ids)
    covered_id = max_vector_id if len(photo_ids) == max_count else last_id
    return photo_ids, covered_id


def save_segment(
    store: Store, model_id: int, id_range: VectorIdRange, photo_count: int, arrays: SegmentArrays
) -> SegmentRecord:
    """Save a segment, replacing those that overlap it. The caller holds the library lock.

    A provisional vector can be replaced without that lock. If one was since `arrays` were read,
    the segment is saved as stale.
    """
    segment = SegmentRecord(
        after_id=id_range.after_id,
        last_id=id_range.last_id,
        photo_count=photo_count,
        checksum=_write_segment_file(store, arrays),
    )
    overlaps = (segments.c.last_id > segment.after_id) & (segments.c.after_id < segment.last_id)
    insert_segment = insert(segments).values(
        model_id=model_id,
        after_id=segment.after_id,
        last_id=segment.last_id,
        photo_count=segment.photo_count,
        checksum=segment.checksum,
    )
    count_vectors = select(func.count()).where(
        vectors.c.encoder_id
        == select(models.c.encoder_id).filter_by(id=model_id).scalar_subquery(),
        vectors.c.id > segment.after_id,
        vectors.c.id <= segment.last_id,
    )
    with store.open_transaction() as connection:
        is_stale = connection.execute(count_vectors).scalar_one() < photo_count
        connection.execute(delete(segments).where(segments.c.model_id == model_id, overlaps))
        connection.execute(insert_segment.values(is_stale=is_stale))
    return segment._replace(is_stale=is_stale)


def map_segment_arrays(store: Store, segment: SegmentRecord) -> SegmentArrays | None:
    """Memory-map a segment's arrays, or return None if its file is missing or corrupt.

    Copy any array that is used later: reading the map of a truncated file kills the process.
    """
    path = _get_segment_path(store, segment.checksum)
    try:
        if _compute_checksum(path) != segment.checksum:
            return None
        record = np.load(path, mmap_mode="r")
    except OSError, ValueError:  # Mapping an empty file raises ValueError.
        return None
    return {name: np.asarray(record[name]) for name in record.dtype.names}


def mark_stale_for_photos(connection: Connection, photo_id_query: Select[int]) -> None:
    """Mark the segments that may contain these photos. Call it in the deleting transaction."""
    query = select(func.min(vectors.c.id), func.max(vectors.c.id))
    min_id, max_id = connection.execute(query.where(vectors.c.photo_id.in_(photo_id_query))).one()
    if min_id is not None:
        mark_range_stale(connection, min_id, max_id)


def mark_range_stale(connection: Connection, min_vector_id: int, max_vector_id: int) -> None:
    """Mark the segments that overlap an inclusive range of vector ids."""
    overlaps = (segments.c.last_id >= min_vector_id) & (segments.c.after_id < max_vector_id)
    connection.execute(update(segments).where(overlaps).values(is_stale=True))


def mark_segment_stale(store: Store, segment: SegmentRecord) -> None:
    """Make the next index update compare `segment` with the catalog."""
    with store.open_transaction() as connection:
        mark_range_stale(connection, segment.last_id, segment.last_id)


def delete_segment_row(store: Store, model_id: int, segment: SegmentRecord) -> None:
    """Delete a segment's row. Its file remains until `delete_orphan_files`."""
    with store.open_transaction() as connection:
        connection.execute(delete(segments).filter_by(model_id=model_id, after_id=segment.after_id))


def delete_unused_rows(store: Store, active_model_ids: Collection[int]) -> None:
    """Delete the rows of stale segments, and of all segments of inactive models."""
    is_unused = segments.c.model_id.not_in(active_model_ids) | segments.c.is_stale
    with store.open_transaction() as connection:
        connection.execute(delete(segments).where(is_unused))


def delete_orphan_files(store: Store) -> None:
    """Delete the segment files that have no row. The caller holds the library lock."""
    with store.open_connection() as connection:
        checksums = connection.scalars(select(segments.c.checksum)).all()
    referenced_paths = {_get_segment_path(store, checksum) for checksum in checksums}
    for path in set(store.cache_directory.glob("index/*.npy")) - referenced_paths:
        path.unlink()


def _write_segment_file(store: Store, arrays: SegmentArrays) -> str:
    """Write `arrays` as one structured record, and return the file's checksum.

    `write_atomically` does not fit, because the final name depends on the content. No fsync is
    needed either: a torn file fails its checksum and is rebuilt.
    """
    record_dtype = [(name, array.dtype, array.shape) for name, array in arrays.items()]
    record = np.array(tuple(arrays.values()), record_dtype)
    # The library lock protects this fixed name, and `delete_orphan_files` removes a leftover.
    temporary_path = _get_segment_path(store, "temporary")
    temporary_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        np.save(temporary_path, record)
        checksum = _compute_checksum(temporary_path)
        temporary_path.replace(_get_segment_path(store, checksum))
    finally:
        temporary_path.unlink(missing_ok=True)
    return checksum


def _compute_checksum(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(np.memmap(path, mode="r").data, _FORMAT_VERSION)


def _get_segment_path(store: Store, stem: str) -> Path:
    return store.cache_directory / "index" / f"{stem}.npy"
