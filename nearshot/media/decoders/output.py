"""The result type that all decoders share."""

from dataclasses import dataclass

from PIL import Image

from nearshot.media.tags import Tags


@dataclass(frozen=True)
class DecoderOutput:
    """The first frame of a file, before normalization.

    Attributes:
        image: In any mode and possibly downscaled, with its color space in `info`.
        full_size: The width and height at full resolution, in the orientation of `image`.
        tags: The file's metadata fields.
        orientation: The EXIF orientation that has yet to be applied to `image`.
        frame_count: The number of frames or pages.
        is_damaged: The file is truncated or corrupt, and `image` is the part that was decoded.
        has_high_bit_depth: The file has more than 8 bits per channel.
    """

    image: Image.Image
    full_size: tuple[int, int]
    tags: Tags
    orientation: int = 1
    frame_count: int = 1
    is_damaged: bool = False
    has_high_bit_depth: bool = False
