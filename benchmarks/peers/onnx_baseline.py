"""A standalone script: the default model's photo tower in fp32 on ONNX Runtime, as Immich runs it.

    python onnx_baseline.py export CHECKPOINT OUTPUT.onnx
    python onnx_baseline.py photos MODEL.onnx DIRECTORY OUTPUT.npy

To be a strong baseline, it decodes JPEGs at reduced size, on threads, one batch ahead of the model.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

BATCH_SIZE = 8
IMAGE_SIZE = (224, 224)


def export_photo_tower(checkpoint_directory: str, output_path: str) -> None:
    """Export a graph from `(batch, 3, 224, 224)` pixels to L2-normalized embeddings."""
    import torch
    from transformers import AutoModel

    class NormalizedPhotoTower(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            model = AutoModel.from_pretrained(
                checkpoint_directory, dtype=torch.float32, use_kernels=False
            )
            self.vision_model = model.vision_model

        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.normalize(self.vision_model(pixels).pooler_output)

    torch.onnx.export(
        NormalizedPhotoTower().eval(),
        (torch.zeros(BATCH_SIZE, 3, *IMAGE_SIZE),),
        output_path,
        input_names=["pixels"],
        dynamic_axes={"pixels": {0: "batch"}},
        dynamo=False,
    )


def embed_photos(model_path: str, photo_directory: str, output_path: str) -> None:
    """Save one embedding per file, in name order, and print the seconds per photo.

    The printed time excludes the first batch, which is a warm-up.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    paths = sorted(Path(photo_directory).iterdir())
    batches = [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
    embeddings, finish_times = [], []
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        prefetched_pixels = executor.map(_load_pixels, batches[0])
        for next_batch in [*batches[1:], []]:
            pixels = np.stack(list(prefetched_pixels))
            prefetched_pixels = executor.map(_load_pixels, next_batch)
            [batch_embeddings] = session.run(None, {"pixels": pixels})
            embeddings.append(batch_embeddings)
            finish_times.append(time.perf_counter())
    print((finish_times[-1] - finish_times[0]) / max(len(paths) - BATCH_SIZE, 1))
    np.save(output_path, np.concatenate(embeddings))


def _load_pixels(path: Path) -> NDArray[np.float32]:
    """Return a `(3, 224, 224)` array in [-1, 1]. The aspect ratio is not preserved."""
    with Image.open(path) as image:
        image.draft("RGB", IMAGE_SIZE)
        resized = image.convert("RGB").resize(IMAGE_SIZE, Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32).transpose(2, 0, 1) / 127.5 - 1


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export", *arguments]:
            export_photo_tower(*arguments)
        case ["photos", *arguments]:
            embed_photos(*arguments)
        case _:
            sys.exit(__doc__)
