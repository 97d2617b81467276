"""The queue of files to read and embed. It is stored in the catalog, so any run is resumable."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, bindparam, exists, func, select, true, tuple_, update

from nearshot.store.database import Store
from nearshot.store.schema import directories as directory_table
from nearshot.store.schema import files, path_under_any, photos, vectors

_FILES_PER_QUERY = 1000


class PendingFile(NamedTuple):
    """A file that is new, has changed, or must be retried."""

    id: int
    path: str
    mtime: float
    photo_id: int | None
    """The photo that the file contained when it was last read."""
    interrupted_decode_count: int = 0
    """Consecutive runs in which its decoder timed out or was killed."""


class FileReadResult(NamedTuple):
    """The outcome of reading a pending file: its photo, or the reason to skip it."""

    file_id: int
    photo_id: int | None
    modified_at: datetime
    """The file's modification time, which stands in for a missing capture time."""
    skip_reason: str | None = None
    is_retryable: bool = False
    """Whether the file stays pending."""
    interrupted_decode_count: int = 0


# Bound parameters of an UPDATE cannot have the name of a column, hence the prefix `new_`.
_SELECT_CAPTURE_TIME = select(photos.c.taken_at).where(photos.c.id == bindparam("new_photo_id"))
_UPDATE_FILE = (
    update(files)
    .where(files.c.id == bindparam("file_id"))
    .values(
        photo_id=bindparam("new_photo_id"),
        taken_at=func.coalesce(
            _SELECT_CAPTURE_TIME.scalar_subquery(),
            bindparam("modified_at", type_=files.c.taken_at.type),
        ),
        skip_reason=bindparam("new_skip_reason"),
        is_pending=bindparam("is_retryable"),
        interrupted_decode_count=bindparam("new_interrupted_decode_count"),
    )
)
_FILE_PATH = select(files.c.path).where(files.c.id == bindparam("file_id")).scalar_subquery()
_UPDATE_LAST_PATH = (
    update(photos)
    .where(photos.c.id == bindparam("new_photo_id"), photos.c.last_path != _FILE_PATH)
    .values(last_path=_FILE_PATH)
)


def count_pending_files(
    store: Store, directories: Sequence[str], retry_interrupted: bool = True
) -> int:
    """Return the number of files that `iter_pending_files` would yield."""
    query = select(func.count()).where(_build_pending_condition(directories, retry_interrupted))
    with store.open_connection() as connection:
        return connection.execute(query).scalar_one()


def count_unattempted_files(store: Store) -> int:
    """Return the number of pending files in the library, except those that failed to be read."""
    query = select(func.count()).where(files.c.is_pending == true(), files.c.skip_reason.is_(None))
    with store.open_connection() as connection:
        return connection.execute(query).scalar_one()


def iter_pending_files(
    store: Store, directories: Sequence[str], retry_interrupted: bool = True
) -> Iterator[PendingFile]:
    """Yield each pending online file under `directories` once, most recently modified first.

    It uses keyset pagination, so the caller may save results while it iterates.

    Args:
        store: The library.
        directories: Absolute paths. If it is empty, no file is yielded.
        retry_interrupted: Whether to include files whose last decode timed out or was killed.
    """
    first_query = (
        select(
            files.c.id,
            files.c.path,
            files.c.mtime,
            files.c.photo_id,
            files.c.interrupted_decode_count,
        )
        .where(_build_pending_condition(directories, retry_interrupted))
        .order_by(files.c.mtime.desc(), files.c.id.desc())
        .limit(_FILES_PER_QUERY)
    )
    query = first_query
    while True:
        with store.open_connection() as connection:
            rows = connection.execute(query).all()
        if not rows:
            return
        for row in rows:
            yield PendingFile(
                id=row.id,
                path=row.path,
                mtime=row.mtime,
                photo_id=row.photo_id,
                interrupted_decode_count=row.interrupted_decode_count,
            )
        query = first_query.where(tuple_(files.c.mtime, files.c.id) < (rows[-1].mtime, rows[-1].id))


def save_read_results(store: Store, results: Iterable[FileReadResult]) -> None:
    """Link each file to its photo and update the photo's `last_path`, in one transaction."""
    parameters = [
        {
            "file_id": result.file_id,
            "new_photo_id": result.photo_id,
            "modified_at": result.modified_at,
            "new_skip_reason": result.skip_reason,
            "is_retryable": result.is_retryable,
            "new_interrupted_decode_count": result.interrupted_decode_count,
        }
        for result in results
    ]
    with store.open_transaction() as connection:
        connection.execute(_UPDATE_FILE, parameters)
        connection.execute(_UPDATE_LAST_PATH, parameters)


def count_photos_without_vector(store: Store, encoder_id: int) -> int:
    """Return the number of photos that have a file but no vector from `encoder_id`."""
    query = select(func.count(files.c.photo_id.distinct())).where(_lacks_vector(encoder_id))
    with store.open_connection() as connection:
        return connection.execute(query).scalar_one()


def find_directories_missing_vectors(store: Store, encoder_id: int) -> set[str]:
    """Return the parent directories of the files whose photo has no vector from `encoder_id`."""
    query = select(directory_table.c.path).join(files).where(_lacks_vector(encoder_id)).distinct()
    with store.open_connection() as connection:
        return set(connection.scalars(query))


def queue_files_without_vector(store: Store, encoder_id: int) -> None:
    """Queue the files whose photo has no vector from `encoder_id`, except skipped files."""
    statement = update(files).where(_lacks_vector(encoder_id), files.c.skip_reason.is_(None))
    with store.open_transaction() as connection:
        connection.execute(statement.values(is_pending=True))


def _build_pending_condition(
    directories: Sequence[str], retry_interrupted: bool
) -> ColumnElement[bool]:
    is_online = exists().where(
        directory_table.c.id == files.c.directory_id, ~directory_table.c.is_offline
    )
    # `likely` makes the planner use the partial index of pending files, not the index of all paths.
    is_in_directories = func.likely(path_under_any(files.c.path, directories))
    condition = (files.c.is_pending == true()) & is_in_directories & is_online
    if not retry_interrupted:
        condition &= files.c.interrupted_decode_count == 0
    return condition


def _lacks_vector(encoder_id: int) -> ColumnElement[bool]:
    """Match the indexed files whose photo has no vector from `encoder_id`."""
    has_vector = exists().where(
        vectors.c.photo_id == files.c.photo_id, vectors.c.encoder_id == encoder_id
    )
    return files.c.photo_id.is_not(None) & ~has_vector
