"""The student variant on both backends, and the token-merging variant that it succeeds."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from nearshot.encoders import checkpoints
from nearshot.encoders.checkpoints import get_student_checkpoint, resolve_checkpoint
from nearshot.encoders.export import convert
from nearshot.encoders.factory import create_encoder
from nearshot.encoders.openvino_backend import cache
from nearshot.encoders.torch_backend.encoder import TorchEncoder
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.encoders.torch_backend.student import ADAPTER_FILENAME, StudentAdapter, apply_adapter
from nearshot.registry import artifacts
from tests.encoders.reference import compute_min_cosine, preprocess_images
from tests.support.students import install_student
from tests.support.tiny_models import IMAGE_SIZE


@pytest.fixture
def teacher(tiny_model, monkeypatch):
    checkpoint = resolve_checkpoint(str(tiny_model))
    install_student(monkeypatch, checkpoint)
    return checkpoint


@pytest.fixture
def student_model(teacher, tiny_model):
    adapter = StudentAdapter.load(checkpoints.STUDENT_ADAPTER_PATH)
    return apply_adapter(EncoderModel.load(tiny_model), adapter)


def test_only_the_default_checkpoint_has_a_student(teacher):
    student = get_student_checkpoint(teacher)
    assert student == resolve_checkpoint("fast") == resolve_checkpoint("fast-2")
    assert student.variant == "fast-2"
    assert get_student_checkpoint(student) is None
    assert get_student_checkpoint(replace(teacher, variant="fast")) is None
    assert get_student_checkpoint(replace(teacher, revision="other")) is None


@torch.no_grad()
def test_both_backends_apply_the_adapter(teacher, student_model):
    student = get_student_checkpoint(teacher)
    for encoder in (create_encoder(student, "cpu"), TorchEncoder(student, "cpu")):
        assert encoder.spec.transform.height == IMAGE_SIZE // 2
        pixels = preprocess_images(encoder)
        expected = student_model(torch.from_numpy(pixels)).numpy()
        assert compute_min_cosine(encoder.embed_pixels(pixels), expected) > 0.98


def test_student_shares_the_converted_text_tower(teacher):
    student = get_student_checkpoint(teacher)
    embeddings = create_encoder(student, "cpu").embed_texts(["a dog"])
    np.testing.assert_array_equal(embeddings, create_encoder(teacher, "cpu").embed_texts(["a dog"]))
    filenames = [path.name for path in cache.ensure_converted(student).iterdir()]
    assert not [name for name in filenames if name.startswith(("text", "tokenizer"))]


def test_merged_student_directory_runs_in_static_int8(student_model, tmp_path, monkeypatch):
    monkeypatch.setattr(convert.platform, "machine", lambda: "x86_64")
    student_model.preprocessor_config |= {"image_mean": 0.5, "image_std": 0.5}  # as in SigLIP
    student_model.save(tmp_path / "model")
    shutil.copyfile(checkpoints.STUDENT_ADAPTER_PATH, tmp_path / "model" / ADAPTER_FILENAME)
    convert.convert_checkpoint(tmp_path / "model", tmp_path, revision="tiny", variant="")
    assert json.loads((tmp_path / "checks.json").read_text())["photo"]["form"] == "static int8"


@pytest.mark.parametrize("variant", ["fast", "fast-2"])
def test_export_keeps_its_variant(variant, tmp_path):
    checkpoint = replace(checkpoints.DEFAULT_CHECKPOINT, variant=variant)
    export = artifacts.ModelExport(variant, "", variant, False, checkpoint, head=None)
    artifacts.write_export(export, tmp_path / "export")
    assert artifacts.read_export(tmp_path / "export") == export
