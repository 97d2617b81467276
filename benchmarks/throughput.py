"""CPU training throughput of the default model, compared with a plain fp32 transformers loop.

Both train both towers with the SigLIP loss, on the same flickr8k photos and at the same batch size.
Decoding is included, and the first step is a warm-up.
"""

from pathlib import Path

import click

from benchmarks.data.photo_directories import list_flickr_photos
from benchmarks.support.options import data_option, json_option
from benchmarks.support.reporting import print_results
from benchmarks.support.throughput import ThroughputBenchmark
from nearshot.encoders import checkpoints


@click.command()
@data_option
@click.option("--batch-size", default=8, help="Photos per step.")
@click.option("--steps", "step_count", default=3, help="Timed steps, after one warm-up step.")
@json_option
def command(data_directory: Path, batch_size: int, step_count: int, as_json: bool) -> None:
    """Measure the CPU training throughput of the default model."""
    benchmark = ThroughputBenchmark(
        checkpoint_directory=checkpoints.fetch_checkpoint(checkpoints.DEFAULT_CHECKPOINT),
        photo_paths=list_flickr_photos(data_directory)[: batch_size * (1 + step_count)],
        device="cpu",
        batch_size=batch_size,
        warmup_photo_count=batch_size,
    )
    print_results({"training": benchmark.compare_training()}, as_json)
