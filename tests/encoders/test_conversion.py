"""Conversion to OpenVINO preserves the embeddings, and its cache recovers from corruption."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from nearshot.encoders.checkpoints import resolve_checkpoint
from nearshot.encoders.export import convert
from nearshot.encoders.export.calibration import measure_activation_ranges
from nearshot.encoders.export.quantization import Calibration
from nearshot.encoders.factory import create_encoder
from nearshot.encoders.openvino_backend import cache, compiled, manifest
from nearshot.encoders.torch_backend.fused_siglip import FusedSiglipText, FusedSiglipVision
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.errors import NearshotError
from nearshot.trainer.finetune import networks
from tests.encoders.reference import (
    compute_min_cosine,
    compute_reference_embeddings,
    preprocess_images,
)
from tests.support.tiny_models import IMAGE_SIZE
from tests.support.waiting import wait_until

CONVERSION_SCRIPT = """
import sys
from nearshot.encoders.checkpoints import resolve_checkpoint
from nearshot.encoders.openvino_backend.cache import ensure_converted
ensure_converted(resolve_checkpoint(sys.argv[1]))
"""


def test_openvino_matches_transformers_for_any_batch_size(checkpoint_directory):
    encoder = create_encoder(resolve_checkpoint(str(checkpoint_directory)), "cpu")
    pixels = preprocess_images(encoder)
    expected = compute_reference_embeddings(checkpoint_directory)
    for batch_size in (1, 3, 6):
        embeddings = encoder.embed_pixels(pixels[:batch_size])
        assert compute_min_cosine(embeddings, expected[:batch_size]) > 0.995
    empty_batch = np.empty((0, *pixels.shape[1:]), np.uint8)
    assert encoder.embed_pixels(empty_batch).shape == (0, encoder.spec.dimension)


@torch.no_grad()
def test_fused_tower_matches_transformers(tiny_model):
    vision_model = EncoderModel.load(tiny_model).model.vision_model
    for parameter in vision_model.parameters():  # Initially, gains are all 1 and biases all 0.
        parameter += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    pixels = torch.randint(256, (3, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=torch.uint8)
    expected = vision_model(pixels.permute(0, 3, 1, 2) / 127.5 - 1).pooler_output
    embeddings = FusedSiglipVision(vision_model)(pixels)
    torch.testing.assert_close(embeddings, expected, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_fused_text_tower_matches_transformers(tiny_model):
    model = EncoderModel.load(tiny_model)
    text_model = model.model.text_model
    generator = torch.Generator().manual_seed(0)
    for parameter in text_model.parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    token_ids = torch.from_numpy(model.create_tokenizer()(["a dog", "the blue sky", "noise"]))
    expected = text_model(token_ids).pooler_output
    embeddings = FusedSiglipText(text_model)(token_ids)
    torch.testing.assert_close(embeddings, expected, atol=1e-4, rtol=1e-4)


def test_calibrated_text_tower_runs_in_static_int8(tiny_model, monkeypatch):
    monkeypatch.setattr(convert.platform, "machine", lambda: "x86_64")
    model = EncoderModel.load(tiny_model)
    shape = (256, model.context_length)
    vocabulary_size = model.model.config.text_config.vocab_size
    token_ids = torch.randint(vocabulary_size, shape, generator=torch.Generator().manual_seed(0))
    token_ids[::2, 4:] = 0  # Half of the rows are padded.
    ranges = measure_activation_ranges(FusedSiglipText(model.model.text_model), [token_ids])
    assert convert.convert_text_tower(model, Calibration(ranges)).precision_name == "static int8"


def test_text_embedding_does_not_depend_on_its_batch(tiny_model):
    encoder = create_encoder(resolve_checkpoint(str(tiny_model)), "cpu")
    texts = [f"photo {index}" for index in range(67)]  # Enough for concurrent inferences.
    expected = np.concatenate([encoder.embed_texts([text]) for text in texts])
    np.testing.assert_allclose(encoder.embed_texts(texts), expected, atol=1e-5)


def test_arm_selects_the_fastest_accurate_precision(tiny_model, monkeypatch):
    seconds_by_precision = {"dynamic int8 in fp32": 2.0, "fp16": 3.0, "fp32": 1.0}
    timed_precisions = []
    measure_inference_seconds = convert._measure_inference_seconds

    def look_up_seconds(candidate, inputs):
        assert measure_inference_seconds(candidate, inputs) > 0
        timed_precisions.append(candidate.precision_name)
        return seconds_by_precision[candidate.precision_name]

    monkeypatch.setattr(convert.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(convert, "has_fp16", lambda: True)
    monkeypatch.setattr(convert, "_measure_inference_seconds", look_up_seconds)
    model = EncoderModel.load(tiny_model)
    calibration = Calibration(ranges={})  # Static int8 would raise KeyError on it.
    assert convert.convert_text_tower(model, calibration).precision_name == "fp32"
    assert timed_precisions == list(seconds_by_precision)


@torch.no_grad()
def test_merging_identical_tokens_preserves_the_embedding(tiny_model):
    vision_model = EncoderModel.load(tiny_model).model.vision_model
    vision_model.embeddings.position_embedding.weight.zero_()
    pixels = torch.zeros((1, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=torch.uint8)
    pixels[:, :8] = 200
    merged = FusedSiglipVision(vision_model, merge_schedule=(6, 0))(pixels)
    unmerged = FusedSiglipVision(vision_model)(pixels)
    torch.testing.assert_close(merged, unmerged, atol=1e-4, rtol=1e-4)


def test_precision_below_min_cosine_is_skipped(tiny_image_model, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "MIN_COSINE", 0.999999)
    convert.convert_checkpoint(tiny_image_model, tmp_path, revision="tiny", variant="")
    assert json.loads((tmp_path / "checks.json").read_text())["photo"]["form"] == "fp32"
    monkeypatch.setattr(convert, "MIN_COSINE", 1.1)
    with pytest.raises(NearshotError, match="embeddings on OpenVINO differ"):
        convert.convert_checkpoint(tiny_image_model, tmp_path, revision="tiny", variant="")


@torch.no_grad()
def test_converted_resnet_matches_torch_on_every_compilation():
    torch.manual_seed(0)
    model = networks.create_small_resnet().eval()
    pixels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    expected = model(pixels).numpy()
    for precision in convert._iter_uncalibrated_precisions(convert._export_graph(model, pixels)):
        properties = convert.get_compile_properties("photo") | precision.properties
        for _ in range(8):
            compiled_tower = compiled.CompiledTower.from_graph(precision.graph, properties)
            embeddings = compiled_tower(pixels.numpy())
            assert compute_min_cosine(embeddings, expected) > 0.99, precision.name


def flip_middle_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(b"")


def test_corrupt_converted_model_is_detected_and_rebuilt(tiny_model, tmp_path, monkeypatch):
    checkpoint = resolve_checkpoint(str(tiny_model))
    expected = create_encoder(checkpoint, "cpu").embed_texts(["a dog"])
    source_directory = cache.ensure_converted(checkpoint)
    entry_directory = shutil.copytree(source_directory, tmp_path / source_directory.name)
    monkeypatch.setenv("NEARSHOT_CACHE", str(tmp_path))

    for path in sorted(entry_directory.iterdir()):
        for corrupt_file in (flip_middle_byte, Path.unlink, truncate_file):
            if path.name == "manifest.json" and corrupt_file is flip_middle_byte:
                continue  # The flip may change only a signature, which is harmless.
            assert cache.is_converted(checkpoint)
            corrupt_file(path)
            assert not cache.is_converted(checkpoint), path.name
            shutil.copy(source_directory / path.name, path)

    flip_middle_byte(entry_directory / "text.blob")
    embeddings = create_encoder(checkpoint, "cpu").embed_texts(["a dog"])
    np.testing.assert_allclose(embeddings, expected, atol=1e-6)
    assert cache.is_converted(checkpoint)


def test_copied_cache_is_hashed_only_once(tiny_model, tmp_path, monkeypatch):
    checkpoint = resolve_checkpoint(str(tiny_model))
    source_directory = cache.ensure_converted(checkpoint)
    entry_directory = shutil.copytree(source_directory, tmp_path / source_directory.name)
    monkeypatch.setenv("NEARSHOT_CACHE", str(tmp_path))
    assert cache.ensure_converted(checkpoint) == entry_directory

    monkeypatch.setattr(manifest, "_hash_file", lambda path: pytest.fail(f"hashed {path}"))
    assert cache.ensure_converted(checkpoint) == entry_directory


def test_cache_key_includes_cpu_features(monkeypatch):
    describe_platform = compiled.describe_platform.__wrapped__
    original_description = describe_platform()
    features = [*compiled._list_cpu_features(), "NEW_VNNI"]
    monkeypatch.setattr(compiled, "_list_cpu_features", lambda: features)
    assert describe_platform() != original_description


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_conversion_exits_with_its_parent_and_the_next_run_recovers(
    tiny_image_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("NEARSHOT_CACHE", str(tmp_path))
    with psutil.Popen([sys.executable, "-c", CONVERSION_SCRIPT, tiny_image_model]) as parent:

        def find_converter():
            assert parent.poll() is None
            has_started = any(tmp_path.glob(".*.partial"))
            return next(iter(parent.children()), None) if has_started else None

        converter = wait_until(find_converter)
        parent.kill()
    wait_until(lambda: has_exited(converter))
    assert not list(tmp_path.glob("*/checks.json"))
    entry_directory = cache.ensure_converted(resolve_checkpoint(str(tiny_image_model)))
    assert (entry_directory / "checks.json").exists()
