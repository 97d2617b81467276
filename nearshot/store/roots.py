"""The root directories that the user registered for indexing, and their exclusion patterns."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import delete, func, select
from sqlalchemy.dialects.sqlite import insert

from nearshot.store.database import Store
from nearshot.store.files import delete_directories_where
from nearshot.store.schema import directories, exclusions, files, path_under, root_directories


@dataclass(frozen=True)
class RootDirectory:
    """The status of a root directory, or of an offline drive or link inside one."""

    path: str
    files: int
    """The number of indexed files under `path`."""
    offline: bool
    exclude: list[str]
    """The exclusion patterns that were set for `path`."""


def list_roots(store: Store) -> list[str]:
    """Return the sorted paths of the root directories."""
    query = select(root_directories.c.path).order_by(root_directories.c.path)
    with store.open_connection() as connection:
        return list(connection.scalars(query))


def describe_roots(store: Store) -> list[RootDirectory]:
    """Return the status of each root directory and each outermost offline directory, by path."""
    patterns_by_directory = get_exclusions(store)
    offline_directories = get_offline_directories(store)
    paths = sorted({*list_roots(store), *select_outermost(offline_directories)})
    count_query = select(func.count()).where(files.c.photo_id.is_not(None))
    descriptions = []
    with store.open_connection() as connection:
        for path in paths:
            query = count_query.where(path_under(files.c.path, path))
            description = RootDirectory(
                path=path,
                files=connection.execute(query).scalar_one(),
                offline=path in offline_directories,
                exclude=patterns_by_directory.get(path, []),
            )
            descriptions.append(description)
    return descriptions


def add_root(store: Store, directory: str, replaced_roots: Iterable[str] = ()) -> None:
    """Register `directory` and unregister `replaced_roots`, in one transaction."""
    is_replaced = root_directories.c.path.in_(list(replaced_roots))
    with store.open_transaction(save_backup=True) as connection:
        connection.execute(delete(root_directories).where(is_replaced))
        connection.execute(insert(root_directories).values(path=directory).on_conflict_do_nothing())


def unregister_root(store: Store, directory: str) -> None:
    """Unregister `directory`. Its directory and file rows are retained."""
    with store.open_transaction(save_backup=True) as connection:
        connection.execute(delete(root_directories).where(root_directories.c.path == directory))


def delete_root(store: Store, directory: str) -> None:
    """Unregister `directory` and delete its directory and file rows.

    Its photos and exclusions are retained. `erasure.forget_directory` deletes those too.
    """
    with store.open_transaction(save_backup=True) as connection:
        delete_directories_where(connection, path_under(directories.c.path, directory))
        connection.execute(delete(root_directories).where(root_directories.c.path == directory))


def get_exclusions(store: Store) -> dict[str, list[str]]:
    """Return the exclusion patterns, by the directory that they were set for."""
    patterns_by_directory = defaultdict(list)
    with store.open_connection() as connection:
        for row in connection.execute(select(exclusions)):
            patterns_by_directory[row.directory].append(row.pattern)
    return dict(patterns_by_directory)


def add_exclusions(
    store: Store, directory: str, patterns: Iterable[str], *, clear_existing: bool = False
) -> None:
    """Add exclusion `patterns` for `directory`.

    With `clear_existing`, first delete the patterns of `directory` and of the directories below it.
    """
    with store.open_transaction(save_backup=True) as connection:
        if clear_existing:
            is_cleared = path_under(exclusions.c.directory, directory)
            connection.execute(delete(exclusions).where(is_cleared))
        for pattern in patterns:
            statement = insert(exclusions).values(directory=directory, pattern=pattern)
            connection.execute(statement.on_conflict_do_nothing())


def get_offline_directories(store: Store) -> set[str]:
    """Return the paths of all offline directories, including their subdirectories."""
    with store.open_connection() as connection:
        return set(connection.scalars(select(directories.c.path).where(directories.c.is_offline)))


def select_outermost(paths: set[str]) -> list[str]:
    """Return the directories in `paths` whose parent is not in `paths`, sorted."""
    outermost_paths = []
    for path in sorted(paths):
        parent = os.path.dirname(path)
        is_file_system_root = parent == path
        if is_file_system_root or parent not in paths:
            outermost_paths.append(path)
    return outermost_paths
