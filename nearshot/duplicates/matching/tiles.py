"""Per-tile statistics of two aligned gray thumbnails.

The thresholds were tuned on the edits and distinct shots of `benchmarks/duplicates.py`.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from nearshot.arrays import Ids, Mask
from nearshot.duplicates.matching.planes import (
    TILE_SIDE,
    Affine,
    BytePlane,
    FloatArray,
    Points,
    Rectangle,
    average_tiles,
)

MIN_TILE_COUNT = 8  # The number of tiles that must support an alignment.

# A tile's energy is the mean square of its band-pass detail, in squared gray levels.
MIN_DETAIL_ENERGY = 1.0
MIN_TEXTURE_ENERGY = 4 * MIN_DETAIL_ENERGY

MIN_TILE_CORRELATION = 0.8  # For a tile to count as unchanged.
MIN_UNCHANGED_FRACTION = 0.45  # Of the textured tiles. It leaves room for large captions.
# Where one image has added text or noise: the fractions of the other's textured tiles, and of all.
MIN_CONTAINED_FRACTION = 0.7
MIN_UNCHANGED_FRACTION_IF_CONTAINED = 0.25


@dataclass(frozen=True)
class GrayImage:
    """A gray thumbnail, and the box of its content inside any uniform border."""

    pixels: BytePlane
    content_box: Rectangle


@dataclass(frozen=True)
class TileStatistics:
    """The tiles of image A, against image B warped onto A. All arrays are (tile_count,)."""

    energies_a: FloatArray
    energies_b: FloatArray
    correlations: FloatArray
    is_shared: Mask
    """Whether the tile lies inside the content of both images."""

    def select_strong_tiles(self) -> Ids:
        """Return the stronger half of the tiles with detail in both, where noise matters least."""
        min_energies = np.minimum(self.energies_a, self.energies_b) * self.is_shared
        detailed_count = np.count_nonzero(min_energies > MIN_DETAIL_ENERGY)
        strong_count = max(detailed_count // 2, min(detailed_count, 2 * MIN_TILE_COUNT))
        return np.sort(np.argsort(-min_energies)[:strong_count])

    def compute_correlated_fraction(self, min_correlation: float) -> float:
        """Return the fraction above `min_correlation`, of the tiles textured in either image."""
        max_energies = np.maximum(self.energies_a, self.energies_b)
        correlations = self.correlations[self.is_shared & (max_energies > MIN_TEXTURE_ENERGY)]
        return float((correlations > min_correlation).sum()) / max(len(correlations), 1)

    def has_same_detail(self) -> bool:
        """Return whether much of all texture is unchanged, or most of the plainer image's."""
        unchanged_fraction = self.compute_correlated_fraction(MIN_TILE_CORRELATION)
        if unchanged_fraction > MIN_UNCHANGED_FRACTION:
            return True
        is_textured_a = self.is_shared & (self.energies_a > MIN_TEXTURE_ENERGY)
        is_textured_b = self.is_shared & (self.energies_b > MIN_TEXTURE_ENERGY)
        correlations = self.correlations[min(is_textured_a, is_textured_b, key=np.count_nonzero)]
        unchanged_count = np.count_nonzero(correlations > MIN_TILE_CORRELATION)
        is_contained = unchanged_count > MIN_CONTAINED_FRACTION * len(correlations)
        return bool(is_contained and unchanged_fraction > MIN_UNCHANGED_FRACTION_IF_CONTAINED)


def compare_tiles(detail_a: FloatArray, detail_b: FloatArray, is_shared: Mask) -> TileStatistics:
    """Return the statistics of two aligned outputs of `extract_detail`."""
    energies_a = average_tiles(detail_a * detail_a)
    energies_b = average_tiles(detail_b * detail_b)
    correlations = average_tiles(detail_a * detail_b) / np.sqrt(energies_a * energies_b + 1e-6)
    return TileStatistics(energies_a, energies_b, correlations, is_shared)


def get_tile_centers(plane: FloatArray | BytePlane) -> Points:
    """Return the centers of the complete tiles of `plane`, in row-major order."""
    grid_shape = plane.shape[0] // TILE_SIDE, plane.shape[1] // TILE_SIDE
    rows, columns = np.indices(grid_shape, np.float32)
    corners: Points = np.column_stack([columns.ravel(), rows.ravel()]) * TILE_SIDE
    return corners + (TILE_SIDE - 1) / 2


def is_inside_box(points: Points, box: Rectangle, margin: float = TILE_SIDE / 2 - 1) -> Mask:
    """Mask the `points` that are over `margin` pixels inside `box`. By default, whole tiles."""
    x, y = points.T
    center_x, center_y = box.center
    is_x_inside = abs(x - center_x) < box.width / 2 - margin
    is_y_inside = abs(y - center_y) < box.height / 2 - margin
    return np.asarray(is_x_inside & is_y_inside)


def warp_plane(
    plane_b: FloatArray,
    a_to_b: Affine,
    shape_a: tuple[int, ...],
    border_mode: int = cv2.BORDER_REPLICATE,
) -> FloatArray:
    """Resample `plane_b` bilinearly onto the pixel grid of image A."""
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    height, width = shape_a
    warped = cv2.warpAffine(plane_b, a_to_b[:2], (width, height), None, flags, border_mode)
    return np.asarray(warped, np.float32)


def extract_detail(plane: FloatArray) -> FloatArray:
    """Band-pass `plane` to about 3 to 16 pixels. Finer detail is noise, and coarser is tone."""
    smooth = cv2.GaussianBlur(plane, (5, 5), 1)
    return np.asarray(smooth - cv2.blur(smooth, (9, 9)), np.float32)


def compute_median(values: FloatArray) -> float:
    """Return the upper median. On short arrays this is faster than the overhead of `np.median`."""
    return float(np.sort(values)[len(values) // 2])
