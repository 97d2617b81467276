"""Every orientation, bit depth, color space and transparency is normalized to upright sRGB."""

from io import BytesIO

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageDraw
from PIL.ExifTags import Base as Tag

from nearshot.media.reader import normalize_pillow_image, read_image
from nearshot.media.thumbnails import decode_thumbnail, encode_thumbnail
from tests.media.samples import (
    FORMAT_NAMES,
    HIGH_QUALITY_OPTIONS,
    build_adobe_rgb_profile,
    compute_mean_error,
    convert_color_space,
    decode_bytes,
    encode_16_bit_png,
    encode_exif,
    encode_image,
    encode_tiff,
    invert_orientation,
    make_gradient,
)

NO_DOWNSCALING = 1000  # Unlike None, this `min_short_side` allows the low-memory decoders.


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_format_is_detected_from_content(format_name, tmp_path):
    path = tmp_path / "misnamed.JPG"
    path.write_bytes(encode_image(make_gradient(), format_name))
    loaded = read_image(path)
    metadata = loaded.metadata
    assert (metadata.format, metadata.width, metadata.height, metadata.frames) == (
        format_name,
        96,
        64,
        1,
    )
    assert not any([metadata.damaged, loaded.has_high_bit_depth, loaded.has_transparency])
    assert (loaded.image.mode, loaded.image.size) == ("RGB", (96, 64))
    assert compute_mean_error(loaded.image, make_gradient()) < 4


def encode_with_orientation(format_name, orientation):
    """The HEIC and AVIF writers move the EXIF orientation into the container."""
    exif = encode_exif({Tag.Orientation: orientation})
    return encode_image(invert_orientation(make_gradient(), orientation), format_name, exif=exif)


def assert_upright(loaded):
    assert loaded.image.size == (loaded.metadata.width, loaded.metadata.height) == (96, 64)
    assert compute_mean_error(loaded.image, make_gradient()) < 3


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "HEIC", "AVIF"])
def test_orientation_is_applied_once(format_name, orientation):
    assert_upright(decode_bytes(encode_with_orientation(format_name, orientation)))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_name", ["PNG", "TIFF"])
def test_orientation_is_applied_once_when_streaming(format_name, orientation, low_memory_decoders):
    assert_upright(decode_bytes(encode_with_orientation(format_name, orientation), NO_DOWNSCALING))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_xl_applies_header_orientation_and_ignores_exif(orientation, tmp_path):
    source = tmp_path / "source.jpg"
    source.write_bytes(encode_with_orientation("JPEG", orientation))
    with Image.open(source) as image:
        assert_upright(decode_bytes(encode_image(image, "JXL", lossless_jpeg=True)))


def test_normalize_pillow_image_matches_read_image_and_preserves_its_input():
    data = encode_image(
        invert_orientation(make_gradient(), 6).convert("RGBA"),
        "PNG",
        exif=encode_exif({Tag.Orientation: 6}),
        icc_profile=build_adobe_rgb_profile(),
    )
    image = Image.open(BytesIO(data))
    normalized = normalize_pillow_image(image)
    assert normalized.tobytes() == decode_bytes(data).image.tobytes()
    assert normalize_pillow_image(normalized).tobytes() == normalized.tobytes()
    assert (image.mode, image.size, image.getexif()[Tag.Orientation]) == ("RGBA", (64, 96), 6)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
@pytest.mark.parametrize("format_name", ["PNG", "TIFF", "big-endian TIFF"])
def test_16_bit_file_matches_its_8_bit_equivalent(format_name, mode, all_decoders):
    image_8_bit = make_gradient().convert(mode)
    samples = np.asarray(image_8_bit).astype(np.uint16) * 257
    if format_name == "PNG":
        data = encode_16_bit_png(samples)
    else:
        data = encode_tiff(
            samples,
            photometric="rgb" if "RGB" in mode else "minisblack",
            extrasamples=["unassalpha"] if "A" in mode else None,
            byteorder=">" if "big" in format_name else "<",
        )
    loaded = decode_bytes(data, NO_DOWNSCALING)
    assert compute_mean_error(loaded.image, image_8_bit) < 0.5
    assert loaded.has_high_bit_depth
    assert not loaded.has_transparency


