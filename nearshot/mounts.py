"""Classify the file system that contains a path as local, remote or cloud storage."""

from pathlib import PurePath
from typing import NamedTuple

# SQLite's write-ahead log needs coherent shared memory. Network, cluster and FUSE file systems
# are too many to list, so every type that is not listed here counts as remote.
_LOCAL_FILE_SYSTEM_TYPES = frozenset(
    {
        *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "nilfs2"),
        *("reiserfs", "tmpfs", "overlay", "ufs", "apfs", "hfs", "hfsplus", "ntfs", "ntfs3"),
        *("refs", "exfat", "vfat", "msdos", "fat", "fat32"),
    }
)

# FUSE clients of cloud storage. They report disk blocks for files that are not on the disk.
_CLOUD_CLIENTS = (
    *("rclone", "s3fs", "goofys", "geesefs", "mountpoint-s3", "gcsfuse", "blobfuse"),
    *("google-drive-ocamlfuse", "onedriver"),
)


class Mount(NamedTuple):
    """An entry of the mount table, in lower case."""

    file_system_type: str
    source: str
    options: list[str]


def find_mount(real_path: PurePath) -> Mount | None:
    """Return the mount that contains `real_path`, or None for a UNC path or an unknown mount."""
    import psutil

    mount = None
    max_length = -1  # The longest mount point that is a prefix of the path wins.
    for partition in psutil.disk_partitions(all=True):
        length = len(partition.mountpoint)
        # Of two mounts at one mount point, the later hides the earlier.
        if length >= max_length and real_path.is_relative_to(partition.mountpoint):
            options = partition.opts.lower().split(",")
            mount = Mount(partition.fstype.lower(), partition.device.lower(), options)
            max_length = length
    return mount


def is_local(real_path: PurePath) -> bool:
    """Return whether `real_path` is known to be on a local file system."""
    mount = find_mount(real_path)
    if mount is None:
        return False
    # Windows reports a mapped network drive with the server's file system type.
    return mount.file_system_type in _LOCAL_FILE_SYSTEM_TYPES and "remote" not in mount.options


def is_cloud_mount(real_path: PurePath) -> bool:
    """Return whether reading a file at `real_path` downloads it from cloud storage."""
    mount = find_mount(real_path)
    if mount is None or "fuse" not in mount.file_system_type:
        return False
    # The client's name is the subtype (`fuse.rclone`), or else the source of a plain `fuse` mount.
    client = mount.source if mount.file_system_type == "fuse" else mount.file_system_type
    return any(name in client for name in _CLOUD_CLIENTS)
