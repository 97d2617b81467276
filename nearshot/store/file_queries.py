"""Read-only queries of indexed files and their photos, and the filter that restricts them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, SupportsInt

import numpy as np
from sqlalchemy import CTE, ColumnElement, Select, and_, exists, func, select, union_all

from nearshot.arrays import Ids
from nearshot.store.database import Store
from nearshot.store.photos import parse_concatenated_ids
from nearshot.store.schema import directories as directory_table
from nearshot.store.schema import files, in_ids, path_under_any, photos


@dataclass(frozen=True)
class FileFilter:
    """Conditions on indexed files. A photo matches if one of its files meets all of them.

    A file that has no photo, such as a new pending file, never matches.
    """

    directories: Sequence[str] = ()
    """Absolute paths, of which one must contain the file. Empty means any directory."""
    after: datetime | None = None
    """The inclusive lower bound of the capture time."""
    before: datetime | None = None
    """The exclusive upper bound of the capture time."""
    camera: str | None = None
    """A substring of the camera name, matched without regard to case."""


ALL_FILES = FileFilter()


class FileRecord(NamedTuple):
    """An indexed file, as of the last scan."""

    id: int
    photo_id: int
    path: str
    size: int
    mtime: float
    ctime: float
    taken_at: datetime
    """The photo's capture time, else the file's modification time."""
    raw_pair_key: int | None
    """Shared by a RAW file and the JPEG with the same name."""
    skip_reason: str | None
    """Why the file cannot be read now, although its photo was indexed earlier."""
    is_offline: bool


@dataclass(frozen=True, order=True)
class SkippedPath:
    """A file or directory that could not be read."""

    path: str
    reason: str


_COLUMNS_BY_FIELD: dict[str, Any] = {
    "id": files.c.id,
    "photo_id": files.c.photo_id,
    "path": files.c.path,
    "size": files.c.size,
    "mtime": files.c.mtime,
    "ctime": files.c.ctime,
    "taken_at": files.c.taken_at,
    "raw_pair_key": files.c.raw_pair_key,
    "skip_reason": files.c.skip_reason,
    "is_offline": directory_table.c.is_offline,
}
# A `FileRecord` of the columns puts them in field order, so a row converts without name lookups.
# Those would add half to the time of reading every file in the library.
_FILE_COLUMNS: tuple[Any, ...] = FileRecord(**_COLUMNS_BY_FIELD)
_SELECT_FILES = select(*_FILE_COLUMNS).join_from(files, directory_table)


def get_files_by_photo(
    store: Store, photo_ids: Iterable[SupportsInt], file_filter: FileFilter = ALL_FILES
) -> dict[int, list[FileRecord]]:
    """Return the matching files of each photo that has any: online files first, then by path."""
    query = _SELECT_FILES.where(in_ids(files.c.photo_id, photo_ids), _build_condition(file_filter))
    records = _fetch_files(store, query)
    files_by_photo = defaultdict(list)
    for file in sorted(records, key=lambda file: (file.is_offline, file.path)):
        files_by_photo[file.photo_id].append(file)
    return dict(files_by_photo)


def list_raw_pair_files(store: Store, raw_pair_keys: Iterable[int]) -> list[FileRecord]:
    """Return the indexed RAW files and JPEG siblings that have any of `raw_pair_keys`."""
    query = _SELECT_FILES.where(
        in_ids(files.c.raw_pair_key, raw_pair_keys),
        files.c.raw_pair_key.is_not(None),  # The condition of the partial index.
        _build_condition(ALL_FILES),
    )
    return _fetch_files(store, query)


def iter_file_batches(
    store: Store, file_filter: FileFilter = ALL_FILES, batch_size: int = 4096
) -> Iterator[list[FileRecord]]:
    """Yield the matching files in path order. No connection stays open between batches."""
    query = _SELECT_FILES.where(_build_condition(file_filter))
    query = query.order_by(files.c.path).limit(batch_size)
    batch = _fetch_files(store, query)
    while batch:
        yield batch
        batch = _fetch_files(store, query.where(files.c.path > batch[-1].path))


def get_photo_ids(store: Store, file_filter: FileFilter = ALL_FILES) -> Ids:
    """Return the distinct ids of the matching photos, in ascending order."""
    query = select(func.group_concat(files.c.photo_id)).where(_build_condition(file_filter))
    if file_filter.camera:  # This query needs all of a camera's photos, so it does use the index.
        query = query.where(photos.c.camera.in_(_select_matching_cameras(file_filter.camera)))
    with store.open_connection() as connection:
        return np.unique(parse_concatenated_ids(connection.scalar(query)))


def list_newest_photo_ids(store: Store, file_filter: FileFilter, file_count: int) -> list[int]:
    """Return the photo id of each of the `file_count` newest matching files. Ids may repeat."""
    query = select(files.c.photo_id).where(_build_condition(file_filter))
    with store.open_connection() as connection:
        return list(connection.scalars(query.order_by(files.c.taken_at.desc()).limit(file_count)))


def list_photos_with_multiple_files(store: Store, file_filter: FileFilter) -> list[int]:
    """Return the ids of the photos that have at least two matching files."""
    query = select(files.c.photo_id).where(_build_condition(file_filter))
    with store.open_connection() as connection:
        return list(connection.scalars(query.group_by(files.c.photo_id).having(func.count() > 1)))


def list_cameras(store: Store) -> list[str]:
    """Return the sorted camera names of the photos that have a file."""
    cameras = _build_distinct_cameras_cte()
    has_file = exists().where(photos.c.camera == cameras.c.camera, files.c.photo_id == photos.c.id)
    with store.open_connection() as connection:
        return sorted(connection.scalars(select(cameras).where(has_file)))


def has_files(store: Store, file_filter: FileFilter = ALL_FILES) -> bool:
    """Return whether any indexed file matches."""
    query = select(files.c.id).where(_build_condition(file_filter)).limit(1)
    with store.open_connection() as connection:
        return connection.scalar(query) is not None


def count_files(store: Store, file_filter: FileFilter = ALL_FILES) -> int:
    """Return the number of indexed files that match."""
    query = select(func.count()).select_from(files).where(_build_condition(file_filter))
    with store.open_connection() as connection:
        return connection.execute(query).scalar_one()


def count_photos(store: Store) -> int:
    """Return the number of photos that have a file."""
    with store.open_connection() as connection:
        return connection.execute(select(func.count(files.c.photo_id.distinct()))).scalar_one()


def list_damaged_paths(store: Store) -> list[str]:
    """Return the sorted paths of the files that could only be decoded in part."""
    query = select(files.c.path).join(photos).where(photos.c.is_damaged).order_by(files.c.path)
    with store.open_connection() as connection:
        return list(connection.scalars(query))


def list_skipped_paths(store: Store, directories: Sequence[str]) -> list[SkippedPath]:
    """Return the files and subdirectories of `directories` that could not be read, by path."""
    queries = [
        select(table.c.path, table.c.skip_reason).where(table.c.skip_reason.is_not(None))
        for table in (files, directory_table)
    ]
    skipped = union_all(*queries).subquery()
    query = select(skipped.c.path, skipped.c.skip_reason)
    with store.open_connection() as connection:
        rows = connection.execute(query.where(path_under_any(skipped.c.path, directories)))
        return sorted(SkippedPath(path=path, reason=reason) for path, reason in rows)


def _fetch_files(store: Store, query: Select[*tuple[Any, ...]]) -> list[FileRecord]:
    """Run a query that is derived from `_SELECT_FILES`."""
    with store.open_connection() as connection:
        return list(map(FileRecord._make, connection.execute(query)))


def _build_condition(file_filter: FileFilter) -> ColumnElement[bool]:
    """Translate `file_filter` to a WHERE clause for the `files` table."""
    conditions: list[ColumnElement[bool]] = [files.c.photo_id.is_not(None)]
    if file_filter.directories:
        conditions.append(path_under_any(files.c.path, file_filter.directories))
    if file_filter.after:
        conditions.append(files.c.taken_at >= file_filter.after)
    if file_filter.before:
        conditions.append(files.c.taken_at < file_filter.before)
    if file_filter.camera:
        conditions.append(files.c.photo_id == photos.c.id)
        # The concatenation stops the planner from using the camera index, so that a query for a
        # few photos or for the newest files does not visit every photo of the camera.
        unindexed_camera = photos.c.camera.concat("")
        conditions.append(unindexed_camera.in_(_select_matching_cameras(file_filter.camera)))
    return and_(*conditions)


def _select_matching_cameras(substring: str) -> Select[str]:
    """Select the camera names that contain `substring`, with one case folding per distinct name."""
    cameras = _build_distinct_cameras_cte()
    position = func.instr(func.fold_text(cameras.c.camera), func.fold_text(substring))
    return select(cameras.c.camera).where(position > 0)


def _build_distinct_cameras_cte() -> CTE:
    """Build a recursive CTE that yields each camera name once, then NULL.

    It is a loose index scan, with one seek per name. DISTINCT would read the whole index.
    """
    cameras = select(func.min(photos.alias().c.camera).label("camera")).cte(recursive=True)
    other_photos = photos.alias()
    next_camera = (
        select(func.min(other_photos.c.camera))
        .where(other_photos.c.camera > cameras.c.camera)
        .correlate(cameras)
        .scalar_subquery()
    )
    return cameras.union_all(select(next_camera).where(cameras.c.camera.is_not(None)))
