"""Record the datasets of an IPTC IIM block."""

from collections import defaultdict

from nearshot.media.inventory import fields
from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.spans import ParseError, Span

_DATASET_MARKER = 0x1C
_DATASET_NAMES = {
    (1, 0): "EnvelopeRecordVersion",
    (1, 90): "CodedCharacterSet",
    (2, 0): "ApplicationRecordVersion",
    (2, 5): "ObjectName",
    (2, 15): "Category",
    (2, 25): "Keywords",
    (2, 40): "SpecialInstructions",
    (2, 55): "DateCreated",
    (2, 60): "TimeCreated",
    (2, 62): "DigitalCreationDate",
    (2, 63): "DigitalCreationTime",
    (2, 65): "OriginatingProgram",
    (2, 70): "ProgramVersion",
    (2, 80): "By-line",
    (2, 90): "City",
    (2, 92): "Sub-location",
    (2, 95): "Province-State",
    (2, 101): "Country-PrimaryLocationName",
    (2, 105): "Headline",
    (2, 110): "Credit",
    (2, 115): "Source",
    (2, 116): "CopyrightNotice",
    (2, 120): "Caption-Abstract",
}
_TIME_NAMES = {"DateCreated": "TimeCreated", "DigitalCreationDate": "DigitalCreationTime"}


def add_iptc(builder: InventoryBuilder, block: Span) -> None:
    """Record each dataset of `block`. Repeated datasets, such as keywords, compare as a set."""
    with builder.fall_back_to_payload("IPTC data", block):
        texts_by_name = defaultdict(list)
        for dataset_id, data in _read_datasets(block):
            if dataset_id in _DATASET_NAMES:
                texts_by_name[_DATASET_NAMES[dataset_id]].append(fields.decode_text(data))
            else:
                name = "{}:{}".format(*dataset_id)
                builder.add_field(f"IPTC dataset {name}", f"iptc:{name}", data)
        for date_name, time_name in _TIME_NAMES.items():
            dates, times = texts_by_name[date_name], texts_by_name[time_name]
            if len(dates) == len(times) == 1:
                dates[0] += f"T{times.pop()}"
        for name, texts in texts_by_name.items():
            for text in texts:
                fields.add_text(builder, f"IPTC {name}", f"iptc:{name}", text)


def _read_datasets(block: Span) -> list[tuple[tuple[int, int], bytes]]:
    datasets = []
    offset = 0
    while block.peek(offset, 1) == bytes([_DATASET_MARKER]):
        record, number, size = block.unpack(">xBBH", offset)
        offset += 5
        if size & 0x8000:  # an extended dataset: the low bits give the length of the size field
            size_length = size & 0x7FFF
            if size_length > 8:
                raise ParseError(f"an IPTC size field has {size_length} bytes")
            size = int.from_bytes(block.read(offset, size_length))
            offset += size_length
        datasets.append(((record, number), block.read(offset, size)))
        offset += size
    if not block.slice(offset).is_zero_filled():
        raise ParseError(f"no IPTC dataset starts at offset {offset}")
    return datasets
