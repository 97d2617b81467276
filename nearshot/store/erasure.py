"""Find and delete what the library stores about a path, for `forget` and for exclusions."""

from collections.abc import Collection, Iterator

from sqlalchemy import delete, exists, func, select, update

from nearshot.store.database import Store
from nearshot.store.files import delete_directories_where
from nearshot.store.schema import (
    directories,
    example_sets,
    exclusions,
    files,
    in_ids,
    path_under,
    photos,
    root_directories,
)
from nearshot.store.segments import mark_stale_for_photos
from nearshot.store.thumbnails import delete_thumbnail, get_thumbnail_path

_DIGEST_BYTES = 32
_PHOTO_HAS_FILE = exists().where(files.c.photo_id == photos.c.id)


def has_rows_under(store: Store, directory: str) -> bool:
    """Return whether `forget` would delete any row for `directory`."""
    conditions = [
        path_under(root_directories.c.path, directory),
        path_under(directories.c.path, directory),
        path_under(exclusions.c.directory, directory),
        path_under(example_sets.c.name, directory),
        path_under(photos.c.last_path, directory) & ~_PHOTO_HAS_FILE,  # Last: it is a table scan.
    ]
    with store.open_connection() as connection:
        return any(connection.scalar(select(exists().where(condition))) for condition in conditions)


def forget_directory(store: Store, directory: str) -> tuple[int, list[bytes]]:
    """Delete the roots, exclusions, directories and files under `directory`, in one transaction.

    A photo that was there is deleted too, unless it has a file elsewhere.

    Returns:
        The number of deleted files that had a photo, and the digests of the deleted photos.
    """
    was_last_read_there = path_under(photos.c.last_path, directory)
    with store.open_transaction(save_backup=True) as connection:
        photo_ids = delete_directories_where(connection, path_under(directories.c.path, directory))

        is_orphan = (in_ids(photos.c.id, photo_ids) | was_last_read_there) & ~_PHOTO_HAS_FILE
        mark_stale_for_photos(connection, select(photos.c.id).where(is_orphan))
        digests = list(
            connection.scalars(delete(photos).where(is_orphan).returning(photos.c.digest))
        )

        # The remaining photos must not keep a path under `directory`.
        other_path = select(func.min(files.c.path)).where(files.c.photo_id == photos.c.id)
        connection.execute(
            update(photos).where(was_last_read_there).values(last_path=other_path.scalar_subquery())
        )
        connection.execute(
            delete(root_directories).where(path_under(root_directories.c.path, directory))
        )
        connection.execute(delete(exclusions).where(path_under(exclusions.c.directory, directory)))
    return len(photo_ids), digests


def delete_example_sets(store: Store, directory: str) -> None:
    """Delete the example sets that were read from `directory`, since their names are paths."""
    with store.open_transaction() as connection:
        connection.execute(delete(example_sets).where(path_under(example_sets.c.name, directory)))


def delete_orphan_thumbnails(store: Store) -> None:
    """Delete each thumbnail that has no photo, including those that an interrupted run left."""
    for first_byte in range(256):  # Thumbnails are sharded by the first byte of the digest.
        min_digest = bytes([first_byte]).ljust(_DIGEST_BYTES, b"\x00")
        max_digest = bytes([first_byte]).ljust(_DIGEST_BYTES, b"\xff")
        shard_directory = get_thumbnail_path(store, min_digest).parent
        if not shard_directory.is_dir():
            continue
        orphan_names = {path.name for path in shard_directory.iterdir()}
        query = select(photos.c.digest).where(photos.c.digest.between(min_digest, max_digest))
        with store.open_connection() as connection:
            for digest in connection.scalars(query):
                orphan_names.discard(get_thumbnail_path(store, digest).name)
        for name in orphan_names:
            (shard_directory / name).unlink(missing_ok=True)


def iter_files_under(store: Store, directory: str) -> Iterator[tuple[int, str]]:
    """Yield the id and path of each file under `directory`, including pending and skipped ones."""
    query = select(files.c.id, files.c.path).where(path_under(files.c.path, directory))
    with store.open_connection() as connection:
        yield from connection.execute(query)


def list_photos_without_file(store: Store, directory: str) -> list[tuple[bytes, str]]:
    """Return the digest and last path of each photo that has no file and was under `directory`."""
    query = select(photos.c.digest, photos.c.last_path).where(
        path_under(photos.c.last_path, directory), ~_PHOTO_HAS_FILE
    )
    with store.open_connection() as connection:
        return [(digest, path) for digest, path in connection.execute(query)]


def delete_excluded_files(
    store: Store, file_ids: Collection[int], directory_ids: Collection[int]
) -> list[int]:
    """Delete file and directory rows, and the thumbnails of the photos that have no other file.

    Returns:
        The photo id of each deleted file that had one.
    """
    is_excluded = in_ids(files.c.id, file_ids)
    with store.open_transaction() as connection:
        # `forget` finds a photo without a file by its `last_path`, so make that current.
        has_excluded_file = photos.c.id.in_(select(files.c.photo_id).where(is_excluded))
        has_other_file = _PHOTO_HAS_FILE.where(~is_excluded).correlate(photos)
        file_path = select(files.c.path).where(files.c.photo_id == photos.c.id).limit(1)
        update_orphans = (
            update(photos)
            .where(has_excluded_file, ~has_other_file)
            .values(last_path=file_path.scalar_subquery())
        )
        orphan_digests = connection.scalars(update_orphans.returning(photos.c.digest)).all()

        is_parent = directories.c.id.in_(select(files.c.directory_id).where(is_excluded))
        connection.execute(update(directories).where(is_parent).values(fingerprint=None))
        delete_files = delete(files).where(is_excluded).returning(files.c.photo_id)
        photo_ids = connection.scalars(delete_files).all()
        connection.execute(delete(directories).where(in_ids(directories.c.id, directory_ids)))
        # Before the commit: a thumbnail can be rendered again, but nothing would find a stale one.
        for digest in orphan_digests:
            delete_thumbnail(store, digest)
    return [photo_id for photo_id in photo_ids if photo_id is not None]
