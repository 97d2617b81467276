"""Time to the first answer on a new directory, and that answer's accuracy.

`small` and `large` time whole commands on all cores, each round on a new library: rclip's first
text query, `search --in`, the `index` that finishes the second stage, and `index --single-stage`.

`quality` embeds flickr8k once per stage. It then runs the product's shortlist logic on the stored
vectors for each caption, so that every caption starts from the state after the first stage.
"""

import shutil
import statistics
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks.data.flickr import embed_texts_cached, read_flickr_captions
from benchmarks.data.photo_directories import (
    SAMPLE_QUERY,
    count_files,
    get_flickr_directory,
    list_flickr_photos,
    prepare_large_photos,
    prepare_subset,
)
from benchmarks.peers.rclip import Rclip, rclip_option
from benchmarks.support import timing
from benchmarks.support.cache import get_or_compute_vectors, get_or_create
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import ResultTable, log_status, print_results
from nearshot import Library
from nearshot.arrays import Ids, Scores, Vectors
from nearshot.encoders.checkpoints import FAST_MODEL_NAME
from nearshot.indexer.runner import index_directories
from nearshot.indexer.stages import Stages
from nearshot.retrieval.query_images import find_photo_id
from nearshot.retrieval.shortlist import refine_shortlist
from nearshot.store.photos import load_vectors

PART_NAMES = ("small", "large", "quality")
HIT_COUNT = 20
WARMUP_PHOTO_COUNT = 2
NO_FIRST_STAGE_MESSAGE = "No first stage ran. It needs a CPU, and at least 200 photos."


@click.command()
@data_option
@work_option
@rclip_option
@click.option(
    "--part",
    "parts",
    type=click.Choice(PART_NAMES),
    multiple=True,
    default=PART_NAMES,
    help="Run only these parts.",
)
@click.option("--photos", "photo_count", default=1000, help="New photos in `small` and `large`.")
@click.option(
    "--single-stage-sample",
    "sample_size",
    type=click.IntRange(min=0),
    help="Time the single stage on this many photos, and extrapolate. 0 skips it. Default: all.",
)
@click.option(
    "--rounds", "round_count", type=click.IntRange(min=1), default=1, help="Runs per command."
)
@json_option
def command(
    data_directory: Path,
    work_directory: Path,
    rclip_executable: Path | None,
    parts: tuple[str, ...],
    photo_count: int,
    sample_size: int | None,
    round_count: int,
    as_json: bool,
) -> None:
    """Measure the speed and the accuracy of two-stage indexing."""
    flickr_directory = get_flickr_directory(data_directory)
    directories = {}
    if "small" in parts:
        directories["small photos"] = prepare_subset(photo_count, flickr_directory, work_directory)
    if "large" in parts:
        large_directory = prepare_large_photos(photo_count, data_directory, work_directory)
        directories["12 MP JPEGs"] = large_directory

    rclip = None
    if directories:
        if rclip_executable:
            rclip = Rclip.prepare(rclip_executable, work_directory, "first-answer")
        # Downloading and converting a model happens only once, so it is not timed.
        warmup_directory = prepare_subset(WARMUP_PHOTO_COUNT, flickr_directory, work_directory)
        _time_new_index(warmup_directory, work_directory)
        _time_new_index(warmup_directory, work_directory, "--model", FAST_MODEL_NAME)

    results = {}
    for name, directory in directories.items():
        results[name] = _compare_times(directory, work_directory, rclip, sample_size, round_count)
    if "quality" in parts:
        results["flickr8k"] = _measure_quality(data_directory, work_directory)
    print_results(results, as_json)


def _compare_times(
    photo_directory: Path,
    work_directory: Path,
    rclip: Rclip | None,
    sample_size: int | None,
    round_count: int,
) -> ResultTable:
    for path in photo_directory.iterdir():
        path.read_bytes()  # Fills the page cache, so that the first command is not penalized.
    log_status(f"Indexing {count_files(photo_directory)} photos")
    samples_by_name = defaultdict(list)
    for _ in range(round_count):
        if rclip:
            run = rclip.rebuild_index(photo_directory, SAMPLE_QUERY)
            samples_by_name["rclip"].append(run.seconds)
        answer_seconds, remaining_seconds = _time_two_stages(photo_directory, work_directory)
        samples_by_name["first answer"].append(answer_seconds)
        samples_by_name["rest of stage 2"].append(remaining_seconds)
        samples_by_name["both stages"].append(answer_seconds + remaining_seconds)
        if sample_size != 0:
            seconds = _time_single_stage(photo_directory, work_directory, sample_size)
            samples_by_name["single stage"].append(seconds)

    medians = {name: statistics.median(samples) for name, samples in samples_by_name.items()}
    table: ResultTable = {}
    for name, seconds in medians.items():
        table[name] = {"seconds": seconds}
        if "rclip" in medians:
            table[name]["speedup over rclip"] = medians["rclip"] / seconds
        if "single stage" in medians:
            table[name]["time / single stage"] = seconds / medians["single stage"]
    return table


