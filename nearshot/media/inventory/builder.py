"""Accumulate the fields and payloads that the format parsers find into an `Inventory`."""

import hashlib
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nearshot.media.inventory.model import ImageEncoding, Inventory, InventoryEntry
from nearshot.media.inventory.spans import Coverage, LimitError, Span

MAX_ENTRIES = 20_000
MAX_NAME_LENGTH = 80
_MAX_PADDING_BYTES = 3

MALFORMED_DATA_ERRORS = (
    ValueError,
    LookupError,
    ArithmeticError,
    SyntaxError,  # ElementTree.ParseError
    struct.error,
    zlib.error,
)

type FieldValue = str | bytes


class InventoryBuilder:
    """The mutable form of an `Inventory`. It stores digests of field values, not the values."""

    def __init__(self) -> None:
        self.encoding: ImageEncoding | None = None
        self._entries: dict[str, InventoryEntry] = {}
        self._implied_digests: set[str] = set()
        self._writers: set[str] = set()

    def add_field(
        self,
        label: str,
        key: str,
        value: FieldValue,
        *,
        equivalents: Iterable[FieldValue] = (),
        implied: Iterable[FieldValue] = (),
    ) -> None:
        """Record a field.

        Args:
            label: The name shown to the user.
            key: The name under which two files are compared.
            value: The normalized value.
            equivalents: Other forms of `value` that carry the same information.
            implied: FieldValues that `value` makes redundant, but that do not replace it.
        """
        if len(self._entries) >= MAX_ENTRIES:
            raise LimitError(f"more than {MAX_ENTRIES:,} fields")
        digests = tuple(dict.fromkeys(_hash_field(key, form) for form in (value, *equivalents)))
        entry = InventoryEntry(sanitize_name(label), hash_key(key), digests)
        self._entries.setdefault(digests[0], entry)
        self._implied_digests.update(_hash_field(key, form) for form in implied)

    def add_writer(self, name: str) -> None:
        """Record the name of a program that saved the file."""
        self._writers.add(sanitize_name(name))

    def add_payload(self, label: str, payload: Span, kind: str = "") -> None:
        """Record opaque bytes. Payloads match if their `kind` and their content are equal."""
        self.add_field(label, f"payload:{kind}:{payload.compute_digest().hex()}", "")

    def add_trailer(self, trailer: Span, label: str = "a trailer after its image data") -> None:
        """Record the bytes that follow the end of a file's structure, if there are any."""
        if trailer.size == 0:
            return
        if b"ftyp" in trailer.peek(0, 4096):
            label = "an embedded video"
        self.add_payload(label, trailer)

    def add_gaps(self, label: str, gaps: Iterable[Span]) -> None:
        """Record unreferenced ranges, except zero fill and single alignment bytes."""
        for gap in gaps:
            if gap.size > 1 and not gap.is_zero_filled():
                self.add_payload(label, gap)

    def add_gaps_and_trailer(self, label: str, coverage: Coverage) -> None:
        """Record the unreferenced ranges of a whole file whose format has no end marker."""
        gaps = coverage.find_gaps()
        if gaps and gaps[-1].start + gaps[-1].size == coverage.span.size:
            trailer = gaps.pop()
            if trailer.size > _MAX_PADDING_BYTES or not trailer.is_zero_filled():
                self.add_trailer(trailer)
        self.add_gaps(label, gaps)

    @contextmanager
    def fall_back_to_payload(self, block_name: str, block: Span) -> Iterator[None]:
        """Record all of `block` as an opaque payload if the body fails to parse it."""
        try:
            yield
        except MALFORMED_DATA_ERRORS:
            self.add_payload(f"malformed {block_name}", block)

    def build(self, error: str | None = None) -> Inventory:
        """Return the inventory. `error` says why parsing stopped early."""
        return Inventory(
            entries=tuple(self._entries.values()),
            implied_digests=frozenset(self._implied_digests),
            encoding=self.encoding,
            error=error,
            writers=frozenset(self._writers),
        )


def sanitize_name(name: str) -> str:
    """Make a name from a file safe to print: at most MAX_NAME_LENGTH printable characters."""
    if len(name) > MAX_NAME_LENGTH:
        name = name[: MAX_NAME_LENGTH - 3] + "..."
    return "".join(character if character.isprintable() else "?" for character in name)


def hash_key(key: str) -> str:
    """Return the `InventoryEntry.key_digest` of the field `key`."""
    return _hash_field(key, "")[:8]


def _hash_field(key: str, value: FieldValue) -> str:
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    hasher = hashlib.blake2b(ascii(key).encode(), digest_size=12)
    hasher.update(value)
    return hasher.hexdigest()
