"""Decodes HEIC with libheif."""

from io import BytesIO
from typing import Any, BinaryIO

import pillow_heif

from nearshot.media import formats
from nearshot.media.decoders.output import DecoderOutput
from nearshot.media.tags import read_tags


def decode_heic(file: BinaryIO, min_short_side: int | None) -> DecoderOutput:
    """Decode the embedded thumbnail if it satisfies `min_short_side`, or else the main image."""
    # The plugin is not registered with Pillow, since that would affect the host application.
    open_heif: Any = pillow_heif.HeifImageFile
    image = open_heif(BytesIO(file.read()))  # It would report an I/O error as a corrupt file.
    full_size = image.size
    formats.check_image_size(*full_size)
    if min_short_side:
        # This ignores a thumbnail whose aspect ratio, crop, rotation or color space differs.
        image.draft(None, (min_short_side, min_short_side))
    formats.check_decoded_size(*image.size)
    image.load()

    nclx = image.info.get("nclx_profile")
    if nclx:
        image.info["cicp"] = nclx["color_primaries"], nclx["transfer_characteristics"]
    return DecoderOutput(
        image,
        full_size,
        read_tags(image),
        orientation=1,  # libheif has applied the container's rotation, which EXIF only repeats.
        frame_count=image.n_frames,
        has_high_bit_depth=image.info["bit_depth"] > 8,
    )
