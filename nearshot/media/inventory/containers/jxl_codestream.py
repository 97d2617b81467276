"""Parse the headers of a JPEG XL codestream (ISO/IEC 18181-1) to find where its image ends.

Only a single full-size frame is accounted for. Layers and animations, and the entropy-coded ICC
profile and table of contents that only a decoder can read, raise ParseError.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.color import add_cicp
from nearshot.media.inventory.model import ImageEncoding
from nearshot.media.inventory.spans import ParseError, Span

SIGNATURE = b"\xff\x0a"

# The standard's U32 distributions: two selector bits choose an (offset, bit count) pair.
type _Distribution = Sequence[tuple[int, int]]
_SIDE = ((1, 9), (1, 13), (1, 18), (1, 30))
_ENUM = ((0, 0), (1, 0), (2, 4), (18, 6))
_INTEGER_DEPTH = ((8, 0), (10, 0), (12, 0), (1, 6))
_FLOAT_DEPTH = ((32, 0), (16, 0), (24, 0), (1, 6))
_CHANNEL_COUNT = ((0, 0), (1, 0), (2, 4), (1, 12))
_DIMENSION_SHIFT = ((0, 0), (3, 0), (4, 0), (1, 3))
_NAME_LENGTH = ((0, 0), (0, 4), (16, 5), (48, 10))
_PASS_COUNT = ((1, 0), (2, 0), (3, 0), (4, 3))
_DOWNSAMPLING_COUNT = ((0, 0), (1, 0), (2, 0), (3, 1))
_LAST_PASS = ((0, 0), (1, 0), (2, 0), (0, 3))
_SECTION_SIZE = ((0, 10), (1024, 14), (17408, 22), (4211712, 30))
_SMALL_U64 = ((0, 0), (1, 4), (17, 8), (0, 12))

_ASPECT_RATIOS = {1: (1, 1), 2: (12, 10), 3: (4, 3), 4: (3, 2), 5: (16, 9), 6: (5, 4), 7: (2, 1)}
_RGB, _GRAYSCALE, _CUSTOM, _D65 = 0, 1, 2, 1
_CICP_PRIMARIES = {11: 12}  # JPEG XL names P3 by the code of its cinema variant
_SAMPLES_PER_BLOCK = (1, 4, 2, 2)  # By sampling mode.
_USES_LF_FRAME = 32
_FLOAT_BITS = 16
_MULTIPLE_FRAMES_MESSAGE = "it has several JPEG XL frames or layers"


class _LsbBitReader:
    """Reads bits, least significant first."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self.position = 0

    def read_bits(self, count: int) -> int:
        start, shift = divmod(self.position, 8)
        data = self._span.read(start, ceil((shift + count) / 8))
        self.position += count
        return int.from_bytes(data, "little") >> shift & ((1 << count) - 1)

    def read_flag(self) -> bool:
        return bool(self.read_bits(1))

    def read_u32(self, distribution: _Distribution) -> int:
        offset, bit_count = distribution[self.read_bits(2)]
        return offset + self.read_bits(bit_count)

    def skip_floats_if_flag(self, count: int) -> None:
        if self.read_flag():
            self.position += count * _FLOAT_BITS

    def align_to_byte(self) -> None:
        self.position += -self.position % 8


@dataclass(frozen=True)
class _FrameHeader:
    """The fields of a frame header that determine its size and chroma resolution."""

    is_modular: bool = False
    upsampling: int = 1
    group_side: int = 256
    pass_count: int = 1
    ycbcr_chroma_factor: int | None = None


