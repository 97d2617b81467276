"""Find a photo's companion files on disk, and detect directories that a photo app manages."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice

from nearshot.duplicates.protection.companion_index import CompanionIndex, is_photo_name
from nearshot.media.managed_libraries import is_directory, is_managed_by_photo_app

ENTRIES_PER_REFRESH = 256
"""The most directory entries that `refresh_listing` lists per call on average, for linear time."""

MAX_SHARING_FILES = 16
"""Bounds the sidecars of a removed photo, and the owners of each, so that planning is linear."""

_PROBED_EXTENSIONS = (".xmp", ".json", ".aae", ".txt", ".xml", ".mov", ".mp4")


def is_link(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a symbolic link or a Windows junction."""
    return os.path.islink(path) or os.path.isjunction(path)


@dataclass
class _DirectorySnapshot:
    index: CompanionIndex
    paths: set[str]
    """The relative paths that `index` was built from."""
    entry_count: int
    """How many entries were listed to find them."""
    refresh_count: int = 0


class CompanionFinder:
    """Lists each directory once. Call `refresh_listing` to detect files that were added later."""

    def __init__(self) -> None:
        self._snapshots: dict[str, _DirectorySnapshot] = {}
        self._is_managed_directory = cache(_is_managed_directory)

    def is_managed(self, path: str) -> bool:
        """Return whether Apple Photos, Lightroom or Capture One manages the file at `path`."""
        return self._is_managed_directory(os.path.dirname(path))

    def iter_companions(self, path: str) -> Iterator[str]:
        """Yield the paths of the existing files that belong to the photo at `path` by name."""
        directory, name = os.path.split(path)
        index = self._get_snapshot(directory).index
        return _iter_existing_paths(directory, index.iter_companions(name))

    def list_companions(self, path: str) -> list[str]:
        """Return the companions of `path`, or the first `MAX_SHARING_FILES` + 1 of them."""
        return list(islice(self.iter_companions(path), MAX_SHARING_FILES + 1))

    def is_listable(self, path: str) -> bool:
        """Return whether the directory of the existing file `path` could be listed."""
        return bool(self._get_snapshot(os.path.dirname(path)).entry_count)

    def iter_other_owners(self, path: str, companion_path: str) -> Iterator[str]:
        """Yield the existing files besides the photo at `path` that claim its companion."""
        directory, name = os.path.split(path)
        index = self._get_snapshot(directory).index
        owners = index.iter_owners(os.path.relpath(companion_path, directory))
        return _iter_existing_paths(directory, (owner for owner in owners if owner != name))

    def refresh_listing(self, path: str) -> None:
        """Detect the files that were added to the directory of `path` since it was listed.

        A small directory is listed on every call. A larger one is listed at intervals that are
        proportional to its size, and whenever a common sidecar name of `path` has appeared.
        """
        directory, name = os.path.split(path)
        snapshot = self._snapshots.get(directory)
        if snapshot is None:
            return
        snapshot.refresh_count += 1
        is_due = snapshot.refresh_count * ENTRIES_PER_REFRESH >= snapshot.entry_count
        if not is_due and not _has_unlisted_sidecar(directory, name, snapshot):
            return
        names, nested_paths, entry_count = _list_directory(directory)
        paths = {*names, *nested_paths}
        if paths <= snapshot.paths:  # lookups skip removed files, so the index is still valid
            snapshot.entry_count, snapshot.refresh_count = entry_count, 0
        else:
            index = CompanionIndex(names, nested_paths)
            self._snapshots[directory] = _DirectorySnapshot(index, paths, entry_count)

    def _get_snapshot(self, directory: str) -> _DirectorySnapshot:
        if directory not in self._snapshots:
            names, nested_paths, entry_count = _list_directory(directory)
            index = CompanionIndex(names, nested_paths)
            self._snapshots[directory] = _DirectorySnapshot(
                index, {*names, *nested_paths}, entry_count
            )
        return self._snapshots[directory]


def _is_managed_directory(directory: str) -> bool:
    return is_managed_by_photo_app(os.path.join(directory, "photo"))  # Any file name will do.


def _iter_existing_paths(directory: str, relative_paths: Iterator[str]) -> Iterator[str]:
    paths = (os.path.join(directory, relative_path) for relative_path in relative_paths)
    return filter(os.path.lexists, paths)


def _has_unlisted_sidecar(directory: str, name: str, snapshot: _DirectorySnapshot) -> bool:
    listed = {path.lower() for path in snapshot.index.iter_companions(name)}
    for base in name, os.path.splitext(name)[0]:
        for extension in _PROBED_EXTENSIONS:
            if (base + extension).lower() in listed:
                continue
            for spelling in base + extension, base + extension.upper():
                if os.path.isfile(os.path.join(directory, spelling)):
                    return True
    return False


def _list_directory(directory: str) -> tuple[list[str], list[str], int]:
    """Return the file names, the sidecar candidates in subdirectories, and the entries listed.

    Sidecar candidates are the files of each direct subdirectory that holds no photo, such as
    gThumb's `.comments` or Nikon's `NKSC_PARAM`, and those of `CaptureOne/Settings*`.
    """
    names, subdirectories = _split_entries(directory)
    entry_count = len(names) + len(subdirectories)
    nested_paths = []
    while subdirectories:
        subdirectory = subdirectories.pop()
        child_names, child_directories = _split_entries(
            os.path.join(directory, subdirectory), stop_at_photo=True
        )
        entry_count += len(child_names) + len(child_directories)
        if not (child_names and is_photo_name(child_names[-1])):
            nested_paths += [os.path.join(subdirectory, name) for name in child_names]
        if subdirectory.lower() == "captureone":
            for name in child_directories:
                if name.lower().startswith("settings"):
                    subdirectories.append(os.path.join(subdirectory, name))
    return names, nested_paths, entry_count


def _split_entries(directory: str, stop_at_photo: bool = False) -> tuple[list[str], list[str]]:
    """Return the file names and subdirectory names, up to a photo if `stop_at_photo`."""
    names, subdirectories = [], []
    # An offline directory has no entries, and nothing in it can be removed either.
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if is_directory(entry):
                subdirectories.append(entry.name)
                continue
            names.append(entry.name)
            if stop_at_photo and is_photo_name(entry.name):
                break
    return names, subdirectories
