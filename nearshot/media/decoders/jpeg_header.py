"""Finds a JPEG's header segments, even behind a metadata segment whose length is wrong."""

import re
from itertools import islice
from typing import NamedTuple

from nearshot.media.decoders import jpeg_syntax
from nearshot.media.decoders.jpeg_syntax import JpegSegment

_HEADER_MARKERS = (
    jpeg_syntax.FRAME_MARKERS | jpeg_syntax.TABLE_MARKERS | jpeg_syntax.METADATA_MARKERS
)
_RESUME_POINT = re.compile(rb"\xff[\xc0-\xc2\xc4\xdb\xdd]|\xff\xd8(?=\xff)")
_MAX_RESUME_POINTS = 1000
_LOSSLESS_MARKERS = (0xC3, 0xCB)
_JFIF_PAYLOAD = b"JFIF\0\1\1\0\0\1\0\1\0\0"
_ADOBE_PAYLOAD_BYTES = 12
_ALL_COEFFICIENTS = b"\0\x3f\0"  # The end of a sequential SOS payload: coefficients 0 to 63.


class JpegHeader(NamedTuple):
    """The segments that precede an image's entropy-coded data."""

    segments: list[JpegSegment]
    """Up to and including the header of the first scan."""
    is_damaged: bool = False
    """The segment lengths do not lead to the frame, so other programs cannot open the file."""

    @property
    def frame(self) -> JpegSegment:
        """The start-of-frame (SOF) segment."""
        return next(
            segment for segment in self.segments if segment.marker in jpeg_syntax.FRAME_MARKERS
        )

    @property
    def scan(self) -> JpegSegment:
        """The first start-of-scan (SOS) segment."""
        return self.segments[-1]


def read_header(data: bytearray) -> JpegHeader:
    """Return the header of the main image. Raises ValueError if `data` has none."""
    segments = _read_until_scan(data, 2)
    if _is_complete(segments):
        return JpegHeader(segments)

    # Resynchronize at the first table or frame marker that is outside an embedded thumbnail.
    metadata_segments = [
        segment for segment in segments if segment.marker in jpeg_syntax.METADATA_MARKERS
    ]
    thumbnail_end = 0
    for match in islice(_RESUME_POINT.finditer(data, 2), _MAX_RESUME_POINTS):
        if match.start() < thumbnail_end:
            continue
        is_thumbnail = match[0] == jpeg_syntax.START_OF_IMAGE
        candidate = _read_until_scan(data, match.end() if is_thumbnail else match.start())
        if not _is_complete(candidate):
            continue
        if not is_thumbnail:
            return JpegHeader(metadata_segments + candidate, is_damaged=True)
        thumbnail_end = candidate[-1].end
    raise ValueError("No complete JPEG header was found.")


def build_minimal_header(header: JpegHeader) -> bytes:
    """Serialize only what determines the pixels, in a form that libjpeg does not warn about.

    libjpeg reports only its first warning, so a harmless one in the header would hide scan errors.
    """
    segments = []
    for segment in header.segments[:-1]:
        if segment.marker == jpeg_syntax.APP0 and segment.payload.startswith(b"JFIF\0"):
            segments.append(JpegSegment(jpeg_syntax.APP0, _JFIF_PAYLOAD))  # implies YCbCr
        elif segment.marker == jpeg_syntax.APP14 and segment.payload.startswith(b"Adobe"):
            if len(segment.payload) >= _ADOBE_PAYLOAD_BYTES:  # ends with the color transform
                segments.append(segment)
        elif segment.marker not in jpeg_syntax.METADATA_MARKERS:
            segments.append(segment)
    scan = header.scan
    if (
        header.frame.marker in jpeg_syntax.SEQUENTIAL_HUFFMAN_MARKERS
    ):  # Some phones write zeros here.
        scan = JpegSegment(jpeg_syntax.SOS, scan.payload[:-3] + _ALL_COEFFICIENTS)
    return jpeg_syntax.join_segments([*segments, scan])


def _read_until_scan(data: bytearray, offset: int) -> list[JpegSegment]:
    """Read through the first SOS segment, or up to a marker that cannot be part of a header."""
    segments: list[JpegSegment] = []
    for segment in jpeg_syntax.read_segments(data, offset):
        if segment.marker == jpeg_syntax.SOS:
            return [*segments, segment]
        if segment.marker not in _HEADER_MARKERS:
            break
        segments.append(segment)
    return segments


def _is_complete(segments: list[JpegSegment]) -> bool:
    """Return whether `segments` have one frame, its quantization tables, and a scan."""
    frames = [segment for segment in segments if segment.marker in jpeg_syntax.FRAME_MARKERS]
    if len(frames) != 1 or segments[-1].marker != jpeg_syntax.SOS:
        return False
    defined_table_ids = set()
    for segment in segments:
        offset = 0
        while segment.marker == jpeg_syntax.DQT and offset < len(segment.payload):
            is_16_bit, table_id = divmod(segment.payload[offset], 16)
            defined_table_ids.add(table_id)
            offset += 129 if is_16_bit else 65
    # Only the first component's table is required here: later scans may bring their own.
    first_table_id = frames[0].payload[8:9]
    return frames[0].marker in _LOSSLESS_MARKERS or set(first_table_id) <= defined_table_ids
