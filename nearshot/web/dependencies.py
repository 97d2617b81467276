"""The state that all routes of one server share, and the FastAPI dependencies that provide it."""

import hashlib
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, HTTPException, Request

from nearshot.duplicates.removal.results import Plan
from nearshot.library.api import Library
from nearshot.progress import logger
from nearshot.web.jobs import JobManager

MAX_BODY_BYTES = 1_000_000
MAX_UPLOAD_BYTES = 100_000_000  # Large enough for a RAW file.
MAX_CONCURRENT_DECODES = 2  # Decoding one original file can take hundreds of megabytes.


class NoticeFilter(logging.Filter):
    """Redirects the messages that a request logs from the server's terminal to its response.

    One filter stays attached while the server runs. `Logger.filters` is iterated without a lock,
    so adding and removing a filter per request could make a concurrent request skip its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self._notices_by_thread: dict[int, list[str]] = {}

    @contextmanager
    def attach_to_logger(self) -> Iterator[None]:
        """Filter the `nearshot` logger for the duration of the block."""
        logger.addFilter(self)
        try:
            yield
        finally:
            logger.removeFilter(self)

    @contextmanager
    def capture_notices(self) -> Iterator[list[str]]:
        """Yield a list that receives the messages that this thread logs within the block."""
        thread_id = threading.get_ident()
        notices = self._notices_by_thread[thread_id] = []
        try:
            yield notices
        finally:
            del self._notices_by_thread[thread_id]

    def filter(self, record: logging.LogRecord) -> bool:
        """Return whether to log `record`. If its thread is capturing, collect it instead."""
        notices = self._notices_by_thread.get(threading.get_ident())
        if notices is None:
            return True
        notices.append(record.getMessage())
        return False


@dataclass(frozen=True)
class ServerContext:
    """The library, settings and mutable state of one server."""

    library: Library
    job_manager: JobManager
    read_only: bool
    suggested_directory: Path | None
    """A directory that the page offers to index. It is set here because clients send no paths."""
    pending_plans: dict[str, Plan] = field(default_factory=dict)
    """The removal plan that awaits confirmation, by its plan id. It has at most one entry."""
    notice_filter: NoticeFilter = field(default_factory=NoticeFilter)
    decode_limiter: CapacityLimiter = field(
        default_factory=lambda: CapacityLimiter(MAX_CONCURRENT_DECODES)
    )

    def get_root_directories_by_id(self) -> dict[str, str]:
        """Return the library's root directories, keyed by a hash that clients use as their id."""
        directories_by_id = {}
        for directory in self.library.folders():
            directory_id = hashlib.sha256(os.fsencode(directory)).hexdigest()[:12]
            directories_by_id[directory_id] = directory
        return directories_by_id


async def _get_context(request: Request) -> ServerContext:
    # FastAPI would run a synchronous dependency on its thread pool.
    context: ServerContext = request.app.state.context
    return context


ContextDependency = Annotated[ServerContext, Depends(_get_context)]


async def require_write_access(context: ContextDependency) -> None:
    """Reject the request with HTTP 403 if the server is read-only."""
    if context.read_only:
        raise HTTPException(403, "This server is read-only. Restart it without --read-only.")
