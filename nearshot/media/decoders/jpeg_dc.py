"""Decodes a very large progressive JPEG at 1/8 scale, with little memory.

libjpeg buffers all 64 coefficients of every 8x8 block until the last scan: 600 MB or more for 200
megapixels. An image at 1/8 scale needs only each block's mean, the DC coefficient, and those have
short scans of their own. This module decodes only those scans. Section numbers are those of
ITU-T T.81. An MCU (minimum coded unit) is a group of blocks from all components of a scan.
"""

from array import array
from itertools import cycle, islice
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from nearshot.media.decoders import jpeg_syntax
from nearshot.media.decoders.jpeg_syntax import HuffmanTable

_BLOCK_SIDE = 8
_LEVEL_SHIFT = 128  # A.3.1


class _Component(NamedTuple):
    """The DC coefficients of one color component, which the scans fill in."""

    coefficients: NDArray[np.int16]  # (block rows, block columns), padded to whole MCUs
    horizontal_factor: int  # block columns per MCU
    vertical_factor: int  # block rows per MCU
    unpadded_shape: tuple[int, int]


def decode_dc_image(data: bytearray, header_image: JpegImageFile) -> Image.Image:
    """Decode a grayscale or YCbCr progressive JPEG to an L or YCbCr image of one pixel per block.

    Args:
        data: The whole file.
        header_image: The same file opened by Pillow, for its components and quantization tables.
    """
    width_in_blocks = header_image.width / _BLOCK_SIDE
    height_in_blocks = header_image.height / _BLOCK_SIDE
    max_horizontal = max(horizontal for _, horizontal, _, _ in header_image.layer)
    max_vertical = max(vertical for _, _, vertical, _ in header_image.layer)
    mcu_row_count = ceil(height_in_blocks / max_vertical)
    mcu_column_count = ceil(width_in_blocks / max_horizontal)

    components = {}
    for component_id, horizontal, vertical, _ in header_image.layer:
        coefficients = np.zeros((mcu_row_count * vertical, mcu_column_count * horizontal), np.int16)
        unpadded_shape = (
            ceil(height_in_blocks * vertical / max_vertical),
            ceil(width_in_blocks * horizontal / max_horizontal),
        )
        components[component_id] = _Component(coefficients, horizontal, vertical, unpadded_shape)
    _decode_dc_scans(data, components)

    width, height = ceil(width_in_blocks), ceil(height_in_blocks)
    bands = []
    for component_id, horizontal, vertical, quantization_table_id in header_image.layer:
        dc_step = header_image.quantization[quantization_table_id][0]
        block_means = components[component_id].coefficients * np.float32(dc_step / _BLOCK_SIDE)
        levels = block_means + (_LEVEL_SHIFT + 0.5)  # The 0.5 makes the cast round.
        band = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        unpadded_box = 0, 0, width * horizontal / max_horizontal, height * vertical / max_vertical
        bands.append(band.resize((width, height), Image.Resampling.BILINEAR, unpadded_box))
    return bands[0] if len(bands) == 1 else Image.merge("YCbCr", bands)


def _decode_dc_scans(data: bytearray, components: dict[int, _Component]) -> None:
    """Fill in `components`, which are keyed by component id, from every DC scan in `data`."""
    dc_tables: dict[int, HuffmanTable] = {}
    restart_interval = 0
    for segment in jpeg_syntax.read_segments(data):
        if segment.marker == jpeg_syntax.DHT:
            for table_id, codes in jpeg_syntax.parse_huffman_codes(segment.payload):
                if table_id < jpeg_syntax.AC_TABLE_CLASS:
                    dc_tables[table_id] = jpeg_syntax.build_huffman_table(codes)
        elif segment.marker == jpeg_syntax.DRI:
            restart_interval = int.from_bytes(segment.payload)
        elif segment.marker == jpeg_syntax.SOS:
            first_coefficient_index = segment.payload[-3]
            if first_coefficient_index == 0:
                scan_data = bytes(data[segment.end : jpeg_syntax.find_marker(data, segment.end)])
                _decode_dc_scan(segment.payload, scan_data, components, dc_tables, restart_interval)


