"""With `min_short_side`, each decoder returns the same image at a small but sufficient scale."""

from io import BytesIO

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from nearshot.media.decoders.jpeg_dc import decode_dc_image
from nearshot.media.thumbnails import THUMBNAIL_SIDE, decode_thumbnail, encode_thumbnail
from tests.media.samples import (
    FORMAT_NAMES,
    compute_mean_error,
    decode_bytes,
    encode_dng,
    encode_image,
    invert_orientation,
    make_gradient,
)

RED_IMAGE = Image.new("RGB", (96, 64), "red")


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_decoded_size_is_close_to_min_short_side(format_name, all_decoders):
    loaded = decode_bytes(encode_image(make_gradient((390, 260)), format_name), 24)
    assert 24 <= loaded.image.height < 4 * 24
    assert (loaded.metadata.width, loaded.metadata.height) == (390, 260)
    assert compute_mean_error(loaded.image, make_gradient()) < 5


@pytest.mark.parametrize("size", [(640, 480), (1280, 960), (2560, 1920), (4032, 3024)])
def test_size_decoded_for_indexing_suffices_for_a_thumbnail(size):
    image = decode_bytes(encode_image(Image.new("RGB", size), "JPEG"), 224).image
    assert THUMBNAIL_SIDE <= image.width < 1000


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("size", [(1, 1), (20_000, 200)])
def test_extreme_aspect_ratios_are_decoded(size, format_name, all_decoders):
    image = decode_bytes(encode_image(Image.new("L", size, 90), format_name), 224).image
    assert image.getcolors() == [(size[0] * size[1], (90, 90, 90))]
    assert decode_thumbnail(encode_thumbnail(image)).width == min(size[0], THUMBNAIL_SIDE)


def test_jpeg_above_pillow_pixel_limit_is_decoded_without_changing_the_limit():
    limit = Image.MAX_IMAGE_PIXELS
    loaded = decode_bytes(encode_image(Image.new("L", (22_000, 16_640), 90), "JPEG"), 224)
    assert (loaded.metadata.width, loaded.metadata.height) == (22_000, 16_640)
    assert loaded.image.size == (917, 694)
    assert loaded.image.getpixel((916, 693)) == (90, 90, 90)
    assert limit == Image.MAX_IMAGE_PIXELS


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    mode=st.sampled_from(["L", "RGB"]),
    subsampling=st.sampled_from(["4:4:4", "4:2:2", "4:2:0"]),
    quality=st.integers(20, 100),
    restart_interval=st.sampled_from([0, 1, 7]),
)
def test_dc_image_matches_libjpeg_at_one_eighth_scale(
    size, mode, subsampling, quality, restart_interval
):
    noise = np.random.default_rng(quality).integers(0, 256, (19, 19, 3), np.uint8)
    image = Image.fromarray(noise).resize((152, 152), Image.Resampling.NEAREST).crop((0, 0, *size))
    options = {
        "subsampling": subsampling,
        "quality": quality,
        "restart_marker_blocks": restart_interval,
    }
    data = encode_image(image.convert(mode), "JPEG", progressive=True, **options)

    dc_image = decode_dc_image(data, Image.open(BytesIO(data)))
    libjpeg_image = Image.open(BytesIO(data))
    libjpeg_image.draft("YCbCr", None)
    libjpeg_image.decoderconfig = (8, 0)  # Force 1/8 scale, which `draft` declines for tiny files.
    libjpeg_image._size = dc_image.size
    # libjpeg keeps more detail than the DC coefficients in subsampled chroma.
    band_count = 3 if mode == "RGB" and subsampling == "4:4:4" else 1
    for band in range(band_count):
        errors = np.asarray(dc_image.getchannel(band), int) - np.asarray(
            libjpeg_image.getchannel(band), int
        )
        assert np.abs(errors).max() <= 1


@pytest.mark.parametrize("subsampling", ["4:2:2", "4:2:0"])
def test_dc_only_decoder_preserves_subsampled_colors(subsampling, low_memory_decoders):
    data = encode_image(
        make_gradient((1000, 696)), "JPEG", progressive=True, subsampling=subsampling
    )
    loaded = decode_bytes(data, 87)
    assert loaded.image.size == (125, 87)
    assert compute_mean_error(loaded.image, make_gradient((1000, 696))) < 1.5
    assert not loaded.metadata.damaged


def test_heic_uses_its_thumbnail_if_large_enough():
    data = encode_image(make_gradient((384, 256)), "HEIC", thumbnails=[120])
    from_thumbnail, from_main_image = decode_bytes(data, 80), decode_bytes(data, 81)
    assert (from_thumbnail.image.size, from_main_image.image.size) == ((120, 80), (384, 256))
    assert from_thumbnail.metadata == from_main_image.metadata
    assert compute_mean_error(from_thumbnail.image, make_gradient()) < 5


def test_raw_uses_its_preview_if_large_enough():
    loaded = decode_bytes(encode_dng(make_gradient((300, 200)), preview=RED_IMAGE), 64)
    assert compute_mean_error(loaded.image, RED_IMAGE) == 0
    metadata = loaded.metadata
    assert (metadata.format, metadata.width, metadata.height) == ("RAW", 300, 200)
    assert (metadata.camera, str(metadata.taken)) == ("Maker Model 1", "2021-03-26 21:14:52")
    assert loaded.has_high_bit_depth


@pytest.mark.parametrize("preview", [RED_IMAGE, None])
@pytest.mark.parametrize(("min_short_side", "width"), [(65, 150), (101, 300), (None, 300)])
def test_raw_is_demosaiced_without_a_sufficient_preview(preview, min_short_side, width):
    image = decode_bytes(encode_dng(make_gradient((300, 200)), preview), min_short_side).image
    assert image.width == width
    assert compute_correlation(image, make_gradient()) > 0.95


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("min_short_side", [64, None])
def test_raw_orientation_is_applied_once(orientation, min_short_side):
    sensor = invert_orientation(make_gradient((300, 200)), orientation)
    preview = invert_orientation(make_gradient((96, 64)), orientation)
    loaded = decode_bytes(encode_dng(sensor, preview, orientation), min_short_side)
    assert (loaded.metadata.width, loaded.metadata.height) == (300, 200)
    assert compute_correlation(loaded.image, make_gradient()) > 0.95


def test_raw_with_truncated_sensor_data_falls_back_to_its_preview():
    loaded = decode_bytes(
        encode_dng(make_gradient((300, 200)), make_gradient(seed=1))[:-60_000], 224
    )
    assert compute_mean_error(loaded.image, make_gradient(seed=1)) == 0
    assert loaded.metadata.damaged


def test_camera_tiff_with_a_subifd_is_not_detected_as_raw():
    buffer = BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        writer.write(np.asarray(make_gradient()), subifds=1, extratags=[(271, "s", 0, "NIKON")])
        writer.write(np.asarray(make_gradient((48, 32))), subfiletype=1)
    loaded = decode_bytes(buffer.getvalue())
    assert (loaded.metadata.format, loaded.metadata.frames) == ("TIFF", 1)
    assert compute_mean_error(loaded.image, make_gradient()) == 0


def compute_correlation(image, expected):
    """Compare images regardless of brightness, which LibRaw adjusts automatically."""
    return np.corrcoef(np.ravel(image), np.ravel(expected.resize(image.size)))[0, 1]
