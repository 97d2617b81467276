"""Infer which of two aligned thumbnails of one exposure is the source, from traces of editing.

Each detector takes a supposed source and its supposed edit, and is run in both directions. An edit
that can be inverted, such as a gamma curve or a white balance, leaves no trace. The thresholds were
tuned on edits of other photos than those that `benchmarks/duplicates.py` reports.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from nearshot.arrays import Mask, Pixels
from nearshot.duplicates.matching.features import MAX_GRAY_SIDE, get_gray_size
from nearshot.duplicates.matching.planes import (
    MAX_UNFILTERED_SCALE,
    Affine,
    BytePlane,
    FloatArray,
    Points,
    average_tiles,
    blur_plane,
    get_antialiasing_sigma,
    get_scale,
    transform_points,
)
from nearshot.duplicates.pair_result import EditTrace, PairResult, get_preference
from nearshot.duplicates.types import Kind

MIN_OVERLAP_SIDE = 48  # pixels of the overlap
MAX_GRID_OFFSET = 0.4  # pixels, below which two thumbnails share one pixel grid
SAMPLE_STRIDE = 7  # for fitting tone maps and estimating medians
_SAMPLE = np.s_[::SAMPLE_STRIDE, ::SAMPLE_STRIDE]

# In levels of 255, but for counts, fractions and ratios.
MARK_CONTRAST = 32
MIN_MARK_PIXELS = 40
MIN_MARK_EXTENT = 0.06  # of the longer side
MAX_MARK_FRACTION = 0.35
MARK_EDGE_RATIO = 2.0
MIN_EDGE = 10
MAX_EDGE_GAIN = 1.6
MIN_ADDED_EDGE_FRACTION = 0.25
INK_LEVEL = 105  # from middle gray
INK_CONTRAST = 48  # toning moves highlights by less
MIN_INK_FRACTION = 0.4
MAX_STROKE_WIDTH = 11  # pixels
MAX_FILL_DEVIATION = 3
VIGNETTE_RATIO = 0.87
CLIP_MARGIN = 3
PLATEAU_RANGE = 0.03  # of full scale
MIN_CLIPPED_FRACTION = 0.004
CLIPPED_SPREAD = 8
MIN_NOISE = 1.5
NOISE_RATIO = 2.0
MAX_FINE_GAIN = 0.7
MIN_REVERSE_GAIN = 1.15
MAX_SHARPENING_GAIN = 4.0
BLUR_SLOPE, SHARPENING_SLOPE = 4.0, 3.0


class _AlignedImage:
    """A thumbnail's part of the overlap, with the planes that several detectors use."""

    def __init__(self, pixels: Pixels) -> None:
        self.rgb = pixels.astype(np.float32)
        self.luma = np.asarray(cv2.cvtColor(self.rgb, cv2.COLOR_RGB2GRAY), np.float32)

    @cached_property
    def smooth_rgb(self) -> FloatArray:
        return blur_plane(self.rgb, 0.7)

    @cached_property
    def fine_detail(self) -> FloatArray:
        return self.luma - blur_plane(self.luma, 0.7)

    @cached_property
    def bands(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The fine, medium and coarse detail of `luma`."""
        smooth = blur_plane(self.luma, 2)
        coarse = cv2.blur(smooth, (11, 11)) - cv2.blur(smooth, (27, 27))
        return self.fine_detail, blur_plane(self.luma, 1.2) - smooth, np.asarray(coarse, np.float32)

    @cached_property
    def energies(self) -> list[FloatArray]:
        """The mean square of each of `bands` in each tile."""
        return [average_tiles(band * band) for band in self.bands]

    @cached_property
    def gradient(self) -> FloatArray:
        """The range of the 3x3 neighborhood, in the channel where it is greatest."""
        ranges = cv2.morphologyEx(self.smooth_rgb, cv2.MORPH_GRADIENT, _make_kernel(3))
        return _get_channel_maximum(ranges)


@dataclass(frozen=True)
class _AlignedPair:
    """The hypothesis that `edit` was made from `source`."""

    source: _AlignedImage
    edit: _AlignedImage
    has_same_grid: bool
    """Neither was resampled, so their finest detail is comparable."""


def detect_source(pixels_a: Pixels, pixels_b: Pixels, transform: Affine) -> PairResult:
    """Return an EDIT result that prefers the thumbnail without a trace of editing, if any.

    Args:
        pixels_a: An RGB thumbnail.
        pixels_b: An RGB thumbnail of the same exposure.
        transform: `GeometricMatch.transform`, which maps between their gray thumbnails.
    """
    transform = (
        np.linalg.inv(_get_gray_transform(pixels_b)) @ transform @ _get_gray_transform(pixels_a)
    )
    if get_scale(transform) < 0.99:
        return _compare_traces(pixels_b, pixels_a, np.linalg.inv(transform)).swap_order()
    return _compare_traces(pixels_a, pixels_b, transform)


def _compare_traces(pixels_a: Pixels, pixels_b: Pixels, transform: Affine) -> PairResult:
    forward = _align_thumbnails(pixels_a, pixels_b, transform)
    if forward is None:
        return PairResult(Kind.EDIT)
    backward = _AlignedPair(forward.edit, forward.source, forward.has_same_grid)
    # In this order, because the source of a blur would also pass for having noise or strokes.
    detectors = {
        EditTrace.BLUR: _is_blurred,
        EditTrace.SHARPENING: _is_sharpened,
        EditTrace.VIGNETTE: _has_vignette,
        EditTrace.NOISE: _has_added_noise,
        EditTrace.OVERLAY: _has_overlay,
        EditTrace.CLIPPING: _is_clipped,
    }
    for trace, detector in detectors.items():
        preference = get_preference(detector(forward), detector(backward))
        if preference:
            return PairResult(Kind.EDIT, preference, trace)
    return PairResult(Kind.EDIT)


def _get_gray_transform(pixels: Pixels) -> Affine:
    """Return the transform from a thumbnail's pixel centers to those of its gray version."""
    height, width = pixels.shape[:2]
    x_scale, y_scale = np.divide(get_gray_size(pixels), (width, height))
    return np.array([[x_scale, 0, (x_scale - 1) / 2], [0, y_scale, (y_scale - 1) / 2], [0, 0, 1]])


def _align_thumbnails(pixels_a: Pixels, pixels_b: Pixels, transform: Affine) -> _AlignedPair | None:
    """Warp `pixels_b` to the coarser grid of `pixels_a`, and crop both to their overlap."""
    height, width = pixels_a.shape[:2]
    corners = _get_corners(pixels_a)
    offsets = transform_points(corners, transform) - transform_points(corners, np.round(transform))
    has_same_grid = bool(abs(offsets).max() < MAX_GRID_OFFSET)
    if has_same_grid:
        transform = np.round(transform)
    elif get_scale(transform) > MAX_UNFILTERED_SCALE:
        sigma = get_antialiasing_sigma(get_scale(transform))
        pixels_b = np.asarray(cv2.GaussianBlur(pixels_b, (0, 0), sigma))

    # The middle two of each coordinate bound a rectangle inside the frame of `pixels_b`.
    inner = np.sort(transform_points(_get_corners(pixels_b), np.linalg.inv(transform)), axis=0)[1:3]
    left, top = np.ceil(np.maximum(inner[0], 0)).astype(int) + 1
    right, bottom = np.minimum(inner[1], (width - 1, height - 1)).astype(int)
    if min(right - left, bottom - top) < MIN_OVERLAP_SIDE:
        return None
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(
        pixels_b, transform[:2], (width, height), None, flags, cv2.BORDER_REPLICATE
    )
    region = np.s_[top:bottom, left:right]
    aligned_b = np.asarray(warped, np.uint8)[region]
    return _AlignedPair(_AlignedImage(pixels_a[region]), _AlignedImage(aligned_b), has_same_grid)


def _has_vignette(pair: _AlignedPair) -> bool:
    """Test whether, at equal source brightness, the edit is darker toward all four corners."""
    source, edit = (image.luma[_SAMPLE] for image in (pair.source, pair.edit))
    if np.mean(edit < 0.95 * source) < 0.05 and np.mean(edit > 1.05 * source) < 0.05:
        return False  # the tones are equal, so the fit can be skipped
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in source.shape), indexing="ij")
    is_usable = (np.minimum(source, edit) > 12) & (np.maximum(source, edit) < 250)
    if is_usable.mean() < 0.25:
        return False
    log_source, log_edit = np.log(source[is_usable] / 128), np.log(edit[is_usable] / 128)
    x, y = x[is_usable], y[is_usable]
    # A cubic tone curve, and a radial falloff for each quadrant that is 1 at its corner.
    quadrants = np.where(y > 0, 2, 0) + np.where(x > 0, 1, 0)
    falloffs = np.eye(4)[quadrants] * ((x**2 + y**2) / 2)[:, None]
    weights = _fit_robustly(np.hstack([np.vander(log_source, 4), falloffs]), log_edit[:, None])
    return bool(np.exp(weights[4:].max()) < VIGNETTE_RATIO)


