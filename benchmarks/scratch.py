"""Retrieval quality of a small ResNet that SimCLR or MoCo trains from random weights.

`nearshot train --unlabelled --scratch` runs on `grocery/train`. The photos of `grocery/test` are
then the queries, and the training photos the gallery. The baselines are the untrained network and
a color histogram.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.data.grocery import GroceryDataset
from benchmarks.support import timing
from benchmarks.support.options import data_option, json_option
from benchmarks.support.reporting import log_status, print_results
from nearshot import Library
from nearshot.arrays import Pixels, Vectors
from nearshot.trainer.finetune import networks

OPTIONS_BY_METHOD = {
    "simclr": ["--batch-size", "64"],
    "moco": ["--batch-size", "16", "--queue", "1024"],
}
EMBEDDING_BATCH_SIZE = 128


@click.command()
@data_option
@click.option(
    "--method",
    "method_names",
    type=click.Choice(list(OPTIONS_BY_METHOD)),
    multiple=True,
    default=list(OPTIONS_BY_METHOD),
    help="Run only these methods.",
)
@json_option
def command(data_directory: Path, method_names: tuple[str, ...], as_json: bool) -> None:
    """Train a small encoder without labels, and measure image-to-image retrieval."""
    dataset = GroceryDataset.read(data_directory)
    torch.manual_seed(0)
    untrained_network = networks.create_small_resnet().eval()
    pixels = dataset.load_pixels(untrained_network.transform)
    with torch.no_grad():
        batches = torch.from_numpy(pixels).split(EMBEDDING_BATCH_SIZE)
        untrained_vectors = torch.cat([untrained_network(batch) for batch in batches]).numpy()
    table = {
        "untrained": dataset.evaluate_embeddings(untrained_vectors),
        "color histogram": dataset.evaluate_embeddings(_compute_color_histograms(pixels)),
    }
    train_arguments = ["train", "--unlabelled", data_directory / "grocery/train", "--scratch"]
    for method_name in method_names:
        log_status(f"Training with {method_name}")
        with tempfile.TemporaryDirectory() as library_directory:
            options = [*OPTIONS_BY_METHOD[method_name], "--json"]
            run = timing.run_nearshot(Path(library_directory), *train_arguments, *options)
            [verdict] = run.parse_json_lines()
            with Library(library_directory) as library:
                # Evaluate the converted model, which is what a search runs.
                encoder = library.registry.get_or_register(verdict["model"]).encoder
                vectors = encoder.embed_pixels(pixels)
        table[method_name] = dataset.evaluate_embeddings(vectors) | run.to_row()
    print_results({"embeddings": table}, as_json)


def _compute_color_histograms(pixels: Pixels) -> Vectors:
    """Return square-rooted 8×8×8 RGB histograms, whose cosine is the Hellinger affinity."""
    channel_bins = (pixels >> 5).reshape(len(pixels), -1, 3)
    bin_indices = channel_bins @ np.array([64, 8, 1])  # (photos, pixels per photo)
    counts = [np.bincount(photo_bins, minlength=512) for photo_bins in bin_indices]
    return np.sqrt(counts, dtype=np.float32)
