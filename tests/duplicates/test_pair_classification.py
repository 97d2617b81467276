"""Copies and visible edits are classified correctly, and the source file is preferred.

A pair's result is (kind, preference, reason). The preference is 1 for the first file, -1 for the
second and 0 for neither.
"""

from random import Random

import pillow_heif
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter
from PIL.ExifTags import Base as Tag

from benchmarks.data.edits import COPY_RECIPES, VISIBLE_EDITS, render_text_page
from nearshot.duplicates.types import Kind
from nearshot.media.reader import read_image
from tests.duplicates.helpers import FIRST_IS_SOURCE, SECOND_IS_SOURCE, compare_paths, match_images
from tests.support.scenes import add_grain, load_sample_photo, make_scene, resize_image, save_photo

PHOTO_NAMES = ["astronaut", "chelsea", "coffee"]
few_examples = settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])


@pytest.mark.parametrize("edit", VISIBLE_EDITS)
def test_visible_edit_matches_and_is_not_a_copy(edit, tmp_path):
    rng = Random(edit)
    original = load_sample_photo(rng.choice(PHOTO_NAMES))
    edited = VISIBLE_EDITS[edit](original, rng)
    assert match_images(original, edited).result.kind is Kind.EDIT
    paths = save_photo(tmp_path / "a.jpg", original), save_photo(tmp_path / "b.jpg", edited, 85)
    assert compare_paths(*paths).kind is Kind.EDIT


@pytest.mark.parametrize("photo_name", PHOTO_NAMES)
@pytest.mark.parametrize("recipe_name", COPY_RECIPES)
def test_copy_is_detected_and_original_is_preferred(recipe_name, photo_name, tmp_path):
    recipe = COPY_RECIPES[recipe_name]
    original = save_photo(tmp_path / "a.jpg", load_sample_photo(photo_name))
    image = recipe.transform(Image.open(original), Random(photo_name))
    copy = save_photo(tmp_path / f"b.{recipe.suffix}", image, min(recipe.qualities))
    assert compare_paths(original, copy)[:2] == FIRST_IS_SOURCE


def test_source_of_jpeg_and_png_pair_is_preferred(tmp_path):
    master = save_photo(tmp_path / "a.png", make_scene(1))
    jpeg = save_photo(tmp_path / "b.jpg", make_scene(1), 100)
    converted = save_photo(tmp_path / "c.png", Image.open(jpeg))
    assert compare_paths(master, jpeg)[:2] == FIRST_IS_SOURCE
    assert compare_paths(converted, jpeg)[:2] == SECOND_IS_SOURCE


def test_original_is_preferred_over_png_of_worse_copy(tmp_path):
    original = save_photo(tmp_path / "a.jpg", load_sample_photo("coffee"), 95)
    worse_copy = save_photo(tmp_path / "b.jpg", Image.open(original), 50)
    converted = save_photo(tmp_path / "c.png", Image.open(worse_copy))
    assert compare_paths(original, converted)[:2] == (Kind.EDIT, 1)
    assert compare_paths(converted, original)[:2] == (Kind.EDIT, -1)


def test_heic_is_preferred_over_its_jpeg_export(tmp_path):
    exif = Image.Exif()
    exif[Tag.Model] = "iPhone"
    heic = tmp_path / "a.heic"
    pillow_heif.from_pillow(load_sample_photo("coffee")).save(heic, exif=exif.tobytes())
    export = save_photo(tmp_path / "b.jpg", read_image(heic).image, 98, exif=exif)
    assert compare_paths(heic, export)[:2] == FIRST_IS_SOURCE


def test_original_is_preferred_over_enlargement_with_extra_tags(tmp_path):
    original = save_photo(tmp_path / "a.jpg", load_sample_photo("coffee"))
    enlarged = save_photo(tmp_path / "b.jpg", resize_image(Image.open(original), 2), 95, rating=3)
    assert compare_paths(original, enlarged).preference == 1


@pytest.mark.parametrize("trailer", [b"\0\0\0\x18ftypmp42", b'hdrgm:GainMapMax="2.3"'])
def test_file_with_embedded_video_or_gain_map_is_preferred(tmp_path, trailer):
    plain = save_photo(tmp_path / "a.jpg", make_scene(1))
    extended = tmp_path / "b.jpg"
    extended.write_bytes(plain.read_bytes() + trailer)
    assert compare_paths(plain, extended).preference == -1


def test_file_with_transparency_is_preferred(tmp_path):
    cutout = make_scene(1).convert("RGBA")
    cutout.paste((0, 0, 0, 0), (0, 0, 60, 60))
    transparent = save_photo(tmp_path / "a.png", cutout)
    opaque = save_photo(tmp_path / "b.png", read_image(transparent).image)
    assert compare_paths(opaque, transparent).preference == -1


def test_frames_that_differ_only_in_noise_are_not_copies(tmp_path):
    image = load_sample_photo("chelsea").filter(ImageFilter.GaussianBlur(1))
    frames = [save_photo(tmp_path / f"{seed}.jpg", add_grain(image, seed, 2.5)) for seed in (1, 2)]
    assert compare_paths(*frames).kind is Kind.EDIT


@few_examples
@given(st.integers(0, 99), st.integers(10, 20), st.sampled_from([1, 1, 0.8, 0.4]), st.booleans())
def test_pages_that_differ_in_one_digit_are_not_copies(
    tmp_path_factory, seed, font_size, second_scale, is_scanned
):
    directory = tmp_path_factory.mktemp("pages")
    quality = 40 + seed // 2
    paths = []
    for balance, scale in (1038, 1), (1088, second_scale):
        page = render_text_page(seed, balance, font_size)
        if is_scanned:
            page = add_grain(page.filter(ImageFilter.GaussianBlur(0.6)), 0, 3)
        paths.append(save_photo(directory / f"{balance}.jpg", resize_image(page, scale), quality))
    assert compare_paths(*paths).kind is Kind.EDIT


def test_reencoded_screenshot_is_a_copy(tmp_path):
    page = render_text_page(1, 1038)
    paths = save_photo(tmp_path / "a.png", page), save_photo(tmp_path / "b.jpg", page)
    assert compare_paths(*paths).kind is Kind.COPY


@few_examples
@given(st.integers(0, 315), st.integers(0, 235), st.sampled_from([1, 0.7]))
def test_small_mark_at_any_position_prevents_a_copy(tmp_path_factory, x, y, scale):
    directory = tmp_path_factory.mktemp("marks")
    original = make_scene(2, (323, 243))
    marked = original.copy()
    color = "black" if sum(original.getpixel((x + 5, y + 5))) > 380 else "white"
    ImageDraw.Draw(marked).rectangle((x + 3, y + 3, x + 7, y + 7), color)
    original_path = save_photo(directory / "a.jpg", original)
    marked_path = save_photo(directory / "b.jpg", resize_image(marked, scale), 70)
    assert compare_paths(original_path, marked_path).kind is Kind.EDIT


@few_examples
@given(st.integers(1, 40), st.integers(1, 400))
def test_images_of_any_size_can_be_compared(tmp_path_factory, width, height):
    directory = tmp_path_factory.mktemp("sizes")
    image = make_scene(0).resize((width, height))
    assert match_images(image, image).result.kind in (None, Kind.EDIT)
    paths = save_photo(directory / "a.png", image), save_photo(directory / "b.bmp", image)
    assert compare_paths(*paths).kind is Kind.COPY
