"""Array types and image operations that the comparison algorithms share."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

BytePlane = NDArray[np.uint8]
"""One 8-bit channel, shaped (height, width)."""

FloatArray = NDArray[np.floating[Any]]
"""A floating-point image plane, or values derived from one."""

Points = NDArray[np.floating[Any]]
"""(x, y) coordinates of pixel centers, shaped (point_count, 2)."""

Affine = NDArray[np.floating[Any]]
"""A (3, 3) matrix that maps homogeneous pixel centers (x, y, 1) from one image to another."""

TILE_SIDE = 16  # pixels
MAX_UNFILTERED_SCALE = 1.15  # Downscaling by a larger factor needs an antialiasing filter.


class Rectangle(NamedTuple):
    """An axis-aligned rectangle, in pixels."""

    left: int
    top: int
    width: int
    height: int

    @property
    def area(self) -> int:
        """The number of pixels inside the rectangle."""
        return self.width * self.height

    @property
    def center(self) -> tuple[float, float]:
        """The (x, y) midpoint, with pixel centers at integer coordinates."""
        return self.left + (self.width - 1) / 2, self.top + (self.height - 1) / 2


def transform_points(points: Points, transform: Affine) -> Points:
    """Return `points` mapped through `transform`, as float32."""
    return (points @ transform[:2, :2].T + transform[:2, 2]).astype(np.float32)


def get_scale(transform: Affine) -> float:
    """Return the geometric mean of the transform's two scale factors."""
    (xx, xy), (yx, yy) = transform[:2, :2].tolist()
    return float(abs(xx * yy - xy * yx) ** 0.5)


def get_antialiasing_sigma(scale: float) -> float:
    """Return the sigma of the Gaussian blur that precedes downscaling by the factor `scale`."""
    return float(0.4 * (scale**2 - 1) ** 0.5)


def blur_plane(plane: FloatArray, sigma: float) -> FloatArray:
    """Return `plane` after a Gaussian blur of `sigma` pixels."""
    return np.asarray(cv2.GaussianBlur(plane, (0, 0), sigma), np.float32)


def average_tiles(plane: FloatArray) -> FloatArray:
    """Return the (tile_count,) means of the complete `TILE_SIDE` tiles, in row-major order."""
    row_count, column_count = plane.shape[0] // TILE_SIDE, plane.shape[1] // TILE_SIDE
    cropped = plane[: row_count * TILE_SIDE, : column_count * TILE_SIDE]
    means = cv2.resize(cropped, (column_count, row_count), interpolation=cv2.INTER_AREA)
    return np.asarray(means, np.float32).ravel()
