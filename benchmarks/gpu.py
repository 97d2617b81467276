"""Embedding, training and k-NN throughput on a GPU, without network access or datasets.

The model has the default architecture with random weights, which do not affect speed. Embedding and
training read generated 12 MP JPEGs, and are compared with plain transformers. They need neither
FAISS, OpenVINO nor SQLAlchemy. Batched k-NN on random vectors, as in mining and duplicate
detection, is compared with FAISS's flat CPU index.
"""

import time
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image
from transformers import SiglipConfig, SiglipModel

from benchmarks.data.photo_directories import CAMERA_IMAGE_SIZE, CAMERA_JPEG_QUALITY
from benchmarks.support.cache import get_or_create
from benchmarks.support.options import json_option, work_option
from benchmarks.support.reporting import BenchmarkResults, log_status, print_results
from benchmarks.support.throughput import ThroughputBenchmark
from nearshot.arrays import l2_normalize
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.trainer.finetune.networks import create_preprocessor_config, train_tokenizer
from nearshot.vector_index.knn import choose_search_device, search_knn

PUBLISHED_RUNS: list[list[str]] = []  # `benchmarks all` runs only the CPU benchmarks.

DISTINCT_PHOTO_COUNT = 16
QUERY_COUNT = 4096
NEIGHBOR_COUNT = 10
EMBEDDING_DIMENSION = 768
DEFAULT_VOCABULARY_SIZE = 256_000
TINY_IMAGE_SIZE = (400, 300)
TINY_TOWER_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


@click.command()
@work_option
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
@click.option(
    "--photos",
    "photo_count",
    default=12_288,
    help="Photos per measurement. The first third is a warm-up.",
)
@click.option("--batch-size", default=128, help="Photos per step.")
@click.option("--vectors", "vector_count", default=1_000_000, help="Vectors to search.")
@click.option("--tiny", is_flag=True, help="Use a tiny model and small photos, as a smoke test.")
@json_option
def command(
    work_directory: Path,
    device: str,
    photo_count: int,
    batch_size: int,
    vector_count: int,
    tiny: bool,
    as_json: bool,
) -> None:
    """Measure embedding, training and k-NN throughput on a GPU."""
    if device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("torch finds no GPU. For a smoke test, pass --device cpu --tiny.")
    if photo_count < 3 * batch_size:
        raise click.UsageError(
            f"--photos must be at least 3 batches ({3 * batch_size}), got {photo_count}."
        )
    checkpoint_directory = get_or_create(
        work_directory / f"gpu-model-{'tiny' if tiny else 'base'}",
        partial(_write_random_checkpoint, tiny=tiny),
    )
    image_size = TINY_IMAGE_SIZE if tiny else CAMERA_IMAGE_SIZE
    photo_directory = get_or_create(
        work_directory / f"gpu-photos-{image_size[0]}", partial(_write_photos, size=image_size)
    )
    # Nothing caches by path, so every repeat of a file is decoded again.
    photo_paths = list(islice(cycle(sorted(photo_directory.iterdir())), photo_count))
    benchmark = ThroughputBenchmark(
        checkpoint_directory, photo_paths, device, batch_size, warmup_photo_count=photo_count // 3
    )

    results: BenchmarkResults = {}
    results["device"] = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    log_status("Embedding")
    results["embedding"] = benchmark.compare_embedding()
    log_status("Training")
    results["training"] = benchmark.compare_training()
    results["search"] = _measure_knn(vector_count, "auto" if device == "cuda" else "cpu")
    print_results(results, as_json)


def _write_random_checkpoint(output_directory: Path, *, tiny: bool) -> None:
    output_directory.mkdir()
    text_config = train_tokenizer(["photo number 0123456789"], output_directory)
    text_config |= TINY_TOWER_CONFIG if tiny else {"vocab_size": DEFAULT_VOCABULARY_SIZE}
    vision_config = dict(TINY_TOWER_CONFIG) if tiny else {}  # The default is ViT-B/16.
    model = SiglipModel(SiglipConfig(vision_config=vision_config, text_config=text_config))
    EncoderModel(model, create_preprocessor_config(224)).save(output_directory)


def _write_photos(output_directory: Path, size: tuple[int, int]) -> None:
    """Write smooth color fields with noise, which compress like camera photos: 3 MB at 12 MP."""
    output_directory.mkdir()
    rng = np.random.default_rng(0)
    width, height = size
    noise = rng.integers(0, 16, (height, width, 1), np.uint8)
    for index in range(DISTINCT_PHOTO_COUNT):
        color_field = Image.fromarray(rng.integers(0, 240, (60, 80, 3), np.uint8)).resize(size)
        # Bicubic resampling overshoots. Clipping prevents the uint8 sum from overflowing.
        image = Image.fromarray(np.minimum(np.asarray(color_field), 240) + noise)
        image.save(output_directory / f"{index}.jpg", quality=CAMERA_JPEG_QUALITY)


def _measure_knn(vector_count: int, device: str) -> BenchmarkResults:
    if find_spec("faiss") is None:
        return {"skipped": "FAISS is not installed"}
    import faiss

    rng = np.random.default_rng(0)
    vectors = l2_normalize(rng.standard_normal((vector_count, EMBEDDING_DIMENSION), np.float32))
    queries = vectors[:QUERY_COUNT]
    flat_index = faiss.IndexFlatIP(EMBEDDING_DIMENSION)
    flat_index.add(vectors)
    search_knn(queries, queries, NEIGHBOR_COUNT, device)  # The first call initializes the GPU.

    start_time = time.perf_counter()
    neighbor_ids = search_knn(queries, vectors, NEIGHBOR_COUNT, device).ids
    seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    _, exact_ids = flat_index.search(queries, NEIGHBOR_COUNT)
    flat_seconds = time.perf_counter() - start_time

    is_exact_neighbor = (neighbor_ids[:, :, None] == exact_ids[:, None]).any(axis=2)
    return {
        "device": ": ".join(choose_search_device(device)),
        "queries/s": len(queries) / seconds,
        "speedup over flat index": flat_seconds / seconds,
        "recall": float(is_exact_neighbor.mean()),
    }
