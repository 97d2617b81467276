"""Indexing under decoder failures, kills, full disks, damaged caches and concurrent runs."""

import errno
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from sqlalchemy import event

from nearshot import Library, NearshotError
from nearshot.indexer import ingest
from nearshot.indexer.changes import MAX_INTERRUPTED_DECODES
from nearshot.media import decode_pool
from nearshot.store import thumbnails
from tests.support.images import save_image
from tests.support.library_state import (
    get_file_digests,
    get_hit_names,
    get_nonzero_counts,
    get_search_scores,
)
from tests.support.waiting import wait_until

requires_posix = pytest.mark.skipif(os.name != "posix", reason="sends signals")

FILE_COUNT = 400
DISTINCT_PHOTO_COUNT = 380

FAULT_INJECTION_MODULE = """
import os, time
from nearshot.media import reader

read_image = reader.read_image

def read_image_with_faults(source, *arguments, **options):
    filename = source.name if isinstance(source, os.PathLike) else ""
    if "crash" in filename:
        os.abort()
    if "killed" in filename:
        os.kill(os.getpid(), 9)
    if "hang" in filename:
        time.sleep(600)
    if "growing" in filename:
        source.write_bytes(source.read_bytes() + b"more")
    return read_image(source, *arguments, **options)

reader.read_image = read_image_with_faults
"""

# Frequent commits and index updates let a kill interrupt every phase of a run.
CLI_SCRIPT = """
import sys
from nearshot.cli import main
from nearshot.indexer import index_updates, ingest
ingest.COMMIT_INTERVAL_SECONDS = 0.01
index_updates.PHOTOS_PER_INDEX_UPDATE = 50
main(sys.argv[1:])
"""


def get_library_state(library):
    return get_file_digests(library), get_search_scores(library)


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    """A directory whose files are spread over the subdirectories 0 to 6."""
    directory = tmp_path_factory.mktemp("photos")
    for index in range(FILE_COUNT):
        save_image(directory / f"{index % 7}/{index}.jpg", index % DISTINCT_PHOTO_COUNT)
    return directory


@pytest.fixture(scope="module")
def expected_state(create_library, photo_directory, tmp_path_factory):
    """The `get_library_state` after an uninterrupted run on `photo_directory`."""
    with create_library(tmp_path_factory.mktemp("uninterrupted") / "library") as library:
        library.index(photo_directory)
        digests, scores = get_library_state(library)
        return digests, pytest.approx(scores, abs=0.01)