def _has_added_noise(pair: _AlignedPair) -> bool:
    """Test whether the edit has far more fine detail in smooth regions, and none more at edges."""
    if not pair.has_same_grid:
        return False
    source, edit = pair.source.fine_detail, pair.edit.fine_detail
    # The thumbnail of a small photo is not downscaled, and so keeps its sensor noise.
    min_noise = MIN_NOISE * (1 if max(source.shape) > 0.95 * MAX_GRAY_SIDE else 2)
    if cv2.norm(edit, cv2.NORM_L1) - cv2.norm(source, cv2.NORM_L1) < 0.2 * min_noise * edit.size:
        return False
    activity = blur_plane(abs(pair.source.bands[1]) + abs(pair.edit.bands[1]), 2)[_SAMPLE]
    is_smooth = activity <= np.median(activity)
    source_noise, edit_noise = (
        float(np.median(abs(x[_SAMPLE][is_smooth]))) for x in (source, edit)
    )
    if edit_noise < max(min_noise, NOISE_RATIO * source_noise):
        return False
    return bool(np.vdot(source, edit) < 1.25 * np.vdot(source, source))


def _has_overlay(pair: _AlignedPair) -> bool:
    """Test whether the edit differs, beyond a tone map, only by strokes or a flat fill."""
    differences = cv2.absdiff(pair.source.smooth_rgb, pair.edit.smooth_rgb)
    if np.count_nonzero(differences > MARK_CONTRAST) < MIN_MARK_PIXELS:
        return False
    is_changed = _find_changed_pixels(pair)
    if not MIN_MARK_PIXELS <= np.count_nonzero(is_changed) <= MAX_MARK_FRACTION * is_changed.size:
        return False
    changed = is_changed.astype(np.uint8)
    if max(cv2.boundingRect(changed)[2:]) < MIN_MARK_EXTENT * max(changed.shape):
        return False

    is_thick = cv2.morphologyEx(changed, cv2.MORPH_OPEN, _make_kernel(MAX_STROKE_WIDTH)) > 0
    if np.count_nonzero(is_thick) > 0.6 * np.count_nonzero(is_changed):
        is_interior = cv2.erode(is_thick.astype(np.uint8), _make_kernel(5)) > 0
        source_deviation, edit_deviation = (
            float(np.median(abs(luma - np.median(luma))))
            for luma in (pair.source.luma[is_interior], pair.edit.luma[is_interior])
        )
        return bool(edit_deviation < min(MAX_FILL_DEVIATION, source_deviation / 4))

    # On busy texture, strokes stand out by their black or white ink rather than by their edges.
    source_ink_fraction, edit_ink_fraction = (
        np.mean(abs(image.luma[is_changed] - 128) > INK_LEVEL) for image in (pair.source, pair.edit)
    )
    ink_contrast = np.median(abs(pair.edit.luma[is_changed] - pair.source.luma[is_changed]))
    if (
        edit_ink_fraction > max(MIN_INK_FRACTION, 10 * source_ink_fraction)
        and ink_contrast > INK_CONTRAST
    ):
        return True

    # Relative to the rest, so that a blurred or sharpened image does not pass for strokes.
    is_nearby = cv2.dilate(changed, _make_kernel(3)) > 0
    source, edit = pair.source.gradient, pair.edit.gradient
    is_edge = ~is_nearby & (source + edit > 3 * MIN_EDGE)
    baseline = float(edit.sum(where=is_edge) + 1) / float(source.sum(where=is_edge) + 1)
    if baseline > MAX_EDGE_GAIN:
        return False
    source, edit = source[is_nearby] * max(baseline, 1), edit[is_nearby]
    added_fraction = np.mean(edit > MARK_EDGE_RATIO * source + MIN_EDGE)
    removed_fraction = np.mean(source > MARK_EDGE_RATIO * edit + MIN_EDGE)
    return bool(added_fraction > max(MIN_ADDED_EDGE_FRACTION, 4 * removed_fraction))


