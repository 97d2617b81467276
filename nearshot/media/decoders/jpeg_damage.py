"""Distinguishes corrupt JPEG scan data from the harmless irregularities that cameras write.

Scan data has no checksum. Corruption shows when it changes the number of blocks that a scan decodes
to: libjpeg then runs out of data, or has bytes left over. Section numbers are those of ITU-T T.81.
"""

import re

from nearshot.media.decoders import jpeg_syntax
from nearshot.media.decoders.jpeg_header import JpegHeader
from nearshot.media.decoders.jpeg_syntax import HuffmanTable

_EXTRANEOUS_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_HARMLESS_WARNING = re.compile("Invalid SOS parameters|Adobe color transform|JFIF revision")
_MIN_PADDING_BYTES = 3  # Fewer equal bytes often end real scan data too.
_ZERO_RUN = bytes(32)  # With the standard tables, more than all the coefficients of one block.
_PROGRESSIVE_ZERO_RUN = bytes(160)  # libjpeg writes at most 1,000 correction bits in a row.
_PROGRESSIVE_HUFFMAN_MARKER = 0xC2
_FIRST_HIGH_FREQUENCY = 16  # in zigzag order
_END_OF_BLOCK, _SIXTEEN_ZEROS = 0x00, 0xF0
_TAIL_BYTES = 16_384
"""Huffman decoding from an arbitrary offset resynchronizes long before this many bytes."""


def is_scan_corrupt(data: bytearray, header: JpegHeader, warning: str | None) -> bool:
    """Return whether the scan data is corrupt, given libjpeg's first `warning` about `data`."""
    if warning is None or _HARMLESS_WARNING.search(warning):
        return _has_zeroed_run(data, header, padding_bytes=0)
    match = _EXTRANEOUS_BYTES.search(warning)
    if match is None:
        return True
    byte_count, marker = int(match[1]), int(match[2], 16)
    if marker != jpeg_syntax.EOI or not _is_single_scan(header):
        return not _is_padded(data, header, byte_count, marker)
    if _is_padded(data, header, max(byte_count, _MIN_PADDING_BYTES), marker):
        return _has_zeroed_run(data, header, byte_count)
    return _ends_with_whole_mcu(data, header) or _has_zeroed_run(data, header, byte_count)


def has_zeroed_ac_scan(data: bytearray, header: JpegHeader) -> bool:
    """Return whether a progressive scan of high frequencies contains a long run of zero bytes.

    Flat areas and gradients repeat a code only in the scans of low frequencies. The others encode
    them as runs of empty blocks (G.1.2.2).
    """
    if data.find(_PROGRESSIVE_ZERO_RUN, header.scan.end) < 0:
        return False
    for segment in jpeg_syntax.read_segments(data, header.scan.start):
        is_scan = segment.marker == jpeg_syntax.SOS and len(segment.payload) > 3
        if is_scan and segment.payload[-2] >= _FIRST_HIGH_FREQUENCY:
            scan = data[segment.end : jpeg_syntax.find_marker(data, segment.end)]
            if _PROGRESSIVE_ZERO_RUN in scan.rstrip(b"\0"):
                return True
    return False


def _is_single_scan(header: JpegHeader) -> bool:
    scan_component_count, frame_component_count = header.scan.payload[0], header.frame.payload[5]
    has_all_components = scan_component_count == frame_component_count
    return has_all_components and header.frame.marker in jpeg_syntax.SEQUENTIAL_HUFFMAN_MARKERS


def _is_padded(data: bytearray, header: JpegHeader, byte_count: int, marker: int) -> bool:
    """Whether one repeated value fills the `byte_count` bytes before a `marker` of this image."""
    image_end = data.find(jpeg_syntax.END_OF_IMAGE, header.scan.end) + 2
    pattern = re.compile(re.escape(bytes([0xFF, marker])))
    for match in pattern.finditer(data, header.scan.end, image_end):
        if len(set(data[match.start() - byte_count : match.start()])) == 1:
            return True
    return False


