"""Marker segments and Huffman tables of a JPEG. Section numbers are those of ITU-T T.81."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

DHT, DAC, SOI, EOI, SOS, DQT, DRI = 0xC4, 0xCC, 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
APP0, APP14, COM = 0xE0, 0xEE, 0xFE
FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {DHT, 0xC8, DAC}
SEQUENTIAL_HUFFMAN_MARKERS = frozenset({0xC0, 0xC1})
TABLE_MARKERS = frozenset({DHT, DAC, DQT, DRI})
METADATA_MARKERS = frozenset({*range(APP0, APP0 + 16), COM})
START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
AC_TABLE_CLASS = 0x10

RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")
_NON_RESTART_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")

HuffmanTable = list[tuple[int, int]]
"""Indexed by the next 16 bits: the length of the Huffman code that starts them, and its symbol."""


class JpegSegment(NamedTuple):
    """A marker segment. `payload` excludes the marker and the length field."""

    marker: int
    payload: bytes
    start: int = 0
    """The offset of the marker."""

    @property
    def end(self) -> int:
        """The offset after the payload."""
        return self.start + 4 + len(self.payload)

    def to_bytes(self) -> bytes:
        """Serialize the marker, the length field and the payload."""
        return bytes([0xFF, self.marker]) + (len(self.payload) + 2).to_bytes(2) + self.payload


def read_segments(data: bytearray, offset: int = 2) -> Iterator[JpegSegment]:
    """Yield the segments from `offset` to the end of the image, skipping bytes between them."""
    while True:
        start = find_marker(data, offset)
        length = max(2, int.from_bytes(data[start + 2 : start + 4]))
        offset = start + 2 + length
        if offset > len(data) or data[start + 1] == EOI:
            return
        yield JpegSegment(data[start + 1], bytes(data[start + 4 : offset]), start)


def find_marker(data: bytearray, offset: int) -> int:
    """Return the offset of the next marker other than a restart marker, or `len(data)`."""
    match = _NON_RESTART_MARKER.search(data, offset)
    return match.start() if match else len(data)


def join_segments(segments: Iterable[JpegSegment]) -> bytes:
    """Serialize `segments` as the header of a JPEG."""
    return START_OF_IMAGE + b"".join(segment.to_bytes() for segment in segments)


def parse_huffman_codes(payload: bytes) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """B.2.4.2. Yield each table's class and ID byte, and the (length, symbol) of its codes."""
    while payload:
        lengths = []
        for length in range(1, 17):
            lengths += [length] * payload[length]  # The payload has the code count of each length.
        yield payload[0], list(zip(lengths, payload[17:], strict=False))
        payload = payload[17 + len(lengths) :]


def build_huffman_table(codes: list[tuple[int, int]]) -> HuffmanTable:
    """Expand (length, symbol) `codes` to a lookup table. Unassigned entries are `(16, 0)`."""
    table_size = 1 << 16
    table: HuffmanTable = []
    for length, symbol in codes:  # Canonical codes ascend, so each fills the next run of entries.
        run_length = min(1 << (16 - length), table_size - len(table))
        table += [(length, symbol)] * run_length
    return table + [(16, 0)] * (table_size - len(table))
