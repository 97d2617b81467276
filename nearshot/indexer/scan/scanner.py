"""A depth-first walk that reconciles the catalog's directories and files with the file system."""

import os
from collections import Counter
from collections.abc import Sequence

from nearshot.errors import describe_os_error
from nearshot.indexer.scan.exclusions import ScanRules
from nearshot.indexer.scan.listing import (
    DANGLING_LINK_REASON,
    LINK_LOOP_REASON,
    DirectoryContents,
    is_link,
    list_directory,
)
from nearshot.media.cloud_files import clear_mount_cache
from nearshot.paths import is_within
from nearshot.progress import Advance
from nearshot.store import files
from nearshot.store.database import Store
from nearshot.store.files import DirectoryListing, DirectoryRecord, FileEntry

_ROWS_PER_COMMIT = 5000


class DirectoryScanner:
    """Records new and changed files as pending, and deletes the rows of files that are gone.

    It opens no file. A directory whose fingerprint is unchanged costs no query.

    Attributes:
        lost_file_counts: By photo id, the number of its files that were removed from the catalog.
        ignored_count: The number of excluded files and files of other types.
    """

    def __init__(self, store: Store, rules: ScanRules, root_directories: Sequence[str]) -> None:
        self.lost_file_counts: Counter[int] = Counter()
        self.ignored_count = 0
        clear_mount_cache()
        self._store = store
        self._rules = rules
        self._root_directories = set(root_directories)
        # Real paths that are scanned as a root or through a link, so no other link may enter them.
        self._covered_real_paths = set(root_directories)
        # The catalog's directories that the walk has not reached. Those left at the end are gone.
        self._unvisited_directories: dict[str, DirectoryRecord] = {}
        self._uncommitted_listings: list[DirectoryListing] = []
        self._uncommitted_row_count = 0

    def scan_tree(self, scan_root: str, advance: Advance) -> None:
        """Scan a root directory or a directory inside one, except for nested root directories."""
        self._unvisited_directories = files.get_directories_under(self._store, scan_root)
        for root_directory in self._root_directories - {scan_root}:
            if is_within(root_directory, scan_root):
                self._preserve_subtree(root_directory)

        root_parent_device = _get_device(os.path.dirname(scan_root))
        stack = [(scan_root, os.path.realpath(scan_root), root_parent_device)]
        while stack:
            directory, real_path, parent_device = stack.pop()
            device = _get_device(directory)
            contents = self._list_or_mark_unavailable(directory)
            if contents is None:
                continue
            for child_path, child_real_path in self._visit_subdirectories(contents, real_path):
                stack.append((child_path, child_real_path, device))
            is_mount_point = device != parent_device and not _is_link_path(directory)
            self._record_directory(directory, contents, is_mount_point)
            advance(len(contents.files))
        self._commit_listings()
        self._delete_unvisited_directories(scan_root)

    def _list_or_mark_unavailable(self, directory: str) -> DirectoryContents | None:
        """List `directory`. If it is unreadable or offline, record that and return None."""
        try:
            contents = list_directory(directory, self._rules)
        except (FileNotFoundError, NotADirectoryError):
            contents = None
        except OSError as error:
            files.mark_directory_unreadable(self._store, directory, describe_os_error(error))
            self._preserve_subtree(directory)
            return None
        if (contents is None or contents.is_empty) and self._may_be_offline_drive(directory):
            self._mark_offline(directory)
            return None
        return contents

    def _may_be_offline_drive(self, directory: str) -> bool:
        """Return whether `directory` had photos, and is a root, a mount point or a link."""
        record = self._unvisited_directories.get(directory)
        if record is None or not files.has_photos_under(self._store, directory):
            return False
        is_root = directory in self._root_directories
        return is_root or record.is_mount_point or _is_link_path(directory)

    def _visit_subdirectories(
        self, contents: DirectoryContents, parent_real_path: str
    ) -> list[tuple[str, str]]:
        """Return the (path, real path) of each subdirectory to enter, in reverse name order.

        Marks link targets as covered, so that none is scanned twice, and adds each link loop to
        `contents.skipped_entries`.
        """
        subdirectories = []
        for entry in sorted(contents.subdirectories, key=lambda entry: entry.name, reverse=True):
            if entry.path in self._root_directories or not self._rules.should_enter(entry.path):
                continue
            real_path = os.path.join(parent_real_path, entry.name)
            if is_link(entry):
                real_path = os.path.realpath(real_path)
                if is_within(parent_real_path, real_path):
                    loop = FileEntry(entry.path, skip_reason=LINK_LOOP_REASON, is_non_file=True)
                    contents.skipped_entries.append(loop)
                    continue
                if any(is_within(real_path, covered) for covered in self._covered_real_paths):
                    continue
                self._covered_real_paths.add(real_path)
            elif real_path != entry.path and real_path in self._covered_real_paths:
                continue
            if not self._rules.is_internal(real_path):
                subdirectories.append((entry.path, real_path))
        return subdirectories

    def _record_directory(
        self, directory: str, contents: DirectoryContents, is_mount_point: bool
    ) -> None:
        """Mark `directory` as visited, and queue its listing if it differs from the catalog."""
        self.ignored_count += contents.ignored_count
        former_directories = [
            entry for entry in contents.skipped_entries if entry.path in self._unvisited_directories
        ]
        for entry in former_directories:
            if entry.skip_reason == DANGLING_LINK_REASON:  # Its target may be mounted again.
                contents.skipped_entries.remove(entry)
                self._mark_offline(entry.path)
            elif not entry.is_non_file:
                self._preserve_subtree(entry.path)

        record = self._unvisited_directories.pop(directory, None)
        fingerprint = contents.compute_fingerprint()
        if (
            record is not None
            and record.fingerprint == fingerprint
            and record.is_mount_point == is_mount_point
            and not record.is_offline
        ):
            return
        listing = DirectoryListing(directory, fingerprint, is_mount_point, contents.build_entries())
        self._uncommitted_listings.append(listing)
        self._uncommitted_row_count += 1 + len(contents.files)
        if self._uncommitted_row_count >= _ROWS_PER_COMMIT:
            self._commit_listings()

    def _commit_listings(self) -> None:
        if self._uncommitted_listings:
            photo_ids = files.save_listings(self._store, self._uncommitted_listings)
            self.lost_file_counts.update(photo_ids)
        self._uncommitted_listings = []
        self._uncommitted_row_count = 0

    def _delete_unvisited_directories(self, scan_root: str) -> None:
        """Delete the directories that the walk did not reach, except for offline mount points."""
        mount_points = [
            path for path, record in self._unvisited_directories.items() if record.is_mount_point
        ]
        for mount_point in mount_points:
            if self._rules.is_reachable(mount_point, scan_root):  # Otherwise it is now excluded.
                self._mark_offline(mount_point)
        if self._unvisited_directories:
            directory_ids = [record.id for record in self._unvisited_directories.values()]
            self.lost_file_counts.update(files.delete_directories(self._store, directory_ids))

    def _mark_offline(self, directory: str) -> None:
        files.mark_directory_offline(self._store, directory)
        self._preserve_subtree(directory)

    def _preserve_subtree(self, directory: str) -> None:
        """Keep the catalog's rows below `directory`, which this walk does not enter."""
        for path in files.get_directories_under(self._store, directory):
            self._unvisited_directories.pop(path, None)


def _is_link_path(path: str) -> bool:
    return os.path.islink(path) or os.path.isjunction(path)


def _get_device(path: str) -> int | None:
    try:
        return os.stat(path).st_dev
    except OSError:
        return None