def scan_codestream(builder: InventoryBuilder, codestream: Span) -> None:
    """Record the encoding, the color space and the trailer of `codestream`."""
    bits = _LsbBitReader(codestream.slice(len(SIGNATURE)))
    builder.encoding = ImageEncoding(*_read_size(bits))
    is_xyb = True
    if not bits.read_flag():  # all_default
        is_xyb = _read_image_metadata(builder, bits, builder.encoding)
    if not bits.read_flag():  # default_m
        raise ParseError("it has a custom JPEG XL color transform")
    bits.align_to_byte()
    encoding = builder.encoding
    frame = (
        _FrameHeader() if bits.read_flag() else _read_frame_header(bits, is_xyb, encoding.has_alpha)
    )
    if encoding.color_mode == "RGB" and (is_xyb or not frame.is_modular):
        chroma_factor = frame.ycbcr_chroma_factor or 1
        builder.encoding = replace(encoding, pixels_per_chroma_sample=chroma_factor)
    frame_end = _find_frame_end(bits, frame, encoding)
    builder.add_trailer(codestream.slice(len(SIGNATURE) + frame_end))


def _read_size(bits: _LsbBitReader) -> tuple[int, int]:
    is_small = bits.read_flag()

    def read_side() -> int:
        return 8 * (1 + bits.read_bits(5)) if is_small else bits.read_u32(_SIDE)

    height = read_side()
    ratio_code = bits.read_bits(3)
    if ratio_code == 0:
        return read_side(), height
    numerator, denominator = _ASPECT_RATIOS[ratio_code]
    return height * numerator // denominator, height


def _read_image_metadata(
    builder: InventoryBuilder, bits: _LsbBitReader, encoding: ImageEncoding
) -> bool:
    """Update `builder`, and return whether the image is stored in the lossy XYB color space."""
    has_extra_fields = bits.read_flag()
    if has_extra_fields:
        bits.read_bits(3)  # orientation
        if bits.read_flag():
            _read_size(bits)  # intrinsic size
        if bits.read_flag() or bits.read_flag():  # preview, animation
            raise ParseError(_MULTIPLE_FRAMES_MESSAGE)
    bit_depth = _read_bit_depth(bits)
    bits.read_flag()  # modular_16bit_buffers
    extra_channel_count = bits.read_u32(_CHANNEL_COUNT)
    if extra_channel_count > 1 or (extra_channel_count and not _read_alpha_channel(bits)):
        raise ParseError("it has extra JPEG XL channels")
    builder.encoding = replace(encoding, bit_depth=bit_depth, has_alpha=extra_channel_count > 0)
    is_xyb = bits.read_flag()
    if not bits.read_flag():  # all_default, which is sRGB
        _read_color_encoding(builder, bits, builder.encoding)
    if has_extra_fields and not bits.read_flag():  # tone mapping
        bits.position += 3 * _FLOAT_BITS + 1
    _require_no_extensions(bits)
    return is_xyb


def _read_bit_depth(bits: _LsbBitReader) -> int:
    if not bits.read_flag():
        return bits.read_u32(_INTEGER_DEPTH)
    bit_depth = bits.read_u32(_FLOAT_DEPTH)
    bits.read_bits(4)  # exponent bits
    return bit_depth


def _read_alpha_channel(bits: _LsbBitReader) -> bool:
    """Read an extra channel's header. Returns False unless it is an unnamed alpha channel."""
    if bits.read_flag():  # all_default
        return True
    channel_type = bits.read_u32(_ENUM)
    _read_bit_depth(bits)
    bits.read_u32(_DIMENSION_SHIFT)
    name_length = bits.read_u32(_NAME_LENGTH)
    bits.read_flag()  # alpha_associated
    return channel_type == 0 and name_length == 0


def _read_color_encoding(
    builder: InventoryBuilder, bits: _LsbBitReader, encoding: ImageEncoding
) -> None:
    has_icc_profile = bits.read_flag()
    color_space = bits.read_u32(_ENUM)
    if color_space == _GRAYSCALE:
        builder.encoding = replace(encoding, color_mode="grayscale")
    if has_icc_profile:
        raise ParseError("its ICC profile is compressed within the JPEG XL image data")
    white_point = bits.read_u32(_ENUM)
    primaries = bits.read_u32(_ENUM) if color_space == _RGB else 1
    if color_space not in (_RGB, _GRAYSCALE) or white_point != _D65 or primaries == _CUSTOM:
        raise ParseError("it has a custom JPEG XL color space")
    transfer = 0
    if bits.read_flag():
        bits.read_bits(24)  # gamma
    else:
        transfer = bits.read_u32(_ENUM)
    bits.read_u32(_ENUM)  # rendering intent
    add_cicp(builder, _CICP_PRIMARIES.get(primaries, primaries), transfer)


