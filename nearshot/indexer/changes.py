"""Links pending files to their photos in the catalog, and counts additions, changes and moves."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nearshot.paths import is_within
from nearshot.store import file_queries, files, pending_files, roots
from nearshot.store.database import Store
from nearshot.store.file_queries import FileRecord
from nearshot.store.pending_files import FileReadResult, PendingFile
from nearshot.store.photos import convert_timestamp

if TYPE_CHECKING:  # A refresh with no pending files does not import the decoders.
    from nearshot.media.decode_pool import ReadFailure

MAX_INTERRUPTED_DECODES = 3
"""After this many consecutive timeouts or kills, a file is not retried until it changes."""


class ChangeTracker:
    """Commits and classifies the files of one indexing run.

    A new file counts as moved if its photo lost a file elsewhere, and otherwise as added.

    Args:
        store: The catalog.
        scan_roots: The directories that this run has scanned.
        lost_file_counts: By photo id, the number of files that this run removed from the catalog.
    """

    def __init__(
        self, store: Store, scan_roots: Sequence[str], lost_file_counts: Counter[int]
    ) -> None:
        self.added_count = 0
        self.changed_count = 0
        self.moved_count = 0
        self._store = store
        self._scan_roots = scan_roots
        self._lost_file_counts = lost_file_counts.copy()

    @property
    def missing_count(self) -> int:
        """The number of lost files that no move accounts for."""
        return self._lost_file_counts.total()

    def commit_results(self, results: list[tuple[PendingFile, int | ReadFailure]]) -> None:
        """Save the photo id or the read failure of each file, and update the counts."""
        new_files = []
        read_results = []
        for file, result in results:
            if not isinstance(result, int):
                read_results.append(_build_failure_result(file, result))
                continue
            modified_at = convert_timestamp(file.mtime)
            read_results.append(
                FileReadResult(file_id=file.id, photo_id=result, modified_at=modified_at)
            )
            if file.photo_id is None:
                new_files.append((file.path, result))
            elif file.photo_id != result:
                self.changed_count += 1
        self._resolve_moves(new_files)
        pending_files.save_read_results(self._store, read_results)

    def _resolve_moves(self, new_files: list[tuple[str, int]]) -> None:
        """Count each new (path, photo id) as moved or added, and delete the rows of old paths."""
        photo_ids = {photo_id for _, photo_id in new_files}
        files_by_photo = file_queries.get_files_by_photo(self._store, photo_ids)
        absent_paths_by_photo = {}
        for photo_id, records in files_by_photo.items():
            absent_paths_by_photo[photo_id] = [
                record.path for record in records if self._is_absent(record)
            ]

        old_paths = []
        for path, photo_id in new_files:
            absent_paths = absent_paths_by_photo.get(photo_id)
            if self._lost_file_counts[photo_id]:
                self._lost_file_counts[photo_id] -= 1
                self.moved_count += 1
            elif absent_paths:
                old_path = _find_most_similar_path(absent_paths, path)
                absent_paths.remove(old_path)
                old_paths.append(old_path)
                self.moved_count += 1
            else:
                self.added_count += 1
        if old_paths:
            self._delete_old_paths(old_paths)

    def _is_absent(self, file: FileRecord) -> bool:
        """Return whether `file` is in the catalog but not on disk."""
        is_scanned = any(is_within(file.path, scan_root) for scan_root in self._scan_roots)
        if is_scanned and not file.is_offline:
            return False
        try:
            os.lstat(file.path)
        except OSError as error:
            return isinstance(error, FileNotFoundError) and file.skip_reason is None
        return False

    def _delete_old_paths(self, old_paths: list[str]) -> None:
        """Delete the rows of moved files, and of absent directories that this leaves empty."""
        store = self._store
        files.delete_files(store, old_paths)
        offline_roots = roots.select_outermost(roots.get_offline_directories(store))
        for directory in {*roots.list_roots(store), *offline_roots}:
            if (
                not os.path.exists(directory)
                and any(is_within(path, directory) for path in old_paths)
                and not files.has_photos_under(store, directory)
            ):
                roots.delete_root(store, directory)


def _build_failure_result(file: PendingFile, failure: ReadFailure) -> FileReadResult:
    """After a retryable failure, the file keeps its previous photo."""
    interrupted_count = file.interrupted_decode_count + 1 if failure.was_interrupted else 0
    return FileReadResult(
        file_id=file.id,
        photo_id=file.photo_id if failure.is_retryable else None,
        modified_at=convert_timestamp(file.mtime),
        skip_reason=failure.reason,
        is_retryable=failure.is_retryable and interrupted_count < MAX_INTERRUPTED_DECODES,
        interrupted_decode_count=interrupted_count,
    )


def _find_most_similar_path(candidate_paths: list[str], new_path: str) -> str:
    """Return the candidate that shares the most components with `new_path`.

    This distinguishes the source of a move from its backup on an offline drive.
    """
    components = set(new_path.split(os.sep))
    return max(candidate_paths, key=lambda path: len(components.intersection(path.split(os.sep))))
