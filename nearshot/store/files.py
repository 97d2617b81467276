"""Record the results of a scan in the `directories` and `files` tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, exists, select, update
from sqlalchemy.dialects.sqlite import insert

from nearshot.store.database import Store
from nearshot.store.schema import directories, files, in_ids, path_under


class FileEntry(NamedTuple):
    """One entry of a directory listing."""

    path: str
    size: int = 0
    mtime: float = 0
    ctime: float = 0
    skip_reason: str | None = None
    """Why the file must not or cannot be read."""
    is_non_file: bool = False
    """A pipe, a dangling link or a link loop. The path loses any photo that it had before."""
    raw_pair_key: int | None = None
    """Shared by a RAW file and the JPEG with the same name."""


@dataclass(frozen=True)
class DirectoryListing:
    """The files that a scan found directly in one directory."""

    path: str
    fingerprint: bytes
    """A hash of `entries`, by which the next scan detects that nothing has changed."""
    is_mount_point: bool
    entries: Sequence[FileEntry]


class DirectoryRecord(NamedTuple):
    """A directory as of the last scan."""

    id: int
    fingerprint: bytes | None
    """The hash of its listing, or None if the next scan must save the listing again."""
    is_mount_point: bool
    is_offline: bool


type _FileRow = Row[*tuple[Any, ...]]

# These run once per directory, so they are built only once.
_SELECT_DIRECTORY_FILES = select(files).where(files.c.directory_id == bindparam("directory_id"))
_REPLACE_FILE = insert(files).prefix_with("OR REPLACE")


def get_directories_under(store: Store, directory: str) -> dict[str, DirectoryRecord]:
    """Return the records of `directory` and of all directories below it, by path."""
    query = select(directories).where(path_under(directories.c.path, directory))
    with store.open_connection() as connection:
        return {
            row.path: DirectoryRecord(
                id=row.id,
                fingerprint=row.fingerprint,
                is_mount_point=row.is_mount_point,
                is_offline=row.is_offline,
            )
            for row in connection.execute(query)
        }


def has_directory(store: Store, path: str) -> bool:
    """Return whether a scan has recorded the directory at `path`."""
    query = select(directories.c.id).where(directories.c.path == path)
    with store.open_connection() as connection:
        return connection.scalar(query) is not None


def has_photos_under(store: Store, directory: str) -> bool:
    """Return whether any file under `directory` has been indexed."""
    has_photo = exists().where(path_under(files.c.path, directory), files.c.photo_id.is_not(None))
    with store.open_connection() as connection:
        return bool(connection.scalar(select(has_photo)))


def save_listings(store: Store, listings: Iterable[DirectoryListing]) -> list[int]:
    """Make the catalog match `listings`, in one transaction.

    New and changed files become pending. A changed file keeps its photo until it is read again.

    Returns:
        The photo id of each indexed file that no longer exists.
    """
    missing_photo_ids = []
    with store.open_transaction() as connection:
        for listing in listings:
            missing_photo_ids += _save_listing(connection, listing)
    return missing_photo_ids


def mark_directory_unreadable(store: Store, path: str, reason: str) -> None:
    """Record why a directory cannot be listed. The rows under it are retained."""
    with store.open_transaction() as connection:
        upsert_directory(connection, path, fingerprint=None, skip_reason=reason)


def mark_directory_offline(store: Store, directory: str) -> None:
    """Mark `directory` and all directories below it as offline. Their files are retained."""
    statement = update(directories).where(path_under(directories.c.path, directory))
    with store.open_transaction() as connection:
        connection.execute(statement.values(is_offline=True))


def delete_directories(store: Store, directory_ids: Iterable[int]) -> list[int]:
    """Delete directory rows and their files. Return the photo id of each indexed file."""
    with store.open_transaction() as connection:
        return delete_directories_where(connection, in_ids(directories.c.id, directory_ids))


def delete_files(store: Store, paths: Iterable[str]) -> None:
    """Delete the rows of files that no longer exist, without waiting for the next scan."""
    with store.open_transaction() as connection:
        for path in paths:
            delete_file = delete(files).where(files.c.path == path)
            directory_id = connection.scalar(delete_file.returning(files.c.directory_id))
            update_parent = update(directories).where(directories.c.id == directory_id)
            connection.execute(update_parent.values(fingerprint=None))


def upsert_directory(connection: Connection, path: str, **column_values: object) -> int:
    """Insert or update the directory at `path` in the caller's transaction, and return its id."""
    statement = insert(directories).values(path=path, **column_values)
    upsert = statement.on_conflict_do_update(index_elements=["path"], set_=column_values)
    return int(connection.execute(upsert.returning(directories.c.id)).scalar_one())


