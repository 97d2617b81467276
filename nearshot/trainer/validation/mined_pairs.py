"""The output of `--mined`: the last round's triplets, in the format that `--pairs` reads."""

import csv
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nearshot.datasets.labels import PAIR_COLUMNS, format_path_cell
from nearshot.datasets.tables import is_json_lines
from nearshot.paths import is_within
from nearshot.photo_files import get_known_paths
from nearshot.store.database import Store
from nearshot.trainer.data.builder import TrainingData
from nearshot.trainer.data.dataset import TrainingDataset
from nearshot.trainer.engine.task import MinedTriplets

_SAME, _DIFFERENT = 1, 0  # The values of the column `same`.


def write_mined_pairs(
    store: Store, data: TrainingData, triplets: Sequence[MinedTriplets], output_path: Path
) -> None:
    """Write the distinct pairs in `triplets` as JSON Lines or CSV, by `output_path`'s suffix."""
    pairs: list[tuple[int, int, int]] = []
    for set_triplets in triplets:
        pairs += _iter_pairs(data.dataset, set_triplets)
    pairs = list(dict.fromkeys(pairs))
    photo_ids = {pair[0] for pair in pairs} | {pair[1] for pair in pairs}
    paths_by_id = _choose_paths(store, data, photo_ids)
    rows = [(paths_by_id[id_a], paths_by_id[id_b], same) for id_a, id_b, same in pairs]

    with output_path.open("w", encoding="utf-8", newline="") as file:
        if is_json_lines(output_path):
            for row in rows:
                file.write(json.dumps(dict(zip(PAIR_COLUMNS, row, strict=True))) + "\n")
        else:
            writer = csv.writer(file)
            writer.writerow(PAIR_COLUMNS)
            for path_a, path_b, same in rows:
                writer.writerow((format_path_cell(path_a), format_path_cell(path_b), same))


def _iter_pairs(
    dataset: TrainingDataset, triplets: MinedTriplets
) -> Iterator[tuple[int, int, int]]:
    """Yield (photo id, photo id, same). A text anchor is represented by its positive photo."""
    photo_ids = dataset.photo_ids.tolist()
    first_photo_by_text: dict[int, int] = {}
    for anchor_row, positive_row, negative_rows in zip(
        triplets.anchor_rows, triplets.positive_rows[:, 0], triplets.negative_rows, strict=True
    ):
        if positive_row < 0:
            continue
        if triplets.anchor_tower == "text":
            anchor_id = photo_ids[positive_row]
            first_photo_id = first_photo_by_text.setdefault(anchor_row, anchor_id)
            if first_photo_id != anchor_id:
                yield anchor_id, first_photo_id, _SAME
        else:
            anchor_id = photo_ids[anchor_row]
            yield anchor_id, photo_ids[positive_row], _SAME
        for negative_row in negative_rows[negative_rows >= 0]:
            yield anchor_id, photo_ids[negative_row], _DIFFERENT


def _choose_paths(store: Store, data: TrainingData, photo_ids: set[int]) -> dict[int, str]:
    """Choose a path for each photo, since an identical file may also be in a test set.

    The path in this run's labels is preferred, then one in the directory of a stored training set.
    """
    set_paths = [name for name in data.dataset.set_names if os.path.isabs(name)]
    set_directories = [path if os.path.isdir(path) else os.path.dirname(path) for path in set_paths]

    def is_in_training_set(path: str) -> bool:
        return any(is_within(path, directory) for directory in set_directories)

    paths_by_id = {}
    for photo_id, known_paths in get_known_paths(store, photo_ids).items():
        fallback_path = next(filter(is_in_training_set, known_paths), known_paths[0])
        paths_by_id[photo_id] = str(data.label_paths.get(photo_id, fallback_path))
    return paths_by_id
