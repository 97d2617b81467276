"""A library that the release wrote opens with all of its contents."""

import shutil
from itertools import pairwise

import pytest

from nearshot import Library
from tests.released import observations
from tests.released.workspace import get_column_names, get_table_names, load_snapshot

RELEASED_SEARCHES = load_snapshot("searches")
# fmt: off
RELEASED_ROW_COUNTS = {
    "alembic_version": 1, "directories": 8, "encoders": 3, "examined": 22, "example_sets": 1,
    "examples": 96, "exclusions": 1, "files": 24, "folders": 1, "learnt": 1, "links": 4, "marks": 3,
    "models": 4, "pair_marks": 2, "photos": 119, "roles": 3, "segments": 2, "text_vectors": 96,
    "vectors": 142, "verdicts": 3,
}
# fmt: on
STORED_VECTOR_TOLERANCE = 0.001  # for a query that runs no encoder
ENCODER_TOLERANCE = 0.02  # int8 and bf16 kernels round differently on each kind of CPU


def assert_released_searches(workspace, library, model_name):
    for query_name, scores in observations.run_searches(workspace, library).items():
        expected = RELEASED_SEARCHES[model_name][query_name]
        tolerance = ENCODER_TOLERANCE if query_name.startswith("text") else STORED_VECTOR_TOLERANCE
        assert scores == pytest.approx(expected, abs=tolerance), query_name
        # Two hits may change places only if their released scores are within the tolerance.
        released_ranks = {path: rank for rank, path in enumerate(expected)}
        for higher, lower in pairwise(scores):
            if released_ranks[higher] > released_ranks[lower]:
                assert abs(expected[higher] - expected[lower]) <= 2 * tolerance, query_name


def get_roles(library):
    return {model.name: sorted(model.roles) for model in library.list_models() if model.roles}


def read_files(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime) for path in directory.glob("*")}


def read_tables(workspace, columns_by_table):
    rows_by_table = {}
    with workspace.connect() as connection:
        for table_name, column_names in columns_by_table.items():
            # An unknown name in double quotes would be read as a string, without an error.
            columns = ", ".join(f"[{name}]" for name in column_names)
            rows = connection.execute(f"SELECT {columns} FROM [{table_name}]")
            rows_by_table[table_name] = sorted(rows, key=repr)
    return rows_by_table


def test_migration_keeps_every_table_column_and_row(workspace):
    with workspace.connect() as connection:
        table_names = get_table_names(connection)
        columns_by_table = {name: get_column_names(connection, name) for name in table_names}
    columns_by_table["files"].remove("pending")  # A migration may queue a file for another read.
    released_rows = read_tables(workspace, columns_by_table)
    assert released_rows["alembic_version"] == [("0001",)]

    workspace.open_library().close()

    migrated_rows = read_tables(workspace, columns_by_table)
    assert {name: len(rows) for name, rows in migrated_rows.items()} == RELEASED_ROW_COUNTS
    for table_name in RELEASED_ROW_COUNTS.keys() - {"alembic_version"}:
        assert migrated_rows[table_name] == released_rows[table_name], table_name
    with workspace.connect() as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute("PRAGMA foreign_key_check").fetchall() == []


def test_status_check_finds_no_problem(workspace):
    [status] = workspace.run_json_command("status", "--check")
    assert status["problems"] == []
    assert (status["photos"], status["files"]) == (22, 23)
    [root] = status["folders"]
    assert (root["path"], root["exclude"]) == (str(workspace.root / "photos"), ["private"])


def test_refresh_embeds_nothing(workspace, library):
    report = library.index()
    assert (report.added, report.missing, report.embedded) == (0, 0, 0)
    [skipped_file] = library.status().skipped
    assert str(skipped_file.path) == str(workspace.album / "broken.jpg")
    assert library.status(check=True).problems == []
    assert_released_searches(workspace, library, "head-1")


def test_marks_are_kept(library):
    marks = {
        (mark.text, mark.path.name.replace(" copy", ""), mark.right) for mark in library.marks()
    }
    assert marks == {
        ("our harbor", "harbor.jpg", True),
        ("our harbor", "forest.jpg", False),
        ("café", "café.jpg", True),
    }
    pair_marks = {}
    for mark in library.pair_marks():
        names = sorted(path.name.replace(" copy", "") for path in (mark.a, mark.b))
        pair_marks[tuple(names)] = mark.same
    assert pair_marks == {("0.png", "12.png"): True, ("harbor.jpg", "market.jpg"): False}