def _time_two_stages(photo_directory: Path, work_directory: Path) -> tuple[float, float]:
    """Return the seconds of `search --in` on a new library, and of the `index` after it."""
    with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
        run_nearshot = partial(timing.run_nearshot, Path(temporary_directory, "library"))
        search_run = run_nearshot("search", SAMPLE_QUERY, "--in", photo_directory)
        [status] = run_nearshot("status", "--json").parse_json_lines()
        if status["photos"] != count_files(photo_directory):
            raise click.ClickException(f"nearshot did not embed every file in {photo_directory}.")
        if not status["provisional"]:
            raise click.ClickException(NO_FIRST_STAGE_MESSAGE)
        return search_run.seconds, run_nearshot("index").seconds


def _time_single_stage(
    photo_directory: Path, work_directory: Path, sample_size: int | None
) -> float:
    """Time `index --single-stage`. An extrapolation from `sample_size` counts start-up once."""

    def time_subset(subset_size: int) -> float:
        directory = prepare_subset(subset_size, photo_directory, work_directory)
        return _time_new_index(directory, work_directory, "--single-stage")

    photo_count = count_files(photo_directory)
    if sample_size is None or sample_size >= photo_count:
        return time_subset(photo_count)
    sample_size = max(sample_size, WARMUP_PHOTO_COUNT + 1)
    startup_seconds, sample_seconds = time_subset(WARMUP_PHOTO_COUNT), time_subset(sample_size)
    seconds_per_photo = (sample_seconds - startup_seconds) / (sample_size - WARMUP_PHOTO_COUNT)
    return sample_seconds + (photo_count - sample_size) * max(seconds_per_photo, 0)


def _time_new_index(photo_directory: Path, work_directory: Path, *options: str) -> float:
    with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
        library_path = Path(temporary_directory, "library")
        return timing.run_nearshot(library_path, "index", photo_directory, *options).seconds


def _measure_quality(data_directory: Path, work_directory: Path) -> ResultTable:
    captions = read_flickr_captions(data_directory, "English")
    text_vectors = embed_texts_cached(captions.texts, work_directory)
    provisional_vectors, exact_vectors = get_or_compute_vectors(
        work_directory / "flickr8k-stages.npy",
        partial(_embed_both_stages, data_directory, work_directory),
    )
    provisional_scores = text_vectors @ provisional_vectors.T  # (caption_count, photo_count)
    exact_scores = text_vectors @ exact_vectors.T
    exact_rows = _get_top_rows(exact_scores, HIT_COUNT)
    answer_scores = np.stack(list(map(_refine_scores, provisional_scores, exact_scores)))

    table: ResultTable = {}
    for name, scores in (
        ("first stage alone", provisional_scores),
        ("first answer", answer_scores),
        ("finished library", exact_scores),
    ):
        top_rows = _get_top_rows(scores, HIT_COUNT)
        is_shared = (top_rows[:, :, None] == exact_rows[:, None, :]).any(axis=2)
        is_provisional = np.take_along_axis(scores != exact_scores, top_rows, axis=1)
        table[name] = {
            "recall@1": float((top_rows[:, 0] == captions.photo_rows).mean()),
            f"top-{HIT_COUNT} overlap": float(is_shared.mean()),
            "provisional hits": float(is_provisional.mean()),
            "mean score error": float((scores - exact_scores).mean()),
        }
    return table


def _embed_both_stages(data_directory: Path, work_directory: Path) -> Vectors:
    """Return flickr8k's `(2, photo_count, dimension)` stored vectors after each stage."""
    log_status("Indexing flickr8k in two stages")
    directories = [str(get_flickr_directory(data_directory))]
    with (
        tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory,
        Library(Path(temporary_directory, "library"), device="cpu") as library,
    ):
        index_directories(library.context, directories, stages=Stages.FIRST_ONLY)
        if not library.status().provisional:
            raise click.ClickException(NO_FIRST_STAGE_MESSAGE)
        encoder_id = library.registry.get_text_model().encoder_id
        photo_ids = []
        for path in list_flickr_photos(data_directory):
            photo_id = find_photo_id(library.store, path)
            if photo_id is None:
                raise click.ClickException(f"nearshot did not embed {path}.")
            photo_ids.append(photo_id)
        _, provisional_vectors = load_vectors(library.store, encoder_id, photo_ids)
        library.index()
        _, exact_vectors = load_vectors(library.store, encoder_id, photo_ids)
        library.close()
        # Other benchmarks need the finished library too.
        get_or_create(work_directory / "flickr8k.nearshot", partial(shutil.copytree, library.path))
    return np.stack([provisional_vectors, exact_vectors])


def _refine_scores(provisional_scores: Scores, exact_scores: Scores) -> Scores:
    """Return one query's `(photo_count,)` scores after `search --in` has refined its shortlist."""
    scores = provisional_scores.copy()
    is_provisional = np.ones(len(scores), np.bool_)

    def rank_candidates(hit_count: int) -> list[dict[int, int]]:
        rows = _get_top_rows(scores, hit_count).tolist()
        return [{row: rank for rank, row in enumerate(rows) if is_provisional[row]}]

    def refine_photos(rows: list[int]) -> None:
        scores[rows] = exact_scores[rows]
        is_provisional[rows] = False

    refine_shortlist(rank_candidates, refine_photos, HIT_COUNT)
    return scores


def _get_top_rows(scores: Scores, hit_count: int) -> Ids:
    return np.argsort(-scores, axis=-1)[..., :hit_count]
