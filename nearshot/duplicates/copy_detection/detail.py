"""Measurements of image detail: text detection, and which of two images is the original.

The ranking thresholds were tuned on the copies of `benchmarks/duplicates.py`. They select a keeper,
and never classify a pair as copies.
"""

import cv2
import numpy as np
from PIL import Image

from nearshot.duplicates.copy_detection import dct
from nearshot.duplicates.matching.planes import BytePlane, FloatArray
from nearshot.duplicates.pair_result import Reason
from nearshot.media.reader import LoadedImage

# Fractions of the DCT coefficients that one image has and the other lacks.
MIN_SURPLUS_FRACTION = 0.003  # Chance stays below it.
MAX_RESAMPLING_SURPLUS = 0.008  # Enlarging and then downscaling stays below it.
MIN_SURPLUS_RATIO = 16  # Of the surplus of a JPEG's source to the JPEG's own.

# Bounds on `_measure_finest_detail`: no native image is below, and no enlargement above.
MIN_NATIVE_DETAIL, MAX_ENLARGED_DETAIL = 0.45, 0.9
MAX_ENLARGEMENT = 4  # Beyond this ratio of widths, the smaller file is assumed to be a thumbnail.

_SAMPLED_BLOCK_COUNT = 2000


def contains_text(image: Image.Image) -> bool:
    """Detect a screenshot, drawing or document, by flat areas or thin strokes on a background."""
    luma = _get_luma(image.reduce(max(1, max(image.size) // 1000)))
    if min(luma.shape) < 16:
        return True
    sorted_tiles = np.sort(_split_tiles(luma, 16), axis=1, kind="stable").astype(int)
    minimums, medians, maximums = sorted_tiles[:, [1, 128, 254]].T  # without one outlier each
    ranges = maximums - minimums
    flat_fraction = np.mean(ranges <= 2)
    # In a tile with strokes on a background, the median is near one extreme.
    has_strokes = (np.minimum(medians - minimums, maximums - medians) <= ranges / 8)[ranges >= 40]
    stroke_fraction = has_strokes.sum() / max(len(has_strokes), 1)
    background_fraction = np.mean(abs(medians - np.median(medians)) <= 12)
    is_document = stroke_fraction > 0.55 or (stroke_fraction > 0.3 and background_fraction > 0.7)
    return bool(flat_fraction > 0.3 or is_document)


def measure_peak_difference(image_a: Image.Image, image_b: Image.Image) -> float:
    """Return the largest luma difference of two same-size images after a slight blur, in levels."""
    difference = cv2.subtract(_get_luma(image_a), _get_luma(image_b), dtype=cv2.CV_16S)
    return float(cv2.norm(cv2.GaussianBlur(difference, (5, 5), 1), cv2.NORM_INF))


def has_surplus_detail(
    image: Image.Image, other: Image.Image, min_fraction: float = MIN_SURPLUS_FRACTION
) -> bool:
    """Return whether `image` has DCT coefficients that the same-size `other` lost, and not back.

    Quantization never doubles a coefficient, so a JPEG has none that its source lacks.
    """
    if min(image.size) < dct.BLOCK_SIZE:
        return False
    magnitudes, other_magnitudes = _sample_ac_magnitudes(image), _sample_ac_magnitudes(other)
    surplus = float(np.mean(magnitudes > 2 * other_magnitudes + 3))
    other_surplus = float(np.mean(other_magnitudes > 2 * magnitudes + 3))
    return surplus > max(min_fraction, other_surplus * MIN_SURPLUS_RATIO)


def rank_resolutions(large: LoadedImage, small: LoadedImage) -> tuple[int, str]:
    """Return a preference and its reason: 1 if `large` has more detail, -1 if it is enlarged."""
    if large.metadata.width > MAX_ENLARGEMENT * small.image.width:
        return 1, Reason.MORE_DETAIL
    finest_detail = _measure_finest_detail(large.image, large.image.width / small.image.width)
    if finest_detail > MAX_ENLARGED_DETAIL:
        return 1, Reason.MORE_DETAIL
    downscaled = large.image.resize(small.image.size, Image.Resampling.LANCZOS, reducing_gap=2)
    if has_surplus_detail(downscaled, small.image, MAX_RESAMPLING_SURPLUS):
        return 1, Reason.MORE_DETAIL
    # A soft photo resembles an enlargement too, but a JPEG made from it would have lost something.
    is_small_complete = (
        small.metadata.format == "JPEG" and small.metadata.fields >= large.metadata.fields
    )
    if finest_detail < MIN_NATIVE_DETAIL or is_small_complete:
        return -1, Reason.NOT_AN_ENLARGEMENT
    return 0, ""


def _sample_ac_magnitudes(image: Image.Image) -> FloatArray:
    """Return the (block_count, 63) absolute AC coefficients of a sample of the luma blocks."""
    blocks = _split_tiles(_get_luma(image), dct.BLOCK_SIZE)
    odd_stride = len(blocks) // _SAMPLED_BLOCK_COUNT | 1
    return np.asarray(abs(blocks[::odd_stride] @ dct.BASIS[:, 1:]), np.float32)


def _measure_finest_detail(image: Image.Image, scale: float) -> float:
    """Return the loss from downscaling by `scale`, over the further loss at 1.5 times `scale`."""
    side = 256 * scale
    left, top = max(0, (image.width - side) // 2), max(0, (image.height - side) // 2)
    center = image.crop((left, top, image.width - left, image.height - top)).convert("L")

    def apply_low_pass(factor: float) -> FloatArray:
        size = max(1, round(center.width / factor)), max(1, round(center.height / factor))
        downscaled = center.resize(size, Image.Resampling.LANCZOS)
        return np.asarray(downscaled.resize(center.size, Image.Resampling.LANCZOS), np.float32)

    filtered = apply_low_pass(scale)
    further_loss = cv2.norm(filtered - apply_low_pass(1.5 * scale))
    return cv2.norm(np.asarray(center) - filtered) / (further_loss + 1)


def _get_luma(image: Image.Image) -> BytePlane:
    return np.asarray(image.convert("L"))


def _split_tiles(plane: BytePlane, side: int) -> BytePlane:
    """Return the complete tiles of `plane`, shaped (tile_count, side²)."""
    row_count, column_count = plane.shape[0] // side, plane.shape[1] // side
    cropped = plane[: row_count * side, : column_count * side]
    return cropped.reshape(row_count, side, column_count, side).swapaxes(1, 2).reshape(-1, side**2)