def _require_no_extensions(bits: _LsbBitReader) -> None:
    if bits.read_bits(2):
        raise ParseError("it uses a JPEG XL extension")


def _read_frame_header(bits: _LsbBitReader, is_xyb: bool, has_alpha: bool) -> _FrameHeader:
    channel_group_count = 2 if has_alpha else 1
    frame_type, is_modular = bits.read_bits(2), bits.read_flag()
    flags = bits.read_u32(_SMALL_U64)
    if frame_type != 0 or flags & _USES_LF_FRAME or flags > 255:
        raise ParseError(_MULTIPLE_FRAMES_MESSAGE)
    chroma_factor = None
    if not is_xyb and bits.read_flag():  # do_YCbCr
        # Each channel's sampling mode, in the order Cb, Y, Cr, as samples per block.
        cb_samples, y_samples, _ = (_SAMPLES_PER_BLOCK[bits.read_bits(2)] for _ in range(3))
        chroma_factor = max(1, y_samples // cb_samples)
    upsampling = 2 ** bits.read_bits(2)
    bits.read_bits(2 * (channel_group_count - 1))  # the alpha channel's upsampling
    group_side = 128 << bits.read_bits(2) if is_modular else 256
    if is_xyb and not is_modular:
        bits.read_bits(6)  # quantization scales
    pass_count = _read_passes(bits)
    is_cropped = bits.read_flag()
    is_blended = bits.read_bits(2 * channel_group_count) != 0
    if is_cropped or is_blended or not bits.read_flag():  # is_last
        raise ParseError(_MULTIPLE_FRAMES_MESSAGE)
    if bits.read_u32(_NAME_LENGTH):
        raise ParseError("it has a named JPEG XL layer")
    if not bits.read_flag():  # all_default
        _skip_restoration_filter(bits, is_modular)
    _require_no_extensions(bits)
    return _FrameHeader(is_modular, upsampling, group_side, pass_count, chroma_factor)


def _read_passes(bits: _LsbBitReader) -> int:
    pass_count = bits.read_u32(_PASS_COUNT)
    if pass_count > 1:
        downsampling_count = bits.read_u32(_DOWNSAMPLING_COUNT)
        bits.read_bits(2 * (pass_count - 1 + downsampling_count))  # shifts, downsampling factors
        for _ in range(downsampling_count):
            bits.read_u32(_LAST_PASS)
    return pass_count


def _skip_restoration_filter(bits: _LsbBitReader, is_modular: bool) -> None:
    if bits.read_flag():  # the Gabor-like filter
        bits.skip_floats_if_flag(6)
    if bits.read_bits(2):  # iterations of the edge-preserving filter
        if not is_modular:
            bits.skip_floats_if_flag(8)
        bits.skip_floats_if_flag(5)
        bits.skip_floats_if_flag(3 if is_modular else 4)
        if is_modular:
            bits.position += _FLOAT_BITS
    _require_no_extensions(bits)


def _find_frame_end(bits: _LsbBitReader, frame: _FrameHeader, encoding: ImageEncoding) -> int:
    """Read the table of contents, and return the byte offset after its last section."""

    def count_groups(side: int) -> int:
        side *= frame.upsampling
        return ceil(encoding.width / side) * ceil(encoding.height / side)

    section_count = count_groups(frame.group_side) * frame.pass_count
    if section_count > 1:
        section_count += 2 + count_groups(8 * frame.group_side)
    if bits.read_flag():
        raise ParseError("its JPEG XL table of contents is entropy-coded")
    bits.align_to_byte()
    total_size = sum(bits.read_u32(_SECTION_SIZE) for _ in range(section_count))
    bits.align_to_byte()
    return bits.position // 8 + total_size