def _decode_dc_scan(
    scan_header: bytes,
    scan_data: bytes,
    components: dict[int, _Component],
    dc_tables: dict[int, HuffmanTable],
    restart_interval: int,
) -> None:
    """G.1.2.1. A first scan has the high bits of each coefficient, and a refinement scan one more.

    `restart_interval` is the number of MCUs between restart markers, or 0 without them.
    """
    scan_components = [components[component_id] for component_id in scan_header[1:-3:2]]
    table_selectors = scan_header[2::2]  # The high nibble of each selects a DC table.
    previous_bit_position, bit_position = divmod(scan_header[-1], 16)
    is_refinement = previous_bit_position != 0

    if len(scan_components) == 1:  # A.2.2: each MCU is one block, and there is no padding.
        coefficients, _, _, (row_count, column_count) = scan_components[0]
        unpadded_view = coefficients[:row_count, :column_count]
        scan_components = [_Component(unpadded_view, 1, 1, (row_count, column_count))]
    first_component = scan_components[0]
    mcu_row_count = first_component.coefficients.shape[0] // first_component.vertical_factor
    mcu_column_count = first_component.coefficients.shape[1] // first_component.horizontal_factor
    mcu_count = mcu_row_count * mcu_column_count

    block_components = []  # For each block of an MCU, its index in `scan_components`.
    for index, component in enumerate(scan_components):
        block_components += [index] * (component.horizontal_factor * component.vertical_factor)

    scan_values = np.zeros((mcu_count, len(block_components)), np.int16)
    mcus_per_interval = restart_interval or mcu_count
    interval_starts = range(0, mcu_count, mcus_per_interval)
    intervals = jpeg_syntax.RESTART_MARKER.split(scan_data)
    for start, stuffed_bytes in zip(interval_starts, intervals, strict=False):
        output = scan_values[start : start + mcus_per_interval].reshape(-1)
        bitstream = stuffed_bytes.replace(b"\xff\0", b"\xff")
        if is_refinement:
            output[:] = np.unpackbits(np.frombuffer(bitstream, np.uint8), count=len(output))
        else:
            mcu_layout = [
                (index, dc_tables[table_selectors[index] >> 4]) for index in block_components
            ]
            decoded_values = _decode_dc_differences(bitstream, mcu_layout, len(output))
            output[: len(decoded_values)] = decoded_values

    for index, (coefficients, horizontal, vertical, _) in enumerate(scan_components):
        component_values = scan_values[:, np.equal(block_components, index)]
        blocks = component_values.reshape(mcu_row_count, mcu_column_count, vertical, horizontal)
        coefficients |= blocks.swapaxes(1, 2).reshape(coefficients.shape) << bit_position


def _decode_dc_differences(
    bitstream: bytes, mcu_layout: list[tuple[int, HuffmanTable]], block_count: int
) -> NDArray[np.int16]:
    """F.2.2.1. Each value is coded as its difference from the previous one of the same component.

    Args:
        bitstream: The entropy-coded data of one restart interval, without byte stuffing.
        mcu_layout: The component index and the Huffman table of each block of an MCU.
        block_count: The number of values to decode. A truncated `bitstream` yields fewer.
    """
    padding = bytes(8 - len(bitstream) % 4)
    words = iter(np.frombuffer(bitstream + padding, ">u4").tolist())
    values = array("q")
    predictors = [0] * len(mcu_layout)
    bit_buffer = 0  # Its lowest `bit_count` bits are unread.
    bit_count = 0
    for component_index, huffman_table in islice(cycle(mcu_layout), block_count):
        if bit_count < 32:
            word = next(words, None)
            if word is None:
                break
            unread_bits = bit_buffer & ((1 << bit_count) - 1)
            bit_buffer = (unread_bits << 32) | word
            bit_count += 32
        code_length, magnitude_bits = huffman_table[(bit_buffer >> (bit_count - 16)) & 0xFFFF]
        bit_count -= code_length + magnitude_bits
        if magnitude_bits:
            mask = (1 << magnitude_bits) - 1
            difference = (bit_buffer >> bit_count) & mask
            if difference <= mask >> 1:  # A leading 0 bit means a negative difference.
                difference -= mask
            predictors[component_index] += difference
        values.append(predictors[component_index])
    return np.frombuffer(values, np.int64).astype(np.int16)
