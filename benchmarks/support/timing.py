"""Wall time of function calls, and wall time and peak memory of subprocesses."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import click
import psutil

from benchmarks.support.reporting import ResultRow, ResultTable, log_status

MEMORY_SAMPLE_INTERVAL_SECONDS = 0.01
SAMPLES_PER_PROCESS_LISTING = 25  # Listing child processes costs far more than reading their RSS.
MAX_STDERR_CHARACTERS = 2000


@dataclass(frozen=True)
class CommandRun:
    """The measurements and output of one successful command.

    Attributes:
        seconds: Wall time, including process start-up.
        peak_mb: Peak summed RSS of the process and its descendants, in 10^6 bytes.
        stdout: Everything that the command printed on stdout.
    """

    seconds: float
    peak_mb: float
    stdout: str

    def parse_json_lines(self) -> list[dict[str, Any]]:
        """Parse the output of a command that ran with `--json`: one object per line."""
        return [json.loads(line) for line in self.stdout.splitlines()]

    def to_row(self) -> ResultRow:
        """Return the time and memory as result columns."""
        return {"seconds": self.seconds, "peak_mb": self.peak_mb}


CommandRunner = Callable[[], CommandRun]


def time_call_ms(function: Callable[[], object]) -> float:
    """Call `function` once, and return its wall time in milliseconds."""
    start_time = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start_time)


def run_command(
    *command: object, cwd: Path | None = None, extra_env: Mapping[str, str] | None = None
) -> CommandRun:
    """Run `command` to completion, while a thread samples its memory.

    Args:
        command: The executable and its arguments, each converted with `str`.
        cwd: The working directory.
        extra_env: Variables to add to this process's environment.

    Raises:
        click.ClickException: The exit status is not 0.
    """
    command_line = [str(argument) for argument in command]
    rss_samples = [0]
    finished = threading.Event()
    start_time = time.perf_counter()
    with subprocess.Popen(
        command_line,
        cwd=cwd,
        env={**os.environ, **(extra_env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    ) as process:
        sampler = _sample_rss_bytes(psutil.Process(process.pid), finished)
        threading.Thread(target=rss_samples.extend, args=[sampler], daemon=True).start()
        stdout, stderr = process.communicate()
        seconds = time.perf_counter() - start_time
        finished.set()
    if process.returncode != 0:
        raise click.ClickException(
            f"`{' '.join(command_line)}` exited with status {process.returncode}:\n"
            f"{stderr[-MAX_STDERR_CHARACTERS:]}"
        )
    return CommandRun(seconds, max(rss_samples) / 1e6, stdout)


def _sample_rss_bytes(root_process: psutil.Process, finished: threading.Event) -> Iterator[int]:
    """Yield the summed RSS of a process tree. Shared pages count once per process."""
    while not finished.is_set():
        with suppress(psutil.Error):  # A process exited, so list the tree again.
            processes = [root_process, *root_process.children(recursive=True)]
            for _ in range(SAMPLES_PER_PROCESS_LISTING):
                yield sum(process.memory_info().rss for process in processes)
                finished.wait(MEMORY_SAMPLE_INTERVAL_SECONDS)
        finished.wait(MEMORY_SAMPLE_INTERVAL_SECONDS)


def compare_commands(
    runners: Mapping[str, CommandRunner], round_count: int, *, warm_up: bool = True
) -> ResultTable:
    """Run each of `runners` once per round, so that drift in machine speed affects all equally.

    Args:
        runners: The commands to compare, by row name.
        round_count: The number of measured rounds.
        warm_up: Whether an unmeasured round fills the page cache first.

    Returns:
        A row per command, with its median "seconds" and its maximum "peak_mb".
    """
    if warm_up:
        for runner in runners.values():
            runner()
    runs_by_name: dict[str, list[CommandRun]] = {name: [] for name in runners}
    for _ in range(round_count):
        for name, runner in runners.items():
            runs_by_name[name].append(runner())
    return {
        name: {
            "seconds": statistics.median(run.seconds for run in runs),
            "peak_mb": max(run.peak_mb for run in runs),
        }
        for name, runs in runs_by_name.items()
    }


@cache
def prepare_nearshot_executable() -> Path:
    """Compile nearshot to bytecode, as an installer does, and return this environment's script."""
    compileall.compile_dir(str(files("nearshot")), quiet=1)
    return Path(sys.executable).with_name("nearshot")


def run_nearshot(library_path: Path, *arguments: object) -> CommandRun:
    """Run `nearshot --library library_path arguments...` with `run_command`."""
    return run_command(prepare_nearshot_executable(), "--library", library_path, *arguments)


def index_directories(library_path: Path, *directories: Path) -> Path:
    """Run `nearshot index` and return `library_path`. A repeated call embeds nothing."""
    log_status(f"Indexing {', '.join(map(str, directories))}")
    run_nearshot(library_path, "index", *directories)
    return library_path
