"""Bounds-checked access to byte ranges, with limits on the work that one file can cause."""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any, BinaryIO

MAX_BLOCK_BYTES = 32 * 2**20
"""The largest range that is loaded into memory. Larger payloads are hashed in chunks."""
MAX_OPERATIONS = 600_000
"""Reads and XML nodes per file. A 4 GB PNG in libpng's 8 KiB chunks needs about 490,000."""
CHUNK_BYTES = 2**20


class ParseError(ValueError):
    """A structure violates its format."""


class LimitError(Exception):
    """Parsing a file would exceed a time or memory limit."""


class Budget:
    """The operations and bytes that parsing one file may still use."""

    def __init__(self, file_size: int) -> None:
        self._remaining_operations = MAX_OPERATIONS
        self._remaining_bytes = 3 * file_size + 4 * MAX_BLOCK_BYTES

    def charge(self, byte_count: int = 0, operation_count: int = 1) -> None:
        """Deduct the cost of some work. Raises LimitError once the budget is exhausted."""
        self._remaining_operations -= operation_count
        self._remaining_bytes -= byte_count
        if self._remaining_operations < 0:
            raise LimitError(f"more than {MAX_OPERATIONS:,} structures")
        if self._remaining_bytes < 0:
            raise LimitError("too much overlapping or compressed metadata")


@dataclass(frozen=True)
class Span:
    """`size` bytes of `stream`, from `start`. All method offsets are relative to `start`."""

    stream: BinaryIO
    start: int
    size: int
    budget: Budget

    def slice(self, offset: int, size: int | None = None) -> "Span":
        """Return a subrange, by default up to the end. Raises ParseError if it does not fit."""
        if size is None:
            size = self.size - offset
        if offset < 0 or size < 0 or offset + size > self.size:
            raise ParseError(f"a range at offset {self.start + offset} exceeds its parent")
        return Span(self.stream, self.start + offset, size, self.budget)

    def wrap(self, data: bytes) -> "Span":
        """Return a span over decompressed or reassembled `data` that shares this budget."""
        return Span(BytesIO(data), 0, len(data), self.budget)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Return exactly the bytes of `slice(offset, size)`."""
        part = self.slice(offset, size)
        if part.size > MAX_BLOCK_BYTES:
            raise ParseError(f"a block is larger than {MAX_BLOCK_BYTES:,} bytes")
        self.budget.charge(part.size)
        self.stream.seek(part.start)
        data = self.stream.read(part.size)
        if len(data) != part.size:
            raise ParseError("the file was truncated while it was read")
        return data

    def peek(self, offset: int, max_size: int) -> bytes:
        """Return up to `max_size` bytes: fewer at the end of the span."""
        return self.read(offset, min(max_size, self.size - offset))

    def unpack(self, layout: str, offset: int = 0) -> tuple[Any, ...]:
        """Read the values of a `struct` format string."""
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the content in chunks of at most CHUNK_BYTES."""
        for offset in range(0, self.size, CHUNK_BYTES):
            yield self.peek(offset, CHUNK_BYTES)

    def compute_digest(self) -> bytes:
        """Return the SHA-256 of the content."""
        hasher = hashlib.sha256()
        for chunk in self.iter_chunks():
            hasher.update(chunk)
        return hasher.digest()

    def is_zero_filled(self) -> bool:
        """Return whether every byte is 0."""
        return not any(chunk.strip(b"\0") for chunk in self.iter_chunks())


def join_spans(spans: Sequence[Span]) -> Span:
    """Concatenate `spans`. Several spans are copied, and may total at most MAX_BLOCK_BYTES."""
    if len(spans) == 1:
        return spans[0]
    if not spans or sum(span.size for span in spans) > MAX_BLOCK_BYTES:
        raise ParseError(f"a block is missing, or is larger than {MAX_BLOCK_BYTES:,} bytes")
    return spans[0].wrap(b"".join(span.read() for span in spans))


class Coverage:
    """Records which ranges of a span are referenced, in formats that address data by offset."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self._ranges: list[tuple[int, int]] = []

    def claim(self, offset: int, size: int) -> Span:
        """Mark a range as referenced and return it."""
        part = self.span.slice(offset, size)
        self.span.budget.charge()
        self._ranges.append((offset, offset + size))
        return part

    def find_gaps(self) -> list[Span]:
        """Return the unreferenced ranges, in order."""
        gaps = []
        position = 0
        for start, end in [*sorted(self._ranges), (self.span.size, self.span.size)]:
            if start > position:
                gaps.append(self.span.slice(position, start - position))
            position = max(position, end)
        return gaps
