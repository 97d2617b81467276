"""Provisional vectors: a student's approximations, stored under the encoder id of its teacher."""

from collections.abc import Iterable, Sequence
from typing import SupportsInt

import numpy as np
from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, select, update

from nearshot.arrays import Ids
from nearshot.store.database import Store
from nearshot.store.file_queries import FileFilter, build_filter_condition
from nearshot.store.photos import (
    NewPhoto,
    build_photo_row,
    parse_concatenated_ids,
    serialize_vector,
)
from nearshot.store.schema import (
    directories,
    examined,
    files,
    in_ids,
    photos,
    provisional_vectors,
    vectors,
)
from nearshot.store.segments import mark_range_stale


def find_provisional_ids(
    store: Store, encoder_id: int, photo_ids: Iterable[SupportsInt]
) -> set[int]:
    """Return those of `photo_ids` whose vector from `encoder_id` is provisional."""
    query = select(provisional_vectors.c.photo_id).where(
        in_ids(provisional_vectors.c.photo_id, photo_ids),
        provisional_vectors.c.encoder_id == encoder_id,
    )
    with store.open_connection() as connection:
        return set(connection.scalars(query))


def list_provisional_ids(
    store: Store, file_filter: FileFilter | None = None, *, online_only: bool = False
) -> dict[int, Ids]:
    """Return the ascending ids of the photos with a provisional vector, by encoder id.

    Args:
        store: The catalog.
        file_filter: A photo needs a file that passes it. None includes photos without a file.
        online_only: Whether that file must also be outside the offline directories.
    """
    encoder_column = provisional_vectors.c.encoder_id
    query = select(encoder_column, func.group_concat(provisional_vectors.c.photo_id))
    if file_filter is not None:
        query = query.where(_build_file_condition(file_filter, online_only))
    with store.open_connection() as connection:
        rows = connection.execute(query.group_by(encoder_column)).all()
    return {encoder_id: np.sort(parse_concatenated_ids(ids)) for encoder_id, ids in rows}


def replace_provisional_vectors(store: Store, new_photos: Sequence[NewPhoto]) -> list[NewPhoto]:
    """Replace the provisional vectors of `new_photos`, and their metadata, in one transaction.

    A replacement gets a new vector id, so the vector index treats it as a deletion and an addition.

    Args:
        store: The catalog.
        new_photos: Each has exactly one vector.

    Returns:
        The photos that have no provisional vector. They are not stored.
    """
    if not new_photos:
        return []
    other_photos = []
    deleted_vector_ids = []
    with store.open_transaction() as connection:
        for photo in new_photos:
            deleted_vector_id = _replace_vector(connection, photo)
            if deleted_vector_id is None:
                other_photos.append(photo)
            else:
                deleted_vector_ids.append(deleted_vector_id)
        if deleted_vector_ids:
            mark_range_stale(connection, min(deleted_vector_ids), max(deleted_vector_ids))
    return other_photos


def skip_photo_files(store: Store, photo_id: int, skip_reason: str) -> None:
    """Unlink the files of an undecodable photo from it, and record `skip_reason` for each."""
    statement = update(files).where(files.c.photo_id == photo_id, ~files.c.is_pending)
    with store.open_transaction() as connection:
        connection.execute(statement.values(photo_id=None, skip_reason=skip_reason))


def _replace_vector(connection: Connection, photo: NewPhoto) -> int | None:
    """Return the id of the deleted provisional vector, or None if `photo` has none."""
    [(encoder_id, vector)] = photo.vectors_by_encoder.items()
    photo_id = connection.scalar(
        select(photos.c.id)
        .join(provisional_vectors, provisional_vectors.c.photo_id == photos.c.id)
        .where(photos.c.digest == photo.digest, provisional_vectors.c.encoder_id == encoder_id)
    )
    if photo_id is None:
        return None
    key = {"photo_id": photo_id, "encoder_id": encoder_id}
    # The deletion cascades to `provisional_vectors`.
    delete_vector = delete(vectors).filter_by(**key).returning(vectors.c.id)
    deleted_vector_id: int = connection.execute(delete_vector).scalar_one()
    connection.execute(insert(vectors), {**key, "vector": serialize_vector(vector)})
    connection.execute(delete(examined).filter_by(**key))  # Its nearest neighbors have changed.

    # The first stage decodes at a smaller scale, at which it may not detect damage.
    metadata_values = build_photo_row(photo)
    del metadata_values["last_path"]
    connection.execute(update(photos).where(photos.c.id == photo_id), metadata_values)
    return deleted_vector_id


def _build_file_condition(file_filter: FileFilter, online_only: bool) -> ColumnElement[bool]:
    """Match the provisional vectors whose photo has a file that passes `file_filter`."""
    has_file = exists().where(
        files.c.photo_id == provisional_vectors.c.photo_id, build_filter_condition(file_filter)
    )
    if online_only:
        return has_file.where(directories.c.id == files.c.directory_id, ~directories.c.is_offline)
    return has_file
