"""Reads of all paths or all embeddings, without a Python object per row.

Each query concatenates a batch's values into one result row. SQLite then runs the whole query
without the GIL, so several threads can read at once.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from sqlalchemy import (
    ColumnElement,
    LargeBinary,
    Select,
    and_,
    bindparam,
    cast,
    exists,
    func,
    select,
)

from nearshot.arrays import Ids, Mask, Vectors, l2_normalize
from nearshot.store.database import Store
from nearshot.store.file_queries import FileFilter, build_filter_condition
from nearshot.store.photos import parse_concatenated_ids
from nearshot.store.schema import files, vectors

FILES_PER_BATCH = 1024

_PATH_SEPARATOR = "\0"  # No path contains it.


@dataclass(frozen=True)
class FileBatch:
    """The paths of consecutive files, and the photo id of each."""

    paths: list[str]
    photo_ids: Ids


def iter_embedded_files(
    store: Store, encoder_id: int, file_filter: FileFilter
) -> Iterator[FileBatch]:
    """Yield the matching files whose photo has a vector from `encoder_id`, in path order.

    No batch is empty, and no connection stays open between batches.
    """
    has_vector = exists().where(
        vectors.c.photo_id == files.c.photo_id, vectors.c.encoder_id == encoder_id
    )
    is_unread = files.c.path > bindparam("last_path")
    # SQLite seeks to the first lower bound, so `is_unread` must precede those of `file_filter`.
    page = (
        select(files.c.path, files.c.photo_id)
        .where(is_unread, build_filter_condition(file_filter), has_vector)
        .order_by(files.c.path)
        .limit(FILES_PER_BATCH)
        .subquery()
    )
    # SQLite does not flatten a subquery that has a LIMIT, so its rows are concatenated in order.
    query = select(
        _concatenate_blobs(page.c.path, _PATH_SEPARATOR),
        func.group_concat(page.c.photo_id),
    )
    last_path = ""
    while True:
        with store.open_connection() as connection:
            path_bytes, id_text = connection.execute(query, {"last_path": last_path}).one()
        if path_bytes is None:
            return
        paths = os.fsdecode(path_bytes).split(_PATH_SEPARATOR)
        last_path = paths[-1]
        yield FileBatch(paths, parse_concatenated_ids(id_text))


def load_vector_batch(store: Store, encoder_id: int, photo_ids: Ids) -> tuple[Mask, Vectors]:
    """Load the same values as `photos.load_vectors`, in a fraction of its time for large batches.

    Returns:
        Which of `photo_ids` have a vector from `encoder_id`, and the `(n, dimension)` embeddings
        of those, in order. If `n` is 0, the dimension is 0 too.
    """
    parameters = {"photo_ids": json.dumps(photo_ids.tolist()), "encoder_id": encoder_id}
    with store.open_connection() as connection:
        id_text, vector_bytes = connection.execute(_build_vector_query(), parameters).one()
    stored_ids = parse_concatenated_ids(id_text)
    has_vector = np.isin(photo_ids, stored_ids)
    if vector_bytes is None:
        return has_vector, np.empty((0, 0), np.float32)
    stored_vectors = np.frombuffer(vector_bytes, np.float16).reshape(len(stored_ids), -1)
    # OpenCV converts float16 with SIMD instructions, about 8 times as fast as NumPy's `astype`.
    return has_vector, l2_normalize(cv2.multiply(stored_vectors, 1.0, dtype=cv2.CV_32F))


@cache
def _build_vector_query() -> Select[str, bytes]:
    requested = func.json_each(bindparam("photo_ids")).table_valued("value")
    is_match = and_(
        vectors.c.photo_id == requested.c.value, vectors.c.encoder_id == bindparam("encoder_id")
    )
    # SQLite never reorders an outer join, so the vectors are concatenated in the requested order.
    return select(
        func.group_concat(vectors.c.photo_id), _concatenate_blobs(vectors.c.vector, "")
    ).select_from(requested.outerjoin(vectors, is_match))


def _concatenate_blobs[Value](column: ColumnElement[Value], separator: str) -> ColumnElement[bytes]:
    """`group_concat` returns its bytes as text, which the cast keeps Python from decoding."""
    return cast(func.group_concat(column, separator), LargeBinary)
