"""PNG and APNG: chunks, text, and the metadata blocks that ImageMagick stores as text."""

import zlib
from dataclasses import replace

from nearshot.media.inventory import color, fields
from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.exif import EXIF_HEADER, add_exif, add_exif_text
from nearshot.media.inventory.model import ImageEncoding
from nearshot.media.inventory.photoshop import add_iptc_profile
from nearshot.media.inventory.spans import MAX_BLOCK_BYTES, ParseError, Span
from nearshot.media.inventory.streams import add_png_stream_tail
from nearshot.media.inventory.technical import PNG_CHUNK_TYPES, is_technical_field
from nearshot.media.inventory.xmp import add_xmp

_SIGNATURE_SIZE = 8
_HAS_COLOR, _HAS_ALPHA = 2, 4  # bits of the color type
_SRGB_GAMMA = range(45000, 46000)  # 100,000 / 2.2, as encoders round it
_MAX_CODING_CHUNK_BYTES = 3 * 256  # a full palette
_RAW_PROFILE_PREFIX = "Raw profile type "


def scan_png(builder: InventoryBuilder, file: Span) -> None:
    """Record the contents of a PNG file."""
    offset = _SIGNATURE_SIZE
    image_chunks: list[Span] = []
    while offset < file.size:
        size, chunk_type = file.unpack(">I4s", offset)
        chunk_end = offset + 12 + size
        if chunk_type == b"IEND":
            builder.add_trailer(file.slice(min(offset + 12, file.size)))
            if builder.encoding:
                add_png_stream_tail(builder, image_chunks, builder.encoding)
            return
        if chunk_type == b"IDAT":  # It may be truncated.
            image_chunks.append(file.slice(offset + 8, min(size, file.size - offset - 8)))
        else:
            chunk = file.slice(offset + 8, size)
            with builder.fall_back_to_payload(f"PNG {chunk_type.decode('latin-1')} data", chunk):
                _add_chunk(builder, chunk_type, chunk)
        offset = chunk_end


def _add_chunk(builder: InventoryBuilder, chunk_type: bytes, chunk: Span) -> None:
    if chunk_type == b"IHDR" and builder.encoding is None:
        width, height, bit_depth, color_type = chunk.unpack(">IIBB")
        color_mode = "RGB" if color_type & _HAS_COLOR else "grayscale"
        has_alpha = bool(color_type & _HAS_ALPHA)
        builder.encoding = ImageEncoding(width, height, color_mode, bit_depth, has_alpha)
    elif chunk_type == b"tRNS" and builder.encoding:
        builder.encoding = replace(builder.encoding, has_alpha=True)
    elif chunk_type in (b"tEXt", b"zTXt", b"iTXt"):
        _add_text_chunk(builder, chunk_type, chunk)
    elif chunk_type == b"eXIf":
        add_exif(builder, chunk)
    elif chunk_type == b"iCCP":
        _, compressed = chunk.read().split(b"\0", 1)
        color.add_icc_profile(builder, chunk.wrap(_decompress_zlib(compressed[1:], chunk)))
    elif chunk_type == b"cICP":
        color.add_cicp(builder, *chunk.unpack("BB"))
    elif chunk_type == b"cHRM":
        color.add_chromaticities(builder, [value / 100_000 for value in chunk.unpack(">8x6I")])
    elif chunk_type in (b"acTL", b"fcTL", b"fdAT"):
        builder.add_payload("animation frames", chunk)
    elif not _is_coding_chunk(chunk_type, chunk):
        name = chunk_type.decode("latin-1")
        builder.add_payload(f"a PNG {name} chunk", chunk, name)


def _is_coding_chunk(chunk_type: bytes, chunk: Span) -> bool:
    if chunk_type == b"gAMA":
        return chunk.unpack(">I")[0] in _SRGB_GAMMA
    return chunk.size <= _MAX_CODING_CHUNK_BYTES and chunk_type in {b"PLTE", *PNG_CHUNK_TYPES}


def _decompress_zlib(data: bytes, chunk: Span) -> bytes:
    decompressor = zlib.decompressobj()
    content = decompressor.decompress(data, MAX_BLOCK_BYTES)
    chunk.budget.charge(len(content))
    if not decompressor.eof or decompressor.unused_data:
        raise ParseError("a compressed chunk is too large, truncated or followed by other data")
    return content


def _add_text_chunk(builder: InventoryBuilder, chunk_type: bytes, chunk: Span) -> None:
    encoded_keyword, content = chunk.read().split(b"\0", 1)
    keyword = encoded_keyword.decode("latin-1")
    if chunk_type == b"zTXt":
        content = _decompress_zlib(content[1:], chunk)
    elif chunk_type == b"iTXt":
        is_compressed = content[0]
        _, translated_keyword, content = content[2:].split(b"\0", 2)
        if translated_keyword not in (b"", encoded_keyword):
            builder.add_field(
                "a translated PNG keyword", f"png-translation:{keyword}", translated_keyword
            )
        if is_compressed:
            content = _decompress_zlib(content, chunk)
    if not is_technical_field(f"png:{keyword}"):
        _add_text(builder, keyword, content, chunk)


def _add_text(builder: InventoryBuilder, keyword: str, content: bytes, chunk: Span) -> None:
    label = f'PNG text "{keyword}"'
    if keyword == "XML:com.adobe.xmp":
        add_xmp(builder, chunk.wrap(content))
    elif keyword.startswith(_RAW_PROFILE_PREFIX):
        _, _, hex_digits = content.split(maxsplit=2)  # the profile's name and size come first
        profile = chunk.wrap(bytes.fromhex(hex_digits.decode()))
        _add_raw_profile(builder, keyword.removeprefix(_RAW_PROFILE_PREFIX).lower(), profile)
    elif keyword.startswith("exif:"):  # ImageMagick repeats each EXIF tag as text
        name = keyword.removeprefix("exif:").removeprefix("thumbnail:")
        add_exif_text(builder, label, name, chunk.wrap(content))
    elif keyword.startswith(("xmp:", "xmpMM:", "photoshop:", "dc:")):  # It repeats XMP too.
        fields.add_text(builder, label, keyword, fields.decode_text(content))
    elif content.strip(b"\0 \t\r\n"):
        fields.add_text(builder, label, f"png:{keyword}", fields.decode_text(content))
    else:  # the keyword itself is the information
        builder.add_field(label, f"png:{keyword}", "")


def _add_raw_profile(builder: InventoryBuilder, name: str, profile: Span) -> None:
    prefix = profile.peek(0, len(EXIF_HEADER))
    if name == "exif" or (name == "app1" and prefix == EXIF_HEADER):
        add_exif(builder, profile)
    elif name == "xmp":
        add_xmp(builder, profile)
    elif name in ("icc", "icm"):
        color.add_icc_profile(builder, profile)
    elif name in ("iptc", "8bim"):
        add_iptc_profile(builder, profile)
    else:
        builder.add_payload(f'a PNG raw profile "{name}"', profile, name.upper())
