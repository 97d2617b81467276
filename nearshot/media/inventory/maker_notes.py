"""Record a maker note, so that it still matches after an EXIF editor has relocated it."""

import hashlib
import re
from contextlib import suppress

from nearshot.media.inventory.builder import MALFORMED_DATA_ERRORS, InventoryBuilder
from nearshot.media.inventory.ifd import Ifd, IfdEntry, IfdReader, open_tiff_block
from nearshot.media.inventory.spans import ParseError, Span

# These makers' notes, and Canon's, which have no header, use offsets into the whole EXIF block.
_HEADER = re.compile(rb"SONY (DSC \0\0|CAM \0\0|MOBILE)\0|Panasonic\0\0\0|OLYMP\0..", re.DOTALL)
_CANON_FOOTER = re.compile(rb"(II\*\0|MM\0\*).{4}", re.DOTALL)  # holds the note's own offset
_NIKON_HEADER = b"Nikon\0\x02"  # followed by a TIFF block at offset 10
_NIKON_PREVIEW_OFFSET_TAG = 0x0011


def add_maker_note(builder: InventoryBuilder, entry: IfdEntry, exif_block: Span) -> None:
    """Record the MakerNote `entry`. It matches by its bytes, or by its tags and their values."""
    equivalents, implied = [], []
    with suppress(*MALFORMED_DATA_ERRORS):  # most layouts are proprietary, and compare as bytes
        tags_digest, gaps_digest = _hash_structure(entry, exif_block)
        equivalents.append(tags_digest + gaps_digest)
        implied.append(tags_digest)
    raw_digest = entry.data.compute_digest()
    builder.add_field(
        "EXIF MakerNote", "exif:MakerNote", raw_digest, equivalents=equivalents, implied=implied
    )


def _hash_structure(entry: IfdEntry, exif_block: Span) -> tuple[bytes, bytes]:
    """Return a digest of the note's tags, and one of its other bytes that is empty without any."""
    note = entry.data
    prefix = note.peek(0, 12)
    is_nikon = prefix.startswith(_NIKON_HEADER)
    if is_nikon:
        reader, ifd = open_tiff_block(note.slice(10))
    else:
        reader, ifd = _open_absolute_note(entry, exif_block, prefix)
    if not ifd.is_complete or not ifd.entries:
        raise ParseError("the maker note is not a directory")
    hasher = hashlib.sha256()
    for tag in sorted(ifd.entries, key=lambda tag: tag.tag):
        if not (is_nikon and tag.tag == _NIKON_PREVIEW_OFFSET_TAG):
            hasher.update(f"{tag.tag} {tag.type} {tag.byte_order}".encode())
            hasher.update(tag.data.compute_digest())
    gaps = [gap for gap in reader.coverage.find_gaps() if not gap.is_zero_filled()]
    return hasher.digest(), b"".join(gap.compute_digest() for gap in gaps)


def _open_absolute_note(entry: IfdEntry, exif_block: Span, prefix: bytes) -> tuple[IfdReader, Ifd]:
    """Read a note whose offsets are relative to `exif_block`. `prefix` is its first bytes."""
    note_offset = entry.data.start - exif_block.start
    note_end = note_offset + entry.data.size
    header = _HEADER.match(prefix)
    table_offset = note_offset + (header.end() if header else 0)
    if _CANON_FOOTER.fullmatch(exif_block.read(note_end - 8, 8)):
        note_end -= 8
    reader = IfdReader(exif_block.slice(0, note_end), entry.byte_order)
    reader.coverage.claim(0, table_offset)
    return reader, reader.read_ifd(table_offset)
