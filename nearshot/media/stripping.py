"""Separates a file's metadata from its pixels, for decoders that reject bad or large metadata."""

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

MAX_METADATA_BYTES = 64 << 20
"""The limit on the decompressed size of one metadata block."""

_PNG_SIGNATURE_BYTES = 8
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"acTL", b"fcTL", b"fdAT")
_PNG_METADATA_CHUNKS = (b"eXIf", b"iCCP", b"iTXt")
_PNG_RESUME_POINT = re.compile(rb"PLTE|IDAT|IEND")
_PNG_XMP_KEYWORD = b"XML:com.adobe.xmp"

_RIFF_HEADER_BYTES = 12
_WEBP_PIXEL_CHUNKS = (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF")
_WEBP_METADATA_KEYS = {b"EXIF": "exif", b"ICCP": "icc_profile", b"XMP ": "xmp"}
_WEBP_ALPHA_AND_ANIMATION_FLAGS = 0x12
_WEBP_RESUME_POINT = re.compile(rb"VP8[ L]|ALPH|ANIM")

_GIF_FLAGS_OFFSET, _GIF_HEADER_BYTES = 10, 13
_GIF_EXTENSION, _GIF_GRAPHIC_CONTROL = b"!", b"!\xf9"

# An item info entry of version 2 or 3, up to its item type (ISO/IEC 14496-12, 8.11.6).
_HEIF_METADATA_ITEM = re.compile(rb"(infe(?:\x02\0\0.{5}|\x03\0\0.{7}))(?:Exif|mime)", re.DOTALL)
_XMP_START, _XMP_END = b"<x:xmpmeta", b"</x:xmpmeta>"


@dataclass(frozen=True)
class StrippedFile:
    """A file without its metadata, and the metadata blocks that could be recovered."""

    data: bytes
    metadata_blocks: dict[str, bytes]
    """Under Pillow's keys: "exif", "xmp" and "icc_profile"."""
    is_damaged: bool = False
    """The container's structure is broken too, so other programs cannot open the file."""


def strip_png(data: bytes) -> StrippedFile:
    """Keep only the chunks that determine the pixels, so that no other checksum is verified."""
    view = memoryview(data)
    parts = [view[:_PNG_SIGNATURE_BYTES]]
    metadata_blocks: dict[str, bytes] = {}
    is_damaged = False
    offset, chunk_type = _PNG_SIGNATURE_BYTES, b""
    while offset + 8 <= len(data) and chunk_type != b"IEND":
        chunk_type = data[offset + 4 : offset + 8]
        length = int.from_bytes(data[offset : offset + 4])
        end = offset + 8 + length + 4  # the length and type, the payload, and the CRC
        if chunk_type in _PNG_PIXEL_CHUNKS:
            parts.append(view[offset:end])
        elif not data[end + 4 : end + 8].isalpha():  # No chunk follows, so the length is wrong.
            is_damaged = True
            match = _PNG_RESUME_POINT.search(data, offset + 8)
            end = match.start() - 4 if match else len(data)
        elif chunk_type in _PNG_METADATA_CHUNKS:
            with suppress(IndexError, zlib.error):
                payload = data[offset + 8 : end - 4]
                metadata_blocks = _parse_png_metadata(chunk_type, payload) | metadata_blocks
        offset = end
    return StrippedFile(b"".join(parts), metadata_blocks, is_damaged)


def strip_webp(data: bytes) -> StrippedFile:
    """Keep only the chunks that determine the pixels.

    libwebp rejects a file only for a broken chunk structure, so the result is always damaged.
    """
    chunks = []
    metadata_blocks: dict[str, bytes] = {}
    offset = _RIFF_HEADER_BYTES
    while offset + 8 <= len(data):
        chunk_type = data[offset : offset + 4]
        length = int.from_bytes(data[offset + 4 : offset + 8], "little")
        end = offset + 8 + length + length % 2  # Chunks are padded to an even length.
        chunk = bytearray(data[offset:end])
        if chunk_type == b"VP8X":
            chunk[8] &= _WEBP_ALPHA_AND_ANIMATION_FLAGS
        if chunk_type in _WEBP_PIXEL_CHUNKS:
            chunks.append(chunk)
        else:
            if chunk_type in _WEBP_METADATA_KEYS:
                payload = bytes(chunk[8 : 8 + length])
                metadata_blocks.setdefault(_WEBP_METADATA_KEYS[chunk_type], payload)
            precedes_pixels = len(chunks) <= 1
            if precedes_pixels and data[end : end + 4] not in _WEBP_PIXEL_CHUNKS:
                match = _WEBP_RESUME_POINT.search(data, offset + 8)
                end = match.start() if match else len(data)
        offset = end
    body = b"".join([b"WEBP", *chunks])
    riff_header = b"RIFF" + len(body).to_bytes(4, "little")
    return StrippedFile(riff_header + body, metadata_blocks, is_damaged=True)


def strip_heif(data: bytes) -> StrippedFile:
    """Give the EXIF and XMP items of an AVIF or HEIC a type that decoders ignore."""
    metadata_blocks = {}
    xmp_start = data.find(_XMP_START)
    xmp_end = data.find(_XMP_END, xmp_start)
    if 0 <= xmp_start < xmp_end:
        metadata_blocks["xmp"] = data[xmp_start : xmp_end + len(_XMP_END)]
    return StrippedFile(_HEIF_METADATA_ITEM.sub(rb"\1skip", data), metadata_blocks)


def strip_gif_extensions(data: bytes) -> bytes:
    """Drop the comments and application extensions that precede a GIF's first frame.

    Pillow reads past the end of an empty one, and misreads the following bytes as a frame.
    """
    flags = data[_GIF_FLAGS_OFFSET]
    palette_bytes = 3 * (2 << (flags & 0x07)) if flags & 0x80 else 0
    offset = _GIF_HEADER_BYTES + palette_bytes
    parts = [data[:offset]]
    while data.startswith(_GIF_EXTENSION, offset):
        end = offset + 2
        while end < len(data) and data[end]:
            end += 1 + data[end]
        end += 1
        if data.startswith(_GIF_GRAPHIC_CONTROL, offset):
            parts.append(data[offset:end])
        offset = end
    return b"".join([*parts, data[offset:]])


STRIPPERS: dict[str, Callable[[bytes], StrippedFile]] = {
    "PNG": strip_png,
    "WEBP": strip_webp,
    "AVIF": strip_heif,
    "HEIC": strip_heif,
}
"""By format. The decoders of the other formats tolerate bad metadata by themselves."""


def _parse_png_metadata(chunk_type: bytes, payload: bytes) -> dict[str, bytes]:
    if chunk_type == b"eXIf":
        return {"exif": payload}
    keyword, _, content = payload.partition(b"\0")
    if chunk_type == b"iCCP":
        return {"icc_profile": _decompress_block(content[1:])}
    if keyword != _PNG_XMP_KEYWORD:
        return {}
    is_compressed = content[0]
    text = content[2:].split(b"\0", 2)[2]  # after the language and the translated keyword
    return {"xmp": _decompress_block(text) if is_compressed else text}


def _decompress_block(compressed: bytes) -> bytes:
    return zlib.decompressobj().decompress(compressed, MAX_METADATA_BYTES)