def test_floating_point_tiff_is_rescaled(all_decoders):
    gray = make_gradient().convert("L")
    assert (
        compute_mean_error(
            decode_bytes(encode_tiff(np.asarray(gray, np.float32) / 255), NO_DOWNSCALING).image,
            gray,
        )
        < 1
    )
    linear = ((np.asarray(make_gradient(), np.float32) / 255 + 0.055) / 1.055) ** 2.4
    assert (
        compute_mean_error(
            decode_bytes(encode_tiff(linear, photometric="rgb"), NO_DOWNSCALING).image,
            make_gradient(),
        )
        < 1
    )


def test_high_bit_depth_heic_and_jpeg_xl_are_rescaled_and_flagged():
    gray = make_gradient().convert("L")
    samples = np.asarray(gray).astype(np.uint16) * 257
    heic = BytesIO()
    pillow_heif.encode("I;16", gray.size, samples.tobytes(), heic, **HIGH_QUALITY_OPTIONS["HEIC"])
    linear = ((samples / 65535 + 0.055) / 1.055) ** 2.4 * 65535  # as the JPEG XL writer labels it
    for data in heic.getvalue(), encode_image(Image.fromarray(linear.astype(np.uint16)), "JXL"):
        loaded = decode_bytes(data)
        assert compute_mean_error(loaded.image, gray) < 2
        assert loaded.has_high_bit_depth


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "HEIC", "AVIF"])
def test_wide_gamut_is_converted_through_its_profile(format_name, all_decoders):
    _, p3_profile, _ = convert_color_space(make_gradient(), "p3")
    for profile, red in (p3_profile, (234, 51, 35)), (build_adobe_rgb_profile(), (219, 0, 0)):
        data = encode_image(Image.new("RGB", (64, 64), red), format_name, icc_profile=profile)
        assert decode_bytes(data, NO_DOWNSCALING).image.getpixel((9, 9)) == pytest.approx(
            (255, 0, 0), abs=8
        )


@pytest.mark.parametrize(
    ("primaries", "transfer", "encoded_color", "expected"),
    [
        (12, 13, (200, 100, 60), (215, 93, 46)),  # Display P3
        (9, 16, (109, 109, 109), (130, 130, 130)),  # PQ: 44 cd/m², 22% of reference white
        (9, 18, (97, 97, 97), (118, 118, 118)),  # HLG: the 18% gray card of BT.2408
    ],
)
def test_cicp_codes_are_used_without_a_profile(primaries, transfer, encoded_color, expected):
    codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
    solid_image = Image.new("RGB", (64, 64), encoded_color)
    srgb_box = b"colrnclx\0\x01\0\x0d"
    avif = encode_image(solid_image, "AVIF").replace(
        srgb_box, b"colrnclx\0%c\0%c" % (primaries, transfer)
    )
    for data in encode_image(solid_image, "HEIC", **codes), avif:
        assert decode_bytes(data).image.getpixel((9, 9)) == pytest.approx(expected, abs=4)


@pytest.mark.parametrize("format_name", ["JPEG", "TIFF"])
def test_cmyk_is_converted_through_its_profile(format_name, all_decoders):
    cmyk_image, profile, expected = convert_color_space(make_gradient(), "cmyk")
    assert (
        compute_mean_error(
            decode_bytes(
                encode_image(cmyk_image, format_name, icc_profile=profile), NO_DOWNSCALING
            ).image,
            expected,
        )
        < 2
    )
    assert (
        compute_mean_error(
            decode_bytes(encode_image(cmyk_image, format_name), NO_DOWNSCALING).image, expected
        )
        > 8
    )


def test_lab_is_converted(all_decoders):
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    lab = ImageCms.buildTransform(*profiles, "RGB", "LAB").apply(make_gradient())
    assert (
        compute_mean_error(
            decode_bytes(encode_image(lab, "TIFF"), NO_DOWNSCALING).image, make_gradient()
        )
        < 3
    )


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("profile_bytes", [10, 130, 200])
def test_malformed_profile_is_ignored(mode, profile_bytes):
    image = make_gradient().convert(mode)
    data = encode_image(image, "PNG", icc_profile=build_adobe_rgb_profile()[:profile_bytes])
    assert compute_mean_error(decode_bytes(data).image, image) == 0


