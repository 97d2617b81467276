"""Malformed or large metadata loses at most its own fields, and never the image."""

import random
import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from nearshot.media.formats import UnreadableImageError
from tests.media.samples import (
    build_adobe_rgb_profile,
    compute_mean_error,
    decode_bytes,
    encode_exif,
    encode_image,
    encode_tiff,
    invert_orientation,
    make_gradient,
)

EXIF = encode_exif({Tag.Model: "Model 7", Tag.XResolution: 72.0, Tag.Orientation: 6})
XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4"/>'
    b"</rdf:RDF></x:xmpmeta>"
)


def build_png_chunk(chunk_type, payload, checksum_error=0):
    checksum = zlib.crc32(chunk_type + payload) ^ checksum_error
    return len(payload).to_bytes(4) + chunk_type + payload + checksum.to_bytes(4)


def insert_png_chunk(data, chunk, next_chunk_type):
    offset = data.index(next_chunk_type) - 4
    return data[:offset] + chunk + data[offset:]


def build_rotated_file(format_name, **options):
    return encode_image(invert_orientation(make_gradient(), 6), format_name, exif=EXIF, **options)


def assert_is_upright_gradient(loaded, is_damaged=False):
    assert loaded.image.size == make_gradient().size
    assert compute_mean_error(loaded.image, make_gradient()) < 2
    assert loaded.metadata.damaged == is_damaged


def test_jpeg_with_overlapping_exif_values_keeps_its_other_fields():
    model_entry = struct.pack(">HHI", Tag.Model, 2, len("Model 7\0"))
    exif = EXIF.replace(model_entry, struct.pack(">HHI", Tag.Model, 2, 14)) + bytes(16)
    assert exif[: len(EXIF)] != EXIF
    assert_is_upright_gradient(
        decode_bytes(encode_image(invert_orientation(make_gradient(), 6), "JPEG", exif=exif))
    )


@pytest.mark.parametrize(
    ("marker", "payload"),
    [
        (0xE0, b"JFIF\0"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"MPF\0MM\0*\xff\xff\xff\xff"),
        (0xED, b"Photoshop 3.0\x008BIM\4\4"),
        (0xEE, b"Adobe"),
    ],
)
def test_jpeg_with_a_truncated_metadata_segment_keeps_the_others(marker, payload):
    data = build_rotated_file("JPEG")
    segment = bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload
    loaded = decode_bytes(data[:2] + segment + data[2:])
    assert_is_upright_gradient(loaded)
    assert loaded.metadata.camera == "Model 7"


@pytest.mark.parametrize("length_error", [-800, -300, 10, 30_000])
def test_jpeg_with_a_wrong_exif_length_yields_the_image_and_not_its_thumbnail(length_error):
    thumbnail = encode_image(make_gradient((16, 16), seed=1), "JPEG", quality=30)
    data = bytearray(
        encode_image(
            make_gradient(), "JPEG", exif=encode_exif({Tag.Make: "M"}) + bytes(400) + thumbnail
        )
    )
    offset = data.index(b"\xff\xe1") + 2
    struct.pack_into(">H", data, offset, int.from_bytes(data[offset : offset + 2]) + length_error)
    loaded = decode_bytes(bytes(data))
    assert loaded.image == decode_bytes(encode_image(make_gradient(), "JPEG")).image


@pytest.mark.parametrize("next_chunk_type", [b"IDAT", b"IEND"])
@pytest.mark.parametrize(
    "chunk",
    [
        build_png_chunk(b"tEXt", b"Comment\0text", checksum_error=1),
        build_png_chunk(b"prVt", b"private", checksum_error=1),
        build_png_chunk(b"zTXt", b"Comment\0\7unknown compression"),
        build_png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2 << 20))),
        build_png_chunk(b"tEXt", b"transparency\0text"),
        build_png_chunk(b"iCCP", b"no separator"),
        build_png_chunk(b"pHYs", b"\1"),
    ],
    ids=lambda chunk: chunk[4:20].decode("latin-1"),
)
def test_png_with_a_bad_ancillary_chunk_keeps_its_other_fields(
    chunk, next_chunk_type, all_decoders
):
    loaded = decode_bytes(insert_png_chunk(build_rotated_file("PNG"), chunk, next_chunk_type), 64)
    assert_is_upright_gradient(loaded)
    assert loaded.metadata.camera == "Model 7"


def test_png_with_megabytes_of_xmp_keeps_its_fields(all_decoders):
    payload = b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP + b" " * (3 << 20))
    data = insert_png_chunk(build_rotated_file("PNG"), build_png_chunk(b"iTXt", payload), b"IDAT")
    loaded = decode_bytes(data, 64)
    assert_is_upright_gradient(loaded)
    assert loaded.metadata.rating == 4


