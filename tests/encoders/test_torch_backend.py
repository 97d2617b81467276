"""The torch encoder. These tests need neither FAISS, OpenVINO nor SQLAlchemy."""

import numpy as np
import pytest
import torch

from nearshot.encoders.checkpoints import resolve_checkpoint
from nearshot.encoders.factory import select_device
from nearshot.encoders.torch_backend.encoder import TorchEncoder
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.errors import NearshotError
from tests.encoders.reference import (
    compute_min_cosine,
    compute_reference_embeddings,
    preprocess_images,
)
from tests.support.color_classes import DEVICES

GPU_DEVICES = DEVICES[1:]


def create_torch_encoder(checkpoint_directory, device):
    return TorchEncoder(resolve_checkpoint(str(checkpoint_directory)), device)


@pytest.mark.parametrize("device", DEVICES)
def test_image_embeddings_match_transformers(checkpoint_directory, device):
    encoder = create_torch_encoder(checkpoint_directory, device)
    embeddings = encoder.embed_pixels(preprocess_images(encoder))
    expected = compute_reference_embeddings(checkpoint_directory)
    assert compute_min_cosine(embeddings, expected) > 0.999


@pytest.mark.parametrize("device", GPU_DEVICES)
def test_probe_kernel_selects_a_supported_gpu(device):
    selected_device, _ = select_device("auto")
    assert selected_device == device


@pytest.mark.parametrize("device", GPU_DEVICES)
def test_text_embeddings_on_gpu_match_cpu(tiny_model, device):
    texts = ["a dog", "the beach", "sky"]
    embeddings = create_torch_encoder(tiny_model, device).embed_texts(texts)
    expected = create_torch_encoder(tiny_model, "cpu").embed_texts(texts)
    assert compute_min_cosine(embeddings, expected) > 0.999


@pytest.mark.parametrize("device", GPU_DEVICES)
def test_real_out_of_memory_error_leaves_embeddings_unchanged(tiny_model, device):
    encoder = create_torch_encoder(tiny_model, device)
    pixels = preprocess_images(encoder)
    expected = encoder.embed_pixels(pixels)
    copy_count = 2000
    encoder.batch_size = copy_count * len(pixels)

    torch.cuda.empty_cache()
    memory_limit_bytes = torch.cuda.memory_reserved() + 64 * 2**20
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(memory_limit_bytes / total_bytes)
    try:
        embeddings = encoder.embed_pixels(np.tile(pixels, (copy_count, 1, 1, 1)))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert encoder.batch_size < len(embeddings)
    assert compute_min_cosine(embeddings, np.tile(expected, (copy_count, 1))) > 0.999


def test_batch_size_is_halved_on_out_of_memory_error(tiny_model, monkeypatch):
    encoder = create_torch_encoder(tiny_model, "cpu")
    pixels = preprocess_images(encoder)
    expected = encoder.embed_pixels(pixels)
    original_forward = EncoderModel.forward
    max_batch_size = 2

    def forward_with_memory_limit(self, inputs):
        if len(inputs) > max_batch_size:
            raise torch.OutOfMemoryError
        return original_forward(self, inputs)

    monkeypatch.setattr(EncoderModel, "forward", forward_with_memory_limit)
    np.testing.assert_allclose(encoder.embed_pixels(pixels), expected, atol=1e-5)
    max_batch_size = 0
    with pytest.raises(NearshotError, match="--device cpu"):
        encoder.embed_pixels(pixels)


def test_non_finite_embeddings_raise_an_error(tiny_model, monkeypatch):
    encoder = create_torch_encoder(tiny_model, "cpu")
    pixels = preprocess_images(encoder)
    original_forward = EncoderModel.forward
    monkeypatch.setattr(
        EncoderModel, "forward", lambda self, inputs: original_forward(self, inputs) * np.inf
    )
    with pytest.raises(NearshotError, match="overflows"):
        encoder.embed_pixels(pixels)
