"""BMP: headers, a palette, pixel rows and an optional ICC profile."""

from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.color import add_icc_profile
from nearshot.media.inventory.model import ImageEncoding
from nearshot.media.inventory.spans import Coverage, Span

_FILE_HEADER_SIZE = 14
_CORE_HEADER_SIZE, _INFO_HEADER_SIZE, _V4_HEADER_SIZE, _V5_HEADER_SIZE = 12, 40, 108, 124
_UNCOMPRESSED, _BIT_FIELDS = 0, 3
_SRGB_COLOR_SPACES = (b"BGRs", b" niW")  # "sRGB" and "Win ", little-endian
_EMBEDDED_PROFILE = b"DEBM"


def scan_bmp(builder: InventoryBuilder, file: Span) -> None:
    """Record the contents of a BMP file."""
    pixel_offset, header_size = file.unpack("<10xII")
    header = file.slice(_FILE_HEADER_SIZE, header_size)
    if header_size == _CORE_HEADER_SIZE:
        width, height, bit_count = header.unpack("<4xHH2xH")
        compression, pixel_size, color_count, color_size = _UNCOMPRESSED, 0, 0, 3
    else:
        width, height, bit_count, compression, pixel_size, color_count = header.unpack(
            "<4xii2xHII8xI"
        )
        color_size = 4
    # Whether the fourth byte is alpha or padding shows only in the pixels.
    builder.encoding = ImageEncoding(width, abs(height), has_alpha=bit_count == 32)

    if bit_count <= 8:
        color_count = color_count or 2**bit_count
    mask_size = 12 if (compression, header_size) == (_BIT_FIELDS, _INFO_HEADER_SIZE) else 0
    if compression in (_UNCOMPRESSED, _BIT_FIELDS):
        pixel_size = (width * bit_count + 31) // 32 * 4 * abs(height)
    coverage = Coverage(file)
    coverage.claim(0, _FILE_HEADER_SIZE + header_size + mask_size + color_count * color_size)
    coverage.claim(pixel_offset, pixel_size)
    if header_size >= _V4_HEADER_SIZE:
        _add_color_space(builder, header, coverage)
    builder.add_gaps_and_trailer("unreferenced bytes in its BMP structure", coverage)


def _add_color_space(builder: InventoryBuilder, header: Span, coverage: Coverage) -> None:
    color_space = header.read(56, 4)
    calibration = header.slice(56, 52)  # the type, the primaries and the gamma values
    if color_space == _EMBEDDED_PROFILE and header.size >= _V5_HEADER_SIZE:
        profile_offset, profile_size = header.unpack("<II", 112)
        add_icc_profile(builder, coverage.claim(_FILE_HEADER_SIZE + profile_offset, profile_size))
    elif color_space not in _SRGB_COLOR_SPACES and not calibration.is_zero_filled():
        builder.add_payload("a BMP color space other than sRGB", calibration)