def test_example_set_is_kept(workspace, library):
    [example_set] = library.examples()
    assert str(example_set.name) == str(workspace.root / "training")
    assert (example_set.source, example_set.examples, example_set.in_use) == ("folders", 96, True)


def test_models_and_roles_are_kept(library):
    assert {model.name: model.trained for model in library.list_models()} == {
        "google/siglip2-base-patch16-224": False,
        "tiny-siglip": False,
        "encoder-1": True,
        "head-1": True,
    }
    assert get_roles(library) == {"head-1": ["photo", "text"], "tiny-siglip": ["duplicates"]}


def test_promoted_head_gives_released_scores(workspace, library):
    assert_released_searches(workspace, library, "head-1")


def test_deleted_cache_is_rebuilt(workspace):
    shutil.rmtree(workspace.library_path / "cache")
    with workspace.open_library() as library:
        assert_released_searches(workspace, library, "head-1")


def test_rollback_returns_to_base_model(workspace, library):
    library.rollback()
    assert get_roles(library) == {"tiny-siglip": ["duplicates", "photo", "text"]}
    assert_released_searches(workspace, library, "tiny-siglip")


def test_scratch_encoder_gives_released_scores(workspace, library):
    library.rollback()
    library.use_model("encoder-1")
    assert get_roles(library) == {"encoder-1": ["photo"], "tiny-siglip": ["duplicates", "text"]}
    assert_released_searches(workspace, library, "encoder-1")

    # Trailing bytes change the file's hash, so the encoder must embed the query.
    query = (workspace.album / "harbor.jpg").read_bytes() + b"\0"
    scores = observations.get_search_results(workspace, library, like=[query])
    expected = RELEASED_SEARCHES["encoder-1"]["photo: harbor"]
    assert scores == pytest.approx(expected, abs=ENCODER_TOLERANCE)


def test_exported_head_gives_released_scores_in_new_library(workspace):
    with Library(workspace.root / "new-library", device="cpu") as library:
        model_directory = workspace.root / "exported-head"
        library.index(workspace.root / "photos", model=model_directory, exclude=["private"])
        assert get_roles(library)["head-1"] == ["photo", "text"]
        scores = observations.get_search_results(workspace, library, text="red")
    # Both the photos and the text are embedded on this CPU.
    expected = RELEASED_SEARCHES["head-1"]["text: red"]
    assert scores == pytest.approx(expected, abs=3 * ENCODER_TOLERANCE)


def test_duplicates_are_found_again(library):
    kinds_by_names = {}
    for group in library.duplicates():
        names = sorted(member.path.name for member in (group.keep, *group.others))
        kinds_by_names[tuple(names)] = sorted(member.kind for member in group.others)
    assert kinds_by_names == {
        ("harbor copy.jpg", "harbor.jpg"): ["identical"],
        ("forest-crop.jpg", "forest-small.jpg", "forest.jpg"): ["copy", "edit"],
        ("0.png", "12.png"): ["edit"],  # from a pair mark
    }


def test_released_removal_is_restored(workspace, library):
    """The release had no `restore_files`, so this is the one test that cannot run on it."""
    source_directory = workspace.root / "removed/photos/downloads"
    target_directory = workspace.root / "photos/downloads"
    expected_files = read_files(source_directory)
    assert expected_files.keys() == {"market (1).jpg", "market-small.jpg"}

    [run] = library.list_removals()
    report = library.restore_files()

    assert (report.run_id, len(report.failed)) == (run.run_id, 0)
    assert set(report.restored) == {target_directory / name for name in expected_files}
    assert read_files(target_directory) == expected_files
    assert read_files(source_directory) == {}
    status = library.status(check=True)
    assert (status.photos, status.files, status.problems) == (23, 25, [])
    hits = library.search("red", folders=[target_directory], refresh=False)
    assert sorted(hit.path.name for hit in hits) == sorted(expected_files)
