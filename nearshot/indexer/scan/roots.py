"""Resolution and registration of root directories, and the choice of where scans start."""

import os
from collections.abc import Iterable, Sequence

from nearshot.errors import UsageError
from nearshot.indexer.scan.exclusions import ScanRules
from nearshot.paths import AnyPath, get_cache_directory, is_within, make_absolute
from nearshot.store.database import Store
from nearshot.store.files import has_directory
from nearshot.store.roots import add_root, get_exclusions, list_roots


def load_scan_rules(store: Store) -> ScanRules:
    """Build the scan rules from the library's current exclusions and root directories."""
    internal_directories = [str(store.directory), str(get_cache_directory())]
    return ScanRules(get_exclusions(store), list_roots(store), internal_directories)


def resolve_directory(store: Store, path: AnyPath) -> str:
    """Return `path` as the catalog stores it: its real path, unless a scan reached it by a link.

    Raises:
        UsageError: If `path` is empty.
    """
    if not os.fspath(path):
        raise UsageError('The directory path is empty. For the current directory, pass ".".')
    absolute_path = make_absolute(path)
    if has_directory(store, absolute_path):
        return absolute_path
    return os.path.realpath(absolute_path)


def resolve_directories(store: Store, paths: Iterable[AnyPath]) -> list[str]:
    """Apply `resolve_directory` to each of `paths`, and return the distinct results, sorted.

    Raises:
        UsageError: If a path is a directory neither on disk nor in the catalog.
    """
    directories = sorted({resolve_directory(store, path) for path in paths})
    for directory in directories:
        if not os.path.isdir(directory) and not has_directory(store, directory):
            problem = "is a file" if os.path.exists(directory) else "does not exist"
            raise UsageError(f"{directory} {problem}. Pass a directory of photos.")
    return directories


def register_roots(store: Store, directories: Sequence[str]) -> None:
    """Register each of `directories` that no existing root directory's scan reaches.

    A new root directory replaces the existing ones that its own scan reaches.
    """
    rules = load_scan_rules(store)
    for directory in sorted(directories):
        if filter_reachable_directories(store, [directory]):
            continue
        replaced_roots = [root for root in list_roots(store) if rules.is_reachable(root, directory)]
        add_root(store, directory, replaced_roots)


def filter_reachable_directories(store: Store, directories: Iterable[str]) -> list[str]:
    """Return the items of `directories` that the scan of some root directory visits."""
    root_directories = list_roots(store)
    rules = load_scan_rules(store)
    return [
        directory
        for directory in directories
        if any(rules.is_reachable(directory, root) for root in root_directories)
    ]


def get_scan_roots(store: Store, directories: Iterable[str]) -> list[str]:
    """Return the sorted directories at which scans must start to visit `directories` once each.

    Nested root directories are included, because the scan of an ancestor does not enter them.
    """
    root_directories = list_roots(store)
    rules = load_scan_rules(store)
    candidates = {_find_existing_ancestor(directory, root_directories) for directory in directories}
    scan_roots = {
        root
        for root in root_directories
        if any(is_within(root, candidate) for candidate in candidates)
    }
    for candidate in candidates:
        if not any(
            other != candidate and rules.is_reachable(candidate, other) for other in candidates
        ):
            scan_roots.add(candidate)
    return sorted(scan_roots)


def _find_existing_ancestor(directory: str, root_directories: Sequence[str]) -> str:
    """Return `directory`, or its nearest ancestor that exists or is a root directory.

    Only a scan of the parent can distinguish a deleted directory from an offline drive.
    """
    while directory not in root_directories and not os.path.isdir(directory):
        directory = os.path.dirname(directory)
    return directory
