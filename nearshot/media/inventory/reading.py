"""Detect the format of a file, and parse the file into an `Inventory`."""

import hashlib
import os
from typing import BinaryIO

from nearshot.media import formats
from nearshot.media.files import get_file_signature
from nearshot.media.inventory.builder import MALFORMED_DATA_ERRORS, InventoryBuilder, sanitize_name
from nearshot.media.inventory.containers.bmp import scan_bmp
from nearshot.media.inventory.containers.gif import scan_gif
from nearshot.media.inventory.containers.heif import scan_heif
from nearshot.media.inventory.containers.jpeg import scan_jpeg
from nearshot.media.inventory.containers.jxl import scan_jxl
from nearshot.media.inventory.containers.png import scan_png
from nearshot.media.inventory.containers.tiff import scan_tiff
from nearshot.media.inventory.containers.webp import scan_webp
from nearshot.media.inventory.model import Inventory
from nearshot.media.inventory.spans import Budget, LimitError, ParseError, Span
from nearshot.paths import AnyPath

_PARSERS_BY_FORMAT = {
    "JPEG": scan_jpeg,
    "PNG": scan_png,
    "TIFF": scan_tiff,
    "WEBP": scan_webp,
    "GIF": scan_gif,
    "BMP": scan_bmp,
    "HEIC": scan_heif,
    "AVIF": scan_heif,
    "JXL": scan_jxl,
}


def read_inventory(path: AnyPath, expected_digest: bytes) -> Inventory | None:
    """Return the inventory of the file at `path`.

    Returns None if the file cannot be read, changes meanwhile, or does not have the SHA-256
    `expected_digest`.
    """
    try:
        initial_signature = get_file_signature(path)
        formats.check_file_size(initial_signature.size)
        with open(path, "rb") as stream:
            if hashlib.file_digest(stream, "sha256").digest() != expected_digest:
                return None
            inventory = parse_inventory(stream)
        return inventory if get_file_signature(path) == initial_signature else None
    except (OSError, formats.UnreadableImageError):
        return None


def parse_inventory(stream: BinaryIO) -> Inventory:
    """Return the inventory of a seekable `stream`. Malformed content sets `Inventory.error`."""
    size = stream.seek(0, os.SEEK_END)
    file = Span(stream, 0, size, Budget(size))
    builder = InventoryBuilder()
    try:
        format_name = formats.detect_format(file.peek(0, formats.SIGNATURE_BYTES))
        if format_name not in _PARSERS_BY_FORMAT:
            return builder.build(f"the {format_name} format is not parsed")
        _PARSERS_BY_FORMAT[format_name](builder, file)
    except (formats.UnreadableImageError, ParseError, LimitError) as error:
        return builder.build(sanitize_name(str(error)))
    except MALFORMED_DATA_ERRORS:
        return builder.build("its structure is malformed")
    return builder.build(None if builder.encoding else "its image header is missing")
