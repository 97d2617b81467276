"""`forget` erases all data of a directory, and excluded files are never read."""

import hashlib
import json
import shutil

import pytest

from nearshot import UsageError
from nearshot.indexer import forget
from nearshot.media import files
from nearshot.store import erasure, photos, removal_log, reports, thumbnails
from nearshot.store.database import Store
from tests.released.workspace import extract_workspace
from tests.support.images import save_image
from tests.support.library_state import get_file_digests, get_nonzero_counts

pytestmark = pytest.mark.usefixtures("in_process_decoding")


@pytest.fixture
def root(tmp_path):
    """A directory with two public photos, and two below `private`."""
    relative_paths = ["a.jpg", "b.jpg", "private/secret1.jpg", "private/x/secret2.jpg"]
    for seed, relative_path in enumerate(relative_paths):
        save_image(tmp_path / "photos" / relative_path, seed)
    return tmp_path / "photos"


def raise_interrupt(*arguments, **options):
    raise KeyboardInterrupt


def count_thumbnails(library):
    return len(list(library.path.glob("cache/thumbnails/*/*")))


def find_files_containing(library, *byte_strings):
    """Return the names of the library's files that contain any of `byte_strings`."""
    paths = [path for path in library.path.rglob("*") if path.is_file()]
    return [
        path.name for path in paths if any(value in path.read_bytes() for value in byte_strings)
    ]


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).digest()


def log_removal(library, path, keeper_path):
    entry = {
        "time": "2025-01-01T00:00:00+00:00",
        "path": str(path),
        "to": "trash",
        "kind": "identical",
        "kept": str(keeper_path),
    }
    with removal_log.get_log_path(library.store).open("a") as file:
        print(json.dumps(entry), file=file)


def run_interrupted_index(library, directory, monkeypatch):
    """Interrupt indexing after the thumbnails are written, and before their photos are stored."""

    def interrupt_first_insert(store, new_photos, **options):
        if new_photos:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(photos, "add_photos", interrupt_first_insert)
        with pytest.raises(KeyboardInterrupt):
            library.index(directory)


@pytest.mark.parametrize("relative_path", ["photos", "."])
def test_forget_erases_data_of_interrupted_index(
    library, root, tmp_path, monkeypatch, relative_path
):
    run_interrupted_index(library, root, monkeypatch)
    assert count_thumbnails(library) > 0
    library.forget(tmp_path / relative_path)
    assert count_thumbnails(library) == 0
    assert find_files_containing(library, b"secret", bytes(root)) == []


def test_exclusion_deletes_thumbnails_of_interrupted_index(library, root, monkeypatch):
    run_interrupted_index(library, root, monkeypatch)
    assert count_thumbnails(library) == 4
    library.index(root, exclude="private")
    assert count_thumbnails(library) == 2


