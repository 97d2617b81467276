"""`index --watch`: file system events, inotify limits and unreadable directories."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import watchfiles

from nearshot.indexer.watcher import iter_changed_directories
from tests.support.images import save_image
from tests.support.library_state import get_file_digests, get_nonzero_counts

WATCH_WITH_LIMITS_SCRIPT = """
import logging, pathlib, sys
from nearshot.indexer.watcher import iter_changed_directories
from nearshot.store.database import Store
logging.basicConfig(stream=sys.stdout)
library_directory, photo_directory, *limits = sys.argv[1:]
store = Store(pathlib.Path(library_directory))
for limit in limits:
    name, value = limit.split("=")
    pathlib.Path("/proc/sys/user", name).write_text(value)
    assert next(iter_changed_directories(store, [photo_directory])) == [photo_directory]
"""


def test_watch_reports_additions_moves_and_deletions(library, tmp_path):
    root = save_image(tmp_path / "photos/a.jpg", 0).parent
    library.index(root)
    save_image(root / "added before the watch.jpg", 1)
    non_utf8_name = os.fsdecode(b"\xff.jpg") if sys.platform == "linux" else "c.jpg"
    with closing(library.watch()) as reports:
        assert next(reports).added == 1
        for apply_change, count_name in [
            (lambda: save_image(root / "new/nested/b.jpg", 2), "added"),
            (lambda: (root / "new").rename(root / "old"), "moved"),
            (lambda: save_image(root / non_utf8_name, 3), "added"),
            (lambda: shutil.rmtree(root / "old"), "missing"),
        ]:
            threading.Timer(0.1, apply_change).start()
            assert get_nonzero_counts(next(reports))[count_name] == 1
    assert len(get_file_digests(library)) == 3


def test_inotify_limits_are_reported(library, tmp_path):
    root = tmp_path / "photos"
    for index in range(5):
        (root / str(index)).mkdir(parents=True)
    # A user namespace has its own limits, so no other process is affected.
    unshare = ["unshare", "--map-root-user"]
    probe_command = [*unshare, "sh", "-c", "echo 2 > /proc/sys/user/max_inotify_watches"]
    if not shutil.which("unshare") or subprocess.run(probe_command).returncode:
        pytest.skip("needs user namespaces")
    limits = ["max_inotify_watches=2", "max_inotify_instances=0"]
    command = [*unshare, sys.executable, "-c", WATCH_WITH_LIMITS_SCRIPT, library.path, root]
    output = subprocess.check_output([*command, *limits], text=True, timeout=120)
    assert output.count("raise fs.inotify.max_user_watches") == 2, output


def test_unreadable_directory_falls_back_to_per_directory_watches(
    library, tmp_path, monkeypatch, caplog
):
    root = save_image(tmp_path / "photos/trip/a.jpg", 0).parents[1]
    library.index(root)
    original_watch = watchfiles.watch

    # File modes do not restrict the root user, so the error is simulated.
    def deny_recursive_watch(*paths, recursive, **options):
        if recursive:
            raise PermissionError("Permission denied")
        return original_watch(*paths, recursive=False, **options)

    monkeypatch.setattr(watchfiles, "watch", deny_recursive_watch)
    with closing(iter_changed_directories(library.store, [str(root)])) as changes:
        assert next(changes) == [str(root)]
        (root / "trip/new").mkdir()
        assert next(changes) == [str(root / "trip")]
        library.index()
        assert next(changes) == [str(root)]  # The watch restarts, to include the new directory.
        (root / "trip/new/b.jpg").touch()
        assert next(changes) == [str(root / "trip/new")]
    assert caplog.records == []
