"""Decide which of two aligned versions of one exposure is cropped, framed or stretched.

The thresholds were tuned on the edits of `benchmarks/duplicates.py`.
"""

import cv2
import numpy as np

from nearshot.arrays import Mask
from nearshot.duplicates.matching.planes import (
    TILE_SIDE,
    Affine,
    Rectangle,
    average_tiles,
    blur_plane,
    get_scale,
    transform_points,
)
from nearshot.duplicates.matching.tiles import (
    GrayImage,
    compute_median,
    extract_detail,
    get_tile_centers,
    is_inside_box,
    warp_plane,
)
from nearshot.duplicates.pair_result import PairResult, Reason, get_preference
from nearshot.duplicates.types import Kind

MAX_FLAT_ENERGY = 0.05  # The detail energy of a tile in a border or a screen's background.
MAX_FILL_DEVIATION = 8  # The gray levels by which JPEG compression spreads a fill color.
MAX_TRIMMED_AREA = 0.98  # Of the other image. Rounding and alignment errors stay above it.
MAX_UNSTRETCHED_RATIO = 1.05  # Of the transform's two scale factors.
CAMERA_ASPECT_RATIOS = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 9)


def compare_framing(image_a: GrayImage, image_b: GrayImage, a_to_b: Affine) -> PairResult:
    """Return an EDIT result that prefers the image with the original framing, if that is known.

    Where one image contains all of the other and more, the surplus is either a margin that the
    other lost by cropping, or an added frame.
    """
    b_to_a = np.linalg.inv(a_to_b)
    is_surplus_a = _find_surplus_tiles(image_a, image_b, a_to_b)
    is_surplus_b = _find_surplus_tiles(image_b, image_a, b_to_a)
    if is_surplus_a.any() and not is_surplus_b.any():
        return _classify_surplus(image_a, image_b, a_to_b, is_surplus_a)
    if is_surplus_b.any() and not is_surplus_a.any():
        return _classify_surplus(image_b, image_a, b_to_a, is_surplus_b).swap_order()
    preference = get_preference(
        _is_trimmed(image_b, image_a, b_to_a), _is_trimmed(image_a, image_b, a_to_b)
    )
    if preference:
        return PairResult(Kind.EDIT, preference, Reason.UNCROPPED)
    return _compare_aspect_ratios(image_a, image_b, a_to_b)


def _find_surplus_tiles(image_a: GrayImage, image_b: GrayImage, a_to_b: Affine) -> Mask:
    """Mask the tiles of A that lie outside the frame of B."""
    height, width = image_b.pixels.shape
    centers = transform_points(get_tile_centers(image_a.pixels), a_to_b)
    return ~is_inside_box(centers, Rectangle(0, 0, width, height), margin=-1)


def _is_trimmed(image_a: GrayImage, image_b: GrayImage, a_to_b: Affine) -> bool:
    """Return whether A lies inside the content of B, and lacks a margin narrower than a tile."""
    height, width = image_a.pixels.shape
    corners = np.array([[0, 0], [width, 0], [0, height], [width, height]], np.float32) - 0.5
    if not is_inside_box(transform_points(corners, a_to_b), image_b.content_box, margin=-1).all():
        return False
    scaled_area = width * height * get_scale(a_to_b) ** 2
    return bool(scaled_area < MAX_TRIMMED_AREA * image_b.content_box.area)


def _classify_surplus(
    image_a: GrayImage, image_b: GrayImage, a_to_b: Affine, is_surplus: Mask
) -> PairResult:
    """Prefer B if the tiles `is_surplus` of A are an added frame, and A if they are content."""
    detail = extract_detail(image_a.pixels.astype(np.float32))
    is_flat = average_tiles(np.square(detail))[is_surplus] < MAX_FLAT_ENERGY
    centers = get_tile_centers(image_a.pixels)[is_surplus]
    is_border = ~is_inside_box(centers, image_a.content_box, margin=0)
    if np.mean(is_border | is_flat) > 0.5 or _has_rotation_fill(image_a, image_b, a_to_b):
        return PairResult(Kind.EDIT, -1, Reason.NO_ADDED_FRAME)
    return PairResult(Kind.EDIT, 1, Reason.UNCROPPED)


def _has_rotation_fill(image_a: GrayImage, image_b: GrayImage, a_to_b: Affine) -> bool:
    """Return whether A has the uniform corners that rotating B leaves, however thin they are."""
    is_axis_aligned = abs(a_to_b[0, :2]).min() < 0.01 * get_scale(a_to_b)
    if is_axis_aligned:
        return False
    frame_b = np.ones(image_b.pixels.shape, np.float32)
    coverage = warp_plane(frame_b, a_to_b, image_a.pixels.shape, cv2.BORDER_CONSTANT)
    uncovered = image_a.pixels[blur_plane(coverage, 1) < 0.01].astype(np.float32)
    if len(uncovered) <= TILE_SIDE**2:
        return False
    return bool(np.mean(abs(uncovered - compute_median(uncovered)) <= MAX_FILL_DEVIATION) > 0.8)


def _compare_aspect_ratios(image_a: GrayImage, image_b: GrayImage, a_to_b: Affine) -> PairResult:
    """If `a_to_b` stretches, prefer the image that has a camera's aspect ratio."""
    max_scale, min_scale = np.linalg.svd(a_to_b[:2, :2], compute_uv=False)
    if max_scale <= MAX_UNSTRETCHED_RATIO * min_scale:
        return PairResult(Kind.EDIT)
    preference = get_preference(_has_camera_aspect(image_a), _has_camera_aspect(image_b))
    return PairResult(Kind.EDIT, preference, Reason.NOT_STRETCHED)


def _has_camera_aspect(image: GrayImage) -> bool:
    aspect_ratio = max(image.pixels.shape) / min(image.pixels.shape)
    return any(abs(aspect_ratio / standard - 1) < 0.01 for standard in CAMERA_ASPECT_RATIOS)
