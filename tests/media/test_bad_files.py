"""A bad file is partly decoded, or rejected with a reason. I/O errors are reported as such."""

import errno
import os
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from nearshot.media import formats
from nearshot.media.formats import UnreadableImageError
from nearshot.media.reader import read_image
from tests.media.samples import (
    FORMAT_NAMES,
    compute_mean_error,
    decode_bytes,
    encode_dng,
    encode_exif,
    encode_image,
    encode_tiff,
    invert_orientation,
    make_gradient,
)

TOP_ROWS_BOX = (0, 0, 192, 32)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty file"),
        (b"BMW service notes", "not a picture in a known format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a picture in a known format"),
        (b"\0\0\0\x14ftypqt  \0\0\0\0qt  ", "not a picture in a known format"),
        (b"\xff\xd8\xff" + bytes(500), "JPEG file that is damaged or of an unsupported kind"),
    ],
)
def test_non_image_is_rejected_with_a_reason(data, reason):
    with pytest.raises(UnreadableImageError) as raised:
        decode_bytes(data)
    assert raised.value.reason == reason


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(UnreadableImageError, match="not a regular file"):
        read_image(tmp_path / "pipe.jpg")


@pytest.mark.parametrize("missing_bytes", [1, 2, 500, 2000])
@pytest.mark.parametrize("progressive", [False, True])
def test_truncated_jpeg_is_decoded_and_flagged(missing_bytes, progressive, all_decoders):
    data = encode_image(make_gradient((384, 256)), "JPEG", progressive=progressive)
    zero_padded_data = data[:-missing_bytes] + bytes(
        missing_bytes
    )  # as an interrupted copy may leave it
    for truncated_data in (data[:-missing_bytes], zero_padded_data):
        loaded = decode_bytes(truncated_data, 32)
        assert loaded.metadata.damaged
        top_half = loaded.image.resize((48, 32), Image.Resampling.BOX).crop((0, 0, 48, 16))
        assert compute_mean_error(top_half, make_gradient((384, 256)).crop((0, 0, 384, 128))) < 3


@pytest.mark.parametrize("progressive", [False, True])
def test_video_appended_to_a_jpeg_is_not_damage(progressive, all_decoders):
    data = (
        encode_image(make_gradient(), "JPEG", progressive=progressive)
        + b"\0\0\0\x18ftypmp42"
        + bytes(200_000)
    )
    assert not decode_bytes(data, 8).metadata.damaged


