"""Head training through `Library`: learning, retention of earlier sets, gating and promotion."""

import csv
import json
import os
import shutil
import sys
from itertools import combinations

import numpy as np
import pytest

from nearshot import Library, NearshotError, UsageError
from nearshot.arrays import l2_normalize
from nearshot.datasets.labels import read_pairs
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.data.builder import prepare_training_data
from nearshot.trainer.heads.calibration import fit_text_gate
from tests.support.color_classes import CLASS_NAMES, write_class_directories
from tests.support.images import save_image
from tests.support.scenes import make_scene


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classes")
    write_class_directories(directory / "train", photos_per_class=24)
    write_class_directories(directory / "test", photos_per_class=10, first_seed=1000)
    return directory


@pytest.fixture(scope="module")
def train_directory(data_directory):
    return data_directory / "train"


@pytest.fixture(scope="module")
def holdout_directory(data_directory):
    return data_directory / "test"


@pytest.fixture(scope="module")
def indexed_library_path(data_directory, create_library, tmp_path_factory):
    with create_library(tmp_path_factory.mktemp("indexed") / "library") as library:
        library.index(data_directory)
    return library.path


@pytest.fixture
def library(indexed_library_path, tmp_path):
    """A private copy of the untrained library, with both directories indexed."""
    library_path = shutil.copytree(indexed_library_path, tmp_path / "library")
    with Library(library_path, device="cpu") as library:
        yield library


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def evaluate_text_map(library, class_directory):
    return library.evaluate(folders=class_directory)["text_to_image"]["map"]


def list_model_names(library):
    return [model.name for model in library.list_models()]


def test_class_head_is_promoted_calibrated_exported_and_rolled_back(
    library, run_cli, train_directory, holdout_directory, create_library, tmp_path
):
    map_before = evaluate_text_map(library, holdout_directory)
    mined_path = tmp_path / "mined.csv"
    result = run_cli("train", "--folders", train_directory, "--mined", mined_path, "--json")
    verdict = json.loads(result.stdout)
    assert verdict["promoted"], verdict["reason"]
    assert map_before < 0.6
    assert evaluate_text_map(library, holdout_directory) > 0.9
    report_path = library.registry.get_text_model().directory / "report.html"
    assert "Mined negatives" in report_path.read_text("utf-8")
    mined_labels = {
        (pair.is_same, pair.path_a.parent == pair.path_b.parent) for pair in read_pairs(mined_path)
    }
    assert mined_labels == {(True, True), (False, False)}

    # The match threshold and the pair threshold are both calibrated.
    hits = library.search("red", folders=holdout_directory, limit=None)
    assert np.mean([hit.path.parent.name == "red" for hit in hits]) > 0.8
    errors_by_label = {True: [], False: []}
    for path_a, path_b in combinations(sorted(holdout_directory.glob("*/*"))[::2], 2):
        is_same_class = path_a.parent == path_b.parent
        errors_by_label[is_same_class].append(library.compare(path_a, path_b).same != is_same_class)
    assert max(map(np.mean, errors_by_label.values())) < 0.3

    library.export_model(verdict["model"], tmp_path / "export")
    with create_library(tmp_path / "other") as other_library:
        other_library.index(holdout_directory, model=tmp_path / "export")
        other_hits = other_library.search("red", limit=None)
    assert [hit.path for hit in other_hits] == [hit.path for hit in hits]
    expected_scores = [hit.score for hit in hits]
    assert [hit.score for hit in other_hits] == pytest.approx(expected_scores, abs=1e-4)

    library.rollback()
    assert evaluate_text_map(library, holdout_directory) == map_before
    library.remove_model(verdict["model"])
    assert verdict["model"] not in list_model_names(library)


def test_second_set_preserves_gain_on_first_set(library, train_directory, tmp_path):
    first_set, second_set = tmp_path / "first", tmp_path / "second"
    for set_directory, class_names in ((first_set, CLASS_NAMES[:2]), (second_set, CLASS_NAMES[2:])):
        for class_name in class_names:
            shutil.copytree(train_directory / class_name, set_directory / class_name)
    untrained_map = evaluate_text_map(library, first_set)

    assert library.train(folders=first_set).promoted
    assert library.train(folders=second_set).promoted
    assert [example_set.in_use for example_set in library.examples()] == [True, True]
    final_map = evaluate_text_map(library, first_set)
    assert final_map > 0.95
    assert final_map > untrained_map + 0.2

    library.remove_examples(str(first_set))
    assert len(library.examples()) == 1


