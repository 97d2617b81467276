"""Extract the features by which two thumbnails are aligned: global descriptors and keypoints."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from nearshot.arrays import Pixels, l2_normalize
from nearshot.duplicates.matching.planes import BytePlane, FloatArray, Points, Rectangle

MIN_GRAY_SIDE, MAX_GRAY_SIDE = 128, 320  # Bounds on the longer side of the gray thumbnail.
DESCRIPTOR_SIDE = 24  # A global descriptor is a square image with this side.
DEFAULT_MAX_KEYPOINTS = 200
HISTOGRAM_BINS = 8  # per channel
MAX_BORDER_RANGE = 10  # The range of gray levels that compression leaves in a uniform border.
MAX_COPY_COLOR_RMS = 3.0  # In levels. No copy's `mean_colors` differ by more.

type OrbDescriptors = NDArray[np.uint8]
"""Binary descriptors, shaped (keypoint_count, 32)."""


@dataclass(frozen=True)
class ImageFeatures:
    """ORB keypoints (Rublee et al. 2011), global descriptors for soft images, and color features.

    Coordinates refer to the gray thumbnail.
    """

    boxes: tuple[Rectangle, ...]
    """The whole frame, then the content inside its uniform border, if it has one."""
    global_descriptors: FloatArray
    """(box_count, DESCRIPTOR_SIDE²): each box resized to a square, high-passed and normalized."""
    mean_colors: FloatArray
    """(8, 8, 3): the whole frame, downscaled."""
    histogram: FloatArray
    """(HISTOGRAM_BINS³,): the square root of each color's fraction of the pixels."""
    colorfulness: float
    """The mean chroma that luma does not predict: near 0 for gray and for sepia."""
    keypoints: Points
    descriptors: OrbDescriptors
    mirrored_descriptors: OrbDescriptors
    """The descriptors of the same keypoints in the horizontally flipped image."""

    def has_close_colors(self, other: ImageFeatures) -> bool:
        """Return whether the mean colors are close enough for the two images to be copies."""
        squared_distance = cv2.norm(self.mean_colors, other.mean_colors) ** 2
        return squared_distance < MAX_COPY_COLOR_RMS**2 * self.mean_colors.size


def get_gray_size(pixels: Pixels) -> tuple[int, int]:
    """Return the width and height of `create_gray_thumbnail(pixels)`."""
    height, width = pixels.shape[:2]
    longer_side = max(height, width)
    scale = min(max(longer_side, MIN_GRAY_SIDE), MAX_GRAY_SIDE) / longer_side
    return max(1, round(width * scale)), max(1, round(height * scale))


def create_gray_thumbnail(pixels: Pixels) -> BytePlane:
    """Return the gray, resized version of an RGB thumbnail, on which all geometry is computed."""
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return np.asarray(cv2.resize(gray, get_gray_size(pixels)), np.uint8)


def extract_features(
    pixels: Pixels, gray: BytePlane, max_keypoints: int = DEFAULT_MAX_KEYPOINTS
) -> ImageFeatures:
    """Return the features of an RGB thumbnail, given `gray = create_gray_thumbnail(pixels)`."""
    height, width = gray.shape
    boxes = tuple(dict.fromkeys([Rectangle(0, 0, width, height), _find_content_box(gray)]))
    keypoints, descriptors, mirrored_descriptors = _detect_keypoints(gray, max_keypoints)
    return ImageFeatures(
        boxes=boxes,
        global_descriptors=l2_normalize([_compute_global_descriptor(gray, box) for box in boxes]),
        mean_colors=_resize_to_square(pixels, 8),
        histogram=_compute_histogram(pixels),
        colorfulness=_measure_colorfulness(pixels),
        keypoints=keypoints,
        descriptors=descriptors,
        mirrored_descriptors=mirrored_descriptors,
    )


def _measure_colorfulness(pixels: Pixels) -> float:
    """Return the mean residual of a quartic fit of chroma to luma."""
    size = DESCRIPTOR_SIDE, DESCRIPTOR_SIDE
    sample = cv2.resize(pixels, size, interpolation=cv2.INTER_NEAREST)
    colors = sample.reshape(-1, 3).astype(np.float64)
    luma = colors.mean(axis=1, keepdims=True)
    chroma = colors - luma
    powers = np.vander(luma.ravel() / 255, 5)
    residuals = chroma - powers @ np.linalg.lstsq(powers, chroma)[0]
    return float(np.linalg.norm(residuals, axis=1).mean())


def _compute_histogram(pixels: Pixels) -> FloatArray:
    sample = np.ascontiguousarray(pixels[::2, ::2])
    counts = cv2.calcHist([sample], [0, 1, 2], None, [HISTOGRAM_BINS] * 3, [0, 256] * 3).ravel()
    return np.asarray(np.sqrt(counts / counts.sum()), np.float32)


def _find_content_box(gray: BytePlane) -> Rectangle:
    """Return the frame without the uniform rows and columns at its edges."""
    rows = np.flatnonzero(np.ptp(gray, axis=1) > MAX_BORDER_RANGE)
    columns = np.flatnonzero(np.ptp(gray, axis=0) > MAX_BORDER_RANGE)
    if min(len(rows), len(columns)) < DESCRIPTOR_SIDE:
        return Rectangle(0, 0, gray.shape[1], gray.shape[0])
    left, top = int(columns[0]), int(rows[0])
    return Rectangle(left, top, int(columns[-1]) + 1 - left, int(rows[-1]) + 1 - top)


def _compute_global_descriptor(gray: BytePlane, box: Rectangle) -> FloatArray:
    region = gray[box.top : box.top + box.height, box.left : box.left + box.width]
    square = _resize_to_square(region, DESCRIPTOR_SIDE)
    return np.asarray(square - cv2.blur(square, (5, 5)), np.float32).ravel()


def _resize_to_square(image: Pixels | BytePlane, side: int) -> FloatArray:
    # INTER_AREA is far faster at integer ratios, and 192 is a multiple of each `side` in use.
    intermediate = cv2.resize(image, (192, 192))
    return cv2.resize(intermediate, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)


def _detect_keypoints(
    gray: BytePlane, max_count: int
) -> tuple[Points, OrbDescriptors, OrbDescriptors]:
    """Return the keypoints, their descriptors, and their descriptors in the mirror image."""
    no_descriptors = np.empty((0, 32), np.uint8)
    no_keypoints = np.empty((0, 2), np.float32), no_descriptors, no_descriptors
    if max_count == 0 or min(gray.shape) <= DESCRIPTOR_SIDE:
        return no_keypoints
    orb = cv2.ORB.create(
        max_count, scaleFactor=1.35, nlevels=5, edgeThreshold=12, patchSize=21, fastThreshold=12
    )
    keypoints, descriptors = orb.detectAndCompute(gray, None)
    if not keypoints:
        return no_keypoints
    points = np.asarray(cv2.KeyPoint.convert(keypoints), np.float32)
    last_column = gray.shape[1] - 1
    for keypoint in keypoints:
        keypoint.pt = last_column - keypoint.pt[0], keypoint.pt[1]
        keypoint.angle = (180 - keypoint.angle) % 360
    orb.setEdgeThreshold(0)  # Otherwise `compute` drops keypoints, and the rows do not correspond.
    _, mirrored_descriptors = orb.compute(cv2.flip(gray, 1), keypoints)
    return points, np.asarray(descriptors, np.uint8), np.asarray(mirrored_descriptors, np.uint8)
