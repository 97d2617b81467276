"""The accuracy and speed of `nearshot duplicates`.

- `quality`: pair precision and per-edit recall on a variant set, compared with the connected
  components of pHash and cosine thresholds. It also checks the kind "copy" and the bulk removal
  plan, and counts false copies among subtle edits and among pages that differ in one digit.
- `speed`: the time of a first run relative to indexing, on the variant set and on ordinary photos.
- `rerun`: the time of the first run and of cached runs, on 1,000 and 10,000 collages.

Every search for duplicates runs on a temporary library, so no cached library holds pair results.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from random import Random

import click
import imagehash
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse.csgraph import connected_components

from benchmarks.data import copy_sets
from benchmarks.data.copy_sets import list_jpegs
from benchmarks.data.photo_directories import count_files, get_flickr_directory
from benchmarks.support import duplicate_metrics, timing
from benchmarks.support.cache import copy_library, get_or_create
from benchmarks.support.duplicate_metrics import GroupJson
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import BenchmarkResults, print_results
from benchmarks.support.timing import CommandRun
from nearshot import Library
from nearshot.arrays import Mask

PART_NAMES = ("quality", "speed", "rerun")
# The argument lists with which `python -m benchmarks all` runs this benchmark.
PUBLISHED_RUNS = [[part] for part in PART_NAMES]

UKBENCH_OBJECT_COUNT = 20
UKBENCH_VIEWS_PER_OBJECT = 4
GROCERY_CLASS_COUNT = 15
FLICKR_PHOTO_COUNT = 15
PAGE_PAIR_COUNT = 40
COLLAGE_COUNTS = (1000, 10_000)
RERUN_COUNT = 3
MAX_HAMMING_DISTANCES = (6, 12)
MIN_COSINES = (0.99, 0.97, 0.95)


@click.command()
@click.argument("part", type=click.Choice(PART_NAMES), default="quality")
@data_option
@work_option
@click.option(
    "--set",
    "custom_set_directory",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Use this variant set, a directory with photos/ and truth.json, and do not generate one.",
)
@click.option("--seed", default=0, help="The seed of the generated variant set.")
@click.option(
    "--model", "model_name", help="A faster model for `rerun`, which needs no good embeddings."
)
@json_option
def command(
    part: str,
    data_directory: Path,
    work_directory: Path,
    custom_set_directory: Path | None,
    seed: int,
    model_name: str | None,
    as_json: bool,
) -> None:
    """Measure duplicate detection on edited copies, ordinary photos or collages."""
    if part == "rerun":
        print_results(_measure_reruns(data_directory, work_directory, model_name), as_json)
        return
    set_directory = custom_set_directory or _prepare_variant_set(
        data_directory, work_directory, seed
    )
    if part == "speed":
        results = _measure_speed(set_directory, data_directory, work_directory)
    else:
        results = _measure_quality(set_directory, work_directory)
        if custom_set_directory is None:
            results |= _count_page_copies(work_directory)
            results |= _count_subtle_edit_copies(data_directory, work_directory, seed)
    print_results(results, as_json)


def _prepare_variant_set(data_directory: Path, work_directory: Path, seed: int) -> Path:
    original_paths, distractor_paths = _sample_source_photos(data_directory, seed)
    write_set = partial(copy_sets.write_variant_set, original_paths, distractor_paths, seed)
    return get_or_create(work_directory / f"edits-{seed}", write_set)


def _sample_source_photos(data_directory: Path, seed: int) -> tuple[list[Path], list[Path]]:
    """Sample originals from three datasets, and return them with the distractors.

    The distractors are hard negatives: other views of the same UKBench object, and other photos of
    the same grocery class.
    """
    rng = Random(seed)
    subjects = []  # The photos of one subject each. The first becomes an original.
    ukbench_paths = sorted(list_jpegs(data_directory / "ukbench"), key=lambda path: path.name)
    object_count = len(ukbench_paths) // UKBENCH_VIEWS_PER_OBJECT
    for object_index in rng.sample(range(object_count), UKBENCH_OBJECT_COUNT):
        start = object_index * UKBENCH_VIEWS_PER_OBJECT
        subjects.append(ukbench_paths[start : start + UKBENCH_VIEWS_PER_OBJECT])
    class_directories = sorted(
        {path.parent for path in list_jpegs(data_directory / "grocery/test")}
    )
    subjects += map(list_jpegs, rng.sample(class_directories, GROCERY_CLASS_COUNT))
    flickr_paths = rng.sample(list_jpegs(data_directory / "flickr8k"), FLICKR_PHOTO_COUNT)
    subjects += [[path] for path in flickr_paths]
    return [paths[0] for paths in subjects], [path for paths in subjects for path in paths[1:]]


def _measure_quality(set_directory: Path, work_directory: Path) -> BenchmarkResults:
    labels = copy_sets.read_variant_labels(set_directory)
    indexed_path = work_directory / f"{set_directory.name}.nearshot"
    timing.index_directories(indexed_path, set_directory / "photos")
    with copy_library(indexed_path) as library_path:
        groups = _run_duplicates(library_path).parse_json_lines()
        with Library(library_path) as library:
            plan = library.plan_removal(library.duplicates(refresh=False))  # Moves no file.

    path_groups_by_method = {
        "nearshot": [_list_group_paths(group) for group in groups],
        **_group_with_baselines(indexed_path, work_directory / "vectors.npz"),
    }
    summary_table = {}
    recall_table: dict[str, dict[str, float]] = {}
    for method, path_groups in path_groups_by_method.items():
        recall_by_edit = duplicate_metrics.compute_recall_by_edit(labels, path_groups)
        summary_table[method] = {
            "precision": duplicate_metrics.compute_pair_precision(labels, path_groups),
            "recall": statistics.mean(recall_by_edit.values()),
            "min recall": min(recall_by_edit.values()),
        }
        for edit, recall in recall_by_edit.items():
            recall_table.setdefault(edit, {})[method] = recall
    return {
        "photos": len(labels),
        "method": summary_table,
        "recall": recall_table,
        **duplicate_metrics.evaluate_copy_labels(labels, groups),
        **duplicate_metrics.evaluate_removal_plan(labels, plan),
    }


def _list_group_paths(group: GroupJson) -> list[str]:
    return [group["keep"], *(member["path"] for member in group["others"])]


def _group_with_baselines(library_path: Path, export_path: Path) -> dict[str, list[list[str]]]:
    """Return the groups of paths for each pHash and cosine threshold, by method name."""
    timing.run_nearshot(library_path, "export", export_path)
    with np.load(export_path) as arrays:
        paths, vectors = arrays["paths"], arrays["vectors"]
    cosines = vectors @ vectors.T
    bits = np.array([imagehash.phash(Image.open(path)).hash.ravel() for path in paths], np.float32)
    hamming_distances = bits @ (1 - bits.T) + (1 - bits) @ bits.T
    adjacency_by_method = {
        **{f"pHash <= {limit}": hamming_distances <= limit for limit in MAX_HAMMING_DISTANCES},
        **{f"cosine >= {limit}": cosines >= limit for limit in MIN_COSINES},
    }
    return {
        method: _find_connected_components(paths, adjacency)
        for method, adjacency in adjacency_by_method.items()
    }


def _find_connected_components(paths: NDArray[np.str_], adjacency: Mask) -> list[list[str]]:
    component_count, component_indices = connected_components(adjacency, directed=False)
    return [paths[component_indices == index].tolist() for index in range(component_count)]


def _count_subtle_edit_copies(
    data_directory: Path, work_directory: Path, seed: int
) -> BenchmarkResults:
    """Count the files of kind "copy" among the originals and their subtle edits at quality 95."""
    original_paths, _ = _sample_source_photos(data_directory, seed)
    recipes = copy_sets.SUBTLE_RECIPES
    write_set = partial(copy_sets.write_variant_set, original_paths, [], seed, recipes=recipes)
    set_directory = get_or_create(work_directory / f"subtle-{seed}", write_set)
    labels = copy_sets.read_variant_labels(set_directory)
    groups = _index_and_find_groups(
        set_directory / "photos", set_directory.with_suffix(".nearshot")
    )
    copy_counts = dict.fromkeys([*recipes, copy_sets.ORIGINAL], 0)
    for copy_name, _ in duplicate_metrics.list_copies(groups):
        copy_counts[labels[copy_name].edit] += 1
    return {f"subtle edits classified as copy, of {len(original_paths)} each": copy_counts}


def _count_page_copies(work_directory: Path) -> BenchmarkResults:
    page_directory = get_or_create(
        work_directory / f"pages-{PAGE_PAIR_COUNT}",
        partial(copy_sets.write_page_pairs, PAGE_PAIR_COUNT),
    )
    groups = _index_and_find_groups(page_directory, page_directory.with_suffix(".nearshot"))
    label = f"pages that differ in one digit classified as copy, of {PAGE_PAIR_COUNT} pairs"
    return {label: len(duplicate_metrics.list_copies(groups))}


def _measure_speed(
    set_directory: Path, data_directory: Path, work_directory: Path
) -> BenchmarkResults:
    """Index each set into a new library, since the indexing time is the reference."""
    real_paths = list_jpegs(data_directory / "flickr8k") + list_jpegs(data_directory / "grocery")
    ordinary_directory = get_or_create(
        work_directory / "ordinary", partial(copy_sets.write_numbered_copies, real_paths[::3])
    )
    directories_by_name = {"variants": set_directory / "photos", "ordinary": ordinary_directory}
    table = {}
    for name, photo_directory in directories_by_name.items():
        with tempfile.TemporaryDirectory(dir=work_directory) as library_directory:
            index_run = timing.run_nearshot(Path(library_directory), "index", photo_directory)
            first_run = _run_duplicates(Path(library_directory))
        table[name] = {
            "photos": count_files(photo_directory),
            "index_s": index_run.seconds,
            "first_run_s": first_run.seconds,
            "ratio": first_run.seconds / index_run.seconds,
            "peak_mb": first_run.peak_mb,
        }
    return {"set": table}


def _measure_reruns(
    data_directory: Path, work_directory: Path, model_name: str | None
) -> BenchmarkResults:
    tile_paths = list_jpegs(get_flickr_directory(data_directory))
    model_options = ["--model", model_name] if model_name else []
    table = {}
    for photo_count in COLLAGE_COUNTS:
        photo_directory = get_or_create(
            work_directory / f"collages-{photo_count}",
            partial(copy_sets.write_collages, photo_count, tile_paths),
        )
        indexed_path = photo_directory.with_suffix(".nearshot")
        timing.run_nearshot(indexed_path, "index", photo_directory, *model_options)
        with copy_library(indexed_path) as library_path:
            first_run = _run_duplicates(library_path)
            reruns = [_run_duplicates(library_path) for _ in range(RERUN_COUNT)]
        table[f"{photo_count:,}"] = {
            "groups": len(first_run.parse_json_lines()),
            "first_run_s": first_run.seconds,
            "peak_mb": first_run.peak_mb,
            "rerun_s": statistics.median(run.seconds for run in reruns),
        }
    return {"photos": table}


def _index_and_find_groups(photo_directory: Path, indexed_path: Path) -> list[GroupJson]:
    timing.index_directories(indexed_path, photo_directory)
    with copy_library(indexed_path) as library_path:
        return _run_duplicates(library_path).parse_json_lines()


def _run_duplicates(library_path: Path) -> CommandRun:
    return timing.run_nearshot(library_path, "duplicates", "--json")
