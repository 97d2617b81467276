"""Resolving and loading checkpoints, and selecting a device."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import modeling_utils

from nearshot.encoders import factory
from nearshot.encoders.checkpoints import resolve_checkpoint
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.errors import NearshotError, UsageError
from tests.support.tiny_models import TEXT_LENGTH


def test_pickled_weights_are_rejected(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(UsageError, match="safetensors"):
        resolve_checkpoint(str(directory))


def test_download_error_includes_a_remedy(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(NearshotError, match="Check the name, the network"):
        resolve_checkpoint("nearshot-tests/no-such-model")


def test_clip_token_ids_match_transformers(tiny_clip):
    texts = ["a dog", "two cats, on a very long and winding road"]
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_clip)
    expected = reference_tokenizer(
        texts, padding="max_length", max_length=TEXT_LENGTH, truncation=True
    )
    tokenizer = EncoderModel.load(tiny_clip).create_tokenizer()
    assert tokenizer(texts).tolist() == expected["input_ids"]


def test_hub_kernels_stay_disabled_in_training_mode(tiny_model, monkeypatch):
    requests = []
    monkeypatch.setattr(modeling_utils, "kernelize", lambda *_, **__: requests.append("kernels"))
    encoder_model = EncoderModel.load(tiny_model).train()
    assert not encoder_model.model.use_kernels
    assert requests == []
    transformers.AutoModel.from_pretrained(tiny_model)
    assert requests, "transformers no longer requests kernels by default, so this test is vacuous"


def test_unsupported_gpu_falls_back_to_cpu_with_a_message(monkeypatch, caplog):
    def fail_probe():
        raise RuntimeError("CUDA error: no kernel image is available\nMore details")

    monkeypatch.setattr(factory, "ctypes", SimpleNamespace(CDLL=lambda name: None))
    monkeypatch.setattr(factory, "_run_probe_kernel", fail_probe)
    monkeypatch.setattr(factory, "_probe_cuda", factory._probe_cuda.__wrapped__)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    device, reason = factory.select_device("auto")
    assert device == "cpu"
    assert "no kernel image" in reason
    assert "Update the NVIDIA driver" in caplog.text
    with pytest.raises(UsageError, match="no kernel image"):
        factory.select_device("cuda")
