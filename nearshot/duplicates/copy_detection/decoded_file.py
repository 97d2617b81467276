"""Decode two files into a common color space for a full-resolution comparison."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from nearshot.arrays import Pixels
from nearshot.duplicates.copy_detection import encodings
from nearshot.duplicates.copy_detection.encodings import Encoding
from nearshot.duplicates.matching.planes import FloatArray
from nearshot.media.color import convert_to_srgb
from nearshot.media.reader import LoadedImage, read_image

_LOSSLESS_FORMATS = ("PNG", "TIFF", "BMP")
_SIGNATURES_BY_PAYLOAD = {
    "Motion Photo video": (b"ftypmp4", b"ftypisom", b"MotionPhoto_Data"),
    "gain map": (b"hdrgm:GainMapMax", b"aux:hdrgainmap", b"urn:iso:std:iso:ts:21496"),
}


@dataclass(frozen=True)
class DecodedFile:
    """A file's upright pixels, in the color space in which its pair is compared."""

    path: Path
    loaded: LoadedImage
    is_color_converted: bool = False

    @property
    def image(self) -> Image.Image:
        """The decoded Pillow image."""
        return self.loaded.image

    @property
    def format(self) -> str:
        """The file format that was detected from the content, such as "JPEG"."""
        return self.loaded.metadata.format

    @property
    def is_lossless(self) -> bool:
        """Whether `format` is always lossless."""
        return self.format in _LOSSLESS_FORMATS

    @property
    def has_hidden_samples(self) -> bool:
        """Whether it has alpha values or low bits that `pixels` lacks."""
        return self.loaded.has_high_bit_depth or self.loaded.has_transparency

    @cached_property
    def pixels(self) -> Pixels:
        """`image` as a uint8 array."""
        return np.asarray(self.image)

    @cached_property
    def encoding(self) -> Encoding:
        """The description of the encoding that bounds the error in `pixels`."""
        if self.is_color_converted:  # The quantization bounds hold only in the file's own space.
            return encodings.describe_pixels(self.pixels)
        return encodings.read_encoding(self.path, self.format, self.pixels)

    @cached_property
    def jpeg_steps(self) -> FloatArray:
        """The (64,) luma quantization steps of a JPEG, and zeros for any other format."""
        return encodings.read_luma_steps(self.path, self.format)

    def read_extra_content(self) -> set[str]:
        """Return the names of the content that the file has beyond `pixels`."""
        names = set()
        if self.loaded.has_high_bit_depth:
            names.add("high bit depth")
        if self.loaded.has_transparency:
            names.add("transparency")
        if self.format in ("JPEG", "HEIC"):
            content = self.path.read_bytes()
            for name, signatures in _SIGNATURES_BY_PAYLOAD.items():
                if any(signature in content for signature in signatures):
                    names.add(name)
        return names


def decode_pair(
    large_path: Path, small_path: Path, min_short_side: int
) -> tuple[DecodedFile, DecodedFile]:
    """Decode two files in their common color space, or in sRGB if their profiles differ.

    The decoder may downscale the file at `large_path` as far as `min_short_side`.
    """
    large = DecodedFile(large_path, read_image(large_path, min_short_side, convert_color=False))
    small = DecodedFile(small_path, read_image(small_path, convert_color=False))
    if large.loaded.icc_profile == small.loaded.icc_profile:
        return large, small
    return _convert_file_to_srgb(large), _convert_file_to_srgb(small)


def _convert_file_to_srgb(file: DecodedFile) -> DecodedFile:
    if file.loaded.icc_profile is None:
        return file
    image = convert_to_srgb(file.image, file.loaded.icc_profile, None)
    if np.array_equal(np.asarray(image), file.pixels):
        return file
    return DecodedFile(file.path, replace(file.loaded, image=image), is_color_converted=True)
