"""JPEG and MPO: marker segments, entropy-coded scans, and whatever follows the end marker."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nearshot.media.inventory import fields
from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.color import add_icc_profile
from nearshot.media.inventory.exif import EXIF_HEADER, add_exif
from nearshot.media.inventory.ifd import open_tiff_block
from nearshot.media.inventory.model import ImageEncoding
from nearshot.media.inventory.photoshop import PHOTOSHOP_HEADER, add_photoshop_resources
from nearshot.media.inventory.spans import ParseError, Span, join_spans
from nearshot.media.inventory.streams import add_jpeg_stream_tail
from nearshot.media.inventory.xmp import add_xmp

_END_OF_IMAGE, _START_OF_SCAN, _COMMENT = 0xD9, 0xDA, 0xFE
_APP0, _APP1, _APP2, _APP12, _APP13, _APP14 = 0xE0, 0xE1, 0xE2, 0xEC, 0xED, 0xEE
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_CODING_MARKERS = frozenset({0xC4, 0xCC, _START_OF_SCAN, 0xDB, 0xDC, 0xDD})
# Within a scan, 0xFF is followed by a stuffed zero, a restart marker or more fill bytes.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_SEARCH_WINDOW_BYTES = 2**16

_XMP_HEADER = b"http://ns.adobe.com/xap/1.0/\0"
_EXTENDED_XMP_HEADER = b"http://ns.adobe.com/xmp/extension/\0"
_ICC_HEADER = b"ICC_PROFILE\0"
_MPF_HEADER = b"MPF\0"
_MPF_INDEX_TAGS = frozenset({0xB000, 0xB001, 0xB002})  # version, image count, image offsets
# Photoshop's "Save for Web" segment, when it holds only the quality setting.
_QUALITY_SEGMENT = re.compile(rb"Ducky\0\x01\0\x04.{4}\0\0", re.DOTALL)
_COLOR_MODES = {1: "grayscale", 3: "RGB", 4: "CMYK"}


def scan_jpeg(builder: InventoryBuilder, file: Span) -> None:
    """Record the contents of a JPEG file."""
    # The parts of blocks that can span several segments, as (sequence key, data).
    parts: defaultdict[bytes, list[tuple[bytes, Span]]] = defaultdict(list)
    trailer = file.slice(file.size)
    for marker, segment in _iter_segments(builder, file):
        if marker == _END_OF_IMAGE:
            trailer = segment
            add_jpeg_stream_tail(builder, file.slice(0, file.size - trailer.size))
        elif marker in _FRAME_MARKERS:
            if builder.encoding:
                raise ParseError("it has more than one frame header")
            builder.encoding = _parse_frame_header(segment)
        elif marker not in _CODING_MARKERS and not _collect_part(parts, marker, segment):
            _add_segment(builder, marker, segment)
    for header, block_parts in parts.items():
        if header == _ICC_HEADER:
            add_icc_profile(builder, _join_parts(block_parts))
        elif header == PHOTOSHOP_HEADER:
            add_photoshop_resources(builder, _join_parts(block_parts))
        elif header.startswith(_EXTENDED_XMP_HEADER):
            add_xmp(builder, _join_parts(block_parts))
    if _MPF_HEADER in parts:
        builder.add_trailer(trailer, "auxiliary images (MPF)")
        for _, index in parts[_MPF_HEADER]:
            _add_mpf_index(builder, index)
    else:
        builder.add_trailer(trailer)


def _iter_segments(builder: InventoryBuilder, file: Span) -> Iterator[tuple[int, Span]]:
    """Yield each marker with its data. The data of the end marker is the rest of the file."""
    offset = 2
    is_in_scan = False
    while True:
        marker_offset = _find_marker(file, offset)
        skipped = file.slice(offset, marker_offset - offset)
        if not is_in_scan and any(chunk.strip(b"\xff") for chunk in skipped.iter_chunks()):
            builder.add_payload("stray bytes between its JPEG segments", skipped)
        if marker_offset == file.size:  # truncated within a scan
            return
        (marker,) = file.read(marker_offset + 1, 1)
        if marker == _END_OF_IMAGE:
            yield marker, file.slice(marker_offset + 2)
            return
        (length,) = file.unpack(">H", marker_offset + 2)
        yield marker, file.slice(marker_offset + 4, length - 2)
        offset = marker_offset + 2 + length
        is_in_scan = marker == _START_OF_SCAN


def _find_marker(file: Span, offset: int) -> int:
    """Return the offset of the next marker, or the file's size if there is none."""
    window_size = 2
    while offset + 1 < file.size:
        window = file.peek(offset, window_size)
        match = _MARKER.search(window)
        if match:
            return offset + match.start()
        offset += len(window) - 1
        window_size = min(window_size * 32, _SEARCH_WINDOW_BYTES)
    return file.size