def test_head_on_shuffled_labels_is_kept_but_not_promoted(library, train_directory, tmp_path):
    paths = sorted(train_directory.glob("*/*"))
    captions = np.random.default_rng(0).permutation([path.parent.name for path in paths])
    rows = zip(paths, captions, strict=True)
    verdict = library.train(captions=write_csv(tmp_path / "labels.csv", ("image", "caption"), rows))
    assert not verdict.promoted
    assert library.registry.get_text_model().head is None
    assert verdict.model in list_model_names(library)


@pytest.mark.parametrize("loss", ["pair", "triplet", "infonce", "ntxent"])
def test_pair_head_takes_only_photo_role(
    library, train_directory, holdout_directory, tmp_path, loss
):
    path_pairs = np.random.default_rng(0).choice(sorted(train_directory.glob("*/*")), (400, 2))
    rows = [
        (path_a, path_b, int(path_a.parent == path_b.parent))
        for path_a, path_b in path_pairs
        if path_a != path_b
    ]
    pairs_path = write_csv(tmp_path / "pairs.csv", ("a", "b", "same"), rows)
    verdict = library.train(
        pairs=pairs_path, loss=loss, validate=holdout_directory, epochs=20, lr=5e-3
    )
    assert verdict.after["image_to_image"]["map"] > verdict.before["image_to_image"]["map"] + 0.1
    assert library.registry.get_photo_model().name == verdict.model
    assert library.registry.get_text_model().head is None


def test_few_marks_change_query_immediately_but_are_not_promoted(
    library, train_directory, holdout_directory
):
    def count_red_hits():
        hits = library.search("red", folders=holdout_directory, limit=10)
        return sum(hit.path.parent.name == "red" for hit in hits)

    red_count_before = count_red_hits()
    wrong_paths = []
    for class_name in CLASS_NAMES[1:]:
        wrong_paths += sorted((train_directory / class_name).iterdir())[:3]
    library.mark("red", sorted((train_directory / "red").iterdir())[:6], wrong_paths)
    assert count_red_hits() > red_count_before

    verdict = library.train()
    assert not verdict.promoted
    assert "At least 5 more" in verdict.reason


def test_same_seed_gives_same_head(library, train_directory, holdout_directory):
    # The registry identifies a head by its content, so equal heads have the same name.
    options = {"folders": train_directory, "validate": holdout_directory, "epochs": 2}
    model_names = [library.train(**options, seed=seed).model for seed in (1, 1, 2)]
    assert model_names[0] == model_names[1] != model_names[2]


def test_copies_and_burst_frames_share_fold(library, tmp_path):
    labeled_directory = tmp_path / "labeled"
    for seed in range(6):
        class_directory = labeled_directory / str(seed % 2)
        class_directory.mkdir(parents=True, exist_ok=True)
        image = make_scene(seed)
        image.save(class_directory / f"{seed}.png")
        image.save(class_directory / f"{seed}.jpg")
    for frame in range(2):
        exif = {"taken": f"2024:06:30 12:00:0{frame}", "camera": "X100"}
        save_image(labeled_directory / f"0/burst.{frame}.jpg", 9, quality=90 - frame, **exif)

    data = prepare_training_data(library.context, TrainingOptions(folders=labeled_directory))
    photo_rows = data.dataset.labeled_sets[0].unique_photo_rows
    group_ids = data.split.duplicate_group_ids[photo_rows]
    _, group_sizes = np.unique(group_ids, return_counts=True)
    assert group_sizes.tolist() == [2] * 7
    assert len(set(zip(group_ids, data.split.folds[photo_rows], strict=True))) == 7


def test_missing_data_and_single_class_are_rejected(library, train_directory, tmp_path):
    with pytest.raises(UsageError, match="no training data"):
        library.train()
    shutil.copytree(train_directory / "red", tmp_path / "single/red")
    with pytest.raises(NearshotError, match="at least two"):
        library.train(folders=tmp_path / "single")