@pytest.mark.parametrize(
    ("patch_target", "function_name", "next_command"),
    [
        (erasure, "forget_directory", "index"),
        (erasure, "delete_orphan_thumbnails", "forget"),
        (removal_log, "redact_directory", "index"),
        (forget, "update_indexes", "forget"),
        (Store, "vacuum", "index"),
    ],
)
def test_next_command_completes_interrupted_forget(
    library, root, monkeypatch, patch_target, function_name, next_command
):
    library.index(root)
    log_removal(library, root / "private/secret3.jpg", root / "a.jpg")
    log_removal(library, root / "a copy.jpg", root / "private/secret1.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(patch_target, function_name, raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            library.forget(root / "private")

    if next_command == "index":
        library.index()
    else:
        library.forget(root / "private")

    secret_digest = compute_sha256(root / "private/secret1.jpg")
    assert find_files_containing(library, b"secret", secret_digest) == []
    assert count_thumbnails(library) == 2
    [entry] = removal_log.read_entries(library.store)
    assert entry.path == str(root / "a copy.jpg")
    assert library.status(check=True).problems == []


def test_forget_erases_directory_that_is_only_in_the_removal_log(library, tmp_path):
    log_removal(library, tmp_path / "secret/a.jpg", tmp_path / "secret/b.jpg")
    assert library.forget(tmp_path / "secret") == 0
    assert find_files_containing(library, b"secret") == []


def test_unknown_directory_is_rejected_without_a_vacuum(library, root, tmp_path, monkeypatch):
    library.index(root)
    library.forget(root / "private")
    monkeypatch.setattr(Store, "vacuum", lambda store: pytest.fail("The catalog was vacuumed."))
    for directory in (tmp_path / "unknown", root / "misspelled"):
        with pytest.raises(UsageError, match="nothing from"):
            library.forget(directory)


def test_forget_erases_example_set_from_catalog_and_reports(tmp_path):
    workspace = extract_workspace(tmp_path)
    with workspace.open_library() as library:
        [example_set] = library.examples()
        directory_name = example_set.name.rpartition("/")[2].encode()
        # The reports still contain the path at which the released library was built.
        for report_path in reports.list_reports(library.store.models_directory):
            html = report_path.read_bytes().replace(b"/tmp/nearshot-fixture", bytes(workspace.root))
            report_path.write_bytes(html)
        assert "report.html" in find_files_containing(library, b"/" + directory_name)
        library.forget(example_set.name)
        assert find_files_containing(library, example_set.name.encode()) == []


@pytest.mark.parametrize("is_indexed", [False, True])
def test_index_with_model_switch_reads_no_excluded_file(
    library, root, tiny_clip, monkeypatch, is_indexed
):
    if is_indexed:
        library.index(root)
    save_image(root / "new.jpg", 9)
    hashed_paths = []
    original_compute_digest = files.compute_digest

    def record_and_compute_digest(path):
        hashed_paths.append(path)
        return original_compute_digest(path)

    monkeypatch.setattr(files, "compute_digest", record_and_compute_digest)

    report = library.index(root, model=tiny_clip, exclude="private")

    assert sorted(hashed_paths) == [str(root / name) for name in ("a.jpg", "b.jpg", "new.jpg")]
    counts = get_nonzero_counts(report)
    if is_indexed:
        assert counts == {"added": 1, "unchanged": 2, "missing": 2, "embedded": 3}
    else:
        assert counts == {"added": 3, "embedded": 3}
    assert report.excluded == report.missing
    assert library.registry.get_text_model().name == tiny_clip.name


@pytest.mark.parametrize("layout", ["plain", "link", "root directory", "offline"])
def test_exclusion_deletes_thumbnails_and_forget_erases_the_rest(
    library, run_cli, root, tmp_path, layout
):
    private_directory = root / "private"
    shutil.copy(root / "a.jpg", private_directory / "secret-copy.jpg")
    deleted_path = save_image(private_directory / "secret-deleted.jpg", 8)
    if layout == "link":
        private_directory.rename(tmp_path / "target")
        private_directory.symlink_to(tmp_path / "target")
    indexed_directory = private_directory if layout == "root directory" else root
    library.index(indexed_directory)
    library.mark("a dog", right=private_directory / "secret1.jpg")
    deleted_path.unlink()
    library.index(indexed_directory)
    public_digest = compute_sha256(root / "a.jpg")
    if layout == "offline":
        root.rename(tmp_path / "unmounted")

    output = run_cli("index", root, "--exclude", "private").stdout

    # If this run is the first to find a.jpg, its copy counts as moved and not as excluded.
    excluded_count = 2 if layout == "root directory" else 3
    assert f"Excluded {excluded_count} indexed files" in output
    assert "nearshot forget" in output
    assert library.status().files == 2
    public_photo_id = photos.get_ids_by_digest(library.store, [public_digest])[public_digest]
    assert library.thumbnail(public_photo_id)
    assert thumbnails.load_thumbnail(library.store, public_digest)
    assert count_thumbnails(library) == 2
    assert "Excluded" not in run_cli("index").stdout

    assert library.forget(private_directory) == 3
    assert library.marks() == []
    assert find_files_containing(library, b"secret") == []


def test_next_run_completes_interrupted_exclusion(library, root, monkeypatch):
    library.index(root)
    with monkeypatch.context() as patch:
        patch.setattr(erasure, "delete_excluded_files", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            library.index(exclude="secret*.jpg")
    assert library.index().excluded == 2
    assert count_thumbnails(library) == 2
    assert get_nonzero_counts(library.index(clear_excludes=True)) == {"added": 2, "unchanged": 2}
    assert len(get_file_digests(library)) == 4
