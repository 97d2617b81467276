"""The public result types of duplicate detection."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Kind(StrEnum):
    """The relation of a duplicate to its source, from the closest to the loosest."""

    IDENTICAL = "identical"
    """The same bytes."""
    COPY = "copy"
    """The same uncropped image, re-encoded, converted or resized."""
    EDIT = "edit"
    """Derived from the same exposure: cropped, rotated, mirrored, toned, captioned or framed."""
    SIMILAR = "similar"
    """Another exposure of the same scene."""


@dataclass(frozen=True)
class Member:
    """One file of a duplicate group."""

    file_id: int
    photo_id: int
    path: Path
    size: int
    """In bytes."""
    width: int
    height: int
    offline: bool
    """Whether the file's drive was disconnected at the last scan."""
    kind: Kind | None = None
    """The relation to the member `of`."""
    of: Path | None = None
    """The member that this file was verified against, which is never IDENTICAL or a COPY."""
    richer: bool = False
    """Whether this file has more pixels or more image content than the member `of`."""

    @property
    def spare(self) -> bool:
        """Whether the file is of a kind that bulk removal considers."""
        return self.kind in (Kind.IDENTICAL, Kind.COPY)


@dataclass(frozen=True)
class Group:
    """The keeper, which is the file to retain, and its duplicates."""

    keep: Member
    """The keeper. Its `kind` and `of` are None."""
    reason: str
    """The criteria that selected the keeper, such as "more detail"."""
    others: tuple[Member, ...]
    """In depth-first order: each member follows the one that its `of` names."""
    freeable: int = 0
    """The number of bytes that bulk removal would free."""

    @property
    def members(self) -> tuple[Member, ...]:
        """The keeper, followed by `others`."""
        return (self.keep, *self.others)
