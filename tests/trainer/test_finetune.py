"""Encoder training through `Library` and the CLI: validation, serving, export and resumption."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from nearshot import Library
from nearshot.arrays import l2_normalize
from nearshot.errors import NearshotError, UsageError
from tests.support.color_classes import make_class_images, write_class_directories
from tests.support.interrupted_training import (
    create_interrupting_progress,
    enable_checkpoint_every_step,
)
from tests.support.process_group import run_python, run_torchrun


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classes")
    write_class_directories(directory / "train", photos_per_class=12)
    write_class_directories(directory / "test", photos_per_class=8, first_seed=1000)
    return directory


def get_trained_model_roles(library):
    return [model.roles for model in library.list_models() if model.trained]


def test_lora_model_serves_searches_and_loads_in_transformers(library, data_directory, tmp_path):
    def get_hit_classes():
        return {Path(hit.path).parent.name for hit in library.search("blue", limit=8)}

    library.index(data_directory / "test")
    assert get_hit_classes() != {"blue"}
    verdict = library.train(
        folders=data_directory / "train",
        validate=data_directory / "test",
        tune="lora",
        lr=5e-3,
        epochs=30,
    )
    assert verdict.before["zero_shot_top1"] < 0.5
    assert verdict.after["zero_shot_top1"] > 0.9
    assert not (library.path / "training.pt").exists()
    library.use_model(verdict.model)
    assert get_hit_classes() == {"blue"}

    library.export_model(verdict.model, tmp_path / "export")
    exported_model = AutoModel.from_pretrained(tmp_path / "export")
    processor = AutoImageProcessor.from_pretrained(tmp_path / "export")
    pixels, _ = make_class_images(1)
    inputs = processor(list(map(Image.fromarray, pixels)), return_tensors="pt")
    with torch.no_grad():
        features = exported_model.get_image_features(**inputs).pooler_output
    served_vectors = library.registry.get_text_model().encoder.embed_pixels(pixels)
    assert np.einsum("nd,nd->n", l2_normalize(features.numpy()), served_vectors).min() > 0.99


def test_two_ranks_train_one_model_that_is_not_promoted_without_labels(library, data_directory):
    flags = ["--unlabelled", data_directory / "train", "--scratch", "--epochs=2", "--batch-size=15"]
    stdout = run_torchrun("nearshot", "--library", library.path, "train", *flags, "--json")
    verdict = json.loads(stdout)
    assert not verdict["promoted"]
    assert get_trained_model_roles(library) == [[]]

    library.index(data_directory / "test")
    library.use_model(verdict["model"])
    assert get_trained_model_roles(library) == [["photo"]]
    assert len(library.search(like=[next(data_directory.glob("train/*/*"))], limit=3)) == 3


def test_resume_requires_checkpoint(library, data_directory):
    with pytest.raises(UsageError, match="no interrupted run"):
        library.train(unlabelled=data_directory, resume=True)


def test_resume_is_rejected_after_photo_rows_change(library, data_directory, monkeypatch):
    options = {"folders": data_directory / "train", "tune": "lora", "epochs": 2}
    library.index(data_directory / "test")
    enable_checkpoint_every_step(monkeypatch)
    progress = create_interrupting_progress(2)
    with (
        Library(library.path, device="cpu", progress=progress) as interrupted_library,
        pytest.raises(KeyboardInterrupt),
    ):
        interrupted_library.train(**options)

    library.forget(data_directory / "test/red")
    with pytest.raises(UsageError, match="different options or data"):
        library.train(**options, resume=True)


def test_concurrent_encoder_run_is_rejected(library, data_directory):
    with FileLock(library.path / "training.lock"), pytest.raises(NearshotError, match="Another"):
        library.train(unlabelled=data_directory)


def test_diverged_run_leaves_no_checkpoint_or_model(run_cli, library, data_directory):
    result = run_cli("train", "--unlabelled", data_directory, "--tune", "full", "--lr", "1e30")
    assert result.exit_code == 1
    assert "not finite" in result.stderr
    assert not (library.path / "training.pt").exists()
    assert get_trained_model_roles(library) == []


def test_gpu_benchmark_runs_without_faiss_openvino_and_sqlalchemy():
    program = (
        "import runpy, sys; sys.modules.update(faiss=None, openvino=None, sqlalchemy=None); "
        "runpy.run_module('benchmarks', run_name='__main__')"
    )
    flags = ["--device=cpu", "--tiny", "--photos=12", "--batch-size=4", "--json"]
    results = json.loads(run_python("-c", program, "gpu", *flags))
    rows = [*results["embedding"].values(), *results["training"].values()]
    assert len(rows) == 5
    assert all(row["photos/s"] > 0 for row in rows)
