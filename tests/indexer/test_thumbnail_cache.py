"""A corrupt cached thumbnail is detected and rebuilt."""

import errno
import random
from pathlib import Path
from typing import NamedTuple

import pytest

from nearshot.media.thumbnails import decode_thumbnail
from nearshot.store import thumbnails
from tests.support.images import save_image


class CacheEntry(NamedTuple):
    photo_id: int
    photo_path: Path
    cache_path: Path
    jpeg: bytes
    """The rebuilt thumbnail, without the checksum that the cache file adds."""


@pytest.fixture
def entry(library, tmp_path):
    photo_path = save_image(tmp_path / "photos/a.jpg", 1)
    library.index(photo_path.parent)
    [hit] = library.search("a dog")
    [cache_path] = library.path.glob("cache/thumbnails/*/*.jpg")
    cache_path.unlink()
    return CacheEntry(hit.id, photo_path, cache_path, library.thumbnail(hit.id))


def test_any_bit_flip_is_detected_and_repaired(library, entry):
    content = entry.cache_path.read_bytes()
    rng = random.Random(0)
    for offset in [0, len(content) - 6, len(content) - 1, *rng.sample(range(len(content)), 30)]:
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1 << rng.randrange(8)
        entry.cache_path.write_bytes(corrupt_content)
        assert library.thumbnail(entry.photo_id) == entry.jpeg
        assert entry.cache_path.read_bytes() == content


def test_intact_thumbnail_without_checksum_is_used_if_photo_is_missing(library, entry):
    entry.cache_path.write_bytes(entry.jpeg)
    entry.photo_path.unlink()
    assert library.thumbnail(entry.photo_id) == entry.jpeg


def test_corrupt_thumbnail_without_checksum_is_rebuilt(library, entry):
    jpeg = entry.jpeg
    scan_offset = jpeg.index(b"\xff\xda") + 14  # After the start-of-scan segment.
    for corrupt_content in [
        b"not a JPEG\xff\xd9",
        jpeg[:30] + b"\x63" + jpeg[31:],  # A changed quantization step.
        jpeg[:scan_offset] + jpeg[(scan_offset + len(jpeg)) // 2 :],  # Half of the scan removed.
    ]:
        entry.cache_path.write_bytes(corrupt_content)
        assert library.thumbnail(entry.photo_id) == jpeg


def test_thumbnail_without_checksum_stays_decodable_after_any_changed_byte(library, entry):
    rng = random.Random(0)
    expected_size = decode_thumbnail(entry.jpeg).size
    for _ in range(60):
        corrupt_content = bytearray(entry.jpeg)
        corrupt_content[rng.randrange(len(corrupt_content))] = rng.randrange(256)
        entry.cache_path.write_bytes(corrupt_content)
        assert decode_thumbnail(library.thumbnail(entry.photo_id)).size == expected_size


def test_rebuilt_thumbnail_is_returned_if_cache_is_read_only(library, entry, monkeypatch):
    entry.cache_path.write_bytes(b"corrupt")

    def raise_read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(thumbnails, "save_thumbnail", raise_read_only)
    assert library.thumbnail(entry.photo_id) == entry.jpeg