def test_text_tower_without_texts_is_rejected(library, train_directory):
    library.mark_pair(*sorted((train_directory / "red").iterdir())[:2], same=True)
    with pytest.raises(UsageError, match="--towers text needs texts"):
        library.train(towers="text")


def test_reason_counts_missing_examples_for_two_photos(library, train_directory, tmp_path):
    red_path = min((train_directory / "red").iterdir())
    green_path = min((train_directory / "green").iterdir())
    for path in (red_path, green_path):
        class_directory = tmp_path / "small" / path.parent.name
        class_directory.mkdir(parents=True)
        shutil.copy(path, class_directory)
    assert "At least 18 more" in library.train(folders=tmp_path / "small").reason
    library.mark("red", [red_path], [green_path])
    assert "At least 18 more" in library.train().reason


def test_text_only_head_does_not_replace_photo_model(
    library, train_directory, tiny_image_model, tmp_path
):
    library.use_model(tiny_image_model)
    paths = sorted(train_directory.glob("*/*"))
    for class_name in CLASS_NAMES:
        right_paths = [path for path in paths if path.parent.name == class_name]
        wrong_paths = [path for path in paths[::3] if path not in right_paths]
        library.mark(class_name, right_paths, wrong_paths)
    deleted_path = save_image(tmp_path / "deleted.jpg", 1)
    library.mark("red", [], [deleted_path])
    deleted_path.unlink()

    verdict = library.train(negatives="random", epochs=100, lr=0.02)
    assert verdict.promoted, verdict.reason
    assert library.registry.get_text_model().name == verdict.model
    assert library.registry.get_photo_model().name == "tiny-dinov2"


def test_text_in_marks_and_classes_has_one_prototype_and_match_threshold(
    library, train_directory, tmp_path
):
    library.mark("red", [min((train_directory / "red").iterdir())])
    mined_path = tmp_path / "mined.csv"
    assert library.train(folders=train_directory, towers="text", mined=mined_path).promoted

    gate = library.registry.get_text_model().head.text_gate
    mark_prototype_count, class_prototype_count = np.bincount(gate.subject_indices)[:2]
    assert (mark_prototype_count, class_prototype_count) == (0, len(CLASS_NAMES))
    assert library.search("red", limit=None)
    assert {pair.is_same for pair in read_pairs(mined_path)} == {True, False}


def test_text_gate_accepts_rephrasing_and_rejects_broader_or_unrelated_text():
    whole_milk, skim_milk, dog, sky, rephrasing = np.eye(5, dtype=np.float32)
    gate = fit_text_gate(
        ["classes"],
        [np.stack([whole_milk, skim_milk])],
        center=np.zeros(5, np.float32),
        excluded_vectors=dog[None],
    )
    accepted_queries = [whole_milk, whole_milk + rephrasing]
    rejected_queries = [whole_milk + skim_milk, dog + whole_milk / 2, sky]
    assert gate(l2_normalize(accepted_queries + rejected_queries)).tolist() == [0, 0, -1, -1, -1]


def test_mined_pairs_use_label_paths_and_round_trip(library, train_directory, tmp_path):
    directory_name = os.fsdecode(b"z;=1+1\xff") if sys.platform == "linux" else "z;=1+1"
    copied_directory = shutil.copytree(train_directory, tmp_path / directory_name)
    mined_path = tmp_path / "mined.csv"
    library.train(folders=copied_directory, mined=mined_path, epochs=1)

    assert "=" not in mined_path.read_text(encoding="utf-8")
    pairs = read_pairs(mined_path)
    paths = [pair.path_a for pair in pairs] + [pair.path_b for pair in pairs]
    assert {path.parent.parent for path in paths} == {copied_directory}


def test_forget_removes_photos_from_report_and_example_sets(
    library, data_directory, train_directory
):
    report_path = library.train(folders=train_directory).report
    thumbnail_count = report_path.read_bytes().count(b"base64")
    library.forget(train_directory / "red")
    assert 0 < report_path.read_bytes().count(b"base64") < thumbnail_count
    library.forget(data_directory)
    assert b"base64" not in report_path.read_bytes()
    assert library.examples() == []
