"""Read the quantization step of a lossy WebP file from its VP8 frame header (RFC 6386)."""

import numpy as np

_RIFF_HEADER_BYTES = 12
_FRAME_TAG_BYTES = 10  # of a key frame, with its start code and dimensions
_SEGMENT_COUNT = 4
# Points of the AC step table of section 14.1, which is close to linear between them.
_QUANTIZER_INDEXES = (0, 54, 83, 101, 115, 127)
_AC_STEPS = (4, 58, 116, 170, 225, 284)


class _BitReader:
    """The boolean entropy decoder of section 7, for bits with probability one half."""

    def __init__(self, data: bytes) -> None:
        self._value = int.from_bytes(data)
        self._shift = 8 * (len(data) - 1)
        self._range = 255

    def read_unsigned(self, bit_count: int) -> int:
        result = 0
        for _ in range(bit_count):
            split = 1 + (self._range - 1) // 2
            result *= 2
            if self._value >= split << self._shift:
                self._value -= split << self._shift
                self._range -= split
                result += 1
            else:
                self._range = split
            while self._range < 128:
                self._range *= 2
                self._shift -= 1
        return result

    def read_optional_signed(self, bit_count: int) -> int:
        if not self.read_unsigned(1):
            return 0
        magnitude = self.read_unsigned(bit_count)
        return -magnitude if self.read_unsigned(1) else magnitude


def read_ac_step(content: bytes) -> float | None:
    """Return the largest luma AC step of a WebP file's segments, or None if it is lossless."""
    offset = _RIFF_HEADER_BYTES
    while offset + 8 <= len(content):
        start = offset + 8
        if content[offset : offset + 4] == b"VP8 ":
            header = content[start + _FRAME_TAG_BYTES :][:64].ljust(64, b"\0")
            index = _read_quantizer_index(_BitReader(header))
            return float(np.interp(index, _QUANTIZER_INDEXES, _AC_STEPS))
        length = int.from_bytes(content[offset + 4 : start], "little")
        offset = start + length + length % 2
    return None


def _read_quantizer_index(bits: _BitReader) -> int:
    """Parse the frame header of section 19.2 as far as `y_ac_qi`."""
    bits.read_unsigned(2)  # color_space, clamping_type
    segment_values, is_absolute = [0], False
    if bits.read_unsigned(1):  # segmentation_enabled
        updates_map = bits.read_unsigned(1)
        if bits.read_unsigned(1):  # update_segment_feature_data
            is_absolute = bool(bits.read_unsigned(1))
            segment_values = [bits.read_optional_signed(7) for _ in range(_SEGMENT_COUNT)]
            for _ in range(_SEGMENT_COUNT):
                bits.read_optional_signed(6)  # loop filter level
        if updates_map:
            for _ in range(_SEGMENT_COUNT - 1):
                if bits.read_unsigned(1):
                    bits.read_unsigned(8)  # segment_prob
    bits.read_unsigned(10)  # filter_type, loop_filter_level, sharpness_level
    if bits.read_unsigned(1) and bits.read_unsigned(1):  # loop filter deltas follow
        for _ in range(8):
            bits.read_optional_signed(6)
    bits.read_unsigned(2)  # log2_nbr_of_dct_partitions
    base_index = bits.read_unsigned(7)
    return max(segment_values) + (0 if is_absolute else base_index)
