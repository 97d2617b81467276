"""Quality before and after `nearshot train` fits a head, for each kind of training data.

The library holds grocery and flickr8k. Every part trains on `grocery/train` or on four fifths of
flickr8k, and evaluates on other photos. The docstring of each `measure_` function has its method.
"""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.data import flickr
from benchmarks.data.flickr import compute_recall_at_1, read_flickr_captions
from benchmarks.data.photo_directories import list_flickr_photos
from benchmarks.support import timing
from benchmarks.support.head_evaluator import HeadEvaluator
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import BenchmarkResults, ResultRow, ResultTable, print_results
from nearshot import Library
from nearshot.arrays import Ids, Mask
from nearshot.encoders.heads import Head
from nearshot.retrieval import evaluation, metrics
from nearshot.vector_index.knn import search_knn

QUERY_TEMPLATES = ("a photo of {}", "{} in a shop", "some {}")
SUPERCLASS_WORDS = ("milk", "juice")
RETENTION_TOP_K = 10
MAX_PAIR_COUNT = 4000
NEGATIVES_SEED_COUNT = 3
PAIR_SPLIT_COUNT = 5
MARKED_CLASS_COUNT = 20
MARKED_HIT_COUNT = 10
CAPTION_HOLDOUT_STRIDE = 5  # Every fifth flickr8k photo is held out.


def measure_class_directories(evaluator: HeadEvaluator) -> BenchmarkResults:
    """Train with `--folders`. Measure the gain on the classes, and regressions on other queries."""
    with evaluator.open_untrained_library() as library:
        arguments = ["train", "--folders", evaluator.train_directory, "--json"]
        run = timing.run_nearshot(library.path, *arguments)
        head = library.registry.get_text_model().head
    [verdict] = run.parse_json_lines()
    before = _evaluate_class_head(evaluator, None)
    after = _evaluate_class_head(evaluator, head)
    return {
        **run.to_row(),
        "reason": verdict["reason"],
        "metric": {name: {"before": before[name], "after": after[name]} for name in before},
    }


def measure_negative_mining(evaluator: HeadEvaluator) -> BenchmarkResults:
    """Compare the image-to-image mAP of `--negatives hard` and `random`, over several seeds."""
    table: ResultTable = {"hard": {}, "random": {}}
    for strategy, row in table.items():
        for seed in range(NEGATIVES_SEED_COUNT):
            with evaluator.open_untrained_library() as library:
                verdict = library.train(
                    folders=evaluator.train_directory, negatives=strategy, seed=seed
                )
                head = library.registry.get_or_register(verdict.model).head
                row[f"seed {seed}"] = evaluator.compute_image_to_image_map(head)
    return table


def measure_marks(evaluator: HeadEvaluator) -> BenchmarkResults:
    """Mark the top training hits of the worst classes. Measure mAP before and after training."""
    grocery = evaluator.grocery
    classes_by_path = dict(zip(grocery.paths, grocery.class_indices, strict=True))
    pretrained_precisions = evaluator.compute_class_average_precisions(None)
    is_marked = np.zeros(len(grocery.class_names), bool)
    is_marked[pretrained_precisions.argsort()[:MARKED_CLASS_COUNT]] = True

    def search_test_photos(library: Library) -> NDArray[np.floating]:
        """Return each class's AP from real searches, which apply marks even before training."""
        hit_lists = library.search_each(
            grocery.class_names,
            folders=[evaluator.test_directory],
            refresh=False,
            limit=len(evaluator.test_vectors),
        )
        score_rows, relevant_ranks = [], []
        for class_index, hits in enumerate(hit_lists):
            score_rows.append(-np.arange(len(hits), dtype=np.float32))  # Preserves the hit order.
            is_relevant = [classes_by_path[hit.path] == class_index for hit in hits]
            relevant_ranks.append(np.flatnonzero(is_relevant))
        return metrics.rank(score_rows, relevant_ranks).average_precision

    precisions_by_stage = {"pretrained": pretrained_precisions}
    with evaluator.open_untrained_library() as library:
        for class_index in np.flatnonzero(is_marked):
            text = grocery.class_names[class_index]
            hits = library.search(
                text, folders=[evaluator.train_directory], refresh=False, limit=MARKED_HIT_COUNT
            )
            right_ids = [hit.id for hit in hits if classes_by_path[hit.path] == class_index]
            wrong_ids = [hit.id for hit in hits if hit.id not in right_ids]
            library.mark(text, right_ids, wrong_ids)
        precisions_by_stage["marked"] = search_test_photos(library)
        verdict = library.train()
        precisions_by_stage["trained"] = search_test_photos(library)
    table = {
        stage: {
            "marked classes": precisions[is_marked].mean(),
            "other classes": precisions[~is_marked].mean(),
        }
        for stage, precisions in precisions_by_stage.items()
    }
    return {"reason": verdict.reason, "mAP": table}


