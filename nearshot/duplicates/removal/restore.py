"""Undo a removal run from its log entries.

Every step is idempotent and the log is updated last, so a killed restore can be run again.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import groupby
from pathlib import Path

from nearshot.atomic_writes import sync_directory
from nearshot.duplicates.removal import file_moves, trash
from nearshot.duplicates.removal.trash import TrashIndex, TrashItem
from nearshot.errors import NotFound, describe_os_error
from nearshot.indexer.scan.roots import filter_reachable_directories, load_scan_rules
from nearshot.paths import is_within
from nearshot.progress import Progress, ignore_progress, logger
from nearshot.store import mark_transfers, removal_log
from nearshot.store.database import Store
from nearshot.store.photos import get_ids_by_digest
from nearshot.store.removal_log import TRASH, RemovalLogEntry
from nearshot.store.restored_files import RestoredFile, add_restored_files
from nearshot.store.roots import list_roots

# Between a trash record and the log entry of the same move.
_MAX_DELETION_TIME_DIFFERENCE = timedelta(seconds=60)


@dataclass(frozen=True)
class RemovalRun:
    """One run of `duplicates --trash` or `--move-to`. The counts include sidecars."""

    run_id: str
    time: datetime
    to: Path | None
    """The directory that the files were moved to, or None for the system trash."""
    file_count: int
    restored_count: int


@dataclass(frozen=True)
class RestoreFailure:
    """A file that could not be moved back to `path`."""

    path: Path
    reason: str
    """The cause and the remedy."""


@dataclass(frozen=True)
class RestoreReport:
    """The result of `Library.restore_files`."""

    run_id: str
    restored: tuple[Path, ...]
    """The files that are at their original paths now, including any that already were."""
    failed: tuple[RestoreFailure, ...]
    """The files that a later restore of this run tries again."""


class RestoreError(Exception):
    """One file cannot be restored. The message gives the cause and the remedy."""


class MissingFileError(RestoreError):
    """The file was not found: it was deleted or changed, or its drive is not mounted."""


def list_runs(store: Store) -> list[RemovalRun]:
    """Return the logged removal runs, newest first."""
    entries_by_run = defaultdict(list)
    for entry in removal_log.read_entries(store):
        entries_by_run[entry.run_id].append(entry)
    return [_summarize_run(entries) for entries in reversed(entries_by_run.values())]


def restore_run(
    store: Store, run_id: str | None = None, progress: Progress = ignore_progress
) -> RestoreReport:
    """Restore the files of `run_id`, by default the newest run that has a file to restore.

    The default skips files that an earlier restore reported missing, unless they have reappeared.

    Raises:
        NotFound: There is no such run.
    """
    store.check_writable()
    with removal_log.acquire_log_lock(store):
        entries = removal_log.read_entries(store)
        restorer = FileRestorer(store)
        if run_id is None:
            run_id = _find_default_run_id(entries, restorer)
        elif not any(entry.run_id == run_id for entry in entries):
            raise NotFound(f"No removal has the run id {run_id!r}. See `nearshot restore --list`.")
        indices = [
            index
            for index, entry in enumerate(entries)
            if entry.run_id == run_id and not entry.is_restored
        ]
        restored_entries: list[RemovalLogEntry] = []
        restored_photos: list[RestoredFile] = []
        failures: dict[str, RestoreFailure] = {}
        with progress("Restoring", len(indices), "files") as advance:
            for index in indices:
                entry = entries[index]
                try:
                    if entry.sidecar_of in failures:
                        raise RestoreError("it is the sidecar of a photo that was not restored")
                    restored_file = restorer.restore_file(entry)
                except RestoreError as error:
                    failures[entry.path] = RestoreFailure(Path(entry.path), str(error))
                    entries[index] = replace(entry, is_missing=isinstance(error, MissingFileError))
                else:
                    entries[index] = replace(entry, is_restored=True, is_missing=False)
                    restored_entries.append(entry)
                    if entry.sidecar_of is None:
                        restored_photos.append(restored_file)
                advance(1)
        if restored_entries:
            _update_catalog(store, restored_photos)
            entries = mark_transfers.revert_transfers(store, restored_entries, entries)
        if indices:
            removal_log.replace_entries(store, entries)
    restored_paths = tuple(Path(entry.path) for entry in restored_entries)
    return RestoreReport(run_id, restored_paths, tuple(failures.values()))


class FileRestorer:
    """Moves logged files back. It caches trash listings, so use one instance for one run."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._trash_index = TrashIndex()

    def restore_file(self, entry: RemovalLogEntry) -> RestoredFile:
        """Ensure that the entry's file is at its original path. Raises RestoreError otherwise."""
        try:
            return self._restore_file(entry)
        except OSError as error:
            raise RestoreError(f"it cannot be moved back: {describe_os_error(error)}") from error

    def is_missing(self, entry: RemovalLogEntry) -> bool:
        """Return whether the entry's file is at neither its destination nor its original path."""
        try:
            _check_drive_is_mounted(entry)
            item, _ = self._select_item(entry, self._list_candidates(entry))
            if item is None:
                self._verify_existing_file(entry, None, None)
        except OSError, RestoreError:
            return True
        return False

    def _restore_file(self, entry: RemovalLogEntry) -> RestoredFile:
        path = Path(entry.path)
        _check_drive_is_mounted(entry)
        candidates = self._list_candidates(entry)
        for candidate in candidates:
            file_moves.delete_partial_copy(path, candidate.path)
            file_moves.delete_partial_copy(candidate.path, path)
        item, digest = self._select_item(entry, candidates)

        if os.path.lexists(path):
            digest = self._verify_existing_file(entry, item, digest)
            if item is not None and _is_logged_at_same_time(item, entry):
                with suppress(OSError):
                    file_moves.delete_duplicate_copy(item.path, path)
        elif item is not None and digest is not None:
            file_moves.move_file(item.path, path)
        else:
            raise self._create_missing_file_error(entry)

        if item is None or not os.path.lexists(item.path):  # else `path` is a separate copy
            _restore_metadata(entry)
        sync_directory(path.parent)
        for candidate in candidates:
            if candidate.record_path is not None and not os.path.lexists(candidate.path):
                with suppress(OSError):
                    candidate.record_path.unlink()
        return RestoredFile(path=entry.path, digest=bytes.fromhex(digest), stat=path.stat())

    def _list_candidates(self, entry: RemovalLogEntry) -> list[TrashItem]:
        """Return where the file may be, the likeliest first."""
        if entry.destination != TRASH:
            return [TrashItem(Path(entry.destination))]
        items = self._trash_index.find_items(Path(entry.path), _get_destination_directory(entry))
        return sorted(items, key=lambda item: _rank_item(item, entry))

    def _select_item(
        self, entry: RemovalLogEntry, candidates: Sequence[TrashItem]
    ) -> tuple[TrashItem, str] | tuple[None, None]:
        """Return the first candidate that is the removed file, and its digest."""
        best: tuple[TrashItem, str] | tuple[None, None] = None, None
        best_score = 0
        for item in candidates:
            if not os.path.isfile(item.path) or item.path.is_symlink():
                continue
            if entry.size not in (None, item.path.stat().st_size):
                continue
            digest = file_moves.compute_hex_digest(item.path)
            if digest == entry.digest:
                return item, digest
            if entry.digest is None:
                score = self._score_candidate(entry, item, digest)
                if score > best_score:
                    best, best_score = (item, digest), score
        return best

    def _score_candidate(self, entry: RemovalLogEntry, item: TrashItem, digest: str) -> int:
        """Weigh the evidence that `item` belongs to an entry without a digest. Zero rejects it."""
        score = 1 if self._is_digest_in_catalog(digest) else 0
        if item.deletion_time is not None and _is_logged_at_same_time(item, entry):
            score += 2
        if entry.destination != TRASH and not _is_indexed_path(self._store, entry.path):
            score += 1  # the catalog cannot know its content, so only the logged path is left
        return score

    def _is_digest_in_catalog(self, digest: str) -> bool:
        return bool(get_ids_by_digest(self._store, [bytes.fromhex(digest)]))

    def _verify_existing_file(
        self, entry: RemovalLogEntry, item: TrashItem | None, item_digest: str | None
    ) -> str:
        """Return the digest of the file at the original path, if that is the removed file."""
        path = Path(entry.path)
        if path.is_file() and not path.is_symlink():
            digest = file_moves.compute_hex_digest(path)
            expected_digest = entry.digest or item_digest
            if digest == expected_digest:
                return digest
            if expected_digest is None and self._is_digest_in_catalog(digest):
                return digest
        if item is None:
            error = self._create_missing_file_error(entry)
            raise type(error)(f"another file has its path, and {error}")
        raise RestoreError(
            f"another file has its path; rename that file and retry, or take it from {item.path}"
        )

    def _create_missing_file_error(self, entry: RemovalLogEntry) -> RestoreError:
        if entry.destination != TRASH and os.path.lexists(entry.destination):
            return MissingFileError(
                f"{entry.destination} is not the file that was moved there; "
                "check it and move it back"
            )
        if entry.destination != TRASH:
            return MissingFileError(
                f"{entry.destination} does not exist; "
                "connect its drive or put the file there, and retry"
            )
        instructions = trash.get_manual_instructions()
        if not self._trash_index.is_readable(Path(entry.path), _get_destination_directory(entry)):
            return RestoreError(f"the trash cannot be read; {instructions}, and retry")
        return MissingFileError(
            f"it was not found in the trash; if you see it there, {instructions}, and retry"
        )


