"""Switching, rolling back, removing, exporting, preloading and unloading models."""

import json
import shutil
import subprocess
import sys

import pytest

from nearshot import Library, NearshotError, UsageError
from nearshot.encoders.preload import preload_text_encoder
from nearshot.indexer import ingest
from nearshot.indexer.changes import ChangeTracker
from nearshot.store.pending_files import count_photos_without_vector
from tests.support.images import save_image
from tests.support.library_state import get_search_scores

PHOTO_COUNT = 12


@pytest.fixture
def root_directory(library, tmp_path):
    """An indexed directory of the photos `0.jpg`, `1.jpg` and so on."""
    directory = tmp_path / "photos"
    for seed in range(PHOTO_COUNT):
        save_image(directory / f"{seed}.jpg", seed)
    library.index(directory)
    return directory


@pytest.fixture
def query_path(root_directory):
    return root_directory / "3.jpg"


def get_model_names_by_role(library):
    return {role: model.name for model in library.list_models() for role in model.roles}


def test_image_only_model_takes_only_the_photo_role(
    library, root_directory, query_path, tiny_image_model, caplog
):
    caplog.set_level("INFO", "nearshot")
    original_text_hits = library.search("a dog")
    original_photo_hits = library.search(like=query_path)
    library.use_model(tiny_image_model)
    assert f"must embed {PHOTO_COUNT} photo(s)" in caplog.text
    assert get_model_names_by_role(library) == {
        "text": "tiny-siglip",
        "photo": "tiny-dinov2",
        "duplicates": "tiny-siglip",
    }
    assert library.search("a dog") == original_text_hits
    assert library.search(like=query_path)[0].path == query_path
    assert library.search(like=query_path) != original_photo_hits

    new_path = save_image(root_directory / "new.jpg", 99)
    assert library.index().embedded == 1
    assert library.search(like=new_path)[0].path == new_path
    assert len(library.search("a dog")) == PHOTO_COUNT + 1
    library.rollback()
    assert set(get_model_names_by_role(library).values()) == {"tiny-siglip"}


def test_switch_fails_while_a_root_directory_is_offline(
    library, root_directory, query_path, tiny_image_model, tmp_path
):
    unmounted_directory = root_directory.rename(tmp_path / "unmounted")
    with pytest.raises(NearshotError, match="directories are offline") as raised:
        library.use_model(tiny_image_model)
    assert str(root_directory) in str(raised.value)
    assert get_model_names_by_role(library)["photo"] == "tiny-siglip"

    unmounted_directory.rename(root_directory)
    library.use_model(tiny_image_model)
    assert len(library.search(like=query_path)) == PHOTO_COUNT


