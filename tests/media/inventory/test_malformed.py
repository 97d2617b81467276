"""Malformed and hostile files are protected, within bounded work, and never raise."""

import random
import struct
import zlib
from io import BytesIO

import pytest

from nearshot.media.inventory import spans
from nearshot.media.inventory.reading import parse_inventory
from tests.media.inventory.samples import (
    EXIF_FORMATS,
    FORMATS,
    encode_file,
    get_protection_reason,
    insert_jpeg_segment,
    insert_photoshop_resource,
    insert_png_chunk,
    make_exif,
    make_image,
    make_xmp,
    make_xmp_array,
    parse_file,
)


@pytest.mark.parametrize("image_format", FORMATS)
def test_random_corruption_never_raises(image_format):
    metadata = {}
    if image_format in EXIF_FORMATS:
        metadata["exif"] = make_exif({271: "Acme"}, {37500: bytes(20)}, {2: (1.0, 2.0, 3.0)})
        metadata["xmp"] = make_xmp(make_xmp_array("dc:subject", "Bag", "sea"))
    original = encode_file(image_format, make_image((8, 8)), **metadata)
    rng = random.Random(0)
    for _ in range(200):
        data = bytearray(original)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 255, rng.randrange(256)])
        inventory = parse_file(bytes(data[: rng.choice([len(data), rng.randrange(len(data))])]))
        assert inventory.encoding or inventory.error


@pytest.mark.parametrize(
    "packet",
    [
        b"<x:xmpmeta",
        b'<!DOCTYPE a [<!ENTITY b "c">]>' + make_xmp(),
        make_xmp("<app:a>" * 2000 + "</app:a>" * 2000),
        make_xmp("stray text"),
        make_xmp(attributes=f'xmlns:long="{"a" * 5000}"'),
        make_xmp() + b"text after the packet",
    ],
    ids=["truncated", "entity", "nested", "mixed content", "namespace", "suffix"],
)
def test_malformed_xmp_is_an_opaque_payload(packet):
    candidate = encode_file(xmp=packet)
    assert get_protection_reason(candidate) == "it has malformed XMP data, which its keeper lacks"
    assert get_protection_reason(candidate, encode_file(xmp=packet, quality=95)) is None


def test_malformed_exif_and_iptc_protect():
    cycle = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x8769, 4, 1, 8, 0)
    out_of_range = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 305, 2, 2**31, 26, 0)
    for block in (cycle, out_of_range):
        assert "malformed EXIF" in get_protection_reason(
            insert_jpeg_segment(encode_file(), 0xE1, block)
        )
    assert "malformed IPTC" in get_protection_reason(
        insert_photoshop_resource(encode_file(), 0x0404, b"\x1c\2\5\1\0")
    )


def test_decompression_bomb_protects():
    bomb = b"key\0\0" + zlib.compress(bytes(spans.MAX_BLOCK_BYTES + 1), 1)
    assert "malformed PNG zTXt" in get_protection_reason(
        insert_png_chunk(encode_file("PNG"), b"zTXt", bomb)
    )


def test_operation_limit_protects(monkeypatch):
    monkeypatch.setattr(spans, "MAX_OPERATIONS", 1000)
    plain = encode_file()
    reason = get_protection_reason(plain[:2] + b"\xff\xfe\0\2" * 1000 + plain[2:])
    assert reason == "its contents cannot be fully listed: more than 1,000 structures"


class CountingStream(BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        self.bytes_read += size
        return super().read(size)


def test_overlapping_tags_cannot_multiply_the_bytes_read():
    value_size, tag_count = 2**20, 5000
    entries = [struct.pack("<HHII", 40_000 + n, 7, value_size, 0) for n in range(tag_count)]
    data = b"II*\0" + struct.pack("<IH", 8, tag_count) + b"".join(entries) + bytes(value_size)
    stream = CountingStream(data)
    assert parse_inventory(stream).error == "too much overlapping or compressed metadata"
    assert stream.bytes_read < 140 * value_size


def test_unparsed_formats_are_never_redundant_or_usable_as_keepers():
    raw = b"FUJIFILMCCD-RAW " + bytes(100)
    assert get_protection_reason(raw, raw).startswith("its contents cannot be fully listed")
    assert get_protection_reason(encode_file(), raw).startswith(
        "its keeper's contents cannot be listed"
    )
