"""Converts decoded pixels of any depth, mode and orientation to upright, opaque, 8-bit sRGB."""

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from nearshot.media.color import convert_to_srgb

_REDUCING_GAP = 3
"""Box filtering is fast but aliases, so it stops at this multiple of the requested size."""

_TRANSPOSES_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BACKGROUND_LEVELS = (255, 128, 0)  # in order of preference
_MIN_CONTRAST = 32  # A pixel closer than this to the background's gray level counts as invisible.
_MAX_INVISIBLE_FRACTION = 0.1  # of the foreground, above which the next background is tried
_MAX_TRANSPARENT_ALPHA = 8


def normalize_image(
    image: Image.Image, orientation: int, min_short_side: int | None = None
) -> tuple[Image.Image, bool]:
    """Return a new upright, opaque sRGB image, and whether `image` has transparent pixels.

    Args:
        image: In any mode, with its color space in `info["icc_profile"]` or `info["cicp"]`.
        orientation: The EXIF orientation to apply.
        min_short_side: Allows downscaling, as long as the shorter side keeps this many pixels.
    """
    icc_profile, cicp = image.info.get("icc_profile"), image.info.get("cicp")
    image = _convert_to_8_bit(image)
    reduction_factor = compute_reduction_factor(image.size, min_short_side)
    if reduction_factor > 1:  # Downscaling first makes the other steps cheaper.
        image = image.reduce(reduction_factor)

    alpha = None
    if image.mode in ("LA", "RGBA"):
        alpha = image.getchannel("A")
        image = image.convert(image.mode.removesuffix("A"))
    image = convert_to_srgb(image, icc_profile, cicp)

    has_transparency = False
    if alpha is not None and alpha.getextrema() != (255, 255):
        has_transparency = True
        level = _choose_background_level(image, alpha)
        background = Image.new("RGB", image.size, (level, level, level))
        image = Image.composite(image, background, alpha)

    if orientation in _TRANSPOSES_BY_ORIENTATION:
        image = image.transpose(_TRANSPOSES_BY_ORIENTATION[orientation])
    image.info = {}  # Otherwise a later step could apply the orientation or the profile again.
    return image, has_transparency


def compute_reduction_factor(size: tuple[int, int], min_short_side: int | None) -> int:
    """Return the integer factor by which a box filter may downscale an image of `size`."""
    if not min_short_side:
        return 1
    return max(1, min(size) // (_REDUCING_GAP * min_short_side))


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Convert any mode to one whose values can be averaged: L, LA, RGB, RGBA, CMYK or LAB."""
    if image.mode.startswith(("I", "F")):
        return _rescale_high_depth_gray(image)
    if image.mode in ("CMYK", "LAB"):
        return image
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def _rescale_high_depth_gray(image: Image.Image) -> Image.Image:
    """Pillow rescales high-depth color images itself, but would clip grayscale ones at 255."""
    samples = np.asarray(image)
    levels = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        tiff_tags = getattr(image, "tag_v2", {})
        bit_depth = tiff_tags.get(Tag.BitsPerSample, [16])[0]
        white_level = 2**bit_depth - 1
    else:
        white_level = _guess_white_level(float(levels.max()))

    levels *= 255 / white_level
    levels.round(out=levels)
    levels.clip(0, 255, out=levels)
    gray_image = Image.fromarray(levels.astype(np.uint8))
    if "transparency" in image.info:
        gray_image.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return gray_image


def _guess_white_level(max_sample: float) -> float:
    """32-bit modes declare no range, so take the first common one that the samples roughly fit."""
    for white_level in (1, 255, 65535):
        if max_sample <= white_level * 1.5:
            return white_level
    return max_sample


def _choose_background_level(image: Image.Image, alpha: Image.Image) -> int:
    """Return the first gray level on which the foreground stays visible, or else the best one."""
    foreground_mask = alpha.point(lambda value: 255 if value > _MAX_TRANSPARENT_ALPHA else 0)
    histogram = np.array(image.convert("L").histogram(foreground_mask))
    invisible_counts = []
    for level in _BACKGROUND_LEVELS:
        has_low_contrast = abs(np.arange(256) - level) < _MIN_CONTRAST
        invisible_counts.append(histogram[has_low_contrast].sum())
    # All acceptable backgrounds tie at the limit, and argmin returns the first of them.
    max_invisible_count = _MAX_INVISIBLE_FRACTION * histogram.sum()
    return _BACKGROUND_LEVELS[np.argmin(np.maximum(invisible_counts, max_invisible_count))]
