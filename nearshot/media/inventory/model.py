"""The inventory of one file, and its serialized form."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

ALGORITHM_VERSION = 3
"""Increase it whenever a parser or the technical-field list changes: cached rows are recomputed."""


@dataclass(frozen=True)
class InventoryEntry:
    """A field or payload that would be lost with the file."""

    label: str
    """The name shown to the user, such as "XMP dc:description"."""
    key_digest: str
    """Identifies the field, independently of the metadata standard that stores it."""
    value_digests: tuple[str, ...]
    """Digests of the key with each equivalent form of the value. One match suffices."""


@dataclass(frozen=True)
class ImageEncoding:
    """How the primary image is stored."""

    width: int
    height: int
    color_mode: str = "RGB"
    """For example grayscale, RGB, CMYK or Lab. Palette and YCbCr images count as RGB."""
    bit_depth: int = 8
    has_alpha: bool = False
    pixels_per_chroma_sample: float | None = None
    """1 for 4:4:4, 2 for 4:2:2 and 4 for 4:2:0. None if the image has no chroma planes."""


@dataclass(frozen=True)
class Inventory:
    """Everything that a file contains, apart from its primary image data and technical fields."""

    entries: tuple[InventoryEntry, ...]
    implied_digests: frozenset[str]
    """Less precise forms of the values in `entries`, such as a timestamp's date."""
    encoding: ImageEncoding | None
    error: str | None
    """Why part of the file is not accounted for. Such a file is never redundant."""
    writers: frozenset[str] = frozenset()
    """The programs that any field names as having saved the file. They are not compared."""


def serialize_inventory(inventory: Inventory) -> bytes:
    """Return `inventory` as compressed JSON, which contains no field values except `writers`."""
    entries = [(entry.label, entry.key_digest, entry.value_digests) for entry in inventory.entries]
    document = [
        entries,
        sorted(inventory.implied_digests),
        _serialize_encoding(inventory.encoding) if inventory.encoding else None,
        inventory.error,
        sorted(inventory.writers),
    ]
    return zlib.compress(json.dumps(document, separators=(",", ":")).encode())


def deserialize_inventory(content: bytes) -> Inventory | None:
    """Invert `serialize_inventory`, or return None if `content` is corrupt."""
    try:
        entries, implied_digests, encoding, error, writers = json.loads(zlib.decompress(content))
        return Inventory(
            entries=tuple(
                InventoryEntry(
                    label=label, key_digest=key_digest, value_digests=tuple(value_digests)
                )
                for label, key_digest, value_digests in entries
            ),
            implied_digests=frozenset(implied_digests),
            encoding=_deserialize_encoding(encoding) if encoding else None,
            error=error,
            writers=frozenset(writers),
        )
    except (zlib.error, ValueError, TypeError):
        return None


def _serialize_encoding(encoding: ImageEncoding) -> list[object]:
    return [
        encoding.width,
        encoding.height,
        encoding.color_mode,
        encoding.bit_depth,
        encoding.has_alpha,
        encoding.pixels_per_chroma_sample,
    ]


def _deserialize_encoding(values: list[Any]) -> ImageEncoding:
    width, height, color_mode, bit_depth, has_alpha, pixels_per_chroma_sample = values
    return ImageEncoding(
        width=width,
        height=height,
        color_mode=color_mode,
        bit_depth=bit_depth,
        has_alpha=has_alpha,
        pixels_per_chroma_sample=pixels_per_chroma_sample,
    )
