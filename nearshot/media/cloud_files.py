"""Detects online-only files of cloud drives, which opening would download."""

import os
import sys
import time
from pathlib import PurePath
from typing import NamedTuple

from nearshot import mounts

# FILE_ATTRIBUTE_OFFLINE, _RECALL_ON_OPEN and _RECALL_ON_DATA_ACCESS
_WINDOWS_PLACEHOLDER_ATTRIBUTES = 0x1000 | 0x40000 | 0x400000
_MACOS_DATALESS_FLAG = 0x40000000  # SF_DATALESS
_MAX_INLINE_BYTES = 4096  # A file this small may be stored inline, and occupy no block.

_MOUNT_CACHE_SECONDS = 2.0  # A later mount may reuse a device number.


class _MountCacheEntry(NamedTuple):
    expiry_time: float
    is_cloud_mount: bool


_mount_cache: dict[int | str, _MountCacheEntry] = {}  # by device number or Windows drive


def is_online_only(path: str, stat: os.stat_result) -> bool:
    """Return whether opening the file at `path`, whose status is `stat`, would download it."""
    return is_on_cloud_mount(path, stat) or is_cloud_placeholder(path, stat)


def is_on_cloud_mount(path: str, stat: os.stat_result) -> bool:
    """Return whether a file is on a FUSE mount of cloud storage, such as rclone's.

    Such a mount does not expose which files it has cached, so all of them count. The result is
    always False if NEARSHOT_READ_CLOUD_MOUNTS is 1.
    """
    device = stat.st_dev or path[:2]  # On Windows, a directory entry's st_dev is 0.
    now = time.monotonic()
    entry = _mount_cache.get(device)
    if entry is None or now >= entry.expiry_time:
        is_allowed = os.environ.get("NEARSHOT_READ_CLOUD_MOUNTS") == "1"
        is_cloud_mount = not is_allowed and mounts.is_cloud_mount(PurePath(os.path.realpath(path)))
        entry = _MountCacheEntry(now + _MOUNT_CACHE_SECONDS, is_cloud_mount)
        _mount_cache[device] = entry
    return entry.is_cloud_mount


def clear_mount_cache() -> None:
    """Make the next check of each device read the mount table again."""
    _mount_cache.clear()


def is_cloud_placeholder(path: str, stat: os.stat_result) -> bool:
    """Return whether a file is a sync client's placeholder, whose content is not on the disk."""
    if sys.platform == "win32":
        return bool(stat.st_file_attributes & _WINDOWS_PLACEHOLDER_ATTRIBUTES)
    if sys.platform == "darwin":
        return bool(stat.st_flags & _MACOS_DATALESS_FLAG)
    lacks_blocks = not stat.st_blocks and stat.st_size > _MAX_INLINE_BYTES
    # Some network file systems report no blocks at all, not even for a directory.
    return lacks_blocks and os.stat(os.path.dirname(path)).st_blocks > 0