def _find_changed_pixels(pair: _AlignedPair) -> Mask:
    """Mask the pixels of the edit that a quadratic color map of the source does not predict."""
    source, edit = pair.source.smooth_rgb, pair.edit.smooth_rgb
    if np.quantile(abs(source[_SAMPLE] - edit[_SAMPLE]), 0.6) <= CLIP_MARGIN:  # equal tones
        return _get_channel_maximum(cv2.absdiff(source, edit)) > MARK_CONTRAST
    source = source / 255
    colors = source[_SAMPLE].reshape(-1, 3)
    terms = np.hstack([colors, np.ones((len(colors), 1)), colors**2])
    weights = _fit_robustly(terms, edit[_SAMPLE].reshape(-1, 3)).T
    predicted = cv2.transform(source, weights[:, :4]) + cv2.transform(source**2, weights[:, 4:])
    # The supposed source may be a toned version, in which clipping erased real strokes.
    # A later step may have moved the clipped level away from 0 or 255.
    darkest, brightest = np.quantile(colors, [0.005, 0.995], axis=0)
    is_unclipped = cv2.inRange(source, darkest + PLATEAU_RANGE, brightest - PLATEAU_RANGE) > 0
    return np.logical_and(_get_channel_maximum(abs(predicted - edit)) > MARK_CONTRAST, is_unclipped)