def test_interrupted_switch_resumes(library, query_path, tiny_image_model, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ingest, "COMMIT_INTERVAL_SECONDS", 0)
        patch.setattr(ChangeTracker, "commit_results", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            library.use_model(tiny_image_model)
    assert get_model_names_by_role(library)["photo"] == "tiny-siglip"
    assert len(library.search(like=query_path)) == PHOTO_COUNT
    encoder_id = library.registry.find_model("tiny-dinov2").encoder_id
    assert 0 < count_photos_without_vector(library.store, encoder_id) < PHOTO_COUNT

    library.use_model("tiny-dinov2")
    assert library.status(check=True).problems == []


def test_switch_takes_effect_in_another_open_library(library, query_path, tiny_image_model):
    with Library(library.path) as other_library:
        other_library.search(like=query_path)
        library.use_model(tiny_image_model)
        assert other_library.search(like=query_path) == library.search(like=query_path)


def test_another_open_library_unloads_a_model_that_lost_its_role(
    library, query_path, tiny_image_model
):
    library.use_model(tiny_image_model)
    with Library(library.path) as other_library:
        photo_model = other_library.registry.get_photo_model()
        text_model = other_library.registry.get_text_model()
        library.rollback()
        assert other_library.registry.get_photo_model() is text_model
        assert other_library.registry.get_model(photo_model.id) is photo_model

        other_library.search(like=query_path)
        assert other_library.registry.get_model(photo_model.id) is not photo_model
        assert other_library.registry.get_text_model() is text_model


def test_find_model_does_not_register_a_checkpoint(library, tiny_image_model):
    original_models = library.list_models()
    assert library.registry.find_model(str(tiny_image_model)) is None
    assert library.list_models() == original_models


def test_preloaded_encoder_is_used_only_while_its_hint_is_current(
    library, root_directory, tiny_clip
):
    preloaded = preload_text_encoder(library.path, "cpu")
    with Library(library.path, device="cpu", preloaded_encoder=preloaded) as other_library:
        assert other_library.registry.get_text_model().encoder is preloaded.encoder

    library.use_model(tiny_clip)
    with Library(library.path, device="cpu", preloaded_encoder=preloaded) as other_library:
        assert other_library.registry.get_text_model().encoder is not preloaded.encoder


def test_importing_the_registry_imports_no_inference_backend():
    script = "import sys, nearshot.registry.models; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "nearshot.registry.models" in imported_modules
    assert not {"openvino", "torch", "transformers"} & set(imported_modules)


def test_only_a_model_without_a_role_can_be_removed(library, query_path, tiny_image_model):
    library.use_model(tiny_image_model)
    with pytest.raises(NearshotError, match="in use"):
        library.remove_model("tiny-dinov2")
    library.rollback()
    library.remove_model("tiny-dinov2")
    assert len(list((library.path / "models").iterdir())) == 1
    assert len(library.search(like=query_path)) == PHOTO_COUNT
    with pytest.raises(UsageError, match="no model"):
        library.remove_model("tiny-dinov2")


def test_exported_model_gives_the_same_scores_in_another_library(library, root_directory, tmp_path):
    export_directory = tmp_path / "export"
    library.export_model("tiny-siglip", export_directory)
    with pytest.raises(UsageError, match="not empty"):
        library.export_model("tiny-siglip", export_directory)

    with Library(tmp_path / "other") as other_library:
        other_library.index(root_directory, model=export_directory)
        shutil.rmtree(export_directory)
        assert set(get_model_names_by_role(other_library).values()) == {"tiny-siglip"}
    with Library((tmp_path / "other").rename(tmp_path / "moved")) as moved_library:
        expected_scores = get_search_scores(library)
        assert get_search_scores(moved_library) == pytest.approx(expected_scores, abs=0.01)


@pytest.mark.parametrize(
    ("manifest_overrides", "message"),
    [
        ({"format": 2}, "newer nearshot"),
        ({"hub": "a/b@../../x"}, "damaged"),
        ({"variant": "/x"}, "damaged"),
        ({"head": True}, "missing or damaged"),
    ],
)
def test_invalid_export_is_rejected(library, tmp_path, manifest_overrides, message):
    export_directory = tmp_path / "export"
    library.export_model("tiny-siglip", export_directory)
    manifest_path = export_directory / "nearshot.json"
    manifest = json.loads(manifest_path.read_text())
    manifest_path.write_text(json.dumps(manifest | manifest_overrides))
    with pytest.raises(NearshotError, match=message):
        library.use_model(export_directory)


def test_evaluate_computes_each_metric_with_the_model_in_that_role(
    library, tiny_image_model, tmp_path
):
    classes_directory = tmp_path / "classes"
    class_names = ["dog", "cat", "car"]
    for seed in range(12):
        save_image(classes_directory / class_names[seed % 3] / f"{seed}.jpg", seed)
    siglip_metrics = library.evaluate(folders=classes_directory)
    dinov2_metrics = library.evaluate(folders=classes_directory, model=tiny_image_model)
    assert siglip_metrics.keys() == {"text_to_image", "image_to_image", "zero_shot_top1"}
    assert dinov2_metrics.keys() == {"image_to_image"}

    library.use_model(tiny_image_model)
    combined_metrics = library.evaluate(folders=classes_directory)
    assert combined_metrics == siglip_metrics | dinov2_metrics
    assert combined_metrics != siglip_metrics
    assert library.status().photos == 0

    (classes_directory / "dog/bad.jpg").write_text("x")
    with pytest.raises(NearshotError, match=r"bad\.jpg \(not a picture"):
        library.evaluate(folders=classes_directory)
