"""Reference embeddings: the default model in fp32, with transformers' own preprocessing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.mkldnn import MkldnnLinear
from transformers import AutoModel, AutoProcessor

from nearshot.arrays import Vectors, l2_normalize
from nearshot.encoders import checkpoints

BATCH_SIZE = 16


def embed_images(images: Sequence[Image.Image]) -> Vectors:
    """Return one L2-normalized embedding per RGB image."""
    model, processor = _load_model_and_processor()

    def embed_batch(batch: Sequence[Image.Image]) -> Any:
        inputs = processor(images=batch, return_tensors="pt")
        return model.get_image_features(**inputs).pooler_output

    return _embed_in_batches(images, embed_batch)


def embed_texts(texts: Sequence[str]) -> Vectors:
    """Return one L2-normalized embedding per text."""
    model, processor = _load_model_and_processor()

    def embed_batch(batch: Sequence[str]) -> Any:
        # SigLIP 2 was trained on lower-case text, padded to 64 tokens, with no attention mask.
        inputs = processor(
            text=[text.lower() for text in batch],
            padding="max_length",
            max_length=64,
            truncation=True,
            return_tensors="pt",
        )
        return model.get_text_features(inputs["input_ids"]).pooler_output

    return _embed_in_batches(texts, embed_batch)


def _load_model_and_processor() -> tuple[Any, Any]:
    checkpoint_directory = checkpoints.fetch_checkpoint(checkpoints.DEFAULT_CHECKPOINT)
    model = AutoModel.from_pretrained(checkpoint_directory, dtype=torch.float32, use_kernels=False)
    # Still fp32, but oneDNN's matrix multiplication is twice as fast as torch's default on AMD.
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear) and ".encoder." in name:
            model.set_submodule(name, MkldnnLinear(module, torch.float32))
    return model.eval(), AutoProcessor.from_pretrained(checkpoint_directory)


@torch.no_grad()
def _embed_in_batches[Item](
    items: Sequence[Item], embed_batch: Callable[[Sequence[Item]], Any]
) -> Vectors:
    starts = range(0, len(items), BATCH_SIZE)
    embeddings = [embed_batch(items[start : start + BATCH_SIZE]) for start in starts]
    return l2_normalize(np.concatenate(embeddings))
