"""GIF: images and extension blocks."""

import re

from nearshot.media.inventory import fields
from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.color import add_icc_profile
from nearshot.media.inventory.model import ImageEncoding
from nearshot.media.inventory.photoshop import add_iptc_profile
from nearshot.media.inventory.spans import MAX_BLOCK_BYTES, ParseError, Span
from nearshot.media.inventory.xmp import add_xmp

_IMAGE, _EXTENSION, _TRAILER = b",", b"!", b";"
_GRAPHIC_CONTROL, _COMMENT, _APPLICATION = 0xF9, 0xFE, 0xFF
_APPLICATION_ID_SIZE = 11
# XMP is stored unblocked. These 258 bytes lead a reader of sub-blocks to the terminator.
_XMP_RAMP = b"\x01" + bytes(range(255, -1, -1)) + b"\0"
_TECHNICAL_APPLICATION_DATA = re.compile(
    rb"NETSCAPE2\.0\x01..|ImageMagickgamma=0\.45\d*", re.DOTALL
)


def scan_gif(builder: InventoryBuilder, file: Span) -> None:
    """Record the contents of a GIF file."""
    width, height, flags = file.unpack("<6xHHB")
    offset = 13 + _get_color_table_size(flags)
    has_transparency = False
    while offset < file.size:
        introducer = file.read(offset, 1)
        if introducer == _TRAILER:
            builder.add_trailer(file.slice(offset + 1))
            return
        if introducer == _IMAGE:
            (flags,) = file.read(offset + 9, 1)
            end = _skip_sub_blocks(file, offset + 11 + _get_color_table_size(flags))
            if builder.encoding:
                builder.add_payload("animation frames", file.slice(offset, end - offset))
            else:
                builder.encoding = ImageEncoding(width, height, has_alpha=has_transparency)
        elif introducer == _EXTENSION:
            (label,) = file.read(offset + 1, 1)
            end = _skip_sub_blocks(file, offset + 2)
            extension = file.slice(offset + 2, end - offset - 2)
            if label == _GRAPHIC_CONTROL and extension.size == 6:
                has_transparency = bool(extension.read(1, 1)[0] & 1)
            else:
                _add_extension(builder, label, extension)
        else:
            raise ParseError(f"no GIF block starts at offset {offset}")
        offset = end


def _get_color_table_size(flags: int) -> int:
    return 3 * (2 << (flags & 7)) if flags & 0x80 else 0


def _skip_sub_blocks(file: Span, offset: int) -> int:
    """Return the offset after the terminator of the sub-blocks that start at `offset`."""
    while True:
        (size,) = file.read(offset, 1)
        offset += 1 + size
        if size == 0:
            return offset


def _join_sub_blocks(data: bytes) -> bytes:
    blocks = []
    offset = 0
    while data[offset]:
        blocks.append(data[offset + 1 : offset + 1 + data[offset]])
        offset += 1 + data[offset]
    return b"".join(blocks)


def _add_extension(builder: InventoryBuilder, label: int, extension: Span) -> None:
    if extension.size > MAX_BLOCK_BYTES or label not in (_COMMENT, _APPLICATION):
        builder.add_payload(f"a GIF extension 0x{label:02X}", extension, str(label))
        return
    data = extension.read()
    content = _join_sub_blocks(data)
    application_id = content[:_APPLICATION_ID_SIZE]
    if label == _COMMENT:
        fields.add_text(builder, "a GIF comment", "comment", fields.decode_text(content))
    elif application_id == b"XMP DataXMP" and data.endswith(_XMP_RAMP):
        add_xmp(builder, extension.wrap(data[1 + _APPLICATION_ID_SIZE : -len(_XMP_RAMP)]))
    elif application_id == b"ICCRGBG1012":
        add_icc_profile(builder, extension.wrap(content[_APPLICATION_ID_SIZE:]))
    elif application_id in (b"MGK8BIM0000", b"MGKIPTC0000"):  # ImageMagick's
        add_iptc_profile(builder, extension.wrap(content[_APPLICATION_ID_SIZE:]))
    elif not _TECHNICAL_APPLICATION_DATA.fullmatch(content):
        builder.add_payload(f"a GIF extension ({application_id.decode('latin-1')})", extension)
