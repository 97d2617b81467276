"""A pool of decoder processes, so that a decoder that crashes or hangs fails only one file.

multiprocessing is unsuitable: `fork` deadlocks rawpy, `spawn` runs the caller's script again, and
its pools do not survive the death of a worker.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Self

from nearshot.concurrency import CPU_COUNT
from nearshot.errors import NearshotError, describe_os_error
from nearshot.media.decode_worker import READY_MESSAGE, DecodedPhoto, DecodeRequest
from nearshot.media.formats import UnreadableImageError
from nearshot.media.transforms import ResizeTransform

DECODER_COUNT = min(CPU_COUNT, 16)
"""The number of threads that should share a pool. Each worker may hold a full-size image."""

DECODE_TIMEOUT_SECONDS = 120
"""Per file. The worker exits when it expires."""

_WORKER_IMPORT = "from nearshot.media.decode_worker import serve_requests"
_MAX_ATTEMPTS = 2  # A worker's first death may be unrelated to the current file.

# Exit statuses that mean a crash, as opposed to being killed by another process.
_CRASH_SIGNALS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP")
_CRASH_STATUSES = {-getattr(signal, name) for name in _CRASH_SIGNALS if hasattr(signal, name)}
_WINDOWS_ABORT_STATUS = 3
_FIRST_WINDOWS_EXCEPTION_STATUS = 0xC0000000
_EXIT_TIMEOUT_SECONDS = 5


class DecoderInterruptedError(UnreadableImageError):
    """A worker timed out or was killed. A slow disk or low memory can do that to a valid file."""


class ReadFailure(NamedTuple):
    """The reason that a file yielded no image, and whether to try it again."""

    reason: str
    is_retryable: bool
    """The file's content is not the cause, so the next indexing run tries again."""
    was_interrupted: bool = False
    """The decoder timed out or was killed, so the number of retries is limited."""

    @classmethod
    def from_error(cls, error: UnreadableImageError | OSError) -> Self:
        """Classify an error from hashing or decoding a file."""
        if isinstance(error, DecoderInterruptedError):
            return cls(error.reason, is_retryable=True, was_interrupted=True)
        if isinstance(error, UnreadableImageError):
            return cls(error.reason, is_retryable=False)
        return cls(describe_os_error(error), is_retryable=True)


class DecoderPool:
    """Runs one worker process for each thread that calls `decode`, from its first call."""

    def __init__(self) -> None:
        self._workers_by_thread: dict[int, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def decode(self, path: str, transforms: Mapping[int, ResizeTransform]) -> DecodedPhoto:
        """Run `decode_worker.decode_photo` in this thread's worker process.

        Raises:
            DecoderInterruptedError: The worker timed out once, or died twice without crashing.
            UnreadableImageError: The file yields no image, or crashed a new worker.
            OSError: The file could not be read.
        """
        thread_id = threading.get_ident()
        for _ in range(_MAX_ATTEMPTS):
            worker = self._workers_by_thread.get(thread_id) or self._start_worker(thread_id)
            deadline = time.monotonic() + DECODE_TIMEOUT_SECONDS
            reply = _send_request(worker, DecodeRequest(path, transforms, DECODE_TIMEOUT_SECONDS))
            if isinstance(reply, DecodedPhoto):
                return reply
            if isinstance(reply, Exception):
                raise reply

            has_timed_out = time.monotonic() >= deadline
            has_crashed = _has_crashed(worker)
            _stop_worker(worker)
            del self._workers_by_thread[thread_id]
            if has_timed_out:
                raise DecoderInterruptedError("its decoder timed out")
        if has_crashed:
            raise UnreadableImageError("its decoder crashed")
        raise DecoderInterruptedError("its decoder was killed, possibly for lack of memory")

    def close(self) -> None:
        """Kill all workers. A `decode` call that is running, or made later, raises an error."""
        with self._lock:
            self._is_closed = True
            for worker in list(self._workers_by_thread.values()):
                worker.kill()
        for worker in list(self._workers_by_thread.values()):
            _stop_worker(worker)

    def _start_worker(self, thread_id: int) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise NearshotError("Decoding was stopped.")
            worker = subprocess.Popen(
                [sys.executable, "-P", "-c", f"{_WORKER_IMPORT}; serve_requests({os.getpid()})"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops the workers.
            )
            self._workers_by_thread[thread_id] = worker
        if _receive_reply(worker) != READY_MESSAGE:
            raise NearshotError(
                f"A decoder did not start. To see why, run: python -c '{_WORKER_IMPORT}'"
            )
        return worker


def _send_request(worker: subprocess.Popen[bytes], request: DecodeRequest) -> object:
    """Return the worker's reply to `request`, or None if the worker has died."""
    assert worker.stdin
    try:
        worker.stdin.write(pickle.dumps(request))
        worker.stdin.flush()
    except (OSError, ValueError):  # The pipe is broken or closed.
        return None
    return _receive_reply(worker)


def _receive_reply(worker: subprocess.Popen[bytes]) -> object:
    """Return the worker's next message, or None if the worker has died."""
    assert worker.stdout
    try:
        return pickle.load(worker.stdout)
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        return None


def _has_crashed(worker: subprocess.Popen[bytes]) -> bool:
    """Wait for a worker that has stopped replying, and classify its exit status."""
    try:
        status = worker.wait(_EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    if sys.platform == "win32":
        return status == _WINDOWS_ABORT_STATUS or status >= _FIRST_WINDOWS_EXCEPTION_STATUS
    return status in _CRASH_STATUSES


def _stop_worker(worker: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), worker:  # Leaving the block closes its pipes and reaps it.
        worker.kill()