@pytest.fixture
def faulty_decoders(tmp_path, monkeypatch):
    """Make decoder processes crash, hang or modify their file, depending on the filename."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(FAULT_INJECTION_MODULE)
    original_path = os.environ.get("PYTHONPATH", "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    return SimpleNamespace(disable=lambda: monkeypatch.setenv("PYTHONPATH", original_path))


def start_cli(library, *arguments):
    command = [sys.executable, "-c", CLI_SCRIPT, "--library", library.path, *arguments]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_processes_exit(processes):
    wait_until(lambda: not any(map(is_running, processes)), timeout_seconds=60)


def wait_for_photos_or_exit(library, photo_count, process):
    wait_until(lambda: library.status().photos >= photo_count or process.poll() == 0)


def test_decoder_crash_or_timeout_skips_only_its_file(
    library, tmp_path, monkeypatch, faulty_decoders
):
    monkeypatch.setattr(decode_pool, "DECODE_TIMEOUT_SECONDS", 6)
    filenames = ["a.jpg", "crash.jpg", "b.jpg", "hang.jpg", "c.jpg", "growing.jpg", "d.jpg"]
    paths = [save_image(tmp_path / "photos" / name, seed) for seed, name in enumerate(filenames)]

    report = library.index(tmp_path / "photos")

    assert [skipped.reason for skipped in report.skipped] == [
        "its decoder crashed",
        "still being written",
        "its decoder timed out",
    ]
    for path in paths[::2]:
        [hit] = library.search(like=path.read_bytes(), limit=1)
        assert (hit.path, hit.score) == (path, pytest.approx(1, abs=0.001))

    faulty_decoders.disable()
    report = library.index()
    assert report.embedded == 2
    assert [skipped.reason for skipped in report.skipped] == ["its decoder crashed"]


@requires_posix
def test_file_is_retried_after_its_decoder_was_killed(library, tmp_path, faulty_decoders):
    path = save_image(tmp_path / "photos/killed.jpg", 1)
    [skipped] = library.index(path.parent).skipped
    assert skipped.reason == "its decoder was killed, possibly for lack of memory"
    faulty_decoders.disable()
    report = library.index()
    assert (report.embedded, report.skipped) == (1, [])


def test_timeout_retries_are_limited_and_never_delay_a_search(library, tmp_path, monkeypatch):
    save_image(tmp_path / "photos/valid.jpg", 0)
    library.index(tmp_path / "photos")
    slow_path = save_image(tmp_path / "photos/slow.jpg", 1)
    attempted_paths = []

    def raise_timeout(decoder_pool, path, transforms, create_thumbnail):
        attempted_paths.append(path)
        raise decode_pool.DecoderInterruptedError("its decoder timed out")

    with monkeypatch.context() as patch:
        patch.setattr(decode_pool.DecoderPool, "decode", raise_timeout)
        library.index()
        assert len(library.search("a dog", folders=slow_path.parent)) == 1
        assert attempted_paths == [str(slow_path)]
        for _ in range(MAX_INTERRUPTED_DECODES + 1):
            [skipped] = library.index().skipped
            assert skipped.reason == "its decoder timed out"
        assert attempted_paths == [str(slow_path)] * MAX_INTERRUPTED_DECODES
    save_image(slow_path, 2)
    assert library.index().embedded == 1


@requires_posix
@pytest.mark.usefixtures("faulty_decoders")
def test_hung_decoder_exits_with_its_parent(library, tmp_path):
    save_image(tmp_path / "photos/hang.jpg", 1)
    with start_cli(library, "index", tmp_path / "photos") as process:
        children = wait_until(process.children)
        time.sleep(0.5)
        process.kill()
    assert_processes_exit(children)


@requires_posix
def test_kills_at_random_times_lose_no_committed_photo(library, photo_directory, expected_state):
    rng = random.Random(0)
    stored_count = 0
    for _ in range(5):
        with start_cli(library, "index", photo_directory) as process:
            target_count = stored_count + rng.randrange(1, 60)
            wait_for_photos_or_exit(library, target_count, process)
            assert library.search("a dog")
            time.sleep(rng.uniform(0, 0.02))
            children = [] if process.poll() == 0 else process.children()
            process.kill()
        assert_processes_exit(children)
        with Library(library.path) as reopened_library:
            status = reopened_library.status(check=True)
        assert status.photos >= min(target_count, DISTINCT_PHOTO_COUNT)
        assert status.problems == []
        stored_count = status.photos
    assert library.index(photo_directory).embedded <= DISTINCT_PHOTO_COUNT - stored_count
    assert get_library_state(library) == expected_state


@requires_posix
def test_sigint_during_refresh_returns_hits_from_indexed_photos(library, photo_directory):
    arguments = ["search", "a dog", "--in", photo_directory, "--paths", "-n", "1"]
    with start_cli(library, *arguments) as process:
        wait_until(lambda: library.status().photos)
        children = process.children()
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert process.returncode == 0
    assert os.path.isfile(stdout.strip())
    assert "indexed so far" in stderr
    assert_processes_exit(children)


def test_concurrent_runs_are_serialized(library, photo_directory, expected_state):
    with library.store.acquire_lock("testing the lock"):
        processes = [start_cli(library, "index", photo_directory) for _ in range(2)]
        for process in processes:
            assert "testing the lock" in process.stderr.readline()
    outputs = sorted(process.communicate()[0] for process in processes)
    assert "Embedded 0 photos" in outputs[0]
    assert f"Embedded {DISTINCT_PHOTO_COUNT} photos" in outputs[1]
    assert get_library_state(library) == expected_state


def test_searches_and_marks_do_not_wait_for_the_lock(library, tmp_path, caplog):
    path = save_image(tmp_path / "photos/a.jpg", 1)
    library.index(path.parent)
    with library.store.acquire_lock("indexing"):
        library.mark("a dog", right=path)
        assert library.search("a dog", folders=path.parent)[0].mark
    assert "indexed so far" in caplog.text


def test_full_disk_is_reported_and_loses_no_data(
    library, run_cli, photo_directory, expected_state, monkeypatch
):
    monkeypatch.setattr(ingest, "COMMIT_INTERVAL_SECONDS", 0)
    library.index(photo_directory / "0")
    initial_digests = get_file_digests(library)

    def limit_database_size(connection, *_):
        connection.execute("PRAGMA max_page_count = 1")  # SQLite raises it to the current size.

    event.listen(library.store._engine, "checkout", limit_database_size)
    with pytest.raises(NearshotError, match="is full"):
        library.index(photo_directory)
    event.remove(library.store._engine, "checkout", limit_database_size)
    library.close()

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(thumbnails, "save_thumbnail", raise_disk_full)
        result = run_cli("index", photo_directory)
    assert result.exit_code == 1
    assert "Free some space" in result.stderr
    assert initial_digests.items() <= get_file_digests(library).items()
    library.index(photo_directory)
    assert get_library_state(library) == expected_state


@pytest.mark.parametrize(
    "damage_file", [os.remove, lambda path: os.truncate(path, 100)], ids=["deleted", "truncated"]
)
def test_damaged_caches_are_rebuilt_automatically(library, photo_directory, damage_file):
    library.index(photo_directory / "0")
    hits = library.search("a dog")
    thumbnail_size = len(library.thumbnail(hits[0].id))
    library.close()
    for path in list(library.path.glob("cache/**/*")):
        if path.is_file():
            damage_file(path)
    with Library(library.path) as reopened_library:
        assert get_hit_names(reopened_library.search("a dog")) == get_hit_names(hits)
        assert len(reopened_library.thumbnail(hits[0].id)) == pytest.approx(thumbnail_size, rel=0.2)
        assert get_nonzero_counts(reopened_library.index()).keys() == {"unchanged"}
        assert reopened_library.status(check=True).problems == []


def test_cache_from_older_backup_does_not_change_results(library, photo_directory, tmp_path):
    library.index(photo_directory / "0")
    shutil.copytree(library.path / "cache", tmp_path / "backup")
    library.index(photo_directory / "1")
    library.forget(photo_directory / "0")
    expected_scores = get_search_scores(library)
    shutil.rmtree(library.path / "cache")
    shutil.copytree(tmp_path / "backup", library.path / "cache")
    with Library(library.path) as reopened_library:
        assert get_search_scores(reopened_library) == pytest.approx(expected_scores, abs=0.001)


def test_status_check_gives_a_working_remedy_for_missing_vectors(library, photo_directory):
    library.index(photo_directory / "0")
    with closing(sqlite3.connect(library.path / "catalog.sqlite")) as connection, connection:
        connection.execute("DELETE FROM vectors WHERE id = 1")
    problems = library.status(check=True).problems
    assert "1 photo(s) have no embedding" in problems[0]
    assert "models use tiny-siglip" in problems[0]
    library.use_model("tiny-siglip")
    assert library.status(check=True).problems == []
    assert len(get_search_scores(library)) == len(get_file_digests(library))
