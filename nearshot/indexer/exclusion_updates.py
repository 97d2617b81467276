"""Storage of new exclusion patterns, and removal of the files that they match from the catalog."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache

from nearshot.errors import UsageError
from nearshot.indexer.scan.exclusions import ScanRules, parse_exclusion, resolve_excluded_path
from nearshot.indexer.scan.roots import load_scan_rules
from nearshot.store import erasure, files, roots, thumbnails
from nearshot.store.database import Store

_MARKER_FILENAME = "exclusions-pending"  # Exists while matching files may remain in the catalog.


def apply_exclusions(
    store: Store, directories: Sequence[str], exclude: Sequence[str], clear_excludes: bool
) -> Counter[int]:
    """Store exclusions and delete the matching files' rows, before a scan can read those files.

    It also completes an earlier call that was interrupted. The caller holds the library lock.

    Args:
        store: The catalog.
        directories: The resolved directories that the exclusions apply to.
        exclude: The `--exclude` arguments, each a path or a gitignore pattern.
        clear_excludes: Whether to delete the earlier exclusions of `directories` first.

    Returns:
        By photo id, the number of its files that were removed from the catalog.

    Raises:
        UsageError: If an exclusion is invalid, or a directory is one of nearshot's own.
    """
    marker_path = store.directory / _MARKER_FILENAME
    if exclude:
        marker_path.touch()
    _save_exclusions(store, directories, exclude, clear_excludes)
    if not marker_path.exists():
        return Counter()
    photo_ids = _delete_excluded_files(store, directories)
    marker_path.unlink()
    return Counter(photo_ids)


def _save_exclusions(
    store: Store, directories: Sequence[str], exclude: Sequence[str], clear_excludes: bool
) -> None:
    for argument in exclude:
        _validate_excluded_path(directories, argument)
    patterns_by_directory = {}
    for directory in directories:
        patterns = [parse_exclusion(directory, argument) for argument in exclude]
        patterns_by_directory[directory] = patterns

    rules = load_scan_rules(store)
    for directory, patterns in patterns_by_directory.items():
        if rules.is_internal(directory):
            raise UsageError(
                f"{directory} is nearshot's own directory. Pass a directory of photos."
            )
        if patterns or clear_excludes:
            roots.add_exclusions(store, directory, patterns, clear_existing=clear_excludes)
            _unregister_excluded_roots(store, ScanRules({directory: patterns}), directories)


def _validate_excluded_path(directories: Sequence[str], argument: str) -> None:
    """Reject an absolute path outside `directories`, since as a pattern it would match nothing."""
    path = os.path.expanduser(argument)
    if not os.path.isabs(path) or not os.path.lexists(path):
        return
    for directory in directories:
        is_anchored_pattern = os.path.lexists(directory + path)
        if is_anchored_pattern or resolve_excluded_path(directory, argument):
            return
    raise UsageError(f"Cannot exclude {path}: it is outside the directories to index.")


def _unregister_excluded_roots(
    store: Store, new_rules: ScanRules, requested_directories: Sequence[str]
) -> None:
    """Let a new exclusion override the earlier registration of a root directory that it matches."""
    for root in roots.list_roots(store):
        if root not in requested_directories and new_rules.is_excluded(root + os.sep):
            roots.unregister_root(store, root)


def _delete_excluded_files(store: Store, requested_directories: Sequence[str]) -> list[int]:
    """Delete the rows and thumbnails that any stored pattern matches. Returns the files' photo ids.

    Root directories and `requested_directories` are exempt from their ancestors' patterns.
    """
    exempt_directories = {*roots.list_roots(store), *requested_directories}
    patterns_by_directory = roots.get_exclusions(store)
    rules = ScanRules(patterns_by_directory, sorted(exempt_directories))

    @cache
    def is_excluded_directory(directory: str) -> bool:
        parent = os.path.dirname(directory)
        if directory in exempt_directories or parent == directory:
            return False
        return is_excluded_directory(parent) or rules.is_excluded(directory + os.sep)

    def is_excluded_file(path: str) -> bool:
        return is_excluded_directory(os.path.dirname(path)) or rules.is_excluded(path)

    file_ids, directory_ids = set(), set()
    for directory in patterns_by_directory:
        for path, record in files.get_directories_under(store, directory).items():
            if is_excluded_directory(path):
                directory_ids.add(record.id)
        for file_id, path in erasure.iter_files_under(store, directory):
            if is_excluded_file(path):
                file_ids.add(file_id)
        # These photos' files were deleted or edited earlier, but their thumbnails remain.
        for digest, last_path in erasure.list_photos_without_file(store, directory):
            if is_excluded_file(last_path):
                thumbnails.delete_thumbnail(store, digest)
    if file_ids:  # An interrupted run may have written thumbnails that no row links to these files.
        erasure.delete_orphan_thumbnails(store)
    return erasure.delete_excluded_files(store, file_ids, directory_ids)
