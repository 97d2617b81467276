"""Recovery of a used library whose catalog was deleted or emptied."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from nearshot import Library, NearshotError
from nearshot.store import recovery, reports
from tests.released.workspace import extract_workspace
from tests.support.library_state import get_file_digests


def destroy_catalog(library_path, loss_type):
    catalog_path = library_path / "catalog.sqlite"
    catalog_path.unlink()
    if loss_type == "zero bytes":
        catalog_path.touch()
    elif loss_type == "no tables":
        with closing(sqlite3.connect(catalog_path)) as connection:
            connection.execute("PRAGMA journal_mode = wal")


def read_permanent_files(library_path):
    paths = [library_path / "removed.jsonl", *(library_path / "models").rglob("*")]
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.parametrize("loss_type", ["deleted", "zero bytes", "no tables"])
def test_lost_catalog_is_reported_and_rebuilt(tmp_path, loss_type):
    workspace = extract_workspace(tmp_path)
    with workspace.open_library() as library:
        expected_models = library.list_models()
        expected_digests = get_file_digests(library)
        expected_exclusions = [root.exclude for root in library.status().folders]
    permanent_files = read_permanent_files(workspace.library_path)
    destroy_catalog(workspace.library_path, loss_type)

    result = workspace.run_command("status")
    assert (result.exit_code, "missing or empty" in result.stderr) == (0, True)
    result = workspace.run_command("status", "--check")
    assert (result.exit_code, "missing or empty" in result.stdout) == (1, True)
    assert list(workspace.library_path.glob("cache/index/*")) == []

    with workspace.open_library() as library:
        assert library.list_models() == expected_models
        assert [root.exclude for root in library.status().folders] == expected_exclusions
        library.index()
        assert get_file_digests(library) == expected_digests
        hits = library.search("a dog", limit=100)
        for hit in hits[:3]:
            assert library.search(like=hit.path)[0].score > 0.999
        for report_path in reports.list_reports(library.store.models_directory):
            assert reports.read_photo_ids(report_path).isdisjoint(hit.id for hit in hits)
    assert workspace.run_command("status", "--check").exit_code == 0
    assert read_permanent_files(workspace.library_path) == permanent_files


@pytest.mark.parametrize("backup_content", [None, b'{"format": 1, "mod'])
def test_trained_models_are_found_without_a_valid_backup(tmp_path, backup_content):
    workspace = extract_workspace(tmp_path)
    with workspace.open_library() as library:
        names = [summary.name for summary in library.list_models() if summary.trained]
        trained_models = [library.registry.get_or_register(name) for name in names]
    assert {model.head is None for model in trained_models} == {True, False}
    backup_path = workspace.library_path / recovery.BACKUP_FILENAME
    backup_path.unlink()
    if backup_content:
        backup_path.write_bytes(backup_content)
    destroy_catalog(workspace.library_path, "deleted")
    with workspace.open_library() as library:
        for expected in trained_models:
            model = library.registry.get_or_register(expected.name)
            assert (model.directory, model.checkpoint) == (expected.directory, expected.checkpoint)


def test_wal_of_deleted_catalog_is_not_applied(library, tmp_path):
    library.index(tmp_path)
    shutil.copytree(library.path, tmp_path / "copy", ignore=shutil.ignore_patterns("*.sqlite"))
    assert (tmp_path / "copy/catalog.sqlite-wal").stat().st_size > 0
    with Library(tmp_path / "copy") as rebuilt_library:
        assert rebuilt_library.store.check_integrity()
        assert rebuilt_library.folders() == library.folders()


def test_directory_with_unrelated_models_and_cache_is_refused(tmp_path):
    for name in ("models/resnet", "cache/index"):
        (tmp_path / name).mkdir(parents=True)
    with pytest.raises(NearshotError, match="contains unrelated files"):
        Library(tmp_path)
    assert (tmp_path / "cache/index").is_dir()


def test_new_library_reports_no_loss(tmp_path, caplog):
    (tmp_path / "catalog.sqlite").touch()
    with Library(tmp_path) as library:
        assert library.status(check=True).problems == []
    assert caplog.records == []
