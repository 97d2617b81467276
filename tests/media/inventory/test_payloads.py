"""Payloads and richer encodings protect a file."""

import random
import struct
import zlib
from io import BytesIO

import pillow_heif
import pytest
from PIL import Image

from tests.media.inventory.samples import (
    FORMATS,
    P3_COLORANTS,
    SRGB_COLORANTS,
    append_box,
    encode_file,
    encode_with_addition,
    get_protection_reason,
    insert_photoshop_resource,
    insert_png_chunk,
    list_addition_kinds,
    make_exif,
    make_icc_profile,
    make_image,
    parse_file,
)


@pytest.mark.parametrize("image_format", FORMATS)
def test_plain_file_is_fully_accounted_for(image_format):
    inventory = parse_file(encode_file(image_format))
    assert (inventory.entries, inventory.error) == ((), None)
    assert inventory.encoding.color_mode == "RGB"
    assert get_protection_reason(encode_file(image_format)) is None


@pytest.mark.parametrize("image_format", FORMATS)
def test_random_unknown_content_protects_unless_the_keeper_has_it(image_format):
    for kind in list_addition_kinds(image_format):
        for seed in range(4):
            candidate = encode_with_addition(random.Random(seed), kind, image_format)
            assert get_protection_reason(candidate, encode_file(image_format)).startswith(
                "it has "
            ), (kind, seed)
            assert get_protection_reason(candidate, candidate) is None, (kind, seed)


@pytest.mark.parametrize("image_format", FORMATS)
@pytest.mark.parametrize("trailer", [b"x", bytes(64)], ids=["one byte", "zeros"])
def test_minimal_trailers_protect(image_format, trailer):
    assert get_protection_reason(encode_file(image_format) + trailer) is not None


@pytest.mark.parametrize("options", [{"lossless": True}, {"lossless": False, "quality": 80}])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_end_of_a_jpeg_xl_codestream_is_found(mode, options):
    data = encode_file("JXL", make_image((600, 300), mode), effort=1, **options)  # several groups
    inventory = parse_file(data)
    assert (inventory.entries, inventory.error) == ((), None)
    assert (inventory.encoding.width, inventory.encoding.height) == (600, 300)
    assert inventory.encoding.has_alpha == (mode == "RGBA")
    assert "trailer" in get_protection_reason(data + b"x", data)


@pytest.mark.parametrize("options", [{"progressive": True}, {"restart_marker_blocks": 1}])
def test_all_jpeg_scans_are_image_data(options):
    assert get_protection_reason(encode_file(**options)) is None


def test_embedded_videos_are_named():
    video = append_box(b"", b"ftyp", b"mp42") + bytes(100)
    expected = "it has an embedded video, which its keeper lacks"
    assert get_protection_reason(encode_file() + video) == expected
    assert get_protection_reason(append_box(encode_file("HEIF"), b"mpvd", video)) == expected


@pytest.mark.parametrize(
    ("image_format", "expected_label"),
    [
        ("MPO", "auxiliary images (MPF)"),
        ("TIFF", "further pages or layers"),
        ("PNG", "animation frames"),
        ("GIF", "animation frames"),
        ("WEBP", "animation frames"),
        ("AVIF", "an embedded video"),
    ],
)
def test_further_images_protect(image_format, expected_label):
    candidate = encode_file(image_format, save_all=True, append_images=[make_image().rotate(180)])
    assert expected_label in get_protection_reason(candidate)


def test_second_heif_image_protects_but_a_thumbnail_does_not():
    assert (
        get_protection_reason(encode_file("HEIF", make_image((128, 96)), thumbnails=[64])) is None
    )
    heif, stream = pillow_heif.from_pillow(make_image()), BytesIO()
    heif.add_from_pillow(make_image().rotate(180))
    heif.save(stream)
    assert "another image" in get_protection_reason(stream.getvalue())


def test_heif_auxiliary_image_is_named():
    with_alpha = encode_file("AVIF", Image.new("RGBA", (64, 48), (9, 9, 9, 9)))
    assert "alpha channel" in get_protection_reason(with_alpha)
    assert "a depth map" in get_protection_reason(
        with_alpha.replace(b"auxiliary:alpha", b"auxiliary:depth")
    )