@pytest.mark.parametrize("format_name", ["PNG", "GIF", "TIFF"])
def test_truncated_file_keeps_its_leading_rows(format_name, all_decoders):
    image = make_gradient((192, 128))
    data = (
        encode_tiff(np.asarray(image), rowsperstrip=8)
        if format_name == "TIFF"
        else encode_image(image, format_name)
    )
    loaded = decode_bytes(data[: len(data) * 3 // 4], 224)
    assert loaded.metadata.damaged
    assert compute_mean_error(loaded.image.crop(TOP_ROWS_BOX), image.crop(TOP_ROWS_BOX)) < 4


@pytest.mark.parametrize("orientation", [3, 6])
def test_truncated_tiff_is_still_oriented(orientation, all_decoders):
    pixels = np.asarray(invert_orientation(make_gradient(), orientation))
    data = encode_tiff(pixels, rowsperstrip=1, extratags=[(Tag.Orientation, "H", 1, orientation)])
    loaded = decode_bytes(data[:-100], 224)
    assert loaded.metadata.damaged
    assert loaded.image.size == (loaded.metadata.width, loaded.metadata.height) == (96, 64)
    assert compute_mean_error(loaded.image, make_gradient()) < 4


def test_file_truncated_before_its_first_row_is_rejected():
    data = encode_image(make_gradient(), "PNG")
    with pytest.raises(UnreadableImageError, match="damaged from its start"):
        decode_bytes(data[: data.index(b"IDAT") + 14])


@pytest.mark.parametrize("format_name", [*FORMAT_NAMES, "RAW"])
def test_truncation_at_any_offset_is_flagged_or_rejected(format_name):
    data = (
        encode_dng(make_gradient())
        if format_name == "RAW"
        else encode_image(make_gradient(), format_name)
    )
    intact_image = decode_bytes(data).image
    for length in np.linspace(1, len(data) - 1, 25, dtype=int):
        with suppress(UnreadableImageError):
            loaded = decode_bytes(data[:length])
            assert (
                loaded.metadata.damaged or compute_mean_error(loaded.image, intact_image) < 0.1
            ), length


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_flipped_bits_yield_an_image_or_a_reason_and_no_warning(format_name, all_decoders):
    exif = encode_exif({Tag.Make: "Maker", Tag.Orientation: 6})
    options = {"progressive": True} if format_name == "JPEG" else {}
    data = np.frombuffer(encode_image(make_gradient(), format_name, exif=exif, **options), np.uint8)
    rng = np.random.default_rng(0)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        for _ in range(20):
            corrupt_data = data.copy()
            offsets = rng.integers(0, min(len(data), 600), 2)
            corrupt_data[offsets] ^= 1 << int(rng.integers(0, 8))
            with suppress(UnreadableImageError):
                assert decode_bytes(corrupt_data.tobytes(), 8).image.mode == "RGB"
    assert not caught_warnings


def test_system_names_match_only_in_full():
    filenames = ["._a.jpg", ".thumbnails", "@eaDir", "$Recycle.Bin", "recycler photos", "a.b.jpg"]
    assert [formats.is_hidden_or_system(filename) for filename in filenames] == [True] * 4 + [
        False
    ] * 2


def encode_with_declared_size(format_name, side):
    """Return a small file whose header declares its width and height as `side`."""
    data = bytearray(encode_image(make_gradient(), format_name))
    match format_name:
        case "JPEG":
            struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
        case "PNG":
            struct.pack_into(">II", data, 16, side, side)
            struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
        case "GIF":
            struct.pack_into("<HH", data, 6, side, side)
        case "BMP":
            struct.pack_into("<II", data, 18, side, side)
        case "TIFF":
            for tag in (Tag.ImageWidth, Tag.ImageLength):
                struct.pack_into("<I", data, data.index(struct.pack("<HHI", tag, 4, 1)) + 8, side)
        case "HEIC" | "AVIF":
            struct.pack_into(">II", data, data.index(b"ispe") + 8, side, side)
        case "WEBP":
            data = bytearray(
                encode_image(
                    make_gradient(), format_name, exif=encode_exif({Tag.Make: "adds a canvas"})
                )
            )
            data[24:30] = (side - 1).to_bytes(3, "little") * 2
        case "JXL":  # a 30-bit height, and an aspect ratio of 1:1
            data = b"\xff\x0a" + (0b110 | (side - 1) << 3 | 1 << 33).to_bytes(40, "little")
    return data


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_header_above_max_pixels_is_rejected(format_name):
    with pytest.raises(UnreadableImageError, match="limit of 1,000 megapixels"):
        decode_bytes(encode_with_declared_size(format_name, 60_000), 224)


@pytest.mark.parametrize(
    ("format_name", "min_short_side"),
    [("GIF", 224), ("BMP", 224), ("JXL", 224), ("JPEG", None), ("PNG", None)],
)
def test_full_size_decoding_has_a_lower_pixel_limit(format_name, min_short_side):
    with pytest.raises(UnreadableImageError, match="limit of 300 megapixels"):
        decode_bytes(encode_with_declared_size(format_name, 20_000), min_short_side)


@pytest.mark.parametrize("format_name", [*FORMAT_NAMES, "RAW"])
def test_every_decoder_enforces_max_decoded_pixels(format_name, monkeypatch):
    data = (
        encode_dng(make_gradient())
        if format_name == "RAW"
        else encode_image(make_gradient(), format_name)
    )
    monkeypatch.setattr(formats, "MAX_DECODED_PIXELS", 96 * 64 - 1)
    with pytest.raises(UnreadableImageError, match="limit"):
        decode_bytes(data)


def test_image_above_max_side_is_rejected():
    with pytest.raises(UnreadableImageError, match="limit of 200,000 pixels"):
        decode_bytes(encode_image(Image.new("1", (200_001, 1)), "PNG"), 224)


def test_file_above_max_file_bytes_is_rejected():
    class OversizedFile(BytesIO):
        def seek(self, offset, whence=os.SEEK_SET):
            return formats.MAX_FILE_BYTES + 1 if whence == os.SEEK_END else super().seek(offset)

    with pytest.raises(UnreadableImageError, match="limit of 4 GB"):
        read_image(OversizedFile(encode_image(make_gradient(), "JPEG")))


@pytest.mark.filterwarnings("ignore:Exception ignored from cffi callback")
@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_io_error_is_not_reported_as_a_corrupt_file(format_name, all_decoders):
    data = encode_image(make_gradient((192, 128)), format_name)

    class FailingFile(BytesIO):
        def read(self, size=-1):
            chunk = super().read(size)
            if self.tell() > len(data) * 0.9:
                raise OSError(errno.EIO, "Input/output error")
            return chunk

    with pytest.raises(OSError, match="Input/output error"):
        read_image(FailingFile(data), 224)


def test_concurrent_reads_restore_pillow_settings():
    original_settings = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    contents = [encode_image(make_gradient(seed=seed), "PNG") for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(decode_bytes, contents))
    for seed, result in enumerate(results):
        assert compute_mean_error(result.image, make_gradient(seed=seed)) == 0
    assert original_settings == (Image.MAX_IMAGE_PIXELS, warnings.filters)