def _summarize_run(entries: Sequence[RemovalLogEntry]) -> RemovalRun:
    first = entries[0]
    destination = None
    if first.destination != TRASH:
        try:
            parents = [os.path.dirname(entry.destination) for entry in entries]
            destination = Path(first.destination_directory or os.path.commonpath(parents))
        except ValueError:  # they are on different Windows drives
            destination = Path(first.destination).parent
    restored_count = sum(1 for entry in entries if entry.is_restored)
    time = datetime.fromisoformat(first.timestamp)
    return RemovalRun(first.run_id, time, destination, len(entries), restored_count)


def _find_default_run_id(entries: Sequence[RemovalLogEntry], restorer: FileRestorer) -> str:
    pending_entries = [entry for entry in entries if not entry.is_restored]
    pending_paths = {(entry.run_id, entry.path) for entry in pending_entries}
    for run_id, run_entries in groupby(reversed(pending_entries), key=lambda entry: entry.run_id):
        for entry in run_entries:
            if (run_id, entry.sidecar_of) in pending_paths:
                continue  # A sidecar is only restored after its photo.
            if not entry.is_missing or not restorer.is_missing(entry):
                return entry.run_id
        logger.info("Skipping removal %s, whose remaining files are still missing.", run_id)
    raise NotFound("There is no removal to undo. See `nearshot restore --list`.")


