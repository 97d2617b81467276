"""Geometric verification: distinguish an edit of an exposure from another exposure of its scene.

An edit moves the whole image by one affine transform, so after alignment its tiles have no residual
motion. A second exposure has parallax or subject motion that no such transform explains. Tiles are
compared by band-pass detail and by medians, so that tone curves and captions do not count.
The thresholds were tuned on the edits and distinct shots of `benchmarks/duplicates.py`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from nearshot.duplicates.matching.alignment import propose_transforms
from nearshot.duplicates.matching.features import ImageFeatures
from nearshot.duplicates.matching.framing import compare_framing
from nearshot.duplicates.matching.planes import (
    MAX_UNFILTERED_SCALE,
    TILE_SIDE,
    Affine,
    BytePlane,
    FloatArray,
    Points,
    blur_plane,
    get_antialiasing_sigma,
    get_scale,
    transform_points,
)
from nearshot.duplicates.matching.tiles import (
    MIN_TILE_COUNT,
    GrayImage,
    compare_tiles,
    compute_median,
    extract_detail,
    get_tile_centers,
    is_inside_box,
    warp_plane,
)
from nearshot.duplicates.pair_result import EditTrace, PairResult, Reason, get_preference
from nearshot.duplicates.types import Kind

MIN_INITIAL_CORRELATION = 0.35  # The median over tiles, before the transform is refined.
MAX_TRACKED_TILES = 48
MIN_CORNER_EIGENVALUE = 0.02  # Below it, a tile is a straight edge (the aperture problem).
MIN_OVERLAP_FRACTION = 0.5  # Of the smaller image.

MAX_EDIT_RESIDUAL = 0.22  # pixels. Edits stay near 0.1, and distinct still lifes exceed 0.45.
MIN_EDIT_CORRELATION = 0.95  # The median over tiles.
MIN_SIMILAR_FRACTION = 0.3  # Of the textured tiles, which must exceed MIN_SIMILAR_CORRELATION.
MIN_SIMILAR_CORRELATION = 0.6

# Ratios of two images' detail energies.
MIN_SHARPER_RATIO = 1.3
MIN_BLURRED_RATIO = 2.0

BLUR_SIGMA_GROWTH = 1.3  # per step, since the energy ratio understates the sigma
MAX_BLUR_STEPS = 4
MAX_DESATURATED_RATIO = 0.35  # Of the other image's colorfulness.


@dataclass(frozen=True)
class GeometricMatch:
    """A pair result, and the alignment under which it was reached."""

    result: PairResult
    transform: Affine
    """From gray thumbnail A to gray thumbnail B. Meaningless if `result.kind` is None."""


_NO_MATCH = GeometricMatch(PairResult(None), np.eye(3))


def verify_geometry(
    features_a: ImageFeatures,
    features_b: ImageFeatures,
    load_gray_thumbnails: Callable[[], tuple[BytePlane, BytePlane]],
) -> GeometricMatch:
    """Return EDIT for the same exposure, which includes copies, and SIMILAR for the same scene.

    `load_gray_thumbnails` is called only if the features suggest a transform, which is rare.
    """
    best_match = _NO_MATCH
    for transform in propose_transforms(features_a, features_b):
        gray_a, gray_b = load_gray_thumbnails()
        image_a = GrayImage(gray_a, features_a.boxes[-1])
        image_b = GrayImage(gray_b, features_b.boxes[-1])
        match = _verify_transform(image_a, image_b, transform)
        if match.result.kind is Kind.EDIT:
            color_preference = _compare_colorfulness(features_a, features_b)
            if color_preference and not match.result.preference:
                result = PairResult(Kind.EDIT, color_preference, Reason.IN_COLOR)
                return replace(match, result=result)
            return match
        if match.result.kind is not None:
            best_match = match
    return best_match


def _verify_transform(image_a: GrayImage, image_b: GrayImage, a_to_b: Affine) -> GeometricMatch:
    """Verify one proposed transform, and retry with equalized blur if one image is much softer."""
    scale = get_scale(a_to_b)
    if scale < 0.999:  # Compare on the coarser grid, where both images have all the detail.
        match = _verify_transform(image_b, image_a, np.linalg.inv(a_to_b))
        return GeometricMatch(match.result.swap_order(), np.linalg.inv(match.transform))
    if min(image_a.pixels.shape) < TILE_SIDE:
        return _NO_MATCH
    plane_a, plane_b = image_a.pixels.astype(np.float32), image_b.pixels.astype(np.float32)
    if scale > MAX_UNFILTERED_SCALE:
        plane_b = blur_plane(plane_b, get_antialiasing_sigma(scale))
    initial_match, energy_ratio = _match_planes(image_a, image_b, plane_a, plane_b, a_to_b)
    has_similar_sharpness = 1 / MIN_BLURRED_RATIO < energy_ratio < MIN_BLURRED_RATIO
    if initial_match.result.kind is Kind.EDIT or has_similar_sharpness:
        return initial_match

    is_a_sharper = energy_ratio > 1
    preference = 1 if is_a_sharper else -1
    for step in range(MAX_BLUR_STEPS):
        sigma = BLUR_SIGMA_GROWTH ** (step + 1) * abs(np.log(energy_ratio)) ** 0.5
        if is_a_sharper:
            plane_a = blur_plane(plane_a, sigma)
        else:
            plane_b = blur_plane(plane_b, sigma * scale)
        match, energy_ratio = _match_planes(image_a, image_b, plane_a, plane_b, a_to_b)
        if match.result.kind is Kind.EDIT:
            if match.result.preference:
                return match
            return replace(match, result=PairResult(Kind.EDIT, preference, EditTrace.BLUR))
        remaining_ratio = energy_ratio if is_a_sharper else 1 / energy_ratio
        if remaining_ratio < MIN_SHARPER_RATIO:
            break
    return initial_match


def _match_planes(
    image_a: GrayImage,
    image_b: GrayImage,
    plane_a: FloatArray,
    plane_b: FloatArray,
    initial_transform: Affine,
) -> tuple[GeometricMatch, float]:
    """Refine `initial_transform`, and classify the pair by its aligned tiles.

    `plane_a` and `plane_b` are the images' pixels, possibly blurred.

    Returns:
        The match, and the ratio of A's detail energy to B's, which is 1 if they cannot be aligned.
    """
    centers = get_tile_centers(plane_a)
    is_inside_a = is_inside_box(centers, image_a.content_box)
    detail_a = extract_detail(plane_a)

    detail_b = extract_detail(warp_plane(plane_b, initial_transform, plane_a.shape))
    is_inside_b = is_inside_box(transform_points(centers, initial_transform), image_b.content_box)
    tiles = compare_tiles(detail_a, detail_b, is_inside_a & is_inside_b)
    strong_tiles = tiles.select_strong_tiles()
    if len(strong_tiles) < MIN_TILE_COUNT:
        return _NO_MATCH, 1
    if compute_median(tiles.correlations[strong_tiles]) < MIN_INITIAL_CORRELATION:
        return _NO_MATCH, 1
    energy_ratio = compute_median(tiles.energies_a[strong_tiles] / tiles.energies_b[strong_tiles])
    stride = math.ceil(len(strong_tiles) / MAX_TRACKED_TILES)
    correction, median_residual = _track_tiles(detail_a, detail_b, centers[strong_tiles[::stride]])
    if correction is None:
        return _NO_MATCH, 1

    transform = initial_transform @ correction
    detail_b = extract_detail(warp_plane(plane_b, transform, plane_a.shape))
    is_inside_b = is_inside_box(transform_points(centers, transform), image_b.content_box)
    tiles = compare_tiles(detail_a, detail_b, is_inside_a & is_inside_b)
    strong_tiles = tiles.select_strong_tiles()
    overlap_area = tiles.is_shared.sum() * TILE_SIDE**2
    scaled_area_b = image_b.content_box.area / get_scale(initial_transform) ** 2
    smaller_area = min(image_a.content_box.area, scaled_area_b)
    if overlap_area < MIN_OVERLAP_FRACTION * smaller_area or len(strong_tiles) < MIN_TILE_COUNT:
        return _NO_MATCH, 1

    if (
        median_residual < MAX_EDIT_RESIDUAL
        and compute_median(tiles.correlations[strong_tiles]) > MIN_EDIT_CORRELATION
        and tiles.has_same_detail()
    ):
        return GeometricMatch(compare_framing(image_a, image_b, transform), transform), energy_ratio
    if tiles.compute_correlated_fraction(MIN_SIMILAR_CORRELATION) < MIN_SIMILAR_FRACTION:
        return _NO_MATCH, energy_ratio
    preference = get_preference(
        energy_ratio > MIN_SHARPER_RATIO, energy_ratio < 1 / MIN_SHARPER_RATIO
    )
    result = PairResult(Kind.SIMILAR, preference, Reason.SHARPER)
    return GeometricMatch(result, transform), energy_ratio


def _track_tiles(
    detail_a: FloatArray, detail_b: FloatArray, centers: Points
) -> tuple[Affine | None, float]:
    """Track tiles by optical flow (Lucas and Kanade 1981), and fit an affine transform to it.

    Returns:
        The transform, or None if there is no plausible one, and the median residual in pixels.
    """
    tracked_centers, statuses, min_eigenvalues = cv2.calcOpticalFlowPyrLK(
        _normalize_contrast(detail_a),
        _normalize_contrast(detail_b),
        centers,
        None,
        winSize=(TILE_SIDE, TILE_SIDE),
        maxLevel=0,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 0.02),
        flags=cv2.OPTFLOW_LK_GET_MIN_EIGENVALS,
    )
    is_tracked = (statuses.ravel() > 0) & (min_eigenvalues.ravel() > MIN_CORNER_EIGENVALUE)
    if is_tracked.sum() < MIN_TILE_COUNT:
        return None, np.inf
    starts, ends = centers[is_tracked], tracked_centers[is_tracked]
    matrix, _ = cv2.estimateAffine2D(starts, ends, method=cv2.LMEDS, maxIters=50, refineIters=2)
    if matrix is None:
        return None, np.inf
    correction = np.vstack([matrix, [0, 0, 1]])
    if not 0.9 < get_scale(correction) < 1.1:
        return None, np.inf
    x_residuals, y_residuals = (transform_points(starts, correction) - ends).T
    return correction, compute_median(np.hypot(x_residuals, y_residuals))


def _normalize_contrast(detail: FloatArray) -> BytePlane:
    """Divide `detail` by its local RMS, since optical flow assumes constant brightness."""
    local_rms = cv2.sqrt(cv2.blur(detail * detail, (15, 15)) + 1)
    return np.asarray(cv2.convertScaleAbs(detail / local_rms, alpha=36, beta=128), np.uint8)


def _compare_colorfulness(features_a: ImageFeatures, features_b: ImageFeatures) -> int:
    """Return the preference for a color image over its desaturated version."""
    # The offset keeps the ratio of two gray images near 1.
    colorfulness_a, colorfulness_b = features_a.colorfulness + 2, features_b.colorfulness + 2
    is_a_desaturated = colorfulness_a < MAX_DESATURATED_RATIO * colorfulness_b
    is_b_desaturated = colorfulness_b < MAX_DESATURATED_RATIO * colorfulness_a
    return get_preference(is_b_desaturated, is_a_desaturated)
