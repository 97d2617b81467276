"""A bounded, ordered thread map, and a watchdog that ends a child process with its parent."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

CPU_COUNT = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)
"""The number of CPUs that this process may run on."""

_POLL_INTERVAL_SECONDS = 0.2


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int, max_pending: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each of `items`, in order, computed on `thread_count` threads.

    At most `max_pending` items are submitted and not yet yielded, which bounds memory. Closing the
    generator cancels the items that have not started, and waits for those that have.
    """
    executor = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            while pending and (len(pending) >= max_pending or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def exit_with_parent(parent_pid: int, *, exit_signal: int | None = None) -> None:
    """End this process once its parent has exited, even if the parent was killed.

    The parent is watched by its process ID, not by a blocking read of stdin. Windows serializes
    synchronous I/O on a pipe, and some native libraries inspect stdin while they load, so a pending
    read deadlocks their import (https://github.com/numpy/numpy/issues/24290).

    Args:
        parent_pid: `os.getpid()` of the process that started this one. The child cannot look it
            up: the parent may have exited already, and on Windows a virtual environment's launcher
            runs between the two.
        exit_signal: A signal to send to this process, so that its handler can clean up. By default
            the process exits immediately with status 1.
    """

    def watch_parent() -> None:
        _wait_for_parent_exit(parent_pid)
        if exit_signal is None:
            os._exit(1)
        os.kill(os.getpid(), exit_signal)

    threading.Thread(target=watch_parent, name="parent watcher", daemon=True).start()


def _wait_for_parent_exit(parent_pid: int) -> None:
    if sys.platform == "win32":  # Windows does not reparent orphans, so getppid() never changes.
        import psutil

        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent_pid).wait()
    else:
        while os.getppid() == parent_pid:
            time.sleep(_POLL_INTERVAL_SECONDS)
