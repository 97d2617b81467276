"""The stored names of the removal log, the settings backup and the training reports."""

import json

from nearshot.store import recovery, removal_log, reports, roots
from nearshot.store.removal_log import MarkTransfer, RemovalLogEntry


def test_removal_log_entry_round_trips_with_stable_keys(library, tmp_path):
    path, destination, keeper_path = (str(tmp_path / name) for name in ("a", "b", "c"))
    entry = RemovalLogEntry(
        timestamp="2020-01-02T03:04:05",
        path=path,
        destination=destination,
        kind="copy",
        keeper_path=keeper_path,
        run_id="run",
        size=0,
        destination_directory=str(tmp_path),
        marks=(MarkTransfer(value=False, is_added_to_keeper=True, is_deleted=False, text="dog"),),
        is_restored=True,
        is_missing=True,
    )
    removal_log.append_entry(library.store, entry)

    assert removal_log.read_entries(library.store) == [entry]
    expected_mark = {"value": False, "added_to_keeper": True, "deleted": False}
    assert json.loads(removal_log.get_log_path(library.store).read_bytes()) == {
        "time": "2020-01-02T03:04:05",
        "path": path,
        "to": destination,
        "kind": "copy",
        "kept": keeper_path,
        "run_id": "run",
        "size": 0,
        "directory": str(tmp_path),
        "marks": [expected_mark | {"text": "dog", "other_digest": None}],
        "restored": True,
        "missing": True,
    }


def test_settings_backup_uses_sql_names(library):
    roots.add_exclusions(library.store, "/photos", ["*.gif"])
    backup = json.loads((library.path / recovery.BACKUP_FILENAME).read_bytes())
    assert backup["exclusions"] == [{"folder": "/photos", "pattern": "*.gif"}]
    assert list(backup["roles"][0]) == ["id", "text", "photo", "duplicates"]


def test_redaction_removes_formatted_thumbnails_and_paths(tmp_path):
    retained_rule = reports.format_thumbnail_rule(1, b"jpeg")
    assert retained_rule == ".p1 { background-image: url(data:image/jpeg;base64,anBlZw==); }"
    forgotten_rule = reports.format_thumbnail_rule(12, b"private")
    report_path = tmp_path / reports.REPORT_FILENAME
    report_path.write_text(f"{retained_rule}{forgotten_rule}<td>/trip/a (3)</td><td>/trip2</td>")
    assert reports.read_photo_ids(report_path) == {1, 12}

    reports.redact_report(report_path, retained_photo_ids={1}, directory="/trip")
    assert report_path.read_text() == f"{retained_rule}<td>(forgotten) (3)</td><td>/trip2</td>"
