"""Decodes camera RAW files with LibRaw, from the embedded preview if that is large enough."""

from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from typing import BinaryIO

import rawpy
from PIL import Image
from PIL.ExifTags import Base as Tag

from nearshot.media import formats
from nearshot.media.decoders.jpeg import decode_jpeg
from nearshot.media.decoders.output import DecoderOutput
from nearshot.media.tags import Tags, read_tiff_tags

_EXIF_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # indexed by LibRaw's `flip`


def decode_raw(file: BinaryIO, min_short_side: int | None) -> DecoderOutput:
    """Return the preview if it satisfies `min_short_side`, or else demosaic the sensor data.

    If demosaicing fails, a preview of any size is the fallback.
    """
    with rawpy.RawPy() as raw:
        raw.open_buffer(file)
        sizes = raw.sizes
        formats.check_image_size(sizes.raw_width, sizes.raw_height)
        full_size = _stretch_to_square_pixels(sizes.width, sizes.height, sizes.pixel_aspect)
        orientation = _EXIF_ORIENTATIONS[sizes.flip & 7]
        # A full-size read needs the preview only for its tags, and as a fallback.
        preview = _decode_preview(raw, min_short_side or 1)
        tags = _read_raw_tags(file, preview)

        is_damaged = False
        if preview is None or not min_short_side or min(preview.full_size) < min_short_side:
            formats.check_decoded_size(*full_size)
            # At half size, each 2x2 sensor cell becomes one pixel, which needs no interpolation.
            half_size = min_short_side is not None and min(full_size) >= 2 * min_short_side
            try:
                pixels = raw.postprocess(half_size=half_size, use_camera_wb=True, user_flip=0)
                image = Image.fromarray(pixels)
                return DecoderOutput(image, full_size, tags, orientation, has_high_bit_depth=True)
            except rawpy.LibRawError as error:
                if preview is None:
                    raise
                # LibRaw lacks some manufacturers' newest compression, which is not damage.
                is_damaged = not isinstance(error, rawpy.LibRawFileUnsupportedError)

    width, height = full_size
    preview_width, preview_height = preview.full_size
    is_preview_rotated = (preview_width - preview_height) * (width - height) < 0
    if is_preview_rotated:  # One is landscape and the other portrait, so the preview is upright.
        full_size = height, width
        orientation = 1
    return DecoderOutput(
        preview.image, full_size, tags, orientation, is_damaged=is_damaged, has_high_bit_depth=True
    )


def has_sensor_data(file: BinaryIO) -> bool:
    """Return whether LibRaw recognizes `file` as a RAW file."""
    file.seek(0)
    with rawpy.RawPy() as raw, suppress(rawpy.LibRawError):
        raw.open_buffer(file)
        return True
    return False


def _stretch_to_square_pixels(width: int, height: int, pixel_aspect: float) -> tuple[int, int]:
    return round(width * max(pixel_aspect, 1)), round(height / min(pixel_aspect, 1))


def _decode_preview(raw: rawpy.RawPy, min_short_side: int) -> DecoderOutput | None:
    """Return None if the preview is missing or damaged. The sensor data may still be intact."""
    try:
        thumbnail = raw.extract_thumb()
        if thumbnail.format == rawpy.ThumbFormat.BITMAP:
            image = Image.fromarray(thumbnail.data)
            return DecoderOutput(image, image.size, Tags())
        preview = decode_jpeg(BytesIO(thumbnail.data), min_short_side)
    except Exception:
        return None
    return None if preview.is_damaged else preview


def _read_raw_tags(file: BinaryIO, preview: DecoderOutput | None) -> Tags:
    """Most RAW files are TIFFs. The others have tags in their preview, or LibRaw adds some."""
    tags = read_tiff_tags(file)
    if tags.exif or preview is None:
        return tags
    exif = dict(preview.tags.exif)
    if str(exif.get(Tag.Software)).startswith("dcraw"):  # LibRaw wrote that, not the camera.
        del exif[Tag.Software]
    return replace(preview.tags, exif=exif)