def test_png_with_a_large_profile_is_converted_through_it():
    profile = build_adobe_rgb_profile()
    expected = decode_bytes(encode_image(make_gradient(), "PNG", icc_profile=profile)).image
    assert (
        decode_bytes(
            encode_image(make_gradient(), "PNG", icc_profile=profile + bytes(2 << 20))
        ).image
        == expected
    )


@pytest.mark.parametrize("length", [2, 40, 1 << 30])
@pytest.mark.parametrize(
    ("format_name", "chunk_type"), [("PNG", b"iCCP"), ("WEBP", b"ICCP"), ("WEBP", b"XMP ")]
)
def test_wrong_chunk_length_is_decoded_and_flagged(format_name, chunk_type, length):
    data = bytearray(build_rotated_file(format_name, icc_profile=b"not a profile" * 9, xmp=XMP))
    if format_name == "PNG":
        struct.pack_into(">I", data, data.index(chunk_type) - 4, length)
    else:
        struct.pack_into("<I", data, data.index(chunk_type) + 4, length)
    loaded = decode_bytes(bytes(data))
    assert loaded.metadata.damaged
    assert (
        min(
            compute_mean_error(loaded.image, invert_orientation(make_gradient(), orientation))
            for orientation in (1, 6)
        )
        < 2
    )


def test_png_with_a_bad_header_checksum_is_still_rejected():
    data = bytearray(encode_image(make_gradient(), "PNG"))
    data[19] ^= 1  # the width
    with pytest.raises(UnreadableImageError):
        decode_bytes(bytes(data))


def test_avif_with_invalid_exif_keeps_its_rotation_and_xmp():
    data = build_rotated_file("AVIF", xmp=XMP)
    loaded = decode_bytes(data.replace(b"MM\0*", b"junk").replace(b"II*\0", b"junk"))
    assert_is_upright_gradient(loaded)
    assert loaded.metadata.rating == 4


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "HEIC", "AVIF", "JXL"])
def test_random_bytes_in_exif_never_affect_the_pixels(format_name):
    data = encode_image(
        make_gradient(),
        format_name,
        exif=encode_exif({Tag.Model: "Model 7", Tag.XResolution: 72.0}),
    )
    exif_offset = data.index(b"MM\0*")
    expected = decode_bytes(data).image
    rng = random.Random(0)
    for _ in range(20):
        corrupt_data = bytearray(data)
        corrupt_data[exif_offset + rng.randrange(48)] = rng.randrange(256)
        loaded = decode_bytes(bytes(corrupt_data))
        assert loaded.image == expected
        assert not loaded.metadata.damaged


@pytest.mark.parametrize(
    "tag", [Tag.Orientation, Tag.XMLPacket, Tag.IPTCNAA, Tag.InterColorProfile, Tag.ExifOffset]
)
@pytest.mark.parametrize("tag_type", range(1, 13))
def test_tiff_with_a_metadata_tag_of_any_type_is_read(tag, tag_type):
    data = encode_tiff(
        np.asarray(make_gradient()), byteorder="<", extratags=[(65000, "B", 64, b"\x63" * 64)]
    )
    entry = struct.pack("<HHI", 65000, 1, 64)
    assert entry in data
    assert_is_upright_gradient(
        decode_bytes(data.replace(entry, struct.pack("<HHI", tag, tag_type, 8)))
    )


@pytest.mark.parametrize(
    "extension",
    [b"\xff\0", b"\xff\x0bNETSCAPE2.0\0", b"\xfe\0", b"\xfe" + (b"\xff" * 256) * 5000 + b"\0"],
    ids=["empty application", "empty loop count", "empty comment", "large comment"],
)
def test_gif_with_an_unusual_extension_is_read(extension):
    data = encode_image(make_gradient(), "GIF")
    palette_end = 13 + len(Image.open(BytesIO(data)).getpalette())
    assert data[palette_end : palette_end + 1] in (b"!", b",")
    loaded = decode_bytes(data[:palette_end] + b"!" + extension + data[palette_end:])
    assert loaded.image == decode_bytes(data).image


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_exif_text_is_decoded_as_utf8_or_else_latin1(encoding):
    exif = encode_exif({Tag.Model: "Voigtländer".encode(encoding)})
    assert (
        decode_bytes(encode_image(make_gradient(), "JPEG", exif=exif)).metadata.camera
        == "Voigtländer"
    )
