"""Decodes JPEG and MPO, at 1/2, 1/4 or 1/8 scale if that is sufficient.

Embedded previews are not used, because editors change the image without updating them. Pillow
parses the metadata. simplejpeg decodes the pixels, because it reports the libjpeg warnings that
Pillow hides. After a warning, Pillow decodes as much of the file as it can.
"""

from contextlib import suppress
from io import BytesIO
from typing import BinaryIO

import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from nearshot.media import formats
from nearshot.media.decoders import jpeg_damage, jpeg_syntax
from nearshot.media.decoders.jpeg_dc import decode_dc_image
from nearshot.media.decoders.jpeg_header import JpegHeader, build_minimal_header, read_header
from nearshot.media.decoders.output import DecoderOutput
from nearshot.media.decoders.pillow import load_partial_image
from nearshot.media.tags import read_tags

SCALE_MARGIN = 4 / 3
"""Scaled decoding aliases, so it targets this multiple of `min_short_side`.

Set by `python -m benchmarks decoding`.
"""

DC_DECODING_THRESHOLD_PIXELS = 32_000_000
"""A larger progressive JPEG goes to `jpeg_dc`, since libjpeg buffers up to 6 bytes per pixel."""

_COLOR_SPACES = {"L": ("GRAY", "L"), "RGB": ("RGB", "RGB"), "CMYK": ("CMYK", "CMYK;I")}
"""By Pillow mode: simplejpeg's color space, and the raw mode of its output."""
_READ_CHUNK_BYTES = 1 << 16
_MP_ENTRY_TAG = 0xB002


class _LenientJpeg(JpegImageFile):
    """Supplies the end marker of a truncated file, so that libjpeg fills the rest with gray."""

    is_truncated = False

    def load_read(self, read_bytes: int) -> bytes:
        data = super().load_read(read_bytes)
        if data or self.is_truncated:
            return data
        self.is_truncated = True
        return jpeg_syntax.END_OF_IMAGE

    def _read_dpi_from_exif(self) -> None:
        """Skip the resolution: it is not needed, and Pillow rejects a file with a malformed one."""


def decode_jpeg(file: BinaryIO, min_short_side: int | None) -> DecoderOutput:
    """Decode the first image of a JPEG or MPO file, and check its scan data for damage."""
    data = _read_to_buffer(file)
    header = read_header(data)
    header_image = _open_header(header)
    full_size = header_image.size
    tags = read_tags(header_image)
    frame_count = _count_frames(header_image)
    formats.check_image_size(*full_size)

    data[: header.scan.end] = build_minimal_header(header)  # in place, to avoid copying the scans
    minimal_header = read_header(data)
    if min_short_side and _should_decode_dc_only(header_image, min_short_side):
        image = decode_dc_image(data, header_image)
        is_truncated = data.rfind(jpeg_syntax.END_OF_IMAGE, minimal_header.scan.end) < 0
        is_damaged = is_truncated or jpeg_damage.has_zeroed_ac_scan(data, minimal_header)
    else:
        _select_scale(header_image, min_short_side)
        image, is_damaged = _decode_pixels(data, minimal_header, header_image, min_short_side)
    image.info = header_image.info
    is_damaged = is_damaged or header.is_damaged
    return DecoderOutput(image, full_size, tags, tags.orientation, frame_count, is_damaged)


def _read_to_buffer(file: BinaryIO) -> bytearray:
    data = bytearray()
    while chunk := file.read(_READ_CHUNK_BYTES):
        data += chunk
    return data


def _open_header(header: JpegHeader) -> _LenientJpeg:
    """Open just the header with Pillow, without any metadata segment that Pillow rejects."""
    with suppress(SyntaxError):
        return _open_segments(header.segments)
    accepted_segments = []
    for segment in header.segments:
        with suppress(SyntaxError):
            if segment.marker in jpeg_syntax.METADATA_MARKERS:
                _open_segments([segment, header.frame, header.scan])
            accepted_segments.append(segment)
    return _open_segments(accepted_segments)


