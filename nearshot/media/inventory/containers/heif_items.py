"""Parse the item tables in the "meta" box of a HEIC or AVIF file."""

from collections import defaultdict
from dataclasses import dataclass, field

from nearshot.media.inventory.containers.boxes import Box, Cursor, read_child_boxes
from nearshot.media.inventory.spans import LimitError, ParseError, Span

_VERSION_AND_FLAGS_SIZE = 4
_MAX_ITEM_COUNT = 20_000


@dataclass
class HeifItem:
    """An image, a tile or a metadata block."""

    type: str = ""
    strings: list[str] = field(default_factory=list)
    """The item's name, then its content type or URI."""
    is_in_idat: bool = False
    extents: list[tuple[int, int]] = field(default_factory=list)
    """(offset, size) in the file or in the "idat" box. A size of 0 means up to the end."""
    properties: list[Box] = field(default_factory=list)
    references: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The ids of the items that it refers to, by reference type."""

    def get_property(self, box_type: str) -> Span | None:
        """Return the body of the first property of type `box_type`."""
        for box in self.properties:
            if box.type == box_type:
                return box.body
        return None


class _ItemsById(dict[int, HeifItem]):
    """Creates an item when a box first mentions its id, since the boxes come in any order."""

    def __missing__(self, item_id: int) -> HeifItem:
        if len(self) >= _MAX_ITEM_COUNT:
            raise LimitError(f"more than {_MAX_ITEM_COUNT:,} items")
        return self.setdefault(item_id, HeifItem())


@dataclass
class ItemTable:
    """The content of a "meta" box."""

    primary_id: int = -1
    items: dict[int, HeifItem] = field(default_factory=_ItemsById)
    idat: Span | None = None
    unknown_boxes: list[Box] = field(default_factory=list)
    """Boxes of other types, and properties that belong to no item."""


def parse_item_table(meta: Span) -> ItemTable:
    """Parse the body of a "meta" box."""
    table = ItemTable()
    for box in read_child_boxes(meta.slice(_VERSION_AND_FLAGS_SIZE)):
        if box.type in _BOX_PARSERS:
            _BOX_PARSERS[box.type](table, box.body)
        elif box.type == "idat" and table.idat is None:
            table.idat = box.body
        elif box.type not in ("hdlr", "dinf"):
            table.unknown_boxes.append(box)
    return table


def _open_full_box(body: Span) -> tuple[int, int, Cursor]:
    cursor = Cursor(body)
    return cursor.read_integer(1), cursor.read_integer(3), cursor


def _parse_primary_item(table: ItemTable, body: Span) -> None:
    version, _, cursor = _open_full_box(body)
    table.primary_id = cursor.read_integer(4 if version else 2)


def _parse_item_info(table: ItemTable, body: Span) -> None:
    version, _, cursor = _open_full_box(body)
    cursor.read_integer(4 if version else 2)  # the entry count
    for box in read_child_boxes(cursor.get_remainder()):
        version, _, entry = _open_full_box(box.body)
        if box.type != "infe" or version < 2:
            raise ParseError(f'an item is described by a "{box.type}" box of version {version}')
        item = table.items[entry.read_integer(4 if version > 2 else 2)]
        entry.read_integer(2)  # the protection index
        text = entry.get_remainder().read().decode("latin-1")
        item.type, item.strings = text[:4], text[4:].rstrip("\0").split("\0", 2)


def _parse_item_locations(table: ItemTable, body: Span) -> None:
    version, _, cursor = _open_full_box(body)
    offset_size, length_size = divmod(cursor.read_integer(1), 16)
    base_offset_size, index_size = divmod(cursor.read_integer(1), 16)
    id_size = 4 if version > 1 else 2
    for _ in range(cursor.read_integer(id_size)):
        item = table.items[cursor.read_integer(id_size)]
        construction_method = cursor.read_integer(2 if version else 0) & 15
        data_reference_index = cursor.read_integer(2)
        if construction_method > 1 or data_reference_index:
            raise ParseError("an item is stored in another item or file")
        item.is_in_idat = construction_method == 1
        base_offset = cursor.read_integer(base_offset_size)
        for _ in range(cursor.read_integer(2)):
            cursor.read_integer(index_size if version else 0)
            offset = base_offset + cursor.read_integer(offset_size)
            item.extents.append((offset, cursor.read_integer(length_size)))


def _parse_item_references(table: ItemTable, body: Span) -> None:
    version, _, cursor = _open_full_box(body)
    id_size = 4 if version else 2
    for box in read_child_boxes(cursor.get_remainder()):
        reference = Cursor(box.body)
        item = table.items[reference.read_integer(id_size)]
        for _ in range(reference.read_integer(2)):
            item.references[box.type].append(reference.read_integer(id_size))


def _parse_item_properties(table: ItemTable, body: Span) -> None:
    properties: list[Box] = []
    used_indexes: set[int] = set()
    for box in read_child_boxes(body):
        if box.type == "ipco":
            properties += read_child_boxes(box.body)
        elif box.type == "ipma":
            used_indexes |= _associate_properties(table, box.body, properties)
        else:
            table.unknown_boxes.append(box)
    table.unknown_boxes += [
        box for index, box in enumerate(properties) if index not in used_indexes
    ]


def _associate_properties(table: ItemTable, body: Span, properties: list[Box]) -> set[int]:
    """Attach `properties` to their items, and return the indexes that were used."""
    version, flags, cursor = _open_full_box(body)
    number_size, number_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
    used_indexes = set()
    for _ in range(cursor.read_integer(4)):
        item = table.items[cursor.read_integer(4 if version else 2)]
        for _ in range(cursor.read_integer(1)):
            number = cursor.read_integer(number_size) & number_mask  # from 1; 0 means none
            if number:
                item.properties.append(properties[number - 1])
                used_indexes.add(number - 1)
    return used_indexes


_BOX_PARSERS = {
    "pitm": _parse_primary_item,
    "iinf": _parse_item_info,
    "iloc": _parse_item_locations,
    "iref": _parse_item_references,
    "iprp": _parse_item_properties,
}
