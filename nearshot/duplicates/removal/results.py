"""The public result types of planning and executing a removal."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from nearshot.duplicates.types import Member


@dataclass(frozen=True)
class Removal:
    """One file to remove, and the conditions of its removal."""

    file: Member
    required_files: tuple[Member, ...]
    """Must remain unchanged: the file that replaces `file`, then its group's keeper if distinct."""
    sidecars: tuple[Path, ...] = ()
    """Files that move together with `file`. The keeper has a byte-identical copy of each."""
    is_bulk: bool = True
    """False for a manually selected file, which may be removed although it has unique content."""

    @property
    def keeper(self) -> Member:
        """The file that replaces `file`."""
        return self.required_files[0]


@dataclass(frozen=True)
class SkippedFile:
    """A duplicate that is not removed, and the reason."""

    file: Member
    reason: str


@dataclass(frozen=True)
class DirectoryTotal:
    """The number of files, and their size in bytes, that a plan removes from one directory."""

    folder: Path
    files: int
    size: int


@dataclass(frozen=True)
class Plan:
    """The result of `Library.plan_removal`. Planning moves no file."""

    removals: tuple[Removal, ...]
    held: tuple[SkippedFile, ...]
    """The duplicates that a protection rule excludes."""

    @property
    def size(self) -> int:
        """The total size of the removed photos, in bytes."""
        return sum(removal.file.size for removal in self.removals)

    def by_folder(self) -> list[DirectoryTotal]:
        """Return the totals of each directory that files are removed from, sorted by path."""
        file_counts, byte_counts = Counter[Path](), Counter[Path]()
        for removal in self.removals:
            directory = removal.file.path.parent
            file_counts[directory] += 1
            byte_counts[directory] += removal.file.size
        return [
            DirectoryTotal(directory, file_counts[directory], byte_counts[directory])
            for directory in sorted(file_counts)
        ]


@dataclass(frozen=True)
class MovedFile:
    """A file that was removed from `path`."""

    path: Path
    to: Path | None
    """The new path, or None for the system trash."""
    size: int
    sidecars: tuple[Path, ...] = ()
    """The original paths of the sidecars that were moved with it."""


@dataclass(frozen=True)
class Outcome:
    """The result of `Library.remove`."""

    moved: tuple[MovedFile, ...]
    held: tuple[SkippedFile, ...]
    """The planned files that failed their final check, or could not be moved."""
    log: Path
    """The removal log."""
    run_id: str | None = None
    """The argument of `restore` that undoes this run. None if no file was moved."""

    @property
    def size(self) -> int:
        """The total size of the moved photos, in bytes."""
        return sum(file.size for file in self.moved)
