"""Traces of editing identify the source among two thumbnails of one exposure."""

from random import Random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from benchmarks.data import edits
from nearshot.duplicates.matching import edit_traces
from nearshot.duplicates.pair_result import EditTrace
from nearshot.duplicates.types import Kind
from tests.duplicates.helpers import (
    make_thumbnail,
    match_images,
)
from tests.support.scenes import (
    add_grain,
    load_sample_photo,
    make_scene,
    resize_image,
)


def detect_source(image_a, image_b):
    """Return (kind, preference, trace). The preference is 1 for `image_a`, -1 for `image_b`."""
    match = match_images(image_a, image_b)
    assert match.result.kind is Kind.EDIT
    return edit_traces.detect_source(
        make_thumbnail(image_a), make_thumbnail(image_b), match.transform
    )


def add_redaction(image, rng):
    image = image.copy()
    ImageDraw.Draw(image).rectangle((150, 100, 280, 180), "black")
    return image


def add_vignette(image, rng):
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in image.size[::-1]), indexing="ij")
    falloff = 1 - 0.2 * (x**2 + y**2)
    return Image.fromarray((np.asarray(image) * falloff[..., None]).astype(np.uint8))


def add_toned_caption(image, rng):
    return resize_image(
        ImageOps.mirror(edits.add_meme_text(edits.adjust_gamma(image, rng), rng)), 0.55
    )


EDITS_WITH_TRACES = [
    (edits.add_meme_text, EditTrace.OVERLAY),
    (edits.add_watermark, EditTrace.OVERLAY),
    (add_redaction, EditTrace.OVERLAY),
    (add_toned_caption, EditTrace.OVERLAY),
    (add_vignette, EditTrace.VIGNETTE),
    (lambda image, rng: add_grain(image, 0, 15), EditTrace.NOISE),
    (lambda image, rng: image.filter(ImageFilter.GaussianBlur(2.5)), EditTrace.BLUR),
    (lambda image, rng: image.filter(ImageFilter.UnsharpMask(3, 150)), EditTrace.SHARPENING),
    (lambda image, rng: ImageEnhance.Brightness(image).enhance(1.6), EditTrace.CLIPPING),
]


@pytest.mark.parametrize("name", ["chelsea", "coffee"])
@pytest.mark.parametrize(("edit", "trace"), EDITS_WITH_TRACES)
def test_source_is_preferred_in_either_order(name, edit, trace):
    original = load_sample_photo(name)
    edited = edit(original, Random(0))
    assert detect_source(original, edited) == (Kind.EDIT, 1, trace)
    assert detect_source(edited, original) == (Kind.EDIT, -1, trace)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("edit", ["gamma", "warm", "turn", "retouch", "vivid"])
def test_edit_without_a_trace_is_never_preferred(edit, seed):
    edited = edits.VISIBLE_EDITS[edit](make_scene(seed), Random(seed))
    assert detect_source(make_scene(seed), edits.round_trip(edited, quality=75)).preference >= 0
