"""Propose affine transforms between two images from their features alone, without pixels."""

import itertools
from collections.abc import Iterator

import cv2
import numpy as np

from nearshot.arrays import Ids
from nearshot.duplicates.matching.features import DESCRIPTOR_SIDE, ImageFeatures
from nearshot.duplicates.matching.planes import Affine, Rectangle, get_scale, transform_points

MIN_GLOBAL_CORRELATION = 0.7
LOWE_RATIO = 0.8  # The maximum ratio of the nearest to the second nearest descriptor distance.
MIN_INLIERS = 6
MAX_SCALE = 5


def _build_square_symmetries() -> tuple[list[Affine], Ids]:
    """Return the 8 rotations and reflections, as transforms and as descriptor permutations."""
    grid = np.arange(DESCRIPTOR_SIDE**2).reshape(DESCRIPTOR_SIDE, DESCRIPTOR_SIDE)
    transforms, permutations = [], []
    for is_transposed, y_sign, x_sign in itertools.product((False, True), (1, -1), (1, -1)):
        column_order = [1, 0, 2] if is_transposed else [0, 1, 2]
        transforms.append(np.diag([x_sign, y_sign, 1.0])[:, column_order])
        oriented_grid = grid.T if is_transposed else grid
        permutations.append(oriented_grid[::y_sign, ::x_sign].ravel())
    return transforms, np.array(permutations)


_SYMMETRY_TRANSFORMS, _SYMMETRY_PERMUTATIONS = _build_square_symmetries()


def propose_transforms(features_a: ImageFeatures, features_b: ImageFeatures) -> Iterator[Affine]:
    """Yield plausible transforms from image A to image B, the cheapest to estimate first."""
    transforms = itertools.chain(
        _align_global_descriptors(features_a, features_b), _align_keypoints(features_a, features_b)
    )
    for transform in transforms:
        if 1 / MAX_SCALE < get_scale(transform) < MAX_SCALE:
            yield transform


def _align_global_descriptors(
    features_a: ImageFeatures, features_b: ImageFeatures
) -> Iterator[Affine]:
    """Yield a transform if both images are uncropped: stretched, rotated, mirrored or bordered."""
    oriented_descriptors = features_a.global_descriptors[:, _SYMMETRY_PERMUTATIONS]
    correlations = oriented_descriptors @ features_b.global_descriptors.T  # (boxes A, 8, boxes B)
    if correlations.max() >= MIN_GLOBAL_CORRELATION:
        box_a, symmetry, box_b = np.unravel_index(correlations.argmax(), correlations.shape)
        a_to_square = np.linalg.inv(_get_square_to_box_transform(features_a.boxes[box_a]))
        square_to_b = _get_square_to_box_transform(features_b.boxes[box_b])
        yield square_to_b @ _SYMMETRY_TRANSFORMS[symmetry] @ a_to_square


def _get_square_to_box_transform(box: Rectangle) -> Affine:
    """Return the transform from the square between (-1, -1) and (1, 1) to `box`."""
    center_x, center_y = box.center
    return np.array([[box.width / 2, 0, center_x], [0, box.height / 2, center_y], [0, 0, 1]])


def _align_keypoints(features_a: ImageFeatures, features_b: ImageFeatures) -> Iterator[Affine]:
    """Yield the RANSAC similarity transforms of matched keypoints, without and with mirroring."""
    if min(len(features_a.keypoints), len(features_b.keypoints)) < MIN_INLIERS:
        return
    mirror = np.array([[-1.0, 0, features_b.boxes[0].width - 1], [0, 1, 0], [0, 0, 1]])
    orientations = (features_b.descriptors, np.eye(3)), (features_b.mirrored_descriptors, mirror)
    for descriptors_b, flip in orientations:
        distances, nearest = cv2.batchDistance(
            features_a.descriptors, descriptors_b, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=2
        )
        indices_a = np.flatnonzero(distances[:, 0] < LOWE_RATIO * distances[:, 1])
        indices_b, first_matches = np.unique(nearest[indices_a, 0], return_index=True)
        if len(indices_b) < MIN_INLIERS:
            continue
        points_a = features_a.keypoints[indices_a[first_matches]]
        points_b = transform_points(features_b.keypoints[indices_b], flip)
        matrix, inliers = cv2.estimateAffinePartial2D(
            points_a, points_b, maxIters=100, refineIters=2
        )
        if matrix is not None and inliers.sum() >= MIN_INLIERS:
            yield flip @ np.vstack([matrix, [0, 0, 1]])
