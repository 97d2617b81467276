"""The boxes of the ISO base media file format, which HEIC, AVIF and JPEG XL use."""

from dataclasses import dataclass

from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.spans import ParseError, Span

_HEADER_SIZE = 8
_SIZE_TO_END, _SIZE_IN_64_BITS = 0, 1
_PADDING_TYPES = ("free", "skip")
_VIDEO_TYPES = ("moov", "mpvd")


@dataclass(frozen=True)
class Box:
    """A box's type and its content, without the header."""

    type: str
    body: Span


class Cursor:
    """Reads consecutive big-endian values from a span."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self._offset = 0

    def read_integer(self, byte_count: int) -> int:
        """Read an unsigned integer. A `byte_count` of 0 yields 0."""
        data = self._span.read(self._offset, byte_count)
        self._offset += byte_count
        return int.from_bytes(data)

    def get_remainder(self) -> Span:
        """Return the part that has not been read."""
        return self._span.slice(self._offset)


def split_boxes(span: Span) -> tuple[list[Box], Span]:
    """Return the boxes at the start of `span`, and the remainder that is not a valid box."""
    boxes = []
    offset = 0
    while offset + _HEADER_SIZE <= span.size:
        size, box_type = span.unpack(">I4s", offset)
        header_size = _HEADER_SIZE
        if size == _SIZE_IN_64_BITS and offset + 16 <= span.size:
            (size,) = span.unpack(">Q", offset + _HEADER_SIZE)
            header_size = 16
        elif size == _SIZE_TO_END:
            size = span.size - offset
        if size < header_size or offset + size > span.size:
            break
        body = span.slice(offset + header_size, size - header_size)
        boxes.append(Box(box_type.decode("latin-1"), body))
        offset += size
    return boxes, span.slice(offset)


def read_child_boxes(span: Span) -> list[Box]:
    """Return the boxes that fill `span`. Raises ParseError if any bytes remain."""
    boxes, remainder = split_boxes(span)
    if remainder.size:
        raise ParseError(f"no box starts at offset {remainder.start}")
    return boxes


def add_unknown_box(builder: InventoryBuilder, box: Box) -> None:
    """Record `box` as a payload, unless it is zero-filled padding."""
    if box.type in _PADDING_TYPES and box.body.is_zero_filled():
        return
    label = "an embedded video" if box.type in _VIDEO_TYPES else f'a "{box.type}" box'
    builder.add_payload(label, box.body, box.type)
