"""Background jobs: long library operations that run in child processes and report over a pipe.

A separate process keeps searches responsive, and releases the job's memory when it exits.
"""

import itertools
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal

from nearshot.concurrency import exit_with_parent
from nearshot.errors import NearshotError, NotFound
from nearshot.library.api import Library
from nearshot.progress import Advance, logger

# The values of both types are part of the HTTP API.
JobKind = Literal["index", "duplicates", "trash", "train", "switch"]
JobState = Literal["running", "done", "failed", "stopped"]

JobFunction = Callable[[Library], object]
"""The work of a job. The function and its return value must be picklable."""

SHUTDOWN_TIMEOUT_SECONDS = 10  # Between SIGTERM and SIGKILL when the server shuts down.


@dataclass
class JobStage:
    """One open progress stage. `total_count` is None if the number of items is unknown."""

    title: str
    total_count: int | None
    unit: str
    completed_count: int = 0


@dataclass
class BackgroundJob:
    """The status of a job, which its monitor thread updates in place."""

    id: int
    kind: JobKind
    state: JobState = "running"
    current_stage: JobStage | None = None
    notices: list[str] = field(default_factory=list)
    """The messages that the job has logged."""
    error_message: str | None = None


@dataclass(frozen=True)
class JobResult:
    """The return value of a successful job's function."""

    job_id: int
    value: Any


# The events that a job's process sends to the server.


@dataclass(frozen=True)
class _StageOpened:
    stage: JobStage


@dataclass(frozen=True)
class _StageAdvanced:
    stage_index: int  # Stages nest, and 0 is the outermost.
    item_count: int


@dataclass(frozen=True)
class _StageClosed:
    pass


@dataclass(frozen=True)
class _NoticeLogged:
    message: str


@dataclass(frozen=True)
class _JobFinished:
    state: JobState
    return_value: object = None
    error_message: str | None = None


_JobEvent = _StageOpened | _StageAdvanced | _StageClosed | _NoticeLogged | _JobFinished


class JobManager:
    """Runs at most one job of each kind, and keeps each kind's latest job and latest result."""

    def __init__(self, library_directory: Path, device: str) -> None:
        self._library_directory = library_directory
        self._device = device
        self._latest_jobs: dict[JobKind, BackgroundJob] = {}
        self._processes: dict[JobKind, BaseProcess] = {}
        self._results: dict[JobKind, JobResult] = {}
        self._job_ids = itertools.count(1)
        self._start_lock = threading.Lock()

    def start_job(self, kind: JobKind, function: JobFunction) -> BackgroundJob:
        """Call `function` with the library in a new process, and return without waiting.

        Raises:
            NearshotError: A job of this `kind` is still running.
        """
        with self._start_lock:
            previous_job = self._latest_jobs.get(kind)
            if previous_job is not None and previous_job.state == "running":
                raise NearshotError(f"The {kind} job is already running. Wait for it, or stop it.")
            # A forked child would inherit the locks that other threads hold.
            spawn_context = multiprocessing.get_context("spawn")
            receiver, sender = spawn_context.Pipe(duplex=False)
            process = spawn_context.Process(
                target=_run_job,
                args=(function, self._library_directory, self._device, sender, os.getpid()),
            )
            with sender:  # Closing the parent's end lets `receiver` see EOF when the child exits.
                process.start()
            job = BackgroundJob(next(self._job_ids), kind)
            self._latest_jobs[kind] = job
            self._processes[kind] = process
        monitor = threading.Thread(
            target=self._monitor_job, args=(job, process, receiver), daemon=True
        )
        monitor.start()
        return job

    def list_jobs(self) -> list[BackgroundJob]:
        """Return the latest job of each kind that has been started."""
        return list(self._latest_jobs.values())

    def get_result(self, kind: JobKind) -> JobResult:
        """Return the result of the latest successful job of this `kind`.

        Raises:
            NotFound: No such job has succeeded since the server started.
        """
        if kind not in self._results:
            raise NotFound(f"No {kind} job has finished since the server started. Start one.")
        return self._results[kind]

    def stop_job(self, kind: JobKind) -> None:
        """Raise KeyboardInterrupt in the job of this `kind`. Its committed work is preserved."""
        if kind in self._processes:
            self._processes[kind].terminate()

    def close(self) -> None:
        """Stop all jobs, and kill any that has not exited after `SHUTDOWN_TIMEOUT_SECONDS`."""
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            wait([process.sentinel], SHUTDOWN_TIMEOUT_SECONDS)
            process.kill()

    def _monitor_job(self, job: BackgroundJob, process: BaseProcess, receiver: Connection) -> None:
        """Update `job` until its process exits.

        `job.state` is always assigned last, because clients read the result once it changes.
        """
        final_event = _apply_progress_events(job, receiver)
        if final_event is not None:
            if final_event.state == "done":
                self._results[job.kind] = JobResult(job.id, final_event.return_value)
            job.error_message = final_event.error_message
            job.state = final_event.state
            process.join()
            return

        process.join()
        if process.exitcode == -signal.SIGTERM:  # Stopped before it installed its signal handler.
            job.state = "stopped"
        else:
            job.error_message = (
                f"The {job.kind} job ended unexpectedly with exit code {process.exitcode}. "
                "Check the terminal that runs `nearshot serve` for the cause."
            )
            job.state = "failed"


