"""After any sequence of file system operations, a refreshed library equals a new one."""

import hashlib
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.support.images import save_image
from tests.support.library_state import get_file_digests, get_search_scores

DRIVE_NAMES = st.sampled_from("AB")
DIRECTORY_PATHS = st.builds(Path, DRIVE_NAMES, st.sampled_from(["", "x", "x/y", "x2"]))
FILE_PATHS = st.builds(Path, DIRECTORY_PATHS, st.sampled_from(["1.bmp", "2.bmp"]))
IMAGE_SEEDS = st.integers(0, 7)
PATH_INDICES = st.integers(0, 99)


class TwoDriveStateMachine(RuleBasedStateMachine):
    """Modifies two drives. A drive is unmounted by moving it out of `mount_directory`."""

    def __init__(self, create_library, temporary_directory):
        super().__init__()
        self.create_library = create_library
        self.base_directory = Path(tempfile.mkdtemp(dir=temporary_directory))
        self.mount_directory = self.base_directory / "drives"
        self.library = create_library(self.base_directory / "library")
        self.embedded_count = 0
        self.indexed_digests = set()
        for image_seed, drive_name in enumerate("AB"):
            save_image(self.mount_directory / drive_name / "x/1.bmp", image_seed)
        self.index_all_drives()

    def select_existing_path(self, path_index, pattern="*/**/*.bmp"):
        paths = sorted(self.mount_directory.glob(pattern))
        return paths[path_index % len(paths)] if paths else None

    def is_unmounted(self, drive_name):
        return (self.base_directory / drive_name).exists()

    def prepare_destination(self, relative_path):
        """Create the parent and return the absolute path, or None if its drive is unmounted."""
        if self.is_unmounted(relative_path.parts[0]):
            return None
        path = self.mount_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    @rule(relative_path=FILE_PATHS, image_seed=IMAGE_SEEDS)
    def add_file(self, relative_path, image_seed):
        path = self.prepare_destination(relative_path)
        if path:
            save_image(path, image_seed)

    @rule(path_index=PATH_INDICES, image_seed=IMAGE_SEEDS)
    def edit_file(self, path_index, image_seed):
        path = self.select_existing_path(path_index)
        if path:
            save_image(path, image_seed)

    @rule(
        path_index=PATH_INDICES,
        relative_path=FILE_PATHS,
        transfer_file=st.sampled_from([shutil.copy2, shutil.move]),
    )
    def copy_or_move_file(self, path_index, relative_path, transfer_file):
        source = self.select_existing_path(path_index)
        if source is None:
            return
        destination = self.prepare_destination(relative_path)
        if destination not in (None, source):
            transfer_file(source, destination)

    @rule(path_index=PATH_INDICES, relative_path=DIRECTORY_PATHS)
    def move_directory(self, path_index, relative_path):
        source = self.select_existing_path(path_index, "*/x*")
        destination = self.mount_directory / relative_path
        if source is None or destination.exists() or source in destination.parents:
            return
        if self.prepare_destination(relative_path):
            source.rename(destination)

    @rule(path_index=PATH_INDICES)
    def delete_file(self, path_index):
        path = self.select_existing_path(path_index)
        if path:
            path.unlink()

    @rule(drive_name=DRIVE_NAMES)
    def toggle_mount(self, drive_name):
        mounted_path = self.mount_directory / drive_name
        unmounted_path = self.base_directory / drive_name
        if self.is_unmounted(drive_name):
            unmounted_path.rename(mounted_path)
        else:
            mounted_path.rename(unmounted_path)

    @rule(relative_path=DIRECTORY_PATHS)
    def index_one_directory(self, relative_path):
        directory = self.mount_directory / relative_path
        if directory.exists():
            self.embedded_count += self.library.index(directory).embedded
            self.indexed_digests.update(get_file_digests(self.library).values())

    @rule()
    def index_all_drives(self):
        self.embedded_count += self.library.index(*self.mount_directory.iterdir()).embedded
        self.embedded_count += self.library.index().embedded
        expected_digests = {
            str(path): hashlib.sha256(path.read_bytes()).digest()
            for path in self.mount_directory.rglob("*.bmp")
        }
        self.indexed_digests.update(expected_digests.values())
        assert get_file_digests(self.library) == expected_digests
        assert self.embedded_count == len(self.indexed_digests)  # No content is embedded twice.

    def teardown(self):
        for drive_name in "AB":
            if self.is_unmounted(drive_name):
                self.toggle_mount(drive_name)
            # An empty root directory would count as offline.
            save_image(self.mount_directory / drive_name / "last.bmp", 8)
        self.index_all_drives()
        with self.library, self.create_library(self.base_directory / "new") as new_library:
            new_library.index(*self.mount_directory.iterdir())
            assert get_file_digests(self.library) == get_file_digests(new_library)
            assert get_file_digests(self.library, offline=True) == {}
            expected_scores = pytest.approx(get_search_scores(new_library), abs=0.01)
            assert get_search_scores(self.library) == expected_scores
            assert self.library.status(check=True).problems == []


@pytest.mark.usefixtures("in_process_decoding")
def test_refreshed_library_equals_new_library(create_library, tmp_path):
    create_machine = seed(3)(lambda: TwoDriveStateMachine(create_library, tmp_path))
    run_settings = settings(max_examples=15, stateful_step_count=40, deadline=None, database=None)
    run_state_machine_as_test(create_machine, settings=run_settings)
