"""Test images, and the reference embeddings that transformers computes for them."""

import json

import numpy as np
import torch
import transformers

from nearshot.arrays import l2_normalize
from tests.support.images import make_image

IMAGES = [make_image(seed, size) for seed, size in enumerate([(96, 64), (50, 131)] * 3)]


def preprocess_images(encoder):
    """Return `IMAGES` as a batch for `encoder.embed_pixels`."""
    return np.stack([encoder.spec.transform(image) for image in IMAGES])


@torch.no_grad()
def compute_reference_embeddings(checkpoint_directory):
    """Embed `IMAGES` with transformers' own image processor and model."""
    config = json.loads((checkpoint_directory / "preprocessor_config.json").read_text())
    processor_class = getattr(transformers, config["image_processor_type"] + "Pil")
    inputs = processor_class.from_pretrained(checkpoint_directory)(IMAGES, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(checkpoint_directory)
    photo_tower = getattr(model, "get_image_features", model)
    return l2_normalize(photo_tower(**inputs).pooler_output.numpy())


def compute_min_cosine(embeddings, expected_embeddings):
    """Return the lowest cosine similarity between corresponding L2-normalized rows."""
    return (embeddings * expected_embeddings).sum(axis=1).min()
