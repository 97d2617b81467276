"""The search filters that the library, the CLI and the web API share, and their parsing."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import date, datetime

from nearshot.errors import UsageError
from nearshot.paths import AnyPath
from nearshot.retrieval.texts import validate_query_text
from nearshot.store.file_queries import FileFilter

DateLike = str | date | None
"""A year, month or day such as "2024-06", an ISO 8601 timestamp, a date, or None for no bound."""


@dataclass(frozen=True)
class SearchFilter:
    """Filter values as the user supplied them. A photo matches if one file meets all of them."""

    folders: Sequence[AnyPath] = ()
    """The file must be below one of these directories. Empty means anywhere."""
    after: DateLike = None
    """The inclusive lower bound of the capture time."""
    before: DateLike = None
    """The exclusive upper bound of the capture time."""
    camera: str | None = None
    """Text that the camera's name must contain."""

    def build_file_filter(self, directories: Sequence[str]) -> FileFilter:
        """Validate the values, and convert them to the catalog's filter.

        Args:
            directories: `self.folders`, resolved to the paths that the catalog stores.

        Raises:
            UsageError: If a date or `camera` is invalid, or the date range is empty.
        """
        after, before = parse_date(self.after), parse_date(self.before)
        if after and before and after >= before:
            raise UsageError(
                f"--after must be earlier than --before, got {self.after} and {self.before}."
            )
        camera = None
        if self.camera and str(self.camera).strip():
            camera = validate_query_text(self.camera)
        return FileFilter(directories=directories, after=after, before=before, camera=camera)


FILTER_NAMES = tuple(field.name for field in fields(SearchFilter))
"""The keyword arguments of `Library.search` and `Library.recent` that are filters."""


def parse_date(value: DateLike) -> datetime | None:
    """Return the start of the year, month or day in `value`, or its ISO 8601 time.

    The result is naive, like EXIF capture times, so any UTC offset is discarded.

    Raises:
        UsageError: If `value` is not a date, or does not start with the year.
    """
    if value is None:
        return None
    text = unicodedata.normalize("NFKC", str(value)).strip()
    with suppress(ValueError):
        match = re.fullmatch(r"(\d{4})(?:[-/.](\d\d?)(?:[-/.](\d\d?))?)?", text)
        if match:
            year, month, day = map(int, match.groups(default="1"))
            return datetime(year, month, day)
        return datetime.fromisoformat(text).replace(tzinfo=None)
    is_year_last = re.fullmatch(r"\d\d?[-/.]\d\d?[-/.]\d+", text)
    problem = "is ambiguous" if is_year_last else "is not a date"
    raise UsageError(f"{text[:40]!r} {problem}. Put the year first: 2024, 2024-06 or 2024-06-30.")
