"""Crash safety: SIGKILL `nearshot index` at random times, while another thread searches.

Each trial restarts indexing of flickr8k in a new library until a run finishes. The library must
pass `status --check` after every kill, and must end up equal to that of an uninterrupted run. A
tiny model keeps runs short, so that kills hit every stage, from start-up to the last commit.
"""

import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import click
import psutil

from benchmarks.data.photo_directories import get_flickr_directory
from benchmarks.support import timing
from benchmarks.support.cache import get_or_create
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import print_results
from nearshot import Library, NearshotError
from tests.support import tiny_models
from tests.support.library_state import get_file_digests, get_search_scores

SCORE_TOLERANCE = 0.01  # Rounding depends on the batch size.
SEARCH_INTERVAL_SECONDS = 0.05
WORKER_EXIT_SECONDS = 1  # How long orphaned workers get to notice that their parent is gone.


class SearchThread(threading.Thread):
    """Searches a library in a loop until `stop` is called.

    Attributes:
        search_count: The number of successful searches.
        errors: The `repr` of each exception, except those for a library that is still empty.
    """

    def __init__(self, library_path: Path) -> None:
        super().__init__()
        self.search_count = 0
        self.errors: list[str] = []
        self._library_path = library_path
        self._stop_requested = threading.Event()

    def run(self) -> None:
        """Open the library, and search it at a fixed interval."""
        with Library(self._library_path) as library:
            while not self._stop_requested.wait(SEARCH_INTERVAL_SECONDS):
                try:
                    library.search("a dog")
                    self.search_count += 1
                except Exception as error:
                    is_empty = isinstance(error, NearshotError) and "no photos" in str(error)
                    if not is_empty:
                        self.errors.append(repr(error))

    def stop(self) -> None:
        """End the loop, and wait for the thread."""
        self._stop_requested.set()
        self.join()


@click.command()
@data_option
@work_option
@click.option("--kills", "target_kill_count", default=100, help="Total kills, over all trials.")
@json_option
def command(
    data_directory: Path, work_directory: Path, target_kill_count: int, as_json: bool
) -> None:
    """Kill indexing at random times, and compare the result with an uninterrupted run."""
    photo_directory = get_flickr_directory(data_directory)
    checkpoint_directory = get_or_create(work_directory / "crashes/model", tiny_models.make_siglip)
    reference_path = work_directory / "crashes/uninterrupted"
    library_path = work_directory / "crashes/interrupted"

    _reset_library(reference_path, checkpoint_directory)
    reference_seconds = timing.run_nearshot(reference_path, "index", photo_directory).seconds

    rng = random.Random(0)
    kill_count = passed_check_count = trial_count = equal_trial_count = search_count = 0
    orphaned_workers, search_errors = [], []
    while kill_count < target_kill_count:
        _reset_library(library_path, checkpoint_directory)
        search_thread = SearchThread(library_path)
        search_thread.start()
        while True:
            timeout_seconds = None  # After the last kill, the run must finish to be compared.
            if kill_count < target_kill_count:
                timeout_seconds = rng.uniform(0.05, 0.9) * reference_seconds
            workers = _index_until_killed(library_path, photo_directory, timeout_seconds)
            if workers is None:
                break
            kill_count += 1
            orphaned_workers += workers
            with Library(library_path) as library:
                if not library.status(check=True).problems:
                    passed_check_count += 1
        search_thread.stop()
        search_count += search_thread.search_count
        search_errors += search_thread.errors
        trial_count += 1
        if _are_libraries_equal(library_path, reference_path):
            equal_trial_count += 1

    time.sleep(WORKER_EXIT_SECONDS)
    results = {
        "kills": kill_count,
        "integrity checks passed": passed_check_count,
        "trials": trial_count,
        "trials equal to reference": equal_trial_count,
        "searches": search_count,
        "search errors": search_errors,
        "leaked workers": sum(_is_alive(worker) for worker in orphaned_workers),
    }
    print_results(results, as_json)


def _reset_library(library_path: Path, checkpoint_directory: Path) -> None:
    shutil.rmtree(library_path, ignore_errors=True)
    with Library(library_path) as library:
        library.use_model(checkpoint_directory)


def _index_until_killed(
    library_path: Path, photo_directory: Path, timeout_seconds: float | None
) -> list[psutil.Process] | None:
    """Kill `nearshot index` at the timeout, and return its workers. Return None if it finished."""
    arguments = ["--library", str(library_path), "index", str(photo_directory)]
    command_line = [sys.executable, "-m", "nearshot", *arguments]
    with psutil.Popen(
        command_line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            exit_status = process.wait(timeout_seconds)
        except psutil.TimeoutExpired:
            workers: list[psutil.Process] = process.children()
            process.kill()
            return workers
    if exit_status:
        raise click.ClickException(f"`{' '.join(command_line)}` exited with status {exit_status}.")
    return None


def _are_libraries_equal(library_path: Path, reference_path: Path) -> bool:
    """Return whether both have the same files and digests, and nearly the same search scores."""
    with Library(library_path) as library, Library(reference_path) as reference:
        if get_file_digests(library) != get_file_digests(reference):
            return False
        scores = get_search_scores(library)
        return all(
            abs(scores[path] - expected_score) < SCORE_TOLERANCE
            for path, expected_score in get_search_scores(reference).items()
        )


def _is_alive(process: psutil.Process) -> bool:
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