def _open_segments(segments: list[jpeg_syntax.JpegSegment]) -> _LenientJpeg:
    return _LenientJpeg(BytesIO(jpeg_syntax.join_segments(segments)))


def _decode_pixels(
    data: bytearray, header: JpegHeader, header_image: _LenientJpeg, min_short_side: int | None
) -> tuple[Image.Image, bool]:
    """Return an image with the mode and size of `header_image`, and whether it is damaged."""
    try:
        full_height, full_width, *_ = simplejpeg.decode_jpeg_header(data, strict=True)
    except (KeyError, ValueError):  # a rare layout, for which no warnings are available
        image = _open_scaled(data, min_short_side)
        is_complete = load_partial_image(image)
        return image, not is_complete or image.is_truncated

    color_space, raw_mode = _COLOR_SPACES[header_image.mode]
    is_full_size = header_image.size == (full_width, full_height)
    min_width, min_height = (0, 0) if is_full_size else header_image.size
    try:
        samples = simplejpeg.decode_jpeg(
            data, color_space, min_width=min_width, min_height=min_height, strict=True
        )
    except ValueError as error:
        warning = str(error)
    else:
        size = samples.shape[1], samples.shape[0]
        decoded_image = Image.frombytes(header_image.mode, size, samples, "raw", raw_mode)
        return decoded_image, jpeg_damage.is_scan_corrupt(data, header, warning=None)

    image = _open_scaled(data, min_short_side)
    is_complete = load_partial_image(image)
    if is_complete:
        return image, image.is_truncated or jpeg_damage.is_scan_corrupt(data, header, warning)
    return _decode_leading_scans(data, min_short_side), True


def _decode_leading_scans(data: bytearray, min_short_side: int | None) -> Image.Image:
    """Halve the number of scans until they decode. libjpeg outputs no row before the last scan."""
    segments = jpeg_syntax.read_segments(data)
    scans = [segment for segment in segments if segment.marker == jpeg_syntax.SOS]
    scan_count = len(scans)
    while True:
        end = jpeg_syntax.find_marker(data, scans[scan_count - 1].end)
        image = _open_scaled(data[:end], min_short_side)
        is_complete = load_partial_image(image)
        scan_count //= 2
        if is_complete or scan_count == 0:
            return image


def _open_scaled(data: bytearray, min_short_side: int | None) -> _LenientJpeg:
    image = _LenientJpeg(BytesIO(data))
    _select_scale(image, min_short_side)
    return image


def _select_scale(image: _LenientJpeg, min_short_side: int | None) -> None:
    """Reduce `image.size` to the smallest sufficient scale, and check it against the limit."""
    full_size = image.size
    if min_short_side:
        requested_side = round(min_short_side * SCALE_MARGIN)
        image.draft(None, (requested_side, requested_side))
    buffered_size = full_size if image.info.get("progressive") else image.size
    formats.check_decoded_size(*buffered_size)


def _should_decode_dc_only(image: JpegImageFile, min_short_side: int) -> bool:
    is_large = image.width * image.height > DC_DECODING_THRESHOLD_PIXELS
    is_eighth_scale_sufficient = min(image.size) >= 8 * min_short_side
    is_ycbcr = image.mode == "RGB" and image.info.get("adobe_transform") != 0
    is_supported = "progressive" in image.info and (is_ycbcr or image.mode == "L")
    return is_large and is_eighth_scale_sufficient and is_supported


def _count_frames(image: JpegImageFile) -> int:
    """Count the views of a stereo, panorama or multi-angle MPO, but no preview or gain map."""
    try:
        mp_entries = (image._getmp() or {}).get(_MP_ENTRY_TAG, [])
        mp_types = [entry["Attribute"]["MPType"] for entry in mp_entries[1:]]
        extra_views = [mp_type for mp_type in mp_types if mp_type.startswith("Multi-Frame")]
    except Exception:  # A malformed MP index does not affect the first image.
        return 1
    return 1 + len(extra_views)
