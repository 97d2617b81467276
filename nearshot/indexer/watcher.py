"""`nearshot index --watch`: refresh directories on file system events, and periodically."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import watchfiles
from watchfiles._rust_notify import WatchfilesRustInternalError

from nearshot.errors import UsageError
from nearshot.indexer.index_updates import update_indexes
from nearshot.indexer.runner import IndexReport, refresh_directories
from nearshot.indexer.scan.roots import filter_reachable_directories, load_scan_rules
from nearshot.progress import logger
from nearshot.registry.context import LibraryContext
from nearshot.store import file_queries, files
from nearshot.store.database import Store

FULL_REFRESH_INTERVAL_SECONDS = 300  # Network drives and remounted drives send no events.
_DEBOUNCE_MILLISECONDS = 200
_EVENT_TIMEOUT_MILLISECONDS = 500
_INOTIFY_REMEDY = (
    " If a limit was reached, raise fs.inotify.max_user_watches or fs.inotify.max_user_instances."
)


def watch_directories(context: LibraryContext, directories: Sequence[str]) -> Iterator[IndexReport]:
    """Keep `directories` indexed indefinitely. The library lock is released between refreshes.

    Yields:
        The report of each refresh that changed the catalog or skipped a new file.

    Raises:
        UsageError: If `directories` is empty, or one of them is not indexed.
    """
    store = context.store
    if not directories or filter_reachable_directories(store, directories) != list(directories):
        raise UsageError("Only indexed directories can be watched. Run `nearshot index` first.")
    reported_skips = set(file_queries.list_skipped_paths(store, directories))
    for changed_directories in iter_changed_directories(store, directories):
        with store.acquire_lock("indexing"):
            # Another process may have excluded or forgotten some of them.
            reachable_directories = filter_reachable_directories(store, changed_directories)
            report = refresh_directories(context, reachable_directories, retry_interrupted=False)
            update_indexes(context)
        if report.has_changes or not reported_skips.issuperset(report.skipped):
            reported_skips.update(report.skipped)
            yield report


def iter_changed_directories(store: Store, directories: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yield the directories to refresh: all at the start and periodically, else those with events.

    If the operating system cannot watch them, it warns and falls back to the periodic refresh.
    """
    while True:
        deadline = time.monotonic() + FULL_REFRESH_INTERVAL_SECONDS
        try:
            try:
                yield from _watch_until(store, directories, deadline, recursive=True)
            except (PermissionError, FileNotFoundError, UnicodeError):
                # A recursive inotify watch stops at the first unreadable directory. The option
                # `ignore_permission_denied` would only hide that, and the watch limit with it.
                yield from _watch_until(store, directories, deadline, recursive=False)
        except OSError as error:
            remedy = _INOTIFY_REMEDY if sys.platform == "linux" else ""
            logger.warning(
                f"Cannot watch for changes ({error}). Rescanning every "
                f"{FULL_REFRESH_INTERVAL_SECONDS} seconds instead.{remedy}"
            )
            yield directories
            time.sleep(max(0, deadline - time.monotonic()))


def _watch_until(
    store: Store, directories: Sequence[str], deadline: float, *, recursive: bool
) -> Iterator[Sequence[str]]:
    """Yield all `directories`, then those with events, until `deadline` or the watch is outdated.

    Raises:
        OSError: If the watch cannot be started.
    """
    initial_inodes = _get_inodes(directories)
    if recursive:
        watched_directories = set(initial_inodes)
    else:
        watched_directories = _list_watchable_directories(store, directories)
    event_batches = watchfiles.watch(
        *watched_directories,
        watch_filter=None,
        step=_DEBOUNCE_MILLISECONDS,
        rust_timeout=_EVENT_TIMEOUT_MILLISECONDS,
        yield_on_timeout=True,
        recursive=recursive,
        ignore_permission_denied=False,
    )
    has_started = False
    try:
        for events in event_batches:
            if not has_started:  # The watch is active now, so a full refresh misses no change.
                has_started = True
                changed_directories = directories
            elif _get_inodes(directories) != initial_inodes or time.monotonic() > deadline:
                return
            else:
                changed_paths = {path for _, path in events}
                changed_directories = _get_scanned_parents(store, directories, changed_paths)
            if not changed_directories:
                continue
            yield changed_directories
            if recursive:
                continue
            if _list_watchable_directories(store, directories) != watched_directories:
                return
    except WatchfilesRustInternalError as error:
        # A running watch fails on a name that is not UTF-8. The restart refreshes everything.
        if not has_started:
            raise OSError(str(error)) from error


def _get_scanned_parents(store: Store, directories: Sequence[str], paths: set[str]) -> list[str]:
    """Return the distinct parents of `paths` that a scan of `directories` visits."""
    if not paths:
        return []
    rules = load_scan_rules(store)
    return [
        parent
        for parent in set(map(os.path.dirname, paths))
        if any(rules.is_reachable(parent, directory) for directory in directories)
    ]


def _list_watchable_directories(store: Store, directories: Sequence[str]) -> set[str]:
    """Return the scanned directories that are readable and, as watchfiles requires, UTF-8."""
    watchable_directories = set()
    for directory in directories:
        for path in files.get_directories_under(store, directory):
            is_utf8 = path.encode(errors="replace").decode() == path
            if is_utf8 and os.access(path, os.R_OK):
                watchable_directories.add(path)
    return watchable_directories


def _get_inodes(directories: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Return each existing directory's (device, inode). A remount changes it, with no event."""
    inodes = {}
    for directory in directories:
        with suppress(OSError):
            stat = os.stat(directory)
            inodes[directory] = (stat.st_dev, stat.st_ino)
    return inodes
