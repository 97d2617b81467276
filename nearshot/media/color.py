"""Conversion to sRGB from an ICC profile, or from the CICP codes that HEIC and AVIF use instead."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFilter

_Colors = NDArray[np.float64]
"""Floating-point RGB values, shaped (n, 3)."""

# The codes are those of ITU-T H.273.
_BT2020_PRIMARIES, _DISPLAY_P3_PRIMARIES = 9, 12
_PQ_TRANSFER, _HLG_TRANSFER = 16, 18
_HDR_TRANSFERS = (_PQ_TRANSFER, _HLG_TRANSFER)

_MATRICES_TO_LINEAR_SRGB = {
    _BT2020_PRIMARIES: [
        [1.6605, -0.5876, -0.0728],
        [-0.1246, 1.1329, -0.0083],
        [-0.0182, -0.1006, 1.1187],
    ],
    _DISPLAY_P3_PRIMARIES: [
        [1.2249, -0.2249, 0],
        [-0.0421, 1.0421, 0],
        [-0.0196, -0.0786, 1.0983],
    ],
}
_LUT_SIZE = 52  # Grid points per channel: every fifth 8-bit level.
_PQ_PEAK_NITS = 10_000
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_HLG_REFERENCE_WHITE = 0.265  # The scene light at the 75% signal level.


def convert_to_srgb(
    image: Image.Image, icc_profile: object, cicp: tuple[int, int] | None
) -> Image.Image:
    """Convert an L, RGB, CMYK or LAB image to a new sRGB image. HDR is tone-mapped.

    Args:
        image: The source pixels. They are assumed to be sRGB if no color space is usable.
        icc_profile: The embedded profile. Anything but non-empty bytes is ignored.
        cicp: The color primaries and transfer characteristics, used if there is no `icc_profile`.
    """
    if icc_profile and isinstance(icc_profile, bytes):
        transform = _build_icc_transform(icc_profile, image.mode)
        if transform is not None:
            return transform.apply(image)
    elif cicp:
        primaries, transfer = cicp
        if primaries in _MATRICES_TO_LINEAR_SRGB or transfer in _HDR_TRANSFERS:
            return image.convert("RGB").filter(_build_cicp_lut(primaries, transfer))
    return image.convert("RGB")


@lru_cache(maxsize=16)  # Building a transform takes longer than decoding a small photo.
def _build_icc_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `icc_profile` is malformed, is not for `mode`, or is equivalent to sRGB."""
    srgb_profile = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(BytesIO(icc_profile), srgb_profile, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        test_colors = (_sample_rgb_cube(9) * 255).astype(np.uint8)[None]
        converted_colors = np.asarray(transform.apply(Image.fromarray(test_colors)), int)
        if abs(converted_colors - test_colors).max() <= 1:
            return None
    return transform


@lru_cache(maxsize=4)
def _build_cicp_lut(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    matrix = _MATRICES_TO_LINEAR_SRGB.get(primaries, np.eye(3))
    linear = _linearize_signal(_sample_rgb_cube(_LUT_SIZE), transfer) @ np.transpose(matrix)
    if transfer in _HDR_TRANSFERS:  # Roll off highlights smoothly toward reference white.
        linear = linear / (1 + linear**4) ** 0.25
    linear = linear.clip(0, 1)
    srgb = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return ImageFilter.Color3DLUT(_LUT_SIZE, srgb.astype(np.float32))


def _linearize_signal(signal: _Colors, transfer: int) -> _Colors:
    """Invert the PQ or HLG (ITU-R BT.2100), or else the sRGB, curve. Reference white becomes 1."""
    if transfer == _PQ_TRANSFER:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        fraction_of_peak = ratio ** (1 / 0.1593018)
        return fraction_of_peak * _PQ_PEAK_NITS / _REFERENCE_WHITE_NITS
    if transfer == _HLG_TRANSFER:
        logarithmic_part = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal > 0.5, logarithmic_part, signal**2 / 3) / _HLG_REFERENCE_WHITE
    return np.where(signal > 0.04045, ((signal + 0.055) / 1.055) ** 2.4, signal / 12.92)


def _sample_rgb_cube(grid_size: int) -> _Colors:
    """Return `(grid_size**3, 3)` evenly spaced colors from 0 to 1, with red varying fastest."""
    bgr_indices = np.indices((grid_size,) * 3).reshape(3, -1).T
    return bgr_indices[:, ::-1] / (grid_size - 1)
