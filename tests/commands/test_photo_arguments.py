"""Parsing of options that take several photo paths, from shell globs or as directories."""

import json

import pytest

from tests.support.images import save_image

PHOTO_PATHS = ["pets/0.jpg", "pets/1.jpg", "pets/nested/2.jpg", "beach/3.jpg"]


@pytest.fixture(autouse=True)
def _index_photos(library, tmp_path, monkeypatch):
    for seed, path in enumerate(PHOTO_PATHS):
        save_image(tmp_path / "photos" / path, seed)
    library.index(tmp_path / "photos")
    monkeypatch.chdir(tmp_path / "photos")


@pytest.mark.parametrize(
    "arguments",
    [
        ["Rex", "--right", *PHOTO_PATHS[:3], "--wrong", PHOTO_PATHS[3]],
        ["--wrong", PHOTO_PATHS[3], f"--right={PHOTO_PATHS[0]}", *PHOTO_PATHS[1:3], "Rex"],
        ["Rex", "--right", "pets", "--wrong", "beach"],
        ["Rex", "--right", *PHOTO_PATHS[:2], "pets/nested", "--wrong", "beach/"],
        ["Rex", "--right", PHOTO_PATHS[0], "pets", "--wrong", "beach"],
        ["--right", PHOTO_PATHS[0], "pets", PHOTO_PATHS[1], "Rex", "--wrong", "beach"],
    ],
)
def test_mark_options_take_all_following_paths(run_cli, library, arguments):
    assert "Marked 4 photos" in run_cli("mark", *arguments).stderr
    marks = {(mark.text, mark.path.stem, mark.right) for mark in library.marks()}
    assert marks == {
        ("rex", "0", True),
        ("rex", "1", True),
        ("rex", "2", True),
        ("rex", "3", False),
    }
    assert "Removed 3 marks" in run_cli("unmark", "Rex", "pets").stderr


@pytest.mark.parametrize(
    ("arguments", "text"),
    [(PHOTO_PATHS[:3], None), (["pets"], None), ([*PHOTO_PATHS[:3], "beach"], "beach")],
)
def test_like_option_takes_all_following_paths(run_cli, library, arguments, text):
    result = json.loads(run_cli("search", "--json", "--like", *arguments).stdout)
    expected_scores = [hit.score for hit in library.search(text, like=PHOTO_PATHS[:3])]
    assert result["query"] == text
    assert [hit["score"] for hit in result["hits"]] == pytest.approx(expected_scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", PHOTO_PATHS[0]], "is a photo"),
        (["mark", "Rex", PHOTO_PATHS[0], "--right", PHOTO_PATHS[1]], "is a photo"),
        (["search", "dog", "--in", "pets/", "beach/"], "is a directory, not"),
        (["search", "--like", PHOTO_PATHS[0], "typo.jpg"], "typo.jpg"),
    ],
)
def test_path_in_query_text_is_rejected(run_cli, library, arguments, message):
    result = run_cli(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert library.marks() == []