def _is_blurred(pair: _AlignedPair) -> bool:
    """Test whether the edit's gain keeps falling with frequency, as under a Gaussian blur."""
    slope = _measure_rolloff(pair.source, pair.edit) if pair.has_same_grid else None
    return slope is not None and slope > BLUR_SLOPE


def _is_sharpened(pair: _AlignedPair) -> bool:
    """Test whether the edit's gain levels off at high frequencies, as under an unsharp mask."""
    slope = _measure_rolloff(pair.edit, pair.source) if pair.has_same_grid else None
    return slope is not None and slope < SHARPENING_SLOPE


def _measure_rolloff(sharp: _AlignedImage, soft: _AlignedImage) -> float | None:
    """Return the log gain of fine detail from `sharp` to `soft`, over that of medium detail.

    Gains are medians over tiles, which ignores a caption, and are relative to the coarse band's,
    which cancels a change of contrast. Returns None if `soft` is not softer, and infinity if it
    is softer than any unsharp mask explains.
    """
    if cv2.norm(soft.fine_detail, cv2.NORM_L1) > 0.85 * cv2.norm(sharp.fine_detail, cv2.NORM_L1):
        return None
    shared_energy = np.minimum(sharp.energies[1], soft.energies[1])
    is_detailed = shared_energy >= np.median(shared_energy)
    products = [average_tiles(x * y) for x, y in zip(sharp.bands, soft.bands, strict=True)]

    def compute_gain(band: int, image: _AlignedImage) -> float:
        gains = products[band][is_detailed] / (image.energies[band][is_detailed] + 0.01)
        return max(float(np.median(gains)), 0.001)

    fine_gain, medium_gain = (compute_gain(band, sharp) / compute_gain(2, sharp) for band in (0, 1))
    if fine_gain > MAX_FINE_GAIN:
        return None
    # Noise in `sharp` lowers these gains too, but leaves the reverse gains at 1.
    is_strong_blur = fine_gain < 1 / MAX_SHARPENING_GAIN
    band = 1 if is_strong_blur else 0  # a strong blur leaves no fine detail to measure
    if compute_gain(band, soft) / compute_gain(2, soft) < MIN_REVERSE_GAIN:
        return None
    if is_strong_blur:
        return np.inf
    return float(np.log(fine_gain) / min(np.log(medium_gain), -0.001))


def _is_clipped(pair: _AlignedPair) -> bool:
    """Test whether the edit is flat at 0 or 255 over a region in which the source has gradation."""
    min_count = max(MIN_MARK_PIXELS, MIN_CLIPPED_FRACTION * pair.edit.luma.size)
    channels = zip(cv2.split(pair.source.smooth_rgb), cv2.split(pair.edit.smooth_rgb), strict=True)
    for source, edit in channels:
        for is_clipped in edit <= CLIP_MARGIN, edit >= 255 - CLIP_MARGIN:
            if np.count_nonzero(is_clipped) < min_count:
                continue
            # Erosion leaves out thin marks, and the ringing at the edges of a region.
            values = source[cv2.erode(is_clipped.astype(np.uint8), _make_kernel(5)) > 0]
            if len(values) >= min_count:
                low, median, high = np.quantile(values, [0.1, 0.5, 0.9])
                if high - low > CLIPPED_SPREAD and CLIP_MARGIN < median < 255 - CLIP_MARGIN:
                    return True
    return False


def _fit_robustly(terms: FloatArray, targets: FloatArray) -> FloatArray:
    """Solve `terms @ weights = targets` by least squares, reweighted to discount outliers."""
    terms = terms.astype(np.float64)
    weighted = terms
    for _ in range(4):
        normal_matrix = weighted.T @ terms + 1e-6 * np.eye(terms.shape[1])
        weights: FloatArray = np.linalg.solve(normal_matrix, weighted.T @ targets)
        errors = np.square(terms @ weights - targets).sum(axis=1, keepdims=True)
        weighted = terms / (1 + errors / (4 * np.median(errors) + 1e-6))
    return weights


def _get_corners(pixels: Pixels) -> Points:
    bottom, right = np.subtract(pixels.shape[:2], 1)
    return np.array([[0, 0], [right, 0], [0, bottom], [right, bottom]], np.float32)


def _make_kernel(side: int) -> BytePlane:
    return np.ones((side, side), np.uint8)


def _get_channel_maximum(image: cv2.typing.MatLike) -> FloatArray:
    red, green, blue = cv2.split(image)  # several times faster than `max(axis=-1)`
    return np.asarray(np.maximum(np.maximum(red, green), blue), np.float32)
