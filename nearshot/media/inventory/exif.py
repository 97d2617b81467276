"""Record the tags of an EXIF block, or of a TIFF file's directory."""

import re

from PIL.ExifTags import GPSTAGS, IFD
from PIL.ExifTags import Base as Tag

from nearshot.media.inventory import color, fields
from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.ifd import (
    ASCII_TYPES,
    BYTE_ORDERS,
    BYTE_TYPES,
    Ifd,
    IfdEntry,
    IfdReader,
    open_tiff_block,
)
from nearshot.media.inventory.maker_notes import add_maker_note
from nearshot.media.inventory.photoshop import add_iptc_profile, add_photoshop_resources
from nearshot.media.inventory.spans import ParseError, Span
from nearshot.media.inventory.technical import WRITER_KEYS, is_technical_field
from nearshot.media.inventory.xmp import add_xmp

EXIF_HEADER = b"Exif\0\0"

_MAIN_TAG_NAMES = {tag.value: tag.name for tag in Tag} | {
    0x0002: "InteropVersion",
    0x5110: "PixelUnits",
    0x5111: "PixelsPerUnitX",
    0x5112: "PixelsPerUnitY",
    0x828E: "CFAPattern2",
    0x9214: "SubjectArea",
    0xEA1C: "Padding",
    0xEA1D: "OffsetSchema",
}
_SUBDIRECTORY_TAGS = frozenset({IFD.Exif, IFD.GPSInfo, IFD.Interop})
_EMBEDDED_BLOCK_PARSERS = {
    Tag.XMLPacket.value: add_xmp,
    Tag.IPTCNAA.value: add_iptc_profile,
    Tag.ImageResources.value: add_photoshop_resources,
    Tag.InterColorProfile.value: color.add_icc_profile,
}
_PHOTOSHOP_LAYERS_TAG = 37724
_UNDEFINED_TYPE = 7  # The TIFF field type of opaque bytes.
_CHARSET_PREFIXED_NAMES = frozenset({"UserComment", "GPSProcessingMethod", "GPSAreaInformation"})
_DECIMAL_BYTES = re.compile(rb"\d{1,3}(?:, \d{1,3}){0,65535}+")
_IMAGE_DATA_TAGS = (
    (Tag.StripOffsets, Tag.StripByteCounts),
    (Tag.TileOffsets, Tag.TileByteCounts),
    (Tag.JpegIFOffset, Tag.JpegIFByteCount),
)
_MAX_NUMBER_COUNT = 256  # longer arrays are compared as bytes
_MAX_DIRECTORY_DEPTH = 4
_D65_WHITE_POINT = (0.31, 0.33)


def add_exif(builder: InventoryBuilder, block: Span) -> None:
    """Record an EXIF block, with or without EXIF_HEADER. Its thumbnail is technical."""
    while block.peek(0, len(EXIF_HEADER)) == EXIF_HEADER:
        block = block.slice(len(EXIF_HEADER))
    if block.size == 0:
        return
    with builder.fall_back_to_payload("EXIF data", block):
        reader, first_ifd = open_tiff_block(block)
        add_ifd(builder, reader, first_ifd)
        if first_ifd.next_offset:
            thumbnail_ifd = reader.read_ifd(first_ifd.next_offset)
            add_ifd(builder, reader, thumbnail_ifd)
            claim_image_data(reader, thumbnail_ifd)
        builder.add_gaps("unreferenced bytes in its EXIF data", reader.coverage.find_gaps())


def add_offset_prefixed_exif(builder: InventoryBuilder, block: Span) -> None:
    """Record the EXIF of HEIF and JPEG XL, which starts with the offset of its TIFF header."""
    if block.peek(0, 2) in BYTE_ORDERS:  # pillow-jxl-plugin omits the offset
        add_exif(builder, block)
        return
    with builder.fall_back_to_payload("EXIF data", block):
        (header_offset,) = block.unpack(">I")
        prefix = block.slice(4, header_offset)
        if prefix.read() != EXIF_HEADER:
            builder.add_gaps("unreferenced bytes in its EXIF data", [prefix])
        add_exif(builder, block.slice(4 + header_offset))


def add_exif_text(builder: InventoryBuilder, label: str, name: str, text: Span) -> None:
    """Record ImageMagick's text form of the tag `name`. It lists UserComment's bytes."""
    data = text.read()
    if name == "UserComment" and _DECIMAL_BYTES.fullmatch(data):
        value = text.wrap(bytes(map(int, data.split(b","))))
        entry = IfdEntry(Tag.UserComment, _UNDEFINED_TYPE, value.size, value, byte_order="<")
        _add_tag(builder, entry, name, "tag")
    else:
        fields.add_exif_mirror(builder, label, f"exif:{name}", fields.decode_text(data))


