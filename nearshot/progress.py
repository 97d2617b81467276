"""Progress callbacks and the logger, through which long operations report to any interface."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], object]
"""Advances a progress stage by the number of items that were just completed."""

Progress = Callable[[str, int | None, str], AbstractContextManager[Advance]]
"""Opens a progress stage, given its title, its item count (None if unknown) and the item unit."""

logger = logging.getLogger("nearshot")
"""Messages for the user. The CLI prints INFO and above to stderr."""


@contextmanager
def ignore_progress(title: str, total: int | None, unit: str) -> Iterator[Advance]:
    """A `Progress` that reports nothing."""
    yield lambda item_count: None
