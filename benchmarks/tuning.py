"""The effect of one epoch of LoRA or full fine-tuning on both towers of the default model.

The classes are milk cartons that differ in little except their Swedish text. The library holds
their test photos and some flickr8k distractors. The mAP and top-1 come from `train --validate`, and
the R-precision from real searches with the pretrained and the fine-tuned model.
"""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks.data.photo_directories import count_files, get_flickr_directory, prepare_subset
from benchmarks.support import timing
from benchmarks.support.cache import copy_library, get_or_create
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import ResultRow, log_status, print_results
from nearshot import Library
from nearshot.datasets.labels import parse_class_name

CLASS_PATTERNS = ("Arla-*Milk", "Garant-*Milk")
DISTRACTOR_COUNT = 120
SHORT_RUN_OPTIONS = ["--epochs", "1", "--batch-size", "8"]
TUNING_METHODS = ("lora", "full")


@click.command()
@data_option
@work_option
@click.option(
    "--tune",
    "methods",
    type=click.Choice(TUNING_METHODS),
    multiple=True,
    default=TUNING_METHODS,
    help="Run only these methods.",
)
@json_option
def command(
    data_directory: Path, work_directory: Path, methods: tuple[str, ...], as_json: bool
) -> None:
    """Fine-tune both towers on a few similar classes, and measure search quality."""
    dataset_directory = get_or_create(
        work_directory / "tuning-photos", partial(_copy_milk_classes, data_directory)
    )
    train_directory, test_directory = dataset_directory / "train", dataset_directory / "test"
    distractor_directory = prepare_subset(
        DISTRACTOR_COUNT, get_flickr_directory(data_directory), work_directory
    )
    pretrained_path = timing.index_directories(
        work_directory / "tuning-library", test_directory, distractor_directory
    )
    train_arguments = ["train", "--folders", train_directory, "--validate", test_directory]
    table, reasons = {}, {}
    for method in methods:
        log_status(f"Training with --tune {method}")
        with copy_library(pretrained_path) as tuned_path:
            options = ["--tune", method, *SHORT_RUN_OPTIONS, "--json"]
            run = timing.run_nearshot(tuned_path, *train_arguments, *options)
            [verdict] = run.parse_json_lines()
            with Library(pretrained_path) as library:
                table["pretrained"] = _summarize_model(verdict["before"], library, test_directory)
            with Library(tuned_path) as library:
                library.use_model(verdict["model"])  # Whether or not it was promoted.
                table[method] = _summarize_model(verdict["after"], library, test_directory)
        table[method] |= {"promoted": verdict["promoted"], **run.to_row()}
        reasons[method] = verdict["reason"]
    print_results({"model": table, "verdicts": reasons}, as_json)


def _copy_milk_classes(data_directory: Path, output_directory: Path) -> None:
    for split_name in ("train", "test"):
        for pattern in CLASS_PATTERNS:
            for directory in (data_directory / "grocery" / split_name).glob(pattern):
                shutil.copytree(directory, output_directory / split_name / directory.name)


def _summarize_model(
    validation_metrics: dict[str, Any], library: Library, test_directory: Path
) -> ResultRow:
    return {
        "text mAP": validation_metrics["text_to_image"]["map"],
        "photo mAP": validation_metrics["image_to_image"]["map"],
        "top-1": validation_metrics["zero_shot_top1"],
        "search R-precision": _measure_r_precision(library, test_directory),
    }


def _measure_r_precision(library: Library, test_directory: Path) -> float:
    """Search for each class name, with its photo count as the limit, and pool the precision."""
    is_relevant = []
    for class_directory in test_directory.iterdir():
        query = parse_class_name(class_directory.name)
        hits = library.search(query, limit=count_files(class_directory))
        is_relevant += [Path(hit.path).parent == class_directory for hit in hits]
    return sum(is_relevant) / len(is_relevant)