def claim_image_data(reader: IfdReader, ifd: Ifd) -> list[Span]:
    """Mark the strips, tiles or JPEG stream of `ifd` as referenced, as far as they exist."""
    parts = []
    for offsets_tag, sizes_tag in _IMAGE_DATA_TAGS:
        offsets, sizes = ifd.get_integers(offsets_tag), ifd.get_integers(sizes_tag)
        for offset, size in zip(offsets, sizes, strict=False):
            if offset < reader.block.size:
                parts.append(reader.coverage.claim(offset, min(size, reader.block.size - offset)))
    return parts


def add_ifd(
    builder: InventoryBuilder, reader: IfdReader, ifd: Ifd, pointer_tag: int = 0, depth: int = 0
) -> None:
    """Record the tags of `ifd` and of its subdirectories. `pointer_tag` is the tag of `ifd`."""
    if depth > _MAX_DIRECTORY_DEPTH:
        raise ParseError(f"directories are nested more than {_MAX_DIRECTORY_DEPTH} deep")
    if not ifd.is_complete:
        builder.add_payload("a malformed EXIF tag", reader.block)
    for entry in ifd.entries:
        if pointer_tag == IFD.GPSInfo:
            _add_tag(builder, entry, GPSTAGS.get(entry.tag), "GPS tag")
        elif entry.tag in _SUBDIRECTORY_TAGS:
            for offset in filter(None, entry.read_integers()):
                add_ifd(builder, reader, reader.read_ifd(offset), entry.tag, depth + 1)
        else:
            _add_main_tag(builder, entry, reader.block)


def _add_main_tag(builder: InventoryBuilder, entry: IfdEntry, block: Span) -> None:
    if entry.tag in _EMBEDDED_BLOCK_PARSERS:
        _EMBEDDED_BLOCK_PARSERS[entry.tag](builder, entry.data)
    elif entry.tag == _PHOTOSHOP_LAYERS_TAG:
        builder.add_payload(f"Photoshop layers (TIFF tag {entry.tag})", entry.data)
    elif entry.tag == Tag.MakerNote:
        add_maker_note(builder, entry, block)
    elif entry.tag == Tag.PrimaryChromaticities:
        color.add_chromaticities(builder, entry.read_numbers())
    elif entry.tag != Tag.WhitePoint or not _is_d65(entry):
        _add_tag(builder, entry, _MAIN_TAG_NAMES.get(entry.tag), "tag")


def _is_d65(entry: IfdEntry) -> bool:
    return tuple(round(number, 2) for number in entry.read_numbers()) == _D65_WHITE_POINT


def _add_tag(builder: InventoryBuilder, entry: IfdEntry, name: str | None, kind: str) -> None:
    """Record one tag. If its `name` is None, it is named by `kind` and its number."""
    has_standard_name = name is not None
    name = name or f"{kind} 0x{entry.tag:04X}"
    label, key = f"EXIF {name}", f"exif:{name}"
    is_ignored = is_technical_field(key) and key not in WRITER_KEYS
    if is_ignored or (has_standard_name and entry.count == 0):
        return
    text = _read_text(entry, name)
    if text is not None and has_standard_name:
        fields.add_text(builder, label, key, text)
    elif text is not None:  # an unknown tag counts even if it is blank
        builder.add_field(label, key, text.rstrip("\0"))
    elif key in WRITER_KEYS:
        builder.add_writer(fields.decode_text(entry.data.read()))
    elif entry.type in BYTE_TYPES and entry.count > _MAX_NUMBER_COUNT:
        builder.add_field(label, key, entry.data.compute_digest())
    else:
        fields.add_numbers(builder, label, key, entry.read_numbers())


def _read_text(entry: IfdEntry, name: str) -> str | None:
    """Return the value of a text tag, or None for a tag of another type."""
    if name in _CHARSET_PREFIXED_NAMES:
        data = entry.data.read()
        if data.startswith(b"UNICODE\0"):
            return _decode_utf16(data[8:], entry.byte_order)
        return fields.decode_text(data.removeprefix(b"ASCII\0\0\0"))
    if name.startswith("XP") and entry.type in BYTE_TYPES:  # Windows Explorer's tags
        return _decode_utf16(entry.data.read(), "<")
    if entry.type in ASCII_TYPES:
        return fields.decode_text(entry.data.read())
    return None


def _decode_utf16(data: bytes, byte_order: str) -> str:
    encoding = "utf-16-le" if byte_order == "<" else "utf-16-be"
    return (data + bytes(len(data) % 2)).decode(encoding, "surrogatepass")
