"""Link restored files to the photos that the catalog already has, without a scan."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, exists, select, update
from sqlalchemy.dialects.sqlite import insert

from nearshot.store.database import Store
from nearshot.store.files import upsert_directory
from nearshot.store.models import read_active_roles
from nearshot.store.photos import convert_timestamp
from nearshot.store.schema import files, models, photos, vectors


class RestoredFile(NamedTuple):
    """A file that was moved back to its path, with its verified digest."""

    path: str
    digest: bytes
    stat: os.stat_result


def add_restored_files(store: Store, restored_files: Iterable[RestoredFile]) -> int:
    """Insert or update the files' rows in one transaction.

    Returns:
        The number of files that stay pending for the next indexing run, because their photo is
        unknown or has no vector from an active encoder.
    """
    pending_count = 0
    with store.open_transaction() as connection:
        active_encoder_ids = _read_active_encoder_ids(connection)
        for file in restored_files:
            is_pending = _upsert_file(connection, file, active_encoder_ids)
            if is_pending:
                pending_count += 1
    return pending_count


def _read_active_encoder_ids(connection: Connection) -> set[int]:
    model_ids = list(read_active_roles(connection) or ())
    return set(connection.scalars(select(models.c.encoder_id).where(models.c.id.in_(model_ids))))


def _upsert_file(connection: Connection, file: RestoredFile, active_encoder_ids: set[int]) -> bool:
    """Return whether the file stays pending."""
    photo_query = select(photos.c.id, photos.c.taken_at).where(photos.c.digest == file.digest)
    photo_id, taken_at = connection.execute(photo_query).first() or (None, None)
    encoder_query = select(vectors.c.encoder_id).where(vectors.c.photo_id == photo_id)
    has_all_vectors = active_encoder_ids.issubset(connection.scalars(encoder_query).all())
    is_pending = photo_id is None or not has_all_vectors

    # Without a fingerprint, the next scan saves the directory's listing again.
    directory = os.path.dirname(file.path)
    directory_id = upsert_directory(connection, directory, fingerprint=None, is_offline=False)
    values = {
        "directory_id": directory_id,
        "size": file.stat.st_size,
        "mtime": file.stat.st_mtime,
        "ctime": file.stat.st_ctime,
        "is_pending": is_pending,
        "skip_reason": None,
        "photo_id": photo_id,
        "taken_at": taken_at or convert_timestamp(file.stat.st_mtime),
    }
    insert_file = insert(files).values(path=file.path, **values)
    connection.execute(insert_file.on_conflict_do_update(index_elements=["path"], set_=values))

    is_last_path_indexed = exists().where(files.c.path == photos.c.last_path)
    update_photo = update(photos).where(photos.c.id == photo_id, ~is_last_path_indexed)
    connection.execute(update_photo.values(last_path=file.path))
    return is_pending