def draw_transparent_rectangle(gray_level, box):
    """Every pixel has the same color, so only the alpha channel defines the shape."""
    image = Image.new("RGBA", (64, 64), (gray_level, gray_level, gray_level, 0))
    ImageDraw.Draw(image).rectangle(box, (gray_level, gray_level, gray_level, 255))
    return image


@pytest.mark.parametrize("gray_level", [0, 128, 255])
@pytest.mark.parametrize(
    ("format_name", "mode"),
    [("PNG", "LA"), ("PNG", "P"), ("GIF", "RGBA")]
    + [(format_name, "RGBA") for format_name in ("PNG", "WEBP", "TIFF", "HEIC", "AVIF", "JXL")],
)
def test_transparent_image_gets_a_contrasting_background(
    format_name, mode, gray_level, all_decoders
):
    loaded = decode_bytes(
        encode_image(
            draw_transparent_rectangle(gray_level, (8, 8, 31, 55)).convert(mode), format_name
        ),
        NO_DOWNSCALING,
    )
    gray = loaded.image.convert("L")
    assert gray.getpixel((20, 32)) == pytest.approx(gray_level, abs=3)
    assert abs(gray.getpixel((48, 32)) - gray_level) > 100
    assert loaded.has_transparency


@pytest.mark.parametrize("format_name", ["PNG", "TIFF"])
@pytest.mark.parametrize("mode", ["1", "P"])
def test_downscaling_averages_dithered_pixels(mode, format_name, all_decoders):
    image = make_gradient((384, 256)).convert(mode)
    downscaled = decode_bytes(encode_image(image, format_name), 10).image
    assert downscaled.size == (48, 32)
    assert compute_mean_error(downscaled, image) < 1.5


@pytest.mark.parametrize("format_name", ["GIF", "WEBP", "PNG", "TIFF", "AVIF"])
def test_frames_are_counted_and_the_first_is_read(format_name):
    later_frames = [make_gradient(seed=1), make_gradient(seed=2)]
    loaded = decode_bytes(
        encode_image(make_gradient(), format_name, save_all=True, append_images=later_frames)
    )
    assert loaded.metadata.frames == 3
    assert compute_mean_error(loaded.image, make_gradient()) < 4


def test_animated_jpeg_xl_reports_multiple_frames():
    black_then_white = bytes.fromhex(  # made with libjxl, since the binding writes only stills
        "ff0a41044d002026080401001c004b188b15820300080405003c004b188b15805dd4ff001892ae9af803"
    )
    assert decode_bytes(black_then_white).metadata.frames == 2


@pytest.mark.parametrize(("mp_type", "frame_count"), [(0x020002, 2), (0x010001, 1), (0, 1)])
def test_mpo_counts_views_but_no_preview_or_gain_map(mp_type, frame_count):
    data = bytearray(
        encode_image(make_gradient(), "MPO", save_all=True, append_images=[make_gradient(seed=1)])
    )
    second_entry_offset = data.index(b"MPF\0") + 70
    data[second_entry_offset : second_entry_offset + 4] = mp_type.to_bytes(4, "little")
    loaded = decode_bytes(data)
    assert (loaded.metadata.format, loaded.metadata.frames) == ("JPEG", frame_count)
    assert compute_mean_error(loaded.image, make_gradient()) < 4


@pytest.mark.parametrize(
    ("size", "expected"),
    [((504, 378), (384, 288)), ((100, 50), (100, 50)), ((2, 4000), (1, 384))],
)
def test_thumbnail_fits_max_side_and_is_never_upscaled(size, expected):
    thumbnail = decode_thumbnail(encode_thumbnail(make_gradient(size)))
    assert thumbnail.size == expected
    assert compute_mean_error(thumbnail, make_gradient(size)) < 3
