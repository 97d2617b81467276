"""Geometric verification of thumbnail pairs, without a library."""

from random import Random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from skimage import data

from benchmarks.data.edits import VISIBLE_EDITS
from nearshot.duplicates.matching.matcher import RETRY_MAX_KEYPOINTS
from nearshot.duplicates.types import Kind
from tests.duplicates.helpers import match_images
from tests.support.scenes import add_grain, load_sample_photo, make_scene, resize_image


@pytest.mark.parametrize(
    "edit", ["heavy_crop", "frame", "screenshot", "monochrome", "tilt", "stretch"]
)
def test_original_is_preferred_in_either_order(edit):
    original = load_sample_photo("coffee")
    edited = VISIBLE_EDITS[edit](original, Random(1))
    assert match_images(original, edited, RETRY_MAX_KEYPOINTS).result.preference == 1
    assert match_images(edited, original, RETRY_MAX_KEYPOINTS).result.preference == -1


@pytest.mark.parametrize("sigma", [1.5, 2.5, 3.5])
def test_blurred_photo_matches_its_original(sigma):
    original = resize_image(load_sample_photo("astronaut"), 0.6)
    blurred = original.filter(ImageFilter.GaussianBlur(sigma))
    assert match_images(original, blurred).result.kind is Kind.EDIT


def test_uncropped_image_is_preferred_over_trim_of_few_pixels():
    trimmed = make_scene(1).crop((3, 2, 316, 238))
    assert match_images(make_scene(1), trimmed).result == (Kind.EDIT, 1, "the whole picture")


def test_sepia_is_not_preferred_over_color_or_gray():
    original = load_sample_photo("astronaut")
    gray = original.convert("L")
    sepia = ImageOps.colorize(gray, "#2a1705", "#fff2d0", "#a07040")
    assert match_images(original, sepia).result.preference == 1
    assert match_images(gray.convert("RGB"), sepia).result.preference >= 0


def test_stereo_pair_is_not_an_edit():
    left, right, _ = map(Image.fromarray, data.stereo_motorcycle())
    assert match_images(left, right).result.kind is not Kind.EDIT


@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(st.floats(0.8, 2), st.integers(0, 3))
def test_slight_parallax_is_classified_as_similar(shift_pixels, seed):
    """Bands of the scene lie at two depths, in an order that no shear explains."""
    first = make_scene(seed)
    second = first.copy()
    for top, direction in zip(range(0, 240, 40), [1, -1, -1, 1, 1, -1], strict=True):
        shifted = first.rotate(0, Image.Resampling.BICUBIC, translate=(shift_pixels * direction, 0))
        second.paste(shifted.crop((0, top, 320, top + 40)), (0, top))
    assert match_images(first, second).result.kind is Kind.SIMILAR


def make_low_detail_images(noise_seed):
    halves = Image.new("RGB", (640, 480), "#ddd")
    halves.paste("#222", (0, 240, 640, 480))
    rotated = halves.rotate(20, Image.Resampling.BICUBIC).crop((120, 100, 520, 380))
    sky = ImageOps.colorize(Image.linear_gradient("L").resize((640, 480)), "#47b", "#ade")
    black = Image.new("RGB", (640, 480), "#050505")
    date_stamp = black.copy()
    ImageDraw.Draw(date_stamp).text((520, 450), "2024 06 30", "orange", font_size=18)
    return [add_grain(image, noise_seed, 3) for image in (halves, rotated, sky, black, date_stamp)]


@pytest.mark.parametrize("index", range(5))
def test_low_detail_images_are_unrelated(index):
    image_a, image_b = make_low_detail_images(1)[index], make_low_detail_images(2)[index]
    assert match_images(image_a, image_b).result.kind is None


@pytest.mark.parametrize("edit", ["screenshot", "meme", "watermark", "frame"])
def test_shared_frame_or_caption_does_not_relate_images(edit):
    image_a = VISIBLE_EDITS[edit](make_scene(1), Random(0))
    image_b = VISIBLE_EDITS[edit](make_scene(2), Random(0))
    assert match_images(image_a, image_b).result.kind is None