def _has_zeroed_run(data: bytearray, header: JpegHeader, padding_bytes: int) -> bool:
    """Whether the scan has a run of zero bytes that its Huffman tables cannot explain.

    A zeroed sector is valid Huffman data, and sometimes decodes to the right number of blocks.
    Zero bits repeat a table's first code. Only flat blocks do that, where it means end of block.
    """
    if header.frame.marker == _PROGRESSIVE_HUFFMAN_MARKER:
        return has_zeroed_ac_scan(data, header)
    if not _is_single_scan(header):
        return False
    run_start = data.find(_ZERO_RUN, header.scan.end)
    if run_start < 0:
        return False
    scan_end = jpeg_syntax.find_marker(data, header.scan.end) - padding_bytes
    if run_start + len(_ZERO_RUN) > scan_end:
        return False
    codes = _get_huffman_codes(header)
    for _, ac_id in _get_block_table_ids(header):
        if codes.get(ac_id):
            _, first_symbol = codes[ac_id][0]
            if first_symbol != _END_OF_BLOCK:
                return True
    return False


def _ends_with_whole_mcu(data: bytearray, header: JpegHeader) -> bool:
    """Whether the bytes that libjpeg left over are the scan's real end, and not appended garbage.

    The real end completes a minimum coded unit (MCU), followed by up to seven 1 bits (F.1.2.3).
    """
    codes = _get_huffman_codes(header)
    table_ids = _get_block_table_ids(header)
    if any(dc_id not in codes or ac_id not in codes for dc_id, ac_id in table_ids):
        return True  # Motion JPEG frames omit their tables.
    if len(set(table_ids)) == 1:  # The position within an MCU cannot be recovered.
        table_ids = table_ids[:1]
    tables = {table_id: jpeg_syntax.build_huffman_table(codes[table_id]) for table_id in codes}

    scan_end = jpeg_syntax.find_marker(data, header.scan.end)
    tail = bytes(data[max(header.scan.end, scan_end - _TAIL_BYTES) : scan_end]).rstrip(b"\xff")
    tail = jpeg_syntax.RESTART_MARKER.split(tail)[-1].replace(b"\xff\0", b"\xff")
    bits = "".join(f"{byte:08b}" for byte in tail)
    position = 0
    while position <= len(bits):
        if len(bits) - position < 8 and "0" not in bits[position:]:
            return True
        for dc_id, ac_id in table_ids:
            position = _skip_block(bits, position, tables[dc_id], tables[ac_id])
    return False


def _skip_block(bits: str, position: int, dc_table: HuffmanTable, ac_table: HuffmanTable) -> int:
    """F.2.2. Return the position in `bits` after the block that starts at `position`."""
    length, magnitude_bits = dc_table[_peek_16_bits(bits, position)]
    position += length + magnitude_bits
    coefficient_count = 1
    while coefficient_count < 64:
        length, symbol = ac_table[_peek_16_bits(bits, position)]
        zero_count, magnitude_bits = divmod(symbol, 16)
        position += length + magnitude_bits
        if magnitude_bits == 0 and symbol != _SIXTEEN_ZEROS:
            break
        coefficient_count += zero_count + 1
    return position


def _peek_16_bits(bits: str, position: int) -> int:
    return int(bits[position : position + 16].ljust(16, "1"), 2)


def _get_huffman_codes(header: JpegHeader) -> dict[int, list[tuple[int, int]]]:
    codes: dict[int, list[tuple[int, int]]] = {}
    for segment in header.segments:
        if segment.marker == jpeg_syntax.DHT:
            codes.update(jpeg_syntax.parse_huffman_codes(segment.payload))
    return codes


def _get_block_table_ids(header: JpegHeader) -> list[tuple[int, int]]:
    """Return the DC and AC Huffman table ids of each block in an MCU of a single-scan image."""
    sampling_factors = header.frame.payload[7::3]
    selectors = header.scan.payload[2:-3:2]
    table_ids = []
    for sampling, selector in zip(sampling_factors, selectors, strict=False):
        horizontal, vertical = divmod(sampling, 16)
        block_count = horizontal * vertical if len(selectors) > 1 else 1  # A.2.2
        dc_id, ac_id = divmod(selector, 16)
        table_ids += [(dc_id, jpeg_syntax.AC_TABLE_CLASS | ac_id)] * block_count
    return table_ids
