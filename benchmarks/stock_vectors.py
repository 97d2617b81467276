"""Embed the trainer's stock queries with the default model in fp32, for the package."""

import click

from benchmarks.support.reporting import log_status
from nearshot.encoders import checkpoints
from nearshot.encoders.torch_backend.encoder import TorchEncoder
from nearshot.registry.stock_queries import DISTILLATION_QUERIES, REGRESSION_QUERIES
from nearshot.trainer.data.stock_vectors import save_stock_vectors

PUBLISHED_RUNS: list[list[str]] = []  # This modifies the package, and reports no measurement.


@click.command()
def command() -> None:
    """Regenerate nearshot/trainer/data/stock_vectors.npz."""
    checkpoint = checkpoints.DEFAULT_CHECKPOINT
    texts = sorted({*DISTILLATION_QUERIES, *REGRESSION_QUERIES})
    vectors = TorchEncoder(checkpoint, "cpu").embed_texts(texts)
    save_stock_vectors(checkpoint.revision, texts, vectors)
    log_status(f"Embedded {len(texts)} texts")
