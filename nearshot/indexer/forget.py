"""`nearshot forget`: erase a directory's photos and paths from every file of the library.

A marker file makes this resumable. It holds the directory's NUL-terminated path while a step still
needs it, is empty while only the VACUUM remains, and is deleted last.
"""

import os
from pathlib import Path

from nearshot.atomic_writes import write_atomically
from nearshot.errors import NearshotError, UsageError
from nearshot.indexer.index_updates import update_indexes
from nearshot.indexer.scan.exclusions import format_directory_pattern
from nearshot.indexer.scan.roots import load_scan_rules, resolve_directory
from nearshot.paths import AnyPath, is_within, make_absolute
from nearshot.progress import logger
from nearshot.registry.context import LibraryContext
from nearshot.store import erasure, files, photos, removal_log, reports, roots, training_sets
from nearshot.store.database import Store

_MARKER_FILENAME = "forget-pending"


def forget_directory(context: LibraryContext, path: AnyPath) -> int:
    """Erase the directory `path` from the library, and return the number of files that it had.

    The directory itself is not modified.

    Raises:
        UsageError: If the library has no data from the directory.
    """
    store = context.store
    directory = resolve_directory(store, path)
    with store.acquire_lock("forgetting a directory"):
        complete_interrupted_forget(context)
        # The catalog no longer lists an excluded link, but its photos' paths still go through it.
        unresolved_path = make_absolute(path)
        if directory != unresolved_path and erasure.has_rows_under(store, unresolved_path):
            directory = unresolved_path
        if not _may_have_data_from(store, directory):
            raise UsageError(f"The library has nothing from {directory}. See `nearshot status`.")
        _write_marker(store, directory)
        file_count = _delete_catalog_rows(store, directory)
        _delete_derived_data(context, directory)
        _vacuum_and_delete_marker(store)
        return file_count


def complete_interrupted_forget(context: LibraryContext) -> None:
    """Complete an interrupted `forget_directory`, if any. The caller holds the library lock."""
    store = context.store
    marker_path = _get_marker_path(store)
    if not marker_path.exists():
        return
    logger.info("Completing an interrupted `nearshot forget`.")
    marker_content = marker_path.read_bytes()
    # A path without its terminator may be truncated, in which case nothing was deleted yet.
    if marker_content.endswith(b"\0"):
        directory = os.fsdecode(marker_content.removesuffix(b"\0"))
        _delete_catalog_rows(store, directory)
        _delete_derived_data(context, directory)
    try:
        _vacuum_and_delete_marker(store)
    except NearshotError as error:  # Lack of disk space for the VACUUM must not block indexing.
        logger.warning(f"Forgotten rows are still readable in the catalog's free pages. {error}")


def _may_have_data_from(store: Store, directory: str) -> bool:
    # An excluded directory has no rows, but its deleted rows are readable in the free pages.
    is_below_root = any(is_within(directory, root) for root in roots.list_roots(store))
    if (is_below_root and os.path.isdir(directory)) or erasure.has_rows_under(store, directory):
        return True
    return any(
        is_within(entry.path, directory) or is_within(entry.keeper_path or "", directory)
        for entry in removal_log.read_entries(store)
    )


def _delete_catalog_rows(store: Store, directory: str) -> int:
    """Delete the files below `directory` and the photos with no other. Returns the file count."""
    rules = load_scan_rules(store)
    if files.has_directory(store, directory) or os.path.isdir(directory):
        # Without an exclusion, the next scan of an enclosing root would index it again.
        for root in roots.list_roots(store):
            if root != directory and rules.is_reachable(directory, root):
                roots.add_exclusions(store, root, [format_directory_pattern(root, directory)])
    file_count, digests = erasure.forget_directory(store, directory)
    return file_count or len(digests)  # An excluded directory has photos, but no file rows.


def _delete_derived_data(context: LibraryContext, directory: str) -> None:
    """Erase `directory` from the caches, removal log, example sets and training reports."""
    store = context.store
    erasure.delete_orphan_thumbnails(store)
    unrestored_count = removal_log.redact_directory(store, directory)
    if unrestored_count:
        logger.warning(
            f"`nearshot restore` can no longer restore {unrestored_count:,} removed file(s) of "
            "this directory. They were not deleted from the trash or the --move-to directory."
        )
    erasure.delete_example_sets(store, directory)
    training_sets.delete_empty_sets(store)
    for report_path in reports.list_reports(store.models_directory):
        retained_photos = photos.get_photos_by_id(store, reports.read_photo_ids(report_path))
        reports.redact_report(report_path, retained_photos, directory)
    update_indexes(context)
    _get_marker_path(store).write_bytes(b"")


def _vacuum_and_delete_marker(store: Store) -> None:
    store.vacuum()
    _get_marker_path(store).unlink()


def _write_marker(store: Store, directory: str) -> None:
    with write_atomically(_get_marker_path(store)) as marker_file:
        marker_file.write(os.fsencode(directory) + b"\0")


def _get_marker_path(store: Store) -> Path:
    return store.directory / _MARKER_FILENAME