def measure_pairs(evaluator: HeadEvaluator) -> BenchmarkResults:
    """Train with `--pairs` on half of the classes. Measure the equal error rate on the others."""
    grocery = evaluator.grocery
    table: ResultTable = {}
    for seed in range(PAIR_SPLIT_COUNT):
        rng = np.random.default_rng(seed)
        training_classes = rng.permutation(len(grocery.class_names))[::2]
        is_training_class = np.isin(grocery.class_indices, training_classes)
        train_rows = grocery.train_rows[is_training_class[grocery.train_rows]]
        test_rows = grocery.test_rows[~is_training_class[grocery.test_rows]]

        train_pairs = _sample_balanced_pairs(train_rows, grocery.class_indices, rng)
        csv_rows = [
            (grocery.paths[row_a], grocery.paths[row_b], int(is_same))
            for row_a, row_b, is_same in zip(*train_pairs, strict=True)
        ]
        with evaluator.open_untrained_library() as library:
            verdict = library.train(pairs=_write_labels(library, ("a", "b", "same"), csv_rows))
            head = library.registry.get_photo_model().head

        test_pairs = _sample_balanced_pairs(test_rows, grocery.class_indices, rng)
        table[f"split {seed}"] = {
            "before": _compute_equal_error_rate(evaluator, None, *test_pairs),
            "after": _compute_equal_error_rate(evaluator, head, *test_pairs),
            "promoted": verdict.promoted,
        }
    table["mean"] = {
        column: float(np.mean([row[column] for row in table.values()]))
        for column in ("before", "after")
    }
    return table


def measure_captions(evaluator: HeadEvaluator) -> BenchmarkResults:
    """Train on Japanese captions. Measure recall@1 among the held-out photos, in both languages."""
    paths = list_flickr_photos(evaluator.data_directory)
    captions = read_flickr_captions(evaluator.data_directory, "Japanese")
    csv_rows = [
        (paths[photo_row], text)
        for photo_row, text in zip(captions.photo_rows, captions.texts, strict=True)
        if photo_row % CAPTION_HOLDOUT_STRIDE != 0
    ]
    with evaluator.open_untrained_library() as library:
        verdict = library.train(captions=_write_labels(library, ("image", "caption"), csv_rows))
        head = library.registry.get_text_model().head
    table = {
        language: {
            "before": _compute_held_out_recall(evaluator, None, language),
            "after": _compute_held_out_recall(evaluator, head, language),
        }
        for language in flickr.CAPTION_FILE_NAMES
    }
    return {"reason": verdict.reason, "recall@1": table}


def measure_shuffled_labels(evaluator: HeadEvaluator) -> BenchmarkResults:
    """Train on randomly permuted class labels. The result must not be promoted."""
    grocery = evaluator.grocery
    permuted_classes = np.random.default_rng(0).permutation(
        grocery.class_indices[grocery.train_rows]
    )
    csv_rows = [
        (grocery.paths[row], grocery.class_names[class_index])
        for row, class_index in zip(grocery.train_rows, permuted_classes, strict=True)
    ]
    with evaluator.open_untrained_library() as library:
        verdict = library.train(captions=_write_labels(library, ("image", "caption"), csv_rows))
    return {"promoted": verdict.promoted, "reason": verdict.reason}


PARTS = {
    "folders": measure_class_directories,
    "negatives": measure_negative_mining,
    "marks": measure_marks,
    "pairs": measure_pairs,
    "captions": measure_captions,
    "shuffled": measure_shuffled_labels,
}


@click.command()
@data_option
@work_option
@click.option(
    "--part",
    "parts",
    type=click.Choice(list(PARTS)),
    multiple=True,
    default=list(PARTS),
    help="Run only these parts.",
)
@json_option
def command(
    data_directory: Path, work_directory: Path, parts: tuple[str, ...], as_json: bool
) -> None:
    """Measure quality before and after training a head, for each kind of training data."""
    evaluator = HeadEvaluator(data_directory, work_directory)
    print_results({part: PARTS[part](evaluator) for part in parts}, as_json)


def _evaluate_class_head(evaluator: HeadEvaluator, head: Head | None) -> ResultRow:
    row = {"text-to-image mAP": float(evaluator.compute_class_average_precisions(head).mean())}
    for template in QUERY_TEMPLATES:
        precisions = evaluator.compute_class_average_precisions(head, template)
        row[f"mAP with {template!r}"] = float(precisions.mean())
    row["image-to-image mAP"] = evaluator.compute_image_to_image_map(head)

    captions = read_flickr_captions(evaluator.data_directory, "English")
    caption_scores = evaluator.score_texts(head, captions.texts, evaluator.flickr_vectors)
    row["flickr8k recall@1"] = compute_recall_at_1(caption_scores, captions.photo_rows)
    row[f"unrelated queries' top-{RETENTION_TOP_K} retention"] = _compute_retention(evaluator, head)
    row["superclass mAP"] = _compute_superclass_map(evaluator, head)
    return row | _evaluate_match_threshold(evaluator, head)


