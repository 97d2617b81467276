"""The `duplicates` and `compare` commands."""

import json
import shutil

import numpy as np
import pytest

from tests.support.scenes import make_scene, resize_image, save_photo


def test_duplicates_lists_groups_and_moves_only_after_confirmation(run_cli, root, tmp_path):
    original = save_photo(root / "a.jpg", make_scene(1))
    small = save_photo(root / "b.jpg", resize_image(make_scene(1), 0.6))
    small_size = small.stat().st_size
    [group] = map(json.loads, run_cli("duplicates", "--in", root, "--json").stdout.splitlines())
    assert group == {
        "keep": str(original),
        "others": [{"path": str(small), "kind": "copy", "of": str(original), "size": small_size}],
        "reason": "more detail",
        "freeable": small_size,
    }
    listing = run_cli("duplicates")
    rows = [line.split()[:2] for line in listing.stdout.splitlines()[:2]]
    assert rows == [["keep", str(original)], ["copy", str(small)]]
    assert "--trash would free" in listing.stderr

    output_directory = tmp_path / "out"
    without_terminal = run_cli("duplicates", "--move-to", output_directory, input="y\n")
    assert (without_terminal.exit_code, small.exists()) == (2, True)
    assert f"{root}\n" in without_terminal.stderr
    assert "--yes" in without_terminal.stderr
    assert run_cli("duplicates", "--trash", "--move-to", output_directory).exit_code == 2

    assert run_cli("duplicates", "--move-to", output_directory, "--yes").exit_code == 0
    assert (small.exists(), (output_directory / "photos/b.jpg").exists()) == (False, True)
    assert "No duplicates" in run_cli("duplicates").stderr


def test_duplicates_on_empty_library_suggests_indexing(run_cli):
    result = run_cli("duplicates")
    assert result.exit_code == 1
    assert "nearshot index" in result.stderr


def test_compare_accepts_unindexed_files(run_cli, library, root):
    original = save_photo(root / "a.jpg", make_scene(1))
    unrelated = save_photo(root / "other.jpg", make_scene(2))
    paths_by_kind = {
        "identical": shutil.copy(original, root / "identical.jpg"),
        "copy": save_photo(root / "small.jpg", resize_image(make_scene(1), 0.6)),
        "edit": save_photo(root / "rotated.jpg", make_scene(1).rotate(180)),
        None: unrelated,
    }
    distances = {}
    for kind, path in paths_by_kind.items():
        comparison = json.loads(run_cli("compare", original, path, "--json").stdout)
        assert (comparison["kind"], comparison["same"]) == (kind, None)
        distances[kind] = comparison["distance"]
    assert distances["identical"] == 0
    assert library.status().files == 0
    assert run_cli("compare", original, root / "missing.jpg").exit_code == 1

    for path in set(root.iterdir()) - {original, unrelated}:
        path.unlink()
    library.index(root)
    library.export(root / "vectors.npz")
    vector_a, vector_b = np.load(root / "vectors.npz")["vectors"]
    assert distances[None] == pytest.approx(np.linalg.norm(vector_a - vector_b), abs=1e-5)
