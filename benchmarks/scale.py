"""Recall, latency, memory and disk use of a large synthetic library.

- `rebuild`: a search command that has to rebuild the vector index, and the bytes per photo.
- `search`: recall@10 and latency of `Library.search`, without and with filters, compared with
  FAISS's flat index. The queries are real texts and held-out photos. Text encoding is excluded.
- `cold`: one query in a new process, compared with rclip on as many vectors.
- `changes`: indexing 100 new photos, compared with indexing them into an empty library.
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

from benchmarks.data import synthetic
from benchmarks.data.flickr import read_raw_captions
from benchmarks.data.photo_directories import SAMPLE_QUERY, get_flickr_directory
from benchmarks.peers.exact_search import IdPredicate, compute_recall, search_exhaustively
from benchmarks.peers.rclip import Rclip, rclip_option
from benchmarks.support import timing
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import BenchmarkResults, ResultRow, log_status, print_results
from benchmarks.support.timing import CommandRun
from nearshot import Library
from nearshot.arrays import Vectors
from nearshot.encoders.tokenizer import normalize_text
from nearshot.store.database import CATALOG_FILENAME
from nearshot.store.photos import iter_vector_batches, load_vectors

# The argument lists with which `python -m benchmarks all` runs this benchmark.
PUBLISHED_RUNS = [
    ["--photos", "100000"],
    ["--photos", "1000000"],
    ["--photos", "10000000", "--part=rebuild", "--part=search", "--part=cold"],
]

PART_NAMES = ("rebuild", "search", "cold", "changes")
NEIGHBOR_COUNT = 10
CAPTION_STRIDE = 50
FILTERED_QUERY_COUNT = 40
ADDED_PHOTO_COUNT = 100  # The number of files in ukbench/first_view.
CHANGES_ROUND_COUNT = 3
UNFILTERED = "none"


@dataclass(frozen=True)
class FilterCase:
    """Keyword arguments of `Library.search`, and an independent test of which photos pass them."""

    search_options: dict[str, Any]
    accepts_ids: IdPredicate


@click.command()
@data_option
@work_option
@rclip_option
@click.option(
    "--photos", "photo_count", type=click.IntRange(min=1000), default=100_000, help="Library size."
)
@click.option(
    "--rounds", "round_count", type=click.IntRange(min=1), default=5, help="Runs per cold search."
)
@click.option(
    "--part",
    "parts",
    type=click.Choice(PART_NAMES),
    multiple=True,
    default=PART_NAMES,
    help="Run only these parts.",
)
@json_option
def command(
    data_directory: Path,
    work_directory: Path,
    rclip_executable: Path | None,
    photo_count: int,
    round_count: int,
    parts: tuple[str, ...],
    as_json: bool,
) -> None:
    """Measure search in a large synthetic library, with real text and photo queries."""
    library_path = synthetic.prepare_synthetic_library(photo_count, data_directory, work_directory)
    results: BenchmarkResults = {"photos": photo_count}
    if "rebuild" in parts:
        results |= _measure_rebuild(library_path, photo_count)
    if "search" in parts:
        with Library(library_path) as library:
            results |= _measure_search(library, photo_count, _read_query_texts(data_directory))
    if "cold" in parts:
        runners = {"nearshot": partial(timing.run_nearshot, library_path, "search", SAMPLE_QUERY)}
        if rclip_executable:
            flickr_directory = get_flickr_directory(data_directory)
            rclip = Rclip.prepare(rclip_executable, work_directory, f"scale-{photo_count}")
            rclip.fill_index(flickr_directory, photo_count)
            runners["rclip"] = partial(rclip.run_search, SAMPLE_QUERY, flickr_directory)
        log_status("Searching from a cold start")
        results |= _summarize_cold_searches(timing.compare_commands(runners, round_count))
    if "changes" in parts:
        results |= _measure_adding_photos(library_path, data_directory / "ukbench/first_view")
    print_results(results, as_json)


def _measure_rebuild(library_path: Path, photo_count: int) -> ResultRow:
    index_directory = library_path / "cache" / "index"
    shutil.rmtree(index_directory, ignore_errors=True)
    log_status("Rebuilding the index")
    run = timing.run_nearshot(library_path, "search", SAMPLE_QUERY)
    index_bytes = sum(path.stat().st_size for path in index_directory.glob("*"))
    return {
        "rebuild_s": run.seconds,
        "rebuild_peak_mb": run.peak_mb,
        "catalog_bytes_per_photo": (library_path / CATALOG_FILENAME).stat().st_size / photo_count,
        "index_bytes_per_photo": index_bytes / photo_count,
    }


def _read_query_texts(data_directory: Path) -> list[str]:
    """Return some captions, and the grocery class names, whose similar photos are hard to rank."""
    captions = read_raw_captions(data_directory)[::CAPTION_STRIDE]
    class_directories = sorted((data_directory / "grocery/test").iterdir())
    class_names = [directory.name.replace("-", " ") for directory in class_directories]
    return [normalize_text(text) for text in captions + class_names]


def _build_filter_cases(photo_count: int) -> dict[str, FilterCase]:
    median_time = synthetic.START_TIME + (synthetic.END_TIME - synthetic.START_TIME) / 2
    return {
        UNFILTERED: FilterCase({}, lambda ids: ids > 0),
        "50%, by date": FilterCase(
            {"after": median_time}, lambda ids: 2 * (ids - 1) >= photo_count
        ),
        "1%, by directory": FilterCase(
            {"folders": [synthetic.get_top_directory(0)], "refresh": False},
            lambda ids: ids <= photo_count // synthetic.TOP_DIRECTORY_COUNT,
        ),
        "0.01%, by camera": FilterCase(
            {"camera": synthetic.RARE_CAMERA}, lambda ids: ids % synthetic.RARE_CAMERA_INTERVAL == 0
        ),
    }


def _measure_search(library: Library, photo_count: int, texts: list[str]) -> BenchmarkResults:
    """Measure all of `Library.search` except text encoding, which a lookup replaces."""
    library.warm()
    model = library.registry.get_text_model()
    vectors_by_text = {text: model.encoder.embed_texts([text])[0] for text in texts}
    query_photo_ids = synthetic.get_query_photo_ids(photo_count)
    _, query_photo_vectors = load_vectors(library.store, model.encoder_id, query_photo_ids)
    # Both have one entry per query: first the texts, then the photos.
    query_options: list[dict[str, Any]] = [{"text": text} for text in texts]
    query_options += [{"like": [photo_id]} for photo_id in query_photo_ids]
    query_vectors = np.vstack([[vectors_by_text[text] for text in texts], query_photo_vectors])

    log_status("Searching exhaustively")
    cases = _build_filter_cases(photo_count)
    exact_top_scores, flat_ms = search_exhaustively(
        query_vectors,
        iter_vector_batches(library.store, model.encoder_id, 0, photo_count),
        {name: case.accepts_ids for name, case in cases.items()},
        NEIGHBOR_COUNT,
    )

    def look_up_texts(query_texts: Sequence[str]) -> Vectors:
        return np.array([vectors_by_text[text] for text in query_texts])

    def measure_queries(case_name: str, query_indices: Iterable[int]) -> ResultRow:
        case = cases[case_name]
        recalls, latencies_ms = [], []
        for index in query_indices:
            options = query_options[index] | case.search_options
            start_time = time.perf_counter()
            hits = library.search(**options, limit=NEIGHBOR_COUNT)
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
            hit_ids, hit_vectors = load_vectors(
                library.store, model.encoder_id, [hit.id for hit in hits]
            )
            # Without hits, the loaded array has no dimension to multiply along.
            hit_vectors = hit_vectors.reshape(len(hit_ids), query_vectors.shape[1])
            hit_scores = hit_vectors[case.accepts_ids(hit_ids)] @ query_vectors[index]
            recalls.append(compute_recall(hit_scores, exact_top_scores[case_name][index]))
        median_ms, p95_ms = np.percentile(latencies_ms, [50, 95])
        return {"recall": statistics.mean(recalls), "median_ms": median_ms, "p95_ms": p95_ms}

    log_status("Searching with nearshot")
    query_count = len(query_options)
    filtered_indices = np.linspace(0, query_count - 1, FILTERED_QUERY_COUNT).astype(int)
    with mock.patch.object(model.encoder, "embed_texts", look_up_texts):
        text_row = measure_queries(UNFILTERED, range(len(texts)))
        photo_row = measure_queries(UNFILTERED, range(len(texts), query_count))
        filter_table = {
            name: measure_queries(name, filtered_indices) for name in cases if name != UNFILTERED
        }
    search_ms = max(text_row["median_ms"], photo_row["median_ms"])
    return {
        "recall_text": text_row["recall"],
        "recall_photo": photo_row["recall"],
        "search_ms": search_ms,
        "flat_ms": flat_ms,
        "speedup_over_flat": flat_ms / search_ms,
        "queries": {"text": text_row, "photo": photo_row},
        "filters": filter_table,
    }


def _summarize_cold_searches(timings: dict[str, ResultRow]) -> ResultRow:
    row = {"cold_s": timings["nearshot"]["seconds"], "peak_mb": timings["nearshot"]["peak_mb"]}
    if "rclip" in timings:
        row["rclip_s"] = timings["rclip"]["seconds"]
        row["rclip_peak_mb"] = timings["rclip"]["peak_mb"]
        row["speedup_over_rclip"] = row["rclip_s"] / row["cold_s"]
    return row


def _measure_adding_photos(library_path: Path, photo_directory: Path) -> ResultRow:
    """Time whole `index` commands. The empty library shows how much of that is embedding."""
    log_status(f"Adding and forgetting {ADDED_PHOTO_COUNT} photos")

    def add_to_empty_library() -> CommandRun:
        with tempfile.TemporaryDirectory() as library_directory:
            return timing.run_nearshot(Path(library_directory), "index", photo_directory)

    def add_to_large_library() -> CommandRun:
        run = timing.run_nearshot(library_path, "index", photo_directory, "--json")
        timing.run_nearshot(library_path, "forget", photo_directory)
        [index_report] = run.parse_json_lines()
        if index_report["embedded"] != ADDED_PHOTO_COUNT:
            raise click.ClickException(
                f"Expected to embed {ADDED_PHOTO_COUNT} photos, got {index_report['embedded']}. "
                "If an interrupted run left them in the library, they are gone now: run again."
            )
        return run

    runners = {"add_to_empty_s": add_to_empty_library, "add_s": add_to_large_library}
    timings = timing.compare_commands(runners, CHANGES_ROUND_COUNT, warm_up=False)
    return {name: row["seconds"] for name, row in timings.items()}
