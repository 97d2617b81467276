"""Decodes PNG, GIF, BMP, WebP and AVIF with Pillow, which cannot downscale while decoding them."""

import re
import struct
from dataclasses import replace
from typing import BinaryIO

from PIL import Image
from PIL.ImageFile import ImageFile

from nearshot.media import formats
from nearshot.media.decoders.output import DecoderOutput
from nearshot.media.tags import read_tags

STREAMING_THRESHOLD_PIXELS = 32_000_000
"""A larger PNG or TIFF goes to libvips: Pillow needs 4 bytes per pixel, and 8 while converting."""

_PNG_BIT_DEPTH_OFFSET = 24

# Pillow does not expose these item properties of an AVIF, so they are read from its header.
_AVIF_HEADER_BYTES = 1 << 16
_AVIF_SIZE_BOX = re.compile(rb"\x14ispe\0{4}(?P<size>.{8})", re.DOTALL)
_AVIF_COLOR_BOX = re.compile(rb"colrnclx\0(?P<primaries>.)\0(?P<transfer>.)", re.DOTALL)
_AVIF_CODEC_BOX = re.compile(rb"av1C\x81.(?P<flags>.)", re.DOTALL)
_AV1_HIGH_BIT_DEPTH_FLAG = 0x40


def decode_full_size(file: BinaryIO, format_name: str) -> DecoderOutput:
    """Decode the first frame of a file in the Pillow format `format_name`."""
    image = Image.open(file, formats=[format_name])
    formats.check_decoded_size(*image.size)
    is_complete = load_partial_image(image)
    tags = read_tags(image)  # after loading, since a PNG's metadata may follow its pixels
    frame_count = _count_gif_frames(file) if format_name == "GIF" else getattr(image, "n_frames", 1)
    return DecoderOutput(
        image, image.size, tags, tags.orientation, frame_count, is_damaged=not is_complete
    )


def decode_png(file: BinaryIO, min_short_side: int | None) -> DecoderOutput:
    """Decode a PNG with Pillow, or with libvips if it is large and may be downscaled."""
    header_image = Image.open(file, formats=["PNG"])
    if should_stream(header_image, min_short_side):
        from nearshot.media.decoders.vips import decode_streaming

        return decode_streaming(file, "PNG", min_short_side, read_tags(header_image))
    file.seek(_PNG_BIT_DEPTH_OFFSET)
    is_16_bit = file.read(1) == bytes([16])
    return replace(decode_full_size(file, "PNG"), has_high_bit_depth=is_16_bit)


def decode_avif(file: BinaryIO) -> DecoderOutput:
    """Decode an AVIF, and add its CICP color codes and its bit depth."""
    header = file.read(_AVIF_HEADER_BYTES)
    size_box = _AVIF_SIZE_BOX.search(header)
    if size_box:  # Pillow would reject an oversized image without naming the cause.
        formats.check_decoded_size(*struct.unpack(">II", size_box["size"]))
    output = decode_full_size(file, "AVIF")

    color_box = _AVIF_COLOR_BOX.search(header)
    if color_box:
        output.image.info["cicp"] = ord(color_box["primaries"]), ord(color_box["transfer"])
    codec_box = _AVIF_CODEC_BOX.search(header)
    codec_flags = ord(codec_box["flags"]) if codec_box else 0
    return replace(output, has_high_bit_depth=bool(codec_flags & _AV1_HIGH_BIT_DEPTH_FLAG))


def should_stream(image: Image.Image, min_short_side: int | None) -> bool:
    """Return whether an opened PNG or TIFF is large, and is allowed to be downscaled."""
    return bool(min_short_side) and image.width * image.height > STREAMING_THRESHOLD_PIXELS


def load_partial_image(image: ImageFile) -> bool:
    """Load `image` up to the first decoding error, and return True if there was none."""
    if image.tile:
        ImageFile.load_prepare(image)  # Otherwise Pillow discards the rows before an error.
    try:
        image.load()
    except OSError as error:
        if formats.is_io_error(error) or not image.tile:
            raise
        image.tile = []  # Marks the image as loaded.
        return False
    return True


def _count_gif_frames(file: BinaryIO) -> int:
    """Open the file again, because seeking through the frames would discard the loaded one."""
    try:
        return int(getattr(Image.open(file, formats=["GIF"]), "n_frames", 1))
    except (IndexError, ValueError, struct.error):  # truncated in the header of a later frame
        return 2
