"""Resizes an image of any shape to the fixed input size of an encoder's photo tower."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nearshot.arrays import Pixels

if TYPE_CHECKING:  # A text search uses this module, and must not pay for importing Pillow.
    from PIL import Image

_BILINEAR = 2  # Image.Resampling.BILINEAR
_MIN_UNCROPPED_SIDE = 384  # ConvNeXt's and ResNet's processors apply `crop_pct` only below this.


@dataclass(frozen=True)
class ResizeTransform:
    """Resizes to `height` by `width`, either directly or by scaling and center cropping.

    Attributes:
        height: The output height.
        width: The output width.
        resample: The value of a `PIL.Image.Resampling` filter.
        short_side: The length that the shorter side is scaled to before the center crop. If None,
            the whole image is resized, without preserving its aspect ratio.
    """

    height: int
    width: int
    resample: int
    short_side: int | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Parse transformers' `preprocessor_config.json`, whose sizes are integers or dicts."""
        size = config["size"]
        resample = config.get("resample", _BILINEAR)
        short_side = size if isinstance(size, int) else size.get("shortest_edge")
        if config.get("do_center_crop"):
            height, width = _parse_size(config["crop_size"])
            return cls(height, width, resample, short_side or min(_parse_size(size)))
        if config.get("crop_pct") and short_side < _MIN_UNCROPPED_SIDE:
            return cls(short_side, short_side, resample, int(short_side / config["crop_pct"]))
        height, width = _parse_size(short_side or size)
        return cls(height, width, resample)

    @property
    def min_short_side(self) -> int:
        """The shorter side that an input needs so that it is not upscaled."""
        return self.short_side or max(self.height, self.width)

    def __call__(self, image: "Image.Image") -> Pixels:
        """Resize an RGB image, and return it as a `(height, width, 3)` array."""
        source_box = None
        if self.short_side:
            # Cropping first bounds the memory: a very elongated image would be huge once scaled.
            scaled_width = self.short_side * image.width // min(image.size)
            scaled_height = self.short_side * image.height // min(image.size)
            left = (scaled_width - self.width) // 2
            top = (scaled_height - self.height) // 2
            source_box = (
                left * image.width / scaled_width,
                top * image.height / scaled_height,
                (left + self.width) * image.width / scaled_width,
                (top + self.height) * image.height / scaled_height,
            )
        return np.asarray(image.resize((self.width, self.height), self.resample, source_box))


def _parse_size(size: int | dict[str, int]) -> tuple[int, int]:
    """Return the height and the width."""
    return (size, size) if isinstance(size, int) else (size["height"], size["width"])
