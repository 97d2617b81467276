"""The TIFF structure, which EXIF, MPF and most maker notes also use: directories of tags."""

from dataclasses import dataclass
from struct import calcsize, unpack

from nearshot.media.inventory.fields import divide_rational
from nearshot.media.inventory.spans import Coverage, ParseError, Span

ASCII_TYPES = frozenset({2, 129})  # 129 is UTF-8, since EXIF 3.0
BYTE_TYPES = frozenset({1, 7})
_RATIONAL_TYPES = frozenset({5, 10})
# The `struct` format of one value, by TIFF field type.
_STRUCT_CODES = {
    1: "B",
    2: "B",
    3: "H",
    4: "I",
    5: "II",
    6: "b",
    7: "B",
    8: "h",
    9: "i",
    10: "ii",
    11: "f",
    12: "d",
    13: "I",
    16: "Q",
    17: "q",
    18: "Q",
    129: "B",
}
BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_BIGTIFF_VERSION = 43


@dataclass(frozen=True)
class IfdEntry:
    """One tag of a directory."""

    tag: int
    type: int
    count: int
    data: Span
    byte_order: str

    def read_numbers(self) -> list[float]:
        """Return the values, with rationals divided."""
        self.data.budget.charge(operation_count=self.count // 2)
        codes = _STRUCT_CODES[self.type]
        values = unpack(f"{self.byte_order}{self.count * len(codes)}{codes[0]}", self.data.read())
        if self.type in _RATIONAL_TYPES:
            return list(map(divide_rational, values[::2], values[1::2]))
        return list(values)

    def read_integers(self) -> list[int]:
        """Return the values of a tag that holds offsets, sizes or codes."""
        return [int(number) for number in self.read_numbers()]


@dataclass(frozen=True)
class Ifd:
    """An image file directory."""

    entries: list[IfdEntry]
    next_offset: int
    is_complete: bool
    """False if an entry was left out because of an unknown type or an offset out of range."""

    def get_integers(self, tag: int) -> list[int]:
        """Return the values of `tag`, or an empty list if it is absent."""
        for entry in self.entries:
            if entry.tag == tag:
                return entry.read_integers()
        return []


class IfdReader:
    """Reads the directories of one block, and records the ranges that they reference."""

    def __init__(self, block: Span, byte_order: str, *, is_bigtiff: bool = False) -> None:
        self.block = block
        self.byte_order = byte_order
        self.coverage = Coverage(block)
        self._count_layout = byte_order + ("Q" if is_bigtiff else "H")
        self._offset_code = "Q" if is_bigtiff else "I"
        self._visited_offsets: set[int] = set()

    def read_ifd(self, offset: int) -> Ifd:
        """Read the directory at `offset`. Raises ParseError for a cycle or a truncated table."""
        if offset in self._visited_offsets:
            raise ParseError(f"the directory at offset {offset} is referenced twice")
        self._visited_offsets.add(offset)
        (entry_count,) = self.block.unpack(self._count_layout, offset)
        offset_size = calcsize(self.byte_order + self._offset_code)
        entry_size = 4 + 2 * offset_size
        table_start = offset + calcsize(self._count_layout)
        table_end = table_start + entry_count * entry_size
        self.coverage.claim(offset, table_end + offset_size - offset)
        entries = []
        for entry_offset in range(table_start, table_end, entry_size):
            entry = self._read_entry(entry_offset, offset_size)
            if entry:
                entries.append(entry)
        (next_offset,) = self.block.unpack(self.byte_order + self._offset_code, table_end)
        return Ifd(entries, next_offset, len(entries) == entry_count)

    def _read_entry(self, offset: int, offset_size: int) -> IfdEntry | None:
        layout = f"{self.byte_order}HH{self._offset_code * 2}"
        tag, value_type, count, value_offset = self.block.unpack(layout, offset)
        if value_type not in _STRUCT_CODES:
            return None
        size = count * calcsize("<" + _STRUCT_CODES[value_type])
        if size <= offset_size:
            data = self.block.slice(offset + 4 + offset_size, size)
        elif value_offset + size <= self.block.size:
            data = self.coverage.claim(value_offset, size)
        else:
            return None
        return IfdEntry(tag, value_type, count, data, self.byte_order)


def open_tiff_block(block: Span) -> tuple[IfdReader, Ifd]:
    """Parse the TIFF header of `block`, and return its reader and its first directory."""
    byte_order = BYTE_ORDERS.get(block.read(0, 2))
    if byte_order is None:
        raise ParseError("the TIFF header is missing")
    is_bigtiff = block.unpack(byte_order + "H", 2) == (_BIGTIFF_VERSION,)
    reader = IfdReader(block, byte_order, is_bigtiff=is_bigtiff)
    header = reader.coverage.claim(0, 16 if is_bigtiff else 8)
    (first_offset,) = header.unpack(byte_order + ("8xQ" if is_bigtiff else "4xI"))
    return reader, reader.read_ifd(first_offset)