def _parse_frame_header(segment: Span) -> ImageEncoding:
    bit_depth, height, width, component_count = segment.unpack(">BHHB")
    sample_counts = []
    for index in range(component_count):
        (factors,) = segment.read(7 + 3 * index, 1)
        sample_counts.append((factors >> 4) * (factors & 15))
    chroma_factor = None
    if component_count >= 3:
        chroma_factor = max(sample_counts) / max(sample_counts[1:3])
    color_mode = _COLOR_MODES.get(component_count, f"{component_count}-channel")
    return ImageEncoding(
        width, height, color_mode, bit_depth, pixels_per_chroma_sample=chroma_factor
    )


def _collect_part(
    parts: defaultdict[bytes, list[tuple[bytes, Span]]], marker: int, segment: Span
) -> bool:
    """Add `segment` to `parts` if it belongs to a multi-segment block. Return whether it does."""
    prefix = segment.peek(0, 80)
    if marker == _APP2 and prefix.startswith(_ICC_HEADER):
        parts[_ICC_HEADER].append((prefix[12:13], segment.slice(14)))
    elif marker == _APP2 and prefix.startswith(_MPF_HEADER):
        parts[_MPF_HEADER].append((b"", segment.slice(len(_MPF_HEADER))))
    elif marker == _APP13 and prefix.startswith(PHOTOSHOP_HEADER):
        parts[PHOTOSHOP_HEADER].append((b"", segment.slice(len(PHOTOSHOP_HEADER))))
    elif marker == _APP1 and prefix.startswith(_EXTENDED_XMP_HEADER):
        # The header is followed by a 32-byte packet ID, the packet's size and this part's offset.
        parts[prefix[:67]].append((prefix[71:75], segment.slice(75)))
    else:
        return False
    return True


def _join_parts(parts: Sequence[tuple[bytes, Span]]) -> Span:
    return join_spans([span for _, span in sorted(parts, key=lambda part: part[0])])


def _add_segment(builder: InventoryBuilder, marker: int, segment: Span) -> None:
    data = segment.read()
    if marker == _APP1 and data.startswith(EXIF_HEADER):
        add_exif(builder, segment)
    elif marker == _APP1 and data.startswith(_XMP_HEADER):
        add_xmp(builder, segment.slice(len(_XMP_HEADER)))
    elif marker == _COMMENT:
        fields.add_text(builder, "a JPEG comment", "comment", fields.decode_text(data))
    elif not _is_coding_segment(marker, data):
        name = f"APP{marker - _APP0}" if 0 <= marker - _APP0 < 16 else f"0x{marker:02X}"
        identifier = re.match(rb"[A-Za-z][\w .:/-]{2,39}(?=\0)", data)
        suffix = f" ({identifier[0].decode()})" if identifier else ""
        builder.add_payload(f"a JPEG {name} segment{suffix}", segment, name)


def _is_coding_segment(marker: int, data: bytes) -> bool:
    """Return whether a segment holds only a resolution, a thumbnail or encoder settings."""
    if marker == _APP0 and data.startswith(b"JFIF\0") and len(data) >= 14:
        thumbnail_end = 14 + 3 * data[12] * data[13]
        return data[thumbnail_end:] in (b"", b"AMPF")  # Apple's flag for an MPF segment
    if marker == _APP0:
        return data.startswith((b"JFXX\0\x10", b"JFXX\0\x11", b"JFXX\0\x13"))
    if marker == _APP14:
        return data.startswith(b"Adobe") and len(data) in (12, 36)  # 36 with progressive settings
    return marker == _APP12 and _QUALITY_SEGMENT.fullmatch(data) is not None


def _add_mpf_index(builder: InventoryBuilder, block: Span) -> None:
    """Record the MPF tags except the image offsets, which change whenever metadata is edited."""
    with builder.fall_back_to_payload("MPF data", block):
        reader, ifd = open_tiff_block(block)
        ifds = [ifd, reader.read_ifd(ifd.next_offset)] if ifd.next_offset else [ifd]
        for ifd in ifds:
            if not ifd.is_complete:
                raise ParseError("an MPF tag is malformed")
            for entry in ifd.entries:
                if entry.tag not in _MPF_INDEX_TAGS:
                    label = f"MPF tag 0x{entry.tag:04X}"
                    builder.add_field(label, label, entry.data.compute_digest())
        builder.add_gaps("unreferenced bytes in its MPF data", reader.coverage.find_gaps())
