"""Decodes TIFF with Pillow, or with libvips if it is large, damaged or of an unusual kind."""

from typing import BinaryIO

import numpy as np
from PIL import Image, ImageSequence
from PIL.ExifTags import Base as Tag

from nearshot.media import formats
from nearshot.media.decoders.output import DecoderOutput
from nearshot.media.decoders.pillow import should_stream
from nearshot.media.formats import UnreadableImageError
from nearshot.media.tags import read_tags, read_tiff_tags

_PREVIEW_OR_MASK_FLAGS = 0b101  # bits of NewSubfileType
_RAW_PHOTOMETRIC_CODES = (32803, 34892)  # color filter array, and linear RAW


def decode_tiff(file: BinaryIO, min_short_side: int | None) -> DecoderOutput:
    """Decode the first page of a TIFF that is not a camera RAW file."""
    tags = read_tiff_tags(file)  # for libvips, in case Pillow cannot open the file
    try:
        image = Image.open(file, formats=["TIFF"])
        tags = read_tags(image)  # This adds IPTC. It precedes `load`, which drops the orientation.
        if not should_stream(image, min_short_side):
            formats.check_decoded_size(*image.size)
            image.load()  # This applies the orientation.
            bit_depth = np.max(tags.exif.get(Tag.BitsPerSample, 1))
            return DecoderOutput(
                image,
                image.size,
                tags,
                has_high_bit_depth=bool(bit_depth > 8),
                frame_count=_count_pages(file),
            )
    except (UnreadableImageError, MemoryError, Image.DecompressionBombError):
        raise
    except Exception as error:  # truncation, a malformed tag, floating-point color or 16-bit Lab
        if formats.is_io_error(error):
            raise

    from nearshot.media.decoders.vips import decode_streaming

    return decode_streaming(file, "TIFF", min_short_side, tags)


def is_camera_raw(file: BinaryIO) -> bool:
    """Return whether a file with a TIFF signature is a RAW file.

    Most RAW formats are TIFFs whose first image is a small preview, or the sensor data. LibRaw is
    imported only for a file that has a camera make and such a layout.
    """
    exif = read_tiff_tags(file).exif
    if Tag.DNGVersion in exif:
        return True
    has_raw_layout = (
        Tag.SubIFDs in exif
        or exif.get(Tag.NewSubfileType)
        or exif.get(Tag.PhotometricInterpretation) in (None, *_RAW_PHOTOMETRIC_CODES)
    )
    if Tag.Make not in exif or not has_raw_layout:
        return False

    from nearshot.media.decoders.raw import has_sensor_data

    return has_sensor_data(file)


def _count_pages(file: BinaryIO) -> int:
    page_count = 0
    try:
        for page in ImageSequence.Iterator(Image.open(file, formats=["TIFF"])):
            subfile_type = page.getexif().get(Tag.NewSubfileType, 0)
            if not subfile_type & _PREVIEW_OR_MASK_FLAGS:
                page_count += 1
    except Exception as error:
        if formats.is_io_error(error):
            raise
        page_count += 1  # An unreadable page still distinguishes this file from a single-page one.
    return max(page_count, 1)
