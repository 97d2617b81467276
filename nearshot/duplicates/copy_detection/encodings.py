"""Describe a file as its encoder saw it: YCbCr planes, subsampling and quantization steps."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from nearshot.arrays import Pixels
from nearshot.duplicates.copy_detection import vp8
from nearshot.duplicates.matching.planes import BytePlane, FloatArray
from nearshot.media.tags import read_tags

# A VP8 coefficient is twice the orthonormal one, and its luma spans 219 of 255 levels.
_VP8_STEP_SCALE = 0.5 * 255 / 219
# The first row of the table that mozjpeg, the usual trellis encoder, scales by quality.
_MOZJPEG_ROW = np.array([16, 16, 16, 18, 25, 37, 56, 85])
_NO_STEPS = np.zeros(64, np.float32)
_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114, 0], [-0.168736, -0.331264, 0.5, 128], [0.5, -0.418688, -0.081312, 128]]
)
_STRIP_HEIGHT = 32
_JPEG_ERRORS = (OSError, SyntaxError, ValueError, KeyError)  # as Pillow reports bad data
# The transposition that takes an upright image back to the stored one, by EXIF orientation.
_INVERSE_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


class Quantizer(Enum):
    """How an encoder turns coefficients into multiples of a step."""

    NONE = auto()
    """The file is lossless, or its encoding gives no bound. No loss is allowed for."""
    NEAREST = auto()
    TRELLIS = auto()
    """Like NEAREST, but a coefficient may move further toward zero to save bits."""
    PREDICTIVE = auto()
    """VP8 quantizes the residual of a prediction, so decoded values lie on no lattice."""


@dataclass(frozen=True)
class Channel:
    """One of Y, Cb and Cr."""

    samples: BytePlane
    """As decoded, at the full image size."""
    steps: FloatArray
    """(64,) quantization steps of the orthonormal 8x8 DCT, in row-major order."""
    subsampling: tuple[int, int] = (1, 1)
    """Horizontal and vertical factors."""


@dataclass(frozen=True)
class Encoding:
    """The channels of a file, in the orientation in which it stores them."""

    quantizer: Quantizer
    channels: tuple[Channel, ...]
    orientation: int = 1

    @property
    def size(self) -> tuple[int, int]:
        """The stored width and height."""
        height, width = self.channels[0].samples.shape
        return width, height

    def orient_image(self, upright: Image.Image) -> Image.Image:
        """Return `upright` in the orientation of the channels."""
        if self.orientation in _INVERSE_TRANSPOSITIONS:
            return upright.transpose(_INVERSE_TRANSPOSITIONS[self.orientation])
        return upright


def read_encoding(path: Path, image_format: str, pixels: Pixels) -> Encoding:
    """Return the encoding of the file at `path`, which decodes to upright RGB `pixels`."""
    if image_format == "JPEG":
        encoding = _read_jpeg_encoding(path)
        if encoding:
            return encoding
    step = vp8.read_ac_step(path.read_bytes()) if image_format == "WEBP" else None
    if step is None:
        return describe_pixels(pixels)
    steps = np.full(64, step * _VP8_STEP_SCALE, np.float32)
    luma, (blue, red) = convert_to_luma(pixels), convert_to_chroma(pixels)
    channels = Channel(luma, steps), Channel(blue, steps, (2, 2)), Channel(red, steps, (2, 2))
    return Encoding(Quantizer.PREDICTIVE, channels)


def read_luma_steps(path: Path, image_format: str) -> FloatArray:
    """Return a JPEG's (64,) luma steps without decoding it, and zeros for any other file."""
    if image_format == "JPEG":
        with path.open("rb") as file, suppress(*_JPEG_ERRORS):
            image = JpegImageFile(file)
            return np.array(image.quantization[image.layer[0][3]], np.float32)
    return _NO_STEPS


def describe_pixels(pixels: Pixels) -> Encoding:
    """Return the encoding of RGB `pixels` that allows for no loss."""
    planes = convert_to_luma(pixels), *convert_to_chroma(pixels)
    return Encoding(Quantizer.NONE, tuple(Channel(plane, _NO_STEPS) for plane in planes))


def convert_to_luma(pixels: Pixels) -> BytePlane:
    """Return JPEG's Y plane for RGB `pixels`."""
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)


def convert_to_chroma(pixels: Pixels) -> tuple[BytePlane, BytePlane]:
    """Return JPEG's Cb and Cr planes for RGB `pixels`."""
    # `cv2.cvtColor` derives chroma from the rounded luma, which biases flat areas.
    planes = np.empty((3, *pixels.shape[:2]), np.uint8)
    for top in range(0, len(pixels), _STRIP_HEIGHT):
        rows = slice(top, top + _STRIP_HEIGHT)
        converted = cv2.transform(pixels[rows].astype(np.float32), _RGB_TO_YCBCR)
        cv2.split(cv2.convertScaleAbs(converted), list(planes[:, rows]))
    return planes[1], planes[2]


def _read_jpeg_encoding(path: Path) -> Encoding | None:
    """Return None for a JPEG that is neither gray nor YCbCr, or that does not decode strictly."""
    with path.open("rb") as file:
        try:
            image = JpegImageFile(file)
            orientation = read_tags(image).orientation
            if image.mode == "CMYK" or (image.mode == "RGB" and _stores_rgb(image)):
                return None
            image.draft("YCbCr", None)  # skips the conversion to RGB, which clips
            planes = [np.asarray(band) for band in image.split()]
            tables = [np.array(image.quantization[layer[3]], np.float32) for layer in image.layer]
        except _JPEG_ERRORS:
            return None

    if len(planes) == 1:
        neutral = Channel(np.full_like(planes[0], 128), _NO_STEPS)
        channels = [Channel(planes[0], tables[0]), neutral, neutral]
    else:
        max_x_sampling = max(layer[1] for layer in image.layer)
        max_y_sampling = max(layer[2] for layer in image.layer)
        channels = []
        for plane, table, (_, x_sampling, y_sampling, _) in zip(
            planes, tables, image.layer, strict=True
        ):
            channels.append(
                Channel(plane, table, (max_x_sampling // x_sampling, max_y_sampling // y_sampling))
            )
    quantizer = Quantizer.TRELLIS if _is_mozjpeg_table(tables[0]) else Quantizer.NEAREST
    return Encoding(quantizer, tuple(channels), orientation)


def _stores_rgb(image: JpegImageFile) -> bool:
    component_ids = bytes(layer[0] for layer in image.layer)
    return image.info.get("adobe_transform") == 0 or component_ids == b"RGB"


def _is_mozjpeg_table(steps: FloatArray) -> bool:
    table = steps.reshape(8, 8)
    expected_row = _MOZJPEG_ROW * table[0, 7] / _MOZJPEG_ROW[7]
    is_scaled_row = table[0, 7] > 2 * table[0, 0] and abs(table[0] - expected_row).max() <= 1
    return bool(is_scaled_row and np.array_equal(table, table.T))