def _get_destination_directory(entry: RemovalLogEntry) -> Path | None:
    return None if entry.destination_directory is None else Path(entry.destination_directory)


def _get_time_difference(item: TrashItem, entry: RemovalLogEntry) -> timedelta:
    """Return the trash record's time minus the log entry's, or zero if the record has none."""
    if item.deletion_time is None:
        return timedelta(0)
    return item.deletion_time - datetime.fromisoformat(entry.timestamp).replace(tzinfo=None)


def _is_logged_at_same_time(item: TrashItem, entry: RemovalLogEntry) -> bool:
    if entry.destination == TRASH and item.deletion_time is None:
        return False  # it may have been trashed from another directory
    return abs(_get_time_difference(item, entry)) <= _MAX_DELETION_TIME_DIFFERENCE


def _rank_item(item: TrashItem, entry: RemovalLogEntry) -> tuple[timedelta, bool]:
    has_logged_mtime = False
    with suppress(OSError):
        has_logged_mtime = item.path.stat().st_mtime_ns == entry.mtime_ns
    return abs(_get_time_difference(item, entry)), not has_logged_mtime


def _check_drive_is_mounted(entry: RemovalLogEntry) -> None:
    """Without its drive, a file would be restored to the disk that holds the mount point."""
    if entry.mount_point is None or os.path.ismount(entry.mount_point):
        return
    directory = Path(entry.path).parent
    if not directory.is_dir() or not any(directory.iterdir()):
        raise MissingFileError(
            f"its drive is not mounted at {entry.mount_point}; mount it and retry"
        )


def _restore_metadata(entry: RemovalLogEntry) -> None:
    """Set the times, mode and attributes, which the destination's file system may have dropped."""
    path = Path(entry.path)
    try:
        if entry.atime_ns is not None and entry.mtime_ns is not None:
            os.utime(path, ns=(entry.atime_ns, entry.mtime_ns))
        missing_names = entry.xattrs.keys() - file_moves.read_xattrs(path).keys()
        if missing_names:
            path.chmod(path.stat().st_mode | stat.S_IWUSR)  # setxattr needs write permission
            file_moves.write_xattrs(path, {name: entry.xattrs[name] for name in missing_names})
        if entry.mode is not None and entry.mode != stat.S_IMODE(path.stat().st_mode):
            path.chmod(entry.mode)
    except OSError as error:
        logger.warning(
            "Cannot set the times or attributes of %s: %s.", path, describe_os_error(error)
        )


def _is_indexed_path(store: Store, path: str) -> bool:
    return any(is_within(path, directory) for directory in list_roots(store))


def _update_catalog(store: Store, restored_photos: Sequence[RestoredFile]) -> None:
    """Add the files that a scan would find, so that they are searchable at once."""
    rules = load_scan_rules(store)
    scanned_directories = set(
        filter_reachable_directories(
            store, {os.path.dirname(restored_file.path) for restored_file in restored_photos}
        )
    )
    included_files = [
        restored_file
        for restored_file in restored_photos
        if os.path.dirname(restored_file.path) in scanned_directories
        and not rules.is_excluded(restored_file.path)
    ]
    pending_count = add_restored_files(store, included_files)
    if pending_count:
        logger.info("Run `nearshot index` to embed %d of the restored photos.", pending_count)
