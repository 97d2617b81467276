"""The orthonormal 8x8 DCT of JPEG, on whole planes."""

import cv2
import numpy as np

from nearshot.duplicates.matching.planes import BytePlane, FloatArray

BLOCK_SIZE = 8

_BASIS_1D = cv2.dct(np.eye(BLOCK_SIZE, dtype=np.float32), flags=cv2.DCT_ROWS)
BASIS: FloatArray = np.kron(_BASIS_1D, _BASIS_1D).astype(np.float32)
"""(64, 64). `blocks @ BASIS` gives coefficients, and `coefficients @ BASIS.T` gives blocks."""

FREQUENCIES: FloatArray = np.hypot(*np.indices((BLOCK_SIZE, BLOCK_SIZE), np.float32)).ravel()
"""(64,) radial frequency of each coefficient, in half cycles per block."""


def split_blocks(plane: FloatArray | BytePlane) -> FloatArray:
    """Return the (block_count, 64) samples of `plane` minus 128. Its sides are multiples of 8."""
    height, width = plane.shape
    blocks = plane.reshape(height // BLOCK_SIZE, BLOCK_SIZE, width // BLOCK_SIZE, BLOCK_SIZE)
    centered = np.subtract(blocks.swapaxes(1, 2), 128, dtype=np.float32, order="C")
    return np.asarray(centered, np.float32).reshape(-1, BLOCK_SIZE**2)
