"""Find the bytes that follow the end of the primary image's compressed stream."""

import re
import zlib
from collections.abc import Sequence

from nearshot.media.inventory.builder import InventoryBuilder
from nearshot.media.inventory.model import ImageEncoding
from nearshot.media.inventory.spans import Span

_STREAM_TAIL_LABEL = "data after its compressed image stream"
_EXTRANEOUS_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_MAX_JPEG_PIXELS_PER_BYTE = 1024  # a scan spends at least one bit on each block of 64 samples
_MAX_PNG_BYTES_PER_PIXEL = 9  # 16-bit RGBA, and a filter byte for a row of one pixel
_INFLATE_WINDOW_BYTES = 2**20


def add_jpeg_stream_tail(builder: InventoryBuilder, image: Span) -> None:
    """Record the bytes, other than padding, between the last block of `image` and its end marker.

    Only entropy decoding finds the last block, so this decodes the luma at the smallest scale.
    """
    import simplejpeg

    encoding = builder.encoding
    if not encoding or encoding.width * encoding.height > _MAX_JPEG_PIXELS_PER_BYTE * image.size:
        return
    data = b"".join(image.iter_chunks())
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_width=1, min_height=1, strict=True)
    except (KeyError, ValueError) as error:  # In strict mode, libjpeg's warnings are raised.
        match = _EXTRANEOUS_BYTES.search(str(error))
        tail = data[-2 - int(match[1]) : -2] if match else b""
        if len(set(tail)) > 1:
            builder.add_payload(_STREAM_TAIL_LABEL, image.wrap(tail))


def add_png_stream_tail(
    builder: InventoryBuilder, chunks: Sequence[Span], encoding: ImageEncoding
) -> None:
    """Record the IDAT `chunks` if their zlib stream is malformed or followed by more bytes."""
    if not _is_single_zlib_stream(chunks, encoding):
        for chunk in chunks:
            builder.add_payload(_STREAM_TAIL_LABEL, chunk)


def _is_single_zlib_stream(chunks: Sequence[Span], encoding: ImageEncoding) -> bool:
    remaining_size = encoding.width * encoding.height * _MAX_PNG_BYTES_PER_PIXEL
    decompressor = zlib.decompressobj()
    for chunk in chunks:
        for data in chunk.iter_chunks():
            while data:
                try:
                    remaining_size -= len(decompressor.decompress(data, _INFLATE_WINDOW_BYTES))
                except zlib.error:
                    return False
                if remaining_size < 0 or decompressor.unused_data:
                    return False
                data = decompressor.unconsumed_tail
    return True