def _apply_progress_events(job: BackgroundJob, receiver: Connection) -> _JobFinished | None:
    """Apply events to `job` and return the final one, or None if the pipe closes before it."""
    open_stages: list[JobStage] = []
    with receiver, suppress(EOFError, OSError):
        while True:
            event: _JobEvent = receiver.recv()
            match event:
                case _StageOpened():
                    open_stages.append(event.stage)
                case _StageAdvanced():
                    open_stages[event.stage_index].completed_count += event.item_count
                case _StageClosed():
                    open_stages.pop()
                case _NoticeLogged():
                    job.notices.append(event.message)
                case _JobFinished():
                    return event
            job.current_stage = open_stages[-1] if open_stages else None
    return None


class _JobReporter(logging.Handler):
    """Sends a job's progress and log messages to the server, from any thread of its process."""

    def __init__(self, sender: Connection) -> None:
        super().__init__(logging.INFO)
        self._sender = sender
        self._send_lock = threading.RLock()
        self._open_stage_count = 0

    def send_event(self, event: _JobEvent) -> None:
        with self._send_lock, suppress(BrokenPipeError):  # The server has exited.
            self._sender.send(event)

    def emit(self, record: logging.LogRecord) -> None:
        self.send_event(_NoticeLogged(record.getMessage()))

    @contextmanager
    def open_stage(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        """Implement the `Progress` protocol."""
        stage_index = self._open_stage_count
        self.send_event(_StageOpened(JobStage(title, total, unit)))
        self._open_stage_count += 1
        try:
            yield lambda item_count: self.send_event(_StageAdvanced(stage_index, item_count))
        finally:
            self._open_stage_count -= 1
            self.send_event(_StageClosed())


def _run_job(
    function: JobFunction, library_directory: Path, device: str, sender: Connection, server_pid: int
) -> None:
    """Run `function` on the library and report its outcome. This is the child's entry point."""
    reporter = _JobReporter(sender)
    logger.addHandler(reporter)
    logger.setLevel(logging.INFO)
    exit_with_parent(server_pid, exit_signal=signal.SIGTERM)
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Raises KeyboardInterrupt.
        with Library(library_directory, device=device, progress=reporter.open_stage) as library:
            return_value = function(library)
        reporter.send_event(_JobFinished("done", return_value=return_value))
    except (NearshotError, OSError) as error:
        reporter.send_event(_JobFinished("failed", error_message=str(error)))
    except KeyboardInterrupt:
        reporter.send_event(_JobFinished("stopped"))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