def _compute_retention(evaluator: HeadEvaluator, head: Head | None) -> float:
    """Return the fraction of the pretrained top-k that remains, for words unrelated to grocery."""
    words = list(flickr.PRESENT_SUBJECTS)
    all_vectors = np.concatenate([evaluator.flickr_vectors, evaluator.grocery_vectors])
    pretrained_ids = search_knn(evaluator.embed_texts(words), all_vectors, RETENTION_TOP_K).ids
    scores = evaluator.score_texts(head, words, all_vectors)
    current_ids = scores.argsort(axis=1)[:, -RETENTION_TOP_K:]
    return float((pretrained_ids[:, :, None] == current_ids[:, None]).any(axis=2).mean())


def _compute_superclass_map(evaluator: HeadEvaluator, head: Head | None) -> float:
    """Return the mAP of words such as "milk", to which every class with that word is relevant."""
    test_names = [evaluator.grocery.class_names[index] for index in evaluator.test_classes]
    relevant_indices = [
        np.flatnonzero([word in name.split() for name in test_names]) for word in SUPERCLASS_WORDS
    ]
    scores = evaluator.score_texts(head, SUPERCLASS_WORDS, evaluator.test_vectors)
    return metrics.rank(scores, relevant_indices).figures()["map"]


def _evaluate_match_threshold(evaluator: HeadEvaluator, head: Head | None) -> ResultRow:
    """Threshold the class names on the unseen photos, and absent subjects on all photos."""
    unseen_vectors = np.vstack([evaluator.test_vectors, evaluator.flickr_vectors])
    is_match = evaluator.find_matches(head, evaluator.grocery.class_names, unseen_vectors)
    test_count = len(evaluator.test_classes)
    true_positive_count = is_match[evaluator.test_classes, np.arange(test_count)].sum()

    all_vectors = np.concatenate([evaluator.flickr_vectors, evaluator.grocery_vectors])
    is_false_match = evaluator.find_matches(head, list(flickr.ABSENT_SUBJECTS), all_vectors)
    return {
        "threshold: recall": true_positive_count / test_count,
        "threshold: precision": true_positive_count / is_match.sum(),
        "threshold: absent subjects rejected": 1 - np.mean(is_false_match.any(axis=1)),
    }


def _sample_balanced_pairs(
    rows: Ids, class_indices: Ids, rng: np.random.Generator
) -> tuple[Ids, Ids, Mask]:
    """Return `(rows_a, rows_b, is_same)` for equally many same-class and different-class pairs."""
    indices_a, indices_b = np.triu_indices(len(rows), 1)
    rows_a, rows_b = rows[indices_a], rows[indices_b]
    is_same = class_indices[rows_a] == class_indices[rows_b]
    count_per_label = min(MAX_PAIR_COUNT // 2, is_same.sum())
    positive_pairs = rng.choice(np.flatnonzero(is_same), count_per_label, replace=False)
    negative_pairs = rng.choice(np.flatnonzero(~is_same), count_per_label, replace=False)
    pairs = np.concatenate([positive_pairs, negative_pairs])
    return rows_a[pairs], rows_b[pairs], is_same[pairs]


def _compute_equal_error_rate(
    evaluator: HeadEvaluator, head: Head | None, rows_a: Ids, rows_b: Ids, is_same: Mask
) -> float:
    vectors = evaluator.grocery_vectors
    result = evaluation.evaluate_pairs(
        lambda pairs: vectors[rows_a[pairs]], lambda pairs: vectors[rows_b[pairs]], is_same, head
    )
    assert result.verification is not None
    return result.verification.eer


def _compute_held_out_recall(evaluator: HeadEvaluator, head: Head | None, language: str) -> float:
    captions = read_flickr_captions(evaluator.data_directory, language)
    is_held_out = captions.photo_rows % CAPTION_HOLDOUT_STRIDE == 0
    held_out_vectors = evaluator.flickr_vectors[::CAPTION_HOLDOUT_STRIDE]
    scores = evaluator.score_texts(head, captions.texts, held_out_vectors)[is_held_out]
    return compute_recall_at_1(scores, captions.photo_rows[is_held_out] // CAPTION_HOLDOUT_STRIDE)


def _write_labels(
    library: Library, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> Path:
    """Write a CSV file next to the temporary `library`, and return its path."""
    path = library.path.with_name("labels.csv")
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path
