"""A file's identity: its content digest, and a cheap signature that detects changes."""

import hashlib
import os
from stat import S_ISREG
from typing import NamedTuple

from nearshot.media import formats
from nearshot.media.cloud_files import is_online_only
from nearshot.media.formats import UnreadableImageError
from nearshot.paths import AnyPath


class FileSignature(NamedTuple):
    """The `stat` fields that change when a file is written."""

    size: int
    mtime: float
    ctime: float


def get_file_signature(path: AnyPath) -> FileSignature:
    """Stat `path`. Raises UnreadableImageError unless it is a regular file."""
    stat = os.stat(path)
    if not S_ISREG(stat.st_mode):  # Opening a pipe would block indefinitely.
        raise UnreadableImageError("not a regular file")
    return FileSignature(stat.st_size, stat.st_mtime, stat.st_ctime)


def compute_digest(path: AnyPath) -> bytes:
    """Return the SHA-256 of the whole file, which identifies a photo in the catalog.

    Raises:
        UnreadableImageError: The file's type, size or first bytes show that it is not an image.
        OSError: The file could not be read.
    """
    formats.check_file_size(get_file_signature(path).size)
    with open(path, "rb", buffering=0) as file:
        formats.detect_format(file.read(formats.SIGNATURE_BYTES))
        file.seek(0)
        return hashlib.file_digest(file, "sha256").digest()


def verify_local_file(path: AnyPath, expected_digest: bytes) -> FileSignature | None:
    """Check that a file is readable without a download, and still has `expected_digest`.

    Returns:
        The signature from before hashing, with which the caller can detect a concurrent or later
        write. None if the file is missing, unreadable, online-only or different.
    """
    try:
        signature = get_file_signature(path)
        if is_online_only(os.fspath(path), os.stat(path)):
            return None
        return signature if compute_digest(path) == expected_digest else None
    except (OSError, UnreadableImageError):
        return None
