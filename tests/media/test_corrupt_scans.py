"""Corrupt JPEG scan data is flagged as damaged. Harmless irregularities are not."""

import random
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from nearshot.media.decoders.jpeg_syntax import DHT, DQT, SOS, JpegSegment, join_segments
from tests.media.samples import (
    compute_mean_error,
    decode_bytes,
    encode_image,
    make_gradient,
)

ENCODINGS = {
    "baseline": {"subsampling": 2},
    "optimized": {"optimize": True},
    "restart markers": {"restart_marker_rows": 1},
    "progressive": {"progressive": True},
}
SINGLE_SCAN_ENCODINGS = ["baseline", "optimized", "restart markers"]


def build_jpeg(encoding="baseline", seed=0, mode="RGB"):
    """Encode a gradient with noise, so that its scan data is as varied as a photo's."""
    noise = np.random.default_rng(seed).normal(0, 6, (192, 256, 3))
    pixels = (np.asarray(make_gradient((256, 192), seed)) + noise).clip(0, 255).astype(np.uint8)
    return encode_image(
        Image.fromarray(pixels).convert(mode), "JPEG", quality=90, **ENCODINGS[encoding]
    )


def corrupt_scan(data, corruption, rng):
    offset = rng.randrange(len(data) // 3, len(data) * 3 // 4)
    replacement, replaced_count = {
        "zeroed": (bytes(200), 200),
        "erased": (b"\xff" * 200, 200),
        "missing": (b"", 512),
        "repeated": (data[offset - 512 : offset], 0),
        "stray marker": (b"\xff\xc9", 2),
        "early end": (b"\xff\xd9", 2),
    }[corruption]
    return data[:offset] + replacement + data[offset + replaced_count :]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "corruption", ["zeroed", "erased", "missing", "repeated", "stray marker", "early end"]
)
def test_corrupt_scan_data_is_read_and_flagged(encoding, corruption):
    for seed in range(4):
        data = corrupt_scan(build_jpeg(encoding, seed), corruption, random.Random(seed))
        for min_short_side in (None, 16):
            loaded = decode_bytes(data, min_short_side)
            assert loaded.metadata.damaged, seed
            top_rows = loaded.image.resize((32, 24), Image.Resampling.BOX).crop((0, 0, 32, 3))
            assert (
                compute_mean_error(top_rows, make_gradient((256, 192), seed).crop((0, 0, 256, 24)))
                < 4
            )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_most_files_with_flipped_bytes_are_flagged(encoding):
    """Flips that leave the number of blocks unchanged give valid scan data."""
    data = build_jpeg(encoding)
    rng = random.Random(0)
    flagged_count = 0
    for _ in range(20):
        flipped = bytearray(data)
        for offset in rng.sample(range(len(data) // 3, len(data) - 2), 20):
            flipped[offset] ^= 0xFF
        if decode_bytes(bytes(flipped), 16).metadata.damaged:
            flagged_count += 1
    assert flagged_count >= 15


def test_zeroed_run_is_flagged_by_the_dc_only_decoder(low_memory_decoders):
    data = build_jpeg("progressive")
    assert decode_bytes(data[:-700] + bytes(200) + data[-500:], 16).metadata.damaged
    assert not decode_bytes(data[:-2] + bytes(200) + data[-2:], 16).metadata.damaged


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("padding", [b"\0", bytes(9), bytes(3000), b"\xff" * 100, b"\xaa" * 100])
def test_padding_before_the_end_marker_is_not_damage(encoding, padding):
    data = build_jpeg(encoding)
    loaded = decode_bytes(data[:-2] + padding + data[-2:])
    assert not loaded.metadata.damaged
    assert loaded.image == decode_bytes(data).image


@pytest.mark.parametrize("encoding", SINGLE_SCAN_ENCODINGS)
@pytest.mark.parametrize("byte_count", [1, 2, 7, 40, 2000])
def test_garbage_before_the_end_marker_is_not_damage(encoding, byte_count):
    data = build_jpeg(encoding)
    garbage = random.Random(byte_count).randbytes(byte_count).replace(b"\xff", b"\1")
    assert not decode_bytes(data[:-2] + garbage + data[-2:], 16).metadata.damaged


def test_padding_before_restart_markers_is_not_damage():
    data = build_jpeg("restart markers").replace(b"\xff\xd0", bytes(12) + b"\xff\xd0")
    assert not decode_bytes(data).metadata.damaged


@pytest.mark.parametrize(
    ("original", "irregular"),
    [
        (b"\xff\xdb", b"\0\0junk\xff\xdb"),
        (b"JFIF\0\1\1", b"JFIF\0\2\1"),
        (b"\x11\0\x3f\0", b"\x11\0\0\0"),
    ],
    ids=["bytes between segments", "unknown JFIF version", "zeroed scan parameters"],
)
def test_irregular_header_is_not_damage_and_masks_no_damage(original, irregular):
    assert original in build_jpeg()
    data = build_jpeg().replace(original, irregular, 1)
    assert not decode_bytes(data).metadata.damaged
    assert decode_bytes(corrupt_scan(data, "missing", random.Random(0))).metadata.damaged


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("encoding", ["optimized", "progressive"])
def test_zero_bytes_of_a_flat_area_are_not_damage(mode, encoding):
    image = Image.new(mode, (512, 512), "white")
    image.paste(make_gradient((32, 32)), (480, 480))
    data = encode_image(image, "JPEG", **ENCODINGS[encoding])
    assert bytes(100) in data
    assert not decode_bytes(data).metadata.damaged


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("scale", [1, 2, 8])
def test_intact_files_decode_to_the_same_pixels_as_in_pillow(mode, encoding, scale):
    data = build_jpeg(encoding, mode=mode)
    expected = Image.open(BytesIO(data))
    expected.draft(None, (256 // scale, 192 // scale))
    loaded = decode_bytes(data, min_short_side=expected.height * 3 // 4)
    assert not loaded.metadata.damaged
    assert loaded.image.tobytes() == expected.convert("RGB").tobytes()


@pytest.mark.parametrize("sampling", [(0x31, 0x11, 0x11), (0x22, 0x21, 0x11), (0x11, 0x22, 0x11)])
def test_unusual_sampling_factors_are_not_damage(sampling):
    """A gray image in which every block is two zero bits: no DC difference, and end of block."""
    components = b"".join(bytes([index, factors, 0]) for index, factors in enumerate(sampling, 1))
    one_code = b"\1" + bytes(15) + b"\0"
    segments = [
        JpegSegment(DQT, b"\0" + b"\1" * 64),
        JpegSegment(0xC0, b"\x08\0\x60\0\x60\3" + components),  # 96 by 96 pixels
        JpegSegment(DHT, b"\0" + one_code + b"\x10" + one_code),
        JpegSegment(SOS, b"\3\1\0\2\0\3\0\0\x3f\0"),
    ]
    loaded = decode_bytes(join_segments(segments) + bytes(120) + b"\xff\xd9")
    assert not loaded.metadata.damaged
    assert loaded.image.getcolors() == [(96 * 96, (128, 128, 128))]
