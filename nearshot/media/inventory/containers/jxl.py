"""JPEG XL: a bare codestream, or a container with metadata boxes."""

import brotli

from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.containers.boxes import Box, add_unknown_box, split_boxes
from nearshot.media.inventory.containers.jxl_codestream import SIGNATURE, scan_codestream
from nearshot.media.inventory.exif import add_offset_prefixed_exif
from nearshot.media.inventory.spans import MAX_BLOCK_BYTES, ParseError, Span, join_spans
from nearshot.media.inventory.xmp import add_xmp

_HEADER_BOX_TYPES = ["JXL ", "ftyp"]
_CODING_BOX_TYPES = ("jxll", "jxli")  # the level and the frame index
_PAYLOAD_LABELS = {"jbrd": "JPEG reconstruction data", "jhgm": "a gain map"}


def scan_jxl(builder: InventoryBuilder, file: Span) -> None:
    """Record the contents of a JPEG XL file."""
    if file.read(0, len(SIGNATURE)) == SIGNATURE:
        scan_codestream(builder, file)
        return
    boxes, trailer = split_boxes(file)
    if [box.type for box in boxes[:2]] != _HEADER_BOX_TYPES:
        raise ParseError("its JPEG XL container has no header")
    codestream_parts = []
    for box in boxes[2:]:
        if box.type == "jxlc":
            codestream_parts.append(box.body)
        elif box.type == "jxlp":
            codestream_parts.append(box.body.slice(4))  # after the part's index
        elif box.type not in _CODING_BOX_TYPES:
            with builder.fall_back_to_payload(f'"{box.type}" data', box.body):
                _add_box(builder, _decompress_box(box) if box.type == "brob" else box)
    builder.add_trailer(trailer)
    scan_codestream(builder, join_spans(codestream_parts))


def _add_box(builder: InventoryBuilder, box: Box) -> None:
    if box.type == "Exif":
        add_offset_prefixed_exif(builder, box.body)
    elif box.type == "xml ":
        add_xmp(builder, box.body)
    elif box.type in _PAYLOAD_LABELS:
        builder.add_payload(_PAYLOAD_LABELS[box.type], box.body, box.type)
    else:
        add_unknown_box(builder, box)


def _decompress_box(box: Box) -> Box:
    decompressor = brotli.Decompressor()
    try:
        content = decompressor.process(box.body.read(4), output_buffer_limit=MAX_BLOCK_BYTES // 2)
    except brotli.error as error:
        raise ParseError("a Brotli stream is corrupt") from error
    box.body.budget.charge(len(content))
    if not decompressor.is_finished():
        raise ParseError("a Brotli stream is too large or truncated")
    return Box(box.body.read(0, 4).decode("latin-1"), box.body.wrap(content))
