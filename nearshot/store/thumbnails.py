"""The thumbnail cache: one JPEG file per photo, named after the photo's digest.

A CRC-32 trailer follows the JPEG's end marker, where image viewers ignore it.
"""

import zlib
from pathlib import Path

from nearshot.store.database import Store

_JPEG_END_MARKER = b"\xff\xd9"
_CHECKSUM_BYTES = 4
_TRAILER_SUFFIX = b"CRC32"
_TRAILER_BYTES = _CHECKSUM_BYTES + len(_TRAILER_SUFFIX)


def get_thumbnail_path(store: Store, digest: bytes) -> Path:
    """Return the path of a photo's thumbnail, in a directory named after the first digest byte."""
    hex_digest = digest.hex()
    return store.cache_directory / "thumbnails" / hex_digest[:2] / f"{hex_digest[2:32]}.jpg"


def save_thumbnail(store: Store, digest: bytes, jpeg: bytes) -> None:
    """Write a thumbnail. The write is not atomic, but a torn file fails its checksum."""
    path = get_thumbnail_path(store, digest)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(jpeg + _build_trailer(jpeg))


def load_thumbnail(store: Store, digest: bytes) -> bytes | None:
    """Return the thumbnail's JPEG data, or None if it is missing or lacks a matching checksum."""
    content = _read_file(store, digest)
    jpeg, trailer = content[:-_TRAILER_BYTES], content[-_TRAILER_BYTES:]
    return jpeg if jpeg and trailer == _build_trailer(jpeg) else None


def load_unverified_thumbnail(store: Store, digest: bytes) -> bytes | None:
    """Return a thumbnail that version 0.1.0 stored without a checksum. It may be corrupt."""
    content = _read_file(store, digest)
    return content if content.endswith(_JPEG_END_MARKER) else None


def delete_thumbnail(store: Store, digest: bytes) -> None:
    """Delete a photo's thumbnail, if it exists."""
    get_thumbnail_path(store, digest).unlink(missing_ok=True)


def _read_file(store: Store, digest: bytes) -> bytes:
    try:
        return get_thumbnail_path(store, digest).read_bytes()
    except OSError:  # An unreadable cache entry is a cache miss.
        return b""


def _build_trailer(jpeg: bytes) -> bytes:
    return zlib.crc32(jpeg).to_bytes(_CHECKSUM_BYTES) + _TRAILER_SUFFIX
