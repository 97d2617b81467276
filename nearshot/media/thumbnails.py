"""Encodes, decodes and validates the JPEG thumbnails that display and duplicate detection use."""

from functools import cache
from io import BytesIO

from PIL import Image

THUMBNAIL_SIDE = 384
"""The maximum width and height of a cached thumbnail, in pixels."""

_JPEG_QUALITY = 85
_START_OF_FRAME, _START_OF_SCAN = b"\xff\xc0", b"\xff\xda"
_SIZE_OFFSET_IN_FRAME = 5  # after the marker, the segment length and the sample precision
_SIZE_BYTES = 4


def encode_thumbnail(image: Image.Image, max_side: int = THUMBNAIL_SIDE) -> bytes:
    """Encode an upright sRGB image as a JPEG without metadata, downscaled to fit `max_side`."""
    scale = max_side / max(image.size)
    if scale < 1:
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    buffer = BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY, comment=b"")
    return buffer.getvalue()


def decode_thumbnail(data: bytes) -> Image.Image:
    """Decode the output of `encode_thumbnail` to an RGB image."""
    image = Image.open(BytesIO(data), formats=["JPEG"])
    image.load()
    return image


def is_thumbnail_intact(data: bytes) -> bool:
    """Return whether `data` has the header of a thumbnail, and decodes without a warning."""
    import simplejpeg

    prefix, suffix = _get_header_around_size()
    if not (data.startswith(prefix) and data.startswith(suffix, len(prefix) + _SIZE_BYTES)):
        return False
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
        if max(height, width) > THUMBNAIL_SIDE:
            return False
        simplejpeg.decode_jpeg(data, min_width=1, min_height=1, strict=True)
    except ValueError:
        return False
    return True


@cache
def _get_header_around_size() -> tuple[bytes, bytes]:
    """Return the constant parts of a thumbnail's header, before and after its height and width."""
    reference = encode_thumbnail(Image.new("RGB", (1, 1)))
    size_offset = reference.index(_START_OF_FRAME) + _SIZE_OFFSET_IN_FRAME
    header_end = reference.index(_START_OF_SCAN)
    return reference[:size_offset], reference[size_offset + _SIZE_BYTES : header_end]