def delete_directories_where(connection: Connection, condition: ColumnElement[bool]) -> list[int]:
    """Delete the matching directory rows and their files in the caller's transaction.

    Returns:
        The photo id of each deleted file that had one.
    """
    is_in_directory = files.c.directory_id.in_(select(directories.c.id).where(condition))
    statement = delete(files).where(is_in_directory).returning(files.c.photo_id)
    photo_ids = connection.scalars(statement).all()
    connection.execute(delete(directories).where(condition))
    return [photo_id for photo_id in photo_ids if photo_id is not None]


def _save_listing(connection: Connection, listing: DirectoryListing) -> list[int]:
    """Return the photo id of each indexed file that the directory no longer contains."""
    directory_id = upsert_directory(
        connection,
        listing.path,
        fingerprint=listing.fingerprint,
        is_mount_point=listing.is_mount_point,
        is_offline=False,
        skip_reason=None,
    )
    stored_rows = connection.execute(_SELECT_DIRECTORY_FILES, {"directory_id": directory_id})
    unlisted_rows = {row.path: row for row in stored_rows}
    new_rows = []
    missing_photo_ids = []
    for entry in listing.entries:
        stored_row = unlisted_rows.pop(entry.path, None)
        if stored_row is not None:
            if entry.is_non_file:
                missing_photo_ids.append(stored_row.photo_id)
            has_same_pair_key = stored_row.raw_pair_key == entry.raw_pair_key
            if has_same_pair_key and _is_content_unchanged(entry, stored_row):
                continue
        new_rows.append(_build_file_row(directory_id, entry, stored_row))
    if new_rows:
        connection.execute(_REPLACE_FILE, new_rows)
    if unlisted_rows:
        unlisted_ids = [row.id for row in unlisted_rows.values()]
        connection.execute(delete(files).where(in_ids(files.c.id, unlisted_ids)))
        missing_photo_ids += [row.photo_id for row in unlisted_rows.values()]
    return [photo_id for photo_id in missing_photo_ids if photo_id is not None]


def _is_content_unchanged(entry: FileEntry, stored_row: _FileRow) -> bool:
    if entry.skip_reason:
        return False
    stored_signature = (stored_row.size, stored_row.mtime, stored_row.ctime)
    return stored_signature == (entry.size, entry.mtime, entry.ctime)


def _build_file_row(
    directory_id: int, entry: FileEntry, stored_row: _FileRow | None
) -> dict[str, object]:
    """Return the row for `entry`, with the values of `stored_row` that are still valid."""
    row: dict[str, object] = {
        "id": None,
        "directory_id": directory_id,
        "path": entry.path,
        "size": entry.size,
        "mtime": entry.mtime,
        "ctime": entry.ctime,
        "raw_pair_key": entry.raw_pair_key,
        "is_pending": entry.skip_reason is None,
        "skip_reason": entry.skip_reason,
        "interrupted_decode_count": 0,
        "photo_id": None,
        "taken_at": None,
    }
    if stored_row is None:
        return row
    row["id"] = stored_row.id
    if not entry.is_non_file:
        row["photo_id"] = stored_row.photo_id
        row["taken_at"] = stored_row.taken_at
    if _is_content_unchanged(entry, stored_row):  # Only its RAW pair key has changed.
        row["is_pending"] = stored_row.is_pending
        row["skip_reason"] = stored_row.skip_reason
        row["interrupted_decode_count"] = stored_row.interrupted_decode_count
    return row
