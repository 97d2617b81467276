"""A small classification task, by color tint, that an untrained encoder fails."""

import numpy as np
import pytest
import torch
from PIL import Image

from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.trainer.augmentation import Augmentation
from nearshot.trainer.finetune.module import EncoderModule

TINTS = {"red": (1, -1, 0), "green": (-1, 1, 0), "blue": (0, 0, 1), "yellow": (0, 0, -1)}
CLASS_NAMES = list(TINTS)
IMAGE_SIZE = 32

_REQUIRES_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _REQUIRES_CUDA])]


def make_class_image(class_index, seed):
    """Return random gray blocks of random brightness. Only a faint tint reveals the class."""
    rng = np.random.default_rng([class_index, seed])
    gray_blocks = rng.integers(50, 160) + rng.integers(0, 50, (8, 8, 1))
    tint = 10 * np.array(TINTS[CLASS_NAMES[class_index]])
    blocks = (gray_blocks + tint).astype(np.uint8)
    return blocks.repeat(IMAGE_SIZE // 8, axis=0).repeat(IMAGE_SIZE // 8, axis=1)


def make_class_images(photos_per_class, first_seed=0):
    """Return `(N, H, W, 3)` pixels and their class indices, which cycle through the classes."""
    class_indices = np.arange(photos_per_class * len(CLASS_NAMES)) % len(CLASS_NAMES)
    images = [
        make_class_image(class_index, seed)
        for seed, class_index in enumerate(class_indices, first_seed)
    ]
    return np.stack(images), class_indices


def write_class_directories(directory, photos_per_class, first_seed=0):
    """Save `make_class_images` with one subdirectory per class, and return the paths in order."""
    images, class_indices = make_class_images(photos_per_class, first_seed)
    paths = []
    for index, (image, class_index) in enumerate(zip(images, class_indices, strict=True)):
        path = directory / CLASS_NAMES[class_index] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
        paths.append(path)
    return paths


def create_encoder_module(model_directory, augmentation=None, device="cpu", micro_batch_size=None):
    """Return a module over 12 photos and their texts, in float32 so that gradients compare well."""
    images, _ = make_class_images(3)
    module = EncoderModule(
        EncoderModel.load(model_directory),
        lambda rows: images[rows],
        CLASS_NAMES * 3,
        augmentation or Augmentation(),
        device,
        micro_batch_size=micro_batch_size,
        use_bf16=False,
    )
    return module.train()
