"""Decodes JPEG XL with libjxl, always at full size.

The binding decodes a file in one call, and exposes little of its header. So this module parses the
container (ISO/IEC 18181-2) and the start of the codestream header (ISO/IEC 18181-1) itself.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import brotli
import numpy as np
import pillow_jxl
from PIL import Image

from nearshot.media import formats
from nearshot.media.decoders.output import DecoderOutput
from nearshot.media.formats import UnreadableImageError
from nearshot.media.tags import read_tags

_CODESTREAM_SIGNATURE = b"\xff\x0a"
_PARSED_HEADER_BYTES = 64
_EXIF_CONTENT = re.compile(rb"(II\*\0|MM\0\*).*", re.DOTALL)  # Some writers omit its offset field.
_ASPECT_RATIOS = [(1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1)]  # width, height
_ICC_COLOR_SPACE = slice(16, 20)
_MAX_DECOMPRESSED_BOX_BYTES = 1 << 24


class _HeaderBits:
    """Reads the fields of a codestream header, least significant bit first."""

    def __init__(self, header: bytes) -> None:
        self._unread_bits = int.from_bytes(header, "little")

    def read_bits(self, bit_count: int) -> int:
        self._unread_bits, value = divmod(self._unread_bits, 1 << bit_count)
        return value

    def read_flag(self) -> bool:
        return self.read_bits(1) == 1

    def read_variable_width(self, bit_counts: tuple[int, int, int, int]) -> int:
        """Read a 2-bit selector, and then a value whose width it selects from `bit_counts`."""
        return self.read_bits(bit_counts[self.read_bits(2)])


class _HeaderFlags(NamedTuple):
    is_animated: bool = False
    has_high_bit_depth: bool = False


def decode_jxl(file: BinaryIO) -> DecoderOutput:
    """Decode a JPEG XL file. Of an animation, the binding returns only the last frame.

    Raises:
        UnreadableImageError: The image is CMYK, or exceeds a size limit.
    """
    codestream, other_boxes = _split_container(file.read())
    header_bits = _HeaderBits(codestream[len(_CODESTREAM_SIGNATURE) : _PARSED_HEADER_BYTES])
    formats.check_decoded_size(*_read_size_header(header_bits))
    flags = _read_header_flags(header_bits)

    # Given the container of a recompressed JPEG, libjxl would rebuild that JPEG, which is slower.
    _, image_info, samples, profile, _ = pillow_jxl.Decoder(num_threads=0)(codestream)
    icc_profile = bytes(profile or b"")
    if icc_profile[_ICC_COLOR_SPACE] == b"CMYK":
        raise UnreadableImageError("JXL file in CMYK, whose black channel the decoder cannot read")
    width, height = image_info.width, image_info.height
    if image_info.mode.startswith("F"):
        image = Image.fromarray(np.frombuffer(samples, np.float32).reshape(height, width))
    else:
        image = Image.frombytes(image_info.mode, (width, height), samples)

    exif_match = _EXIF_CONTENT.search(other_boxes.get(b"Exif", b""))
    image.info.update(
        icc_profile=icc_profile,
        exif=exif_match[0] if exif_match else b"",
        xmp=other_boxes.get(b"xml ", b""),
    )
    return DecoderOutput(
        image,
        (width, height),
        read_tags(image),
        orientation=1,  # libjxl has applied the header's orientation, which overrides EXIF's.
        frame_count=2 if flags.is_animated else 1,  # The binding does not report the real count.
        has_high_bit_depth=flags.has_high_bit_depth,
    )


def _split_container(data: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """Return the codestream, and the payloads of the other boxes by box type."""
    if data.startswith(_CODESTREAM_SIGNATURE):  # a bare codestream
        return data, {}
    codestream_parts = []
    other_boxes = {}
    for box_type, payload in _iter_boxes(data):
        if box_type == b"jxlc":
            codestream_parts.append(payload)
        elif box_type == b"jxlp":
            codestream_parts.append(payload[4:])  # after its sequence number
        else:
            other_boxes[box_type] = payload
    return b"".join(codestream_parts), other_boxes


def _iter_boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the payload of each box, with Brotli-compressed boxes decompressed."""
    offset = 0
    while offset < len(data):
        box_length = int.from_bytes(data[offset : offset + 4])
        box_type = data[offset + 4 : offset + 8]
        header_length = 8
        if box_length == 1:  # A 64-bit length follows.
            box_length = int.from_bytes(data[offset + 8 : offset + 16])
            header_length = 16
        end = offset + box_length if box_length >= header_length else len(data)
        payload = data[offset + header_length : end]
        offset = end

        if box_type != b"brob":
            yield box_type, payload
            continue
        with suppress(brotli.error):  # cjxl compresses EXIF and XMP by default.
            decompressed_payload = brotli.Decompressor().process(
                payload[4:], output_buffer_limit=_MAX_DECOMPRESSED_BOX_BYTES
            )
            yield payload[:4], decompressed_payload


def _read_size_header(bits: _HeaderBits) -> tuple[int, int]:
    """Read a SizeHeader, and return the width and the height."""
    is_multiple_of_8 = bits.read_flag()

    def read_side() -> int:
        if is_multiple_of_8:
            return 8 * (bits.read_bits(5) + 1)
        return bits.read_variable_width((9, 13, 18, 30)) + 1

    height = read_side()
    aspect_ratio_code = bits.read_bits(3)
    if aspect_ratio_code == 0:
        return read_side(), height
    numerator, denominator = _ASPECT_RATIOS[aspect_ratio_code - 1]
    return height * numerator // denominator, height


def _read_header_flags(bits: _HeaderBits) -> _HeaderFlags:
    """Read ImageMetadata up to the bit depth. That of an animation is not read."""
    if bits.read_flag():  # all_default
        return _HeaderFlags()
    if bits.read_flag():  # extra_fields
        bits.read_bits(3)  # orientation
        if bits.read_flag():  # have_intrinsic_size
            _read_size_header(bits)
        if bits.read_flag():  # have_preview
            _skip_preview_header(bits)
        if bits.read_flag():  # have_animation
            return _HeaderFlags(is_animated=True)
    # The float_sample flag and the depth selector are all zero only for 8-bit integers.
    return _HeaderFlags(has_high_bit_depth=bits.read_bits(3) != 0)


def _skip_preview_header(bits: _HeaderBits) -> None:
    is_multiple_of_8 = bits.read_flag()
    bit_counts = (0, 0, 5, 9) if is_multiple_of_8 else (6, 8, 10, 12)
    bits.read_variable_width(bit_counts)  # height
    aspect_ratio_code = bits.read_bits(3)
    if aspect_ratio_code == 0:
        bits.read_variable_width(bit_counts)  # width