def test_photoshop_layers_and_paths_protect():
    assert "Photoshop layers" in get_protection_reason(
        encode_file("TIFF", exif=make_exif({37724: b"8BIMLayr" * 9}))
    )
    assert "a Photoshop path" in get_protection_reason(
        insert_photoshop_resource(encode_file(), 2000, bytes(26))
    )
    assert (
        get_protection_reason(insert_photoshop_resource(encode_file(), 0x03ED, bytes(16))) is None
    )  # resolution


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_wider_gamut_protects_unless_the_keeper_has_it(image_format):
    candidate = encode_file(image_format, icc_profile=make_icc_profile(P3_COLORANTS, b"one vendor"))
    srgb_keeper = encode_file(icc_profile=make_icc_profile(SRGB_COLORANTS))
    assert "Display P3" in get_protection_reason(candidate, srgb_keeper)
    assert get_protection_reason(srgb_keeper, candidate) is None
    assert (
        get_protection_reason(
            candidate, encode_file(icc_profile=make_icc_profile(P3_COLORANTS, b"other"))
        )
        is None
    )


def test_cicp_codes_compare_with_profiles():
    keeper = encode_file(icc_profile=make_icc_profile(P3_COLORANTS))
    assert (
        get_protection_reason(
            insert_png_chunk(encode_file("PNG"), b"cICP", bytes([12, 13, 0, 1])), keeper
        )
        is None
    )
    assert "HDR" in get_protection_reason(
        insert_png_chunk(encode_file("PNG"), b"cICP", bytes([12, 16, 0, 1])), keeper
    )


@pytest.mark.parametrize(
    ("image_format", "mode", "expected"),
    [
        ("JPEG", "CMYK", "its color mode is CMYK, and its keeper's is RGB"),
        ("TIFF", "LAB", "its color mode is Lab, and its keeper's is RGB"),
        ("PNG", "RGBA", "it has an alpha channel, which its keeper lacks"),
        ("TIFF", "RGBA", "it has an alpha channel, which its keeper lacks"),
        ("WEBP", "RGBA", "it has an alpha channel, which its keeper lacks"),
    ],
)
def test_another_color_mode_protects(image_format, mode, expected):
    assert get_protection_reason(encode_file(image_format, Image.new(mode, (64, 48)))) == expected


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_greater_bit_depth_protects(image_format):
    file_16_bit, file_8_bit = (
        encode_file(image_format, Image.new(mode, (8, 8))) for mode in ("I;16", "L")
    )
    assert (
        get_protection_reason(file_16_bit, file_8_bit)
        == "its bit depth is 16, and its keeper's is 8"
    )
    assert get_protection_reason(file_8_bit, file_16_bit) is None


@pytest.mark.parametrize(
    ("size", "subsampling", "is_protected"),
    [
        ((201, 151), "4:4:4", True),
        ((201, 151), "4:2:2", True),
        ((201, 151), "4:2:0", False),
        ((150, 113), "4:4:4", True),
        ((101, 76), "4:4:4", False),
    ],
)
def test_chroma_resolution_allows_for_scale(size, subsampling, is_protected):
    keeper = encode_file(image=make_image((201, 151)), subsampling="4:2:0")
    expected = "it has less chroma subsampling than its keeper" if is_protected else None
    for image_format in ("JPEG", "AVIF"):
        candidate = encode_file(image_format, make_image(size), subsampling=subsampling)
        assert get_protection_reason(candidate, keeper) == expected


@pytest.mark.parametrize("is_progressive", [False, True])
def test_data_before_the_jpeg_end_marker_protects(is_progressive):
    plain = encode_file(progressive=is_progressive)
    annotated = plain[:-2] + b"A note that no decoder shows" + plain[-2:]
    expected = "it has data after its compressed image stream, which its keeper lacks"
    assert get_protection_reason(annotated, plain) == expected
    assert get_protection_reason(annotated, annotated) is None
    assert get_protection_reason(plain[:-2] + bytes(40) + plain[-2:], plain) is None


def test_data_after_the_png_stream_protects():
    plain = encode_file("PNG")
    body = b"IDATA note"
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    expected = "it has data after its compressed image stream, which its keeper lacks"
    assert get_protection_reason(plain[:-12] + chunk + plain[-12:], plain) == expected
