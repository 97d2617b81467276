"""Errors that a user can act on. Each message names the cause and the remedy."""

from collections.abc import Sequence

MAX_LISTED_ITEMS = 5
"""The number of offending items that an error message lists before it counts the rest."""


class NearshotError(Exception):
    """A valid request failed. The CLI exits with status 1."""


class UsageError(NearshotError):
    """The request is invalid, such as an empty query. The CLI exits with status 2."""


class NotFound(NearshotError):
    """The library has no such photo, or none of the photo's files is readable."""


def describe_os_error(error: OSError) -> str:
    """Return the cause of `error` without its path, so that equal causes can be counted."""
    return (error.strerror or "cannot be read").lower()


def summarize_items(items: Sequence[str], total_count: int | None = None) -> str:
    """Join the first `MAX_LISTED_ITEMS` of `items` for a message, and count the rest.

    Args:
        items: Descriptions of the offending items.
        total_count: The number of offending items, if `items` holds only the first few.
    """
    summary = "; ".join(items[:MAX_LISTED_ITEMS])
    omitted_count = (total_count or len(items)) - MAX_LISTED_ITEMS
    if omitted_count > 0:
        summary += f"; and {omitted_count:,} more"
    return summary
