"""Search quality of the default and the fast model, and the speed of the text tower.

Recall@1 is the fraction of flickr8k captions whose own photo ranks first among the 1,000, using the
embeddings that `nearshot index` stores. Japanese and the text tower comparison use one caption per
photo, and English all five. Text mAP ranks grocery/test by each class name. The match
threshold, below which a hit is weak, is tested on the captions, on subjects that are present in the
photos, and on subjects that are absent. The text tower is compared with its dynamic int8 form,
which has no calibrated activation ranges and runs one inference at a time.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median

import click
import numpy as np

from benchmarks.data import flickr
from benchmarks.data.flickr import FlickrCaptions, compute_recall_at_1, embed_texts_cached
from benchmarks.data.grocery import GroceryDataset
from benchmarks.data.photo_directories import (
    get_flickr_directory,
    list_flickr_photos,
    load_flickr_images,
)
from benchmarks.peers import fp32_reference
from benchmarks.support.cache import copy_library, get_or_compute_vectors
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import ResultTable, print_results
from benchmarks.support.timing import time_call_ms
from nearshot import Library
from nearshot.arrays import Vectors
from nearshot.encoders import checkpoints
from nearshot.encoders.checkpoints import DEFAULT_MODEL_NAME, FAST_MODEL_NAME, resolve_checkpoint
from nearshot.encoders.export.convert import convert_text_tower
from nearshot.encoders.factory import create_encoder
from nearshot.encoders.openvino_backend.cache import ensure_converted
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.retrieval import metrics

SINGLE_QUERY_COUNT = 30


@click.command()
@data_option
@work_option
@click.option(
    "--library",
    "library_path",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Reuse the default model's photo embeddings from a copy of this library.",
)
@click.option(
    "--fp32/--no-fp32",
    "include_fp32",
    default=True,
    help="Include the fp32 reference, which takes most of the time.",
)
@click.option(
    "--text-timing/--no-text-timing",
    "include_text_timing",
    default=True,
    help="Compare the text tower with its dynamic int8 form.",
)
@json_option
def command(
    data_directory: Path,
    work_directory: Path,
    library_path: Path | None,
    include_fp32: bool,
    include_text_timing: bool,
    as_json: bool,
) -> None:
    """Measure recall@1, text mAP, the accuracy of the match threshold, and text encoding time."""
    english_captions = flickr.read_flickr_captions(data_directory, "English")
    captions_by_language = {
        "English": english_captions,
        "Japanese": flickr.read_flickr_captions(data_directory, "Japanese").select_one_per_photo(),
    }
    present_subjects, absent_subjects = _select_subjects(english_captions)
    grocery = GroceryDataset.read(data_directory)

    recall_table: ResultTable = {}
    text_table: ResultTable = {}
    map_table, threshold_table, conversion_table = {}, {}, {}
    if include_fp32:
        fp32_recall = _measure_fp32_recall(english_captions, data_directory, work_directory)
        recall_table["transformers fp32"] = {"English": fp32_recall}
    for model_name in (DEFAULT_MODEL_NAME, FAST_MODEL_NAME):
        is_default = model_name == DEFAULT_MODEL_NAME
        vectors_by_path = _embed_photos(
            model_name, data_directory, work_directory, library_path if is_default else None
        )
        flickr_paths = list_flickr_photos(data_directory)
        photo_vectors = np.stack([vectors_by_path[path.resolve()] for path in flickr_paths])
        text_map = _compute_text_map(grocery, vectors_by_path, work_directory)
        map_table[model_name] = {"grocery/test": text_map}
        if is_default and include_text_timing:
            text_table = _compare_text_towers(
                english_captions.select_one_per_photo(), photo_vectors
            )

        checkpoint = resolve_checkpoint(model_name)
        checks_by_tower = json.loads((ensure_converted(checkpoint) / "checks.json").read_bytes())
        for tower, check in checks_by_tower.items():
            conversion_table[f"{model_name}, {tower}"] = check

        threshold = create_encoder(checkpoint, "cpu").spec.match_threshold
        assert threshold is not None, "The default model has a calibrated threshold."
        recall_table[model_name] = {}
        for language, captions in captions_by_language.items():
            caption_vectors = embed_texts_cached(captions.texts, work_directory)
            recall_table[model_name][language] = compute_recall_at_1(
                caption_vectors @ photo_vectors.T, captions.photo_rows
            )
            own_photo_scores = (caption_vectors * photo_vectors[captions.photo_rows]).sum(axis=1)
            present_vectors = embed_texts_cached(present_subjects[language], work_directory)
            absent_vectors = embed_texts_cached(absent_subjects[language], work_directory)
            best_present_scores = (present_vectors @ photo_vectors.T).max(axis=1)
            best_absent_scores = (absent_vectors @ photo_vectors.T).max(axis=1)
            threshold_table[f"{model_name}, {language}"] = {
                "own photos accepted": (own_photo_scores >= threshold).mean(),
                "present subjects accepted": (best_present_scores >= threshold).mean(),
                "absent subjects rejected": (best_absent_scores < threshold).mean(),
            }
    results = {
        "recall@1": recall_table,
        "text mAP": map_table,
        "match threshold": threshold_table,
        "conversion": conversion_table,
    }
    if text_table:
        results["text tower"] = text_table
    print_results(results, as_json)


def _measure_fp32_recall(
    captions: FlickrCaptions, data_directory: Path, work_directory: Path
) -> float:
    photo_vectors = get_or_compute_vectors(
        work_directory / "fp32-photos.npy",
        lambda: fp32_reference.embed_images(load_flickr_images(data_directory)),
    )
    caption_vectors = get_or_compute_vectors(
        work_directory / "fp32-texts.npy", lambda: fp32_reference.embed_texts(captions.texts)
    )
    return compute_recall_at_1(caption_vectors @ photo_vectors.T, captions.photo_rows)


def _embed_photos(
    model_name: str, data_directory: Path, work_directory: Path, library_path: Path | None
) -> dict[Path, Vectors]:
    """Index flickr8k and grocery/test, and return the stored embeddings by resolved path."""
    directories = {
        "flickr8k": get_flickr_directory(data_directory),
        "grocery-test": data_directory / "grocery/test",
    }
    if library_path is not None:
        with copy_library(library_path) as copy_path:
            return _index_and_export(copy_path, model_name, list(directories.values()))

    vectors_by_path: dict[Path, Vectors] = {}
    suffix = "-fast" if model_name == FAST_MODEL_NAME else ""
    for name, directory in directories.items():  # Other benchmarks share flickr8k.nearshot.
        cached_library_path = work_directory / f"{name}{suffix}.nearshot"
        vectors_by_path |= _index_and_export(cached_library_path, model_name, [directory])
    return vectors_by_path


def _index_and_export(
    library_path: Path, model_name: str, directories: list[Path]
) -> dict[Path, Vectors]:
    export_path = library_path.with_suffix(".npz")
    with Library(library_path, device="cpu") as library:
        for directory in directories:
            library.index(directory, model=model_name, single_stage=True)
        library.export(export_path)
    with np.load(export_path) as arrays:
        paths = [Path(path).resolve() for path in arrays["paths"]]
        return dict(zip(paths, arrays["vectors"], strict=True))


def _compute_text_map(
    grocery: GroceryDataset, vectors_by_path: dict[Path, Vectors], work_directory: Path
) -> float:
    """Return the mAP of the class names as queries for the photos of grocery/test."""
    test_paths = [grocery.paths[row].resolve() for row in grocery.test_rows]
    photo_vectors = np.stack([vectors_by_path[path] for path in test_paths])
    scores = embed_texts_cached(grocery.class_names, work_directory) @ photo_vectors.T
    test_classes = grocery.class_indices[grocery.test_rows]
    relevant_indices = [np.flatnonzero(test_classes == index) for index in range(len(scores))]
    return float(metrics.rank(scores, relevant_indices).average_precision.mean())


def _compare_text_towers(captions: FlickrCaptions, photo_vectors: Vectors) -> ResultTable:
    """Time single captions in alternation, and then all captions as one batch."""
    model = EncoderModel.load(checkpoints.fetch_checkpoint(checkpoints.DEFAULT_CHECKPOINT))
    tokenizer = model.create_tokenizer()
    with redirect_stdout(sys.stderr):  # NNCF prints its progress.
        dynamic_tower = convert_text_tower(model, calibration=None).compiled_tower
    embedders: dict[str, Callable[[Sequence[str]], Vectors]] = {
        "as converted": create_encoder(checkpoints.DEFAULT_CHECKPOINT, "cpu").embed_texts,
        "dynamic int8": lambda texts: dynamic_tower(tokenizer(texts)),
    }
    latencies_ms: dict[str, list[float]] = {name: [] for name in embedders}
    for text in captions.texts[:SINGLE_QUERY_COUNT]:  # The median discards the cold first query.
        for name, embed_texts in embedders.items():
            latencies_ms[name].append(time_call_ms(partial(embed_texts, [text])))

    table: ResultTable = {}
    for name, embed_texts in embedders.items():
        start_time = time.perf_counter()
        caption_vectors = embed_texts(captions.texts)
        batch_seconds = time.perf_counter() - start_time
        table[name] = {
            "warm query, ms": median(latencies_ms[name]),
            "batch, texts/s": len(captions.texts) / batch_seconds,
            "recall@1": compute_recall_at_1(caption_vectors @ photo_vectors.T, captions.photo_rows),
        }
    return table


def _select_subjects(
    english_captions: FlickrCaptions,
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the present and the absent subjects by language, checked against the captions."""
    corpus = " ".join(english_captions.texts).lower()
    present_words = [word for word in flickr.PRESENT_SUBJECTS if word in corpus]
    absent_words = [word for word in flickr.ABSENT_SUBJECTS if word not in corpus]
    translations = flickr.PRESENT_SUBJECTS | flickr.ABSENT_SUBJECTS
    return (
        {"English": present_words, "Japanese": [translations[word] for word in present_words]},
        {"English": absent_words, "Japanese": [translations[word] for word in absent_words]},
    )
