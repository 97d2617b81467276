"""WebP: the chunks of a RIFF container."""

from dataclasses import replace

from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.color import add_icc_profile
from nearshot.media.inventory.exif import add_exif
from nearshot.media.inventory.model import ImageEncoding
from nearshot.media.inventory.spans import Span
from nearshot.media.inventory.xmp import add_xmp

_METADATA_PARSERS = {
    b"EXIF": add_exif,
    b"XMP ": add_xmp,
    b"XMP\0": add_xmp,  # as ImageMagick 6 spells it
    b"ICCP": add_icc_profile,
}
_EXTENDED_HEADER_SIZE = 10
_SIDE_MASK = 2**14 - 1


def scan_webp(builder: InventoryBuilder, file: Span) -> None:
    """Record the contents of a WebP file."""
    riff_end = 8 + file.unpack("<I", 4)[0]
    riff = file.slice(0, riff_end)
    has_alpha_chunk = False
    offset = 12
    while offset < riff.size:
        chunk_type, size = riff.unpack("<4sI", offset)
        chunk = riff.slice(offset + 8, size)
        offset += 8 + size + size % 2
        if chunk_type in _METADATA_PARSERS:
            _METADATA_PARSERS[chunk_type](builder, chunk)
        elif chunk_type in (b"VP8 ", b"VP8L") and builder.encoding is None:
            builder.encoding = _parse_bitstream_header(chunk_type, chunk)
        elif chunk_type == b"ALPH" and not has_alpha_chunk:
            has_alpha_chunk = True
        elif chunk_type in (b"ANIM", b"ANMF"):
            builder.add_payload("animation frames", chunk)
            if chunk_type == b"ANMF" and builder.encoding is None:
                builder.encoding = _parse_animation_frame_header(chunk)
        elif (chunk_type, size) != (b"VP8X", _EXTENDED_HEADER_SIZE):
            name = chunk_type.decode("latin-1")
            builder.add_payload(f"a WebP {name} chunk", chunk, name)
    if builder.encoding and has_alpha_chunk:
        builder.encoding = replace(builder.encoding, has_alpha=True)
    builder.add_trailer(file.slice(riff_end))


def _parse_bitstream_header(chunk_type: bytes, chunk: Span) -> ImageEncoding:
    if chunk_type == b"VP8 ":  # lossy, which is always 4:2:0
        width, height = chunk.unpack("<6xHH")
        return ImageEncoding(width & _SIDE_MASK, height & _SIDE_MASK, pixels_per_chroma_sample=4)
    (bits,) = chunk.unpack("<xI")
    width, height = (bits & _SIDE_MASK) + 1, (bits >> 14 & _SIDE_MASK) + 1
    return ImageEncoding(width, height, has_alpha=bool(bits >> 28 & 1))


def _parse_animation_frame_header(chunk: Span) -> ImageEncoding:
    width, height = (1 + int.from_bytes(side, "little") for side in chunk.unpack("6x3s3s"))
    return ImageEncoding(width, height)
