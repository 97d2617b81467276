"""A standalone script: the model card's fp32 transformers code. It imports nothing from nearshot.

    python transformers_baseline.py photos CHECKPOINT DIRECTORY OUTPUT.npy
    python transformers_baseline.py texts CHECKPOINT FILE OUTPUT.npy

It saves one embedding per file in name order, or one per line. It prints the seconds per item,
excluding the first batch, which is a warm-up.
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoProcessor
from transformers.image_utils import load_image

BATCH_SIZE = 8  # The model card embeds one photo at a time, which is slower.


def main(input_kind: str, checkpoint_directory: str, input_path: str, output_path: str) -> None:
    """Embed the "photos" or "texts" at `input_path`, as the module docstring describes."""
    model = AutoModel.from_pretrained(checkpoint_directory, dtype=torch.float32, use_kernels=False)
    model.eval()
    processor = AutoProcessor.from_pretrained(checkpoint_directory)

    def embed_photos(paths: list[str]) -> Any:
        inputs = processor(images=[load_image(path) for path in paths], return_tensors="pt")
        return model.get_image_features(**inputs).pooler_output

    def embed_texts(texts: list[str]) -> Any:
        # SigLIP 2 was trained on lower-case text, padded to 64 tokens, with no attention mask.
        inputs = processor(
            text=[text.lower() for text in texts],
            padding="max_length",
            max_length=64,
            truncation=True,
            return_tensors="pt",
        )
        return model.get_text_features(input_ids=inputs["input_ids"]).pooler_output

    if input_kind == "photos":
        items = sorted(str(path) for path in Path(input_path).iterdir())
    else:
        items = Path(input_path).read_text(encoding="utf-8").splitlines()
    embed_batch = embed_photos if input_kind == "photos" else embed_texts

    with torch.inference_mode():
        embeddings = [embed_batch(items[:BATCH_SIZE])]
        start_time = time.perf_counter()
        embeddings += [
            embed_batch(items[start : start + BATCH_SIZE])
            for start in range(BATCH_SIZE, len(items), BATCH_SIZE)
        ]
    print((time.perf_counter() - start_time) / max(len(items) - BATCH_SIZE, 1))
    np.save(output_path, torch.nn.functional.normalize(torch.cat(embeddings)).numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
