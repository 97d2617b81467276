"""The latency of every command through the CLI, an open `Library` and the HTTP API.

One session adds a directory of grocery classes, searches it, trains on it and forgets it. It runs
once per interface, each on its own copy of the library. The best of `--rounds` runs is reported,
or a single run where a second one would do different work.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from benchmarks.data.photo_directories import SAMPLE_QUERY, get_flickr_directory
from benchmarks.data.synthetic import prepare_synthetic_library
from benchmarks.support import timing
from benchmarks.support.cache import copy_library
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import ResultTable, log_status, print_results
from benchmarks.support.server import ApiClient, start_server
from nearshot import Library

# The argument lists with which `python -m benchmarks all` runs this benchmark.
PUBLISHED_RUNS = [[], ["--photos", "1000000"]]

CLASSIFICATION_LABELS = ("a person", "an animal", "food")
NEW_CLASS_COUNT = 5
BATCH_QUERY_COUNT = 100


@dataclass(frozen=True)
class SessionStep:
    """One operation, as CLI arguments and as the equivalent call on a `Library`.

    `is_repeatable` is false if a second run would do different work than the first.
    `is_required` is true if later steps depend on it.
    """

    name: str
    cli_arguments: Sequence[object]
    call_library: Callable[[Library], object]
    is_repeatable: bool = True
    is_required: bool = False

    def count_runs(self, round_count: int) -> int:
        """Return how many times to run this step."""
        return round_count if self.is_repeatable else 1


@click.command()
@data_option
@work_option
@click.option(
    "--photos",
    "synthetic_photo_count",
    type=click.IntRange(min=1000),
    help="Use a synthetic library of this size. Default: the 1,000 flickr8k photos.",
)
@click.option(
    "--rounds", "round_count", type=click.IntRange(min=1), default=2, help="Runs per command."
)
@click.option(
    "--only",
    "step_names",
    metavar="NAME",
    multiple=True,
    help="Measure only this row, and the indexing of the new photos. Repeatable.",
)
@json_option
def command(
    data_directory: Path,
    work_directory: Path,
    synthetic_photo_count: int | None,
    round_count: int,
    step_names: tuple[str, ...],
    as_json: bool,
) -> None:
    """Measure each command as a new process, as a Python call, and over HTTP."""
    if synthetic_photo_count:
        base_path = prepare_synthetic_library(synthetic_photo_count, data_directory, work_directory)
        timing.run_nearshot(base_path, "search", SAMPLE_QUERY)  # Builds the vector index.
    else:
        base_path = work_directory / "flickr8k.nearshot"
        timing.index_directories(base_path, get_flickr_directory(data_directory))

    def measure_best_ms(step: SessionStep, function: Callable[[], object]) -> float:
        return min(timing.time_call_ms(function) for _ in range(step.count_runs(round_count)))

    table: ResultTable = {}
    with tempfile.TemporaryDirectory(dir=work_directory) as session_directory:
        new_directory = Path(session_directory, "new")
        steps = _select_steps(_prepare_session(data_directory, new_directory), step_names)

        with copy_library(base_path) as library_path:
            for step in steps:
                log_status(step.name)
                runs = [
                    timing.run_nearshot(library_path, *step.cli_arguments)
                    for _ in range(step.count_runs(round_count))
                ]
                best_run = min(runs, key=lambda run: run.seconds)
                table[step.name] = {
                    "cli_ms": best_run.seconds * 1000,
                    "cli_peak_mb": best_run.peak_mb,
                }

        with copy_library(base_path) as library_path, Library(library_path) as library:
            photo_count = library.status().photos
            for step in steps:
                call = partial(step.call_library, library)
                table[step.name]["python_ms"] = measure_best_ms(step, call)

        with copy_library(base_path) as library_path:
            timing.index_directories(library_path, new_directory)
            with start_server(library_path) as server_url:
                requests = _build_http_requests(ApiClient(server_url), new_directory)
                for step in steps:
                    if step.name in requests:
                        table[step.name]["http_ms"] = measure_best_ms(step, requests[step.name])
    print_results({f"{photo_count:,} photos": table}, as_json)


def _select_steps(steps: list[SessionStep], step_names: Sequence[str]) -> list[SessionStep]:
    """Return the named and the required steps, or all steps if `step_names` is empty."""
    unknown_names = sorted(set(step_names) - {step.name for step in steps})
    if unknown_names:
        raise click.BadParameter(f"No row is named {unknown_names[0]!r}.", param_hint="--only")
    return [step for step in steps if not step_names or step.is_required or step.name in step_names]


def _prepare_session(data_directory: Path, new_directory: Path) -> list[SessionStep]:
    """Copy photos to `new_directory`, write a query file next to it, and return the steps."""
    for class_directory in sorted((data_directory / "grocery/train").iterdir())[:NEW_CLASS_COUNT]:
        destination = new_directory / class_directory.name
        shutil.copytree(class_directory, destination, copy_function=shutil.copyfile)
    new_paths = sorted(new_directory.glob("*/*"))
    path_a, path_b = new_paths[:2]
    unindexed_path = min((data_directory / "camera/jpeg").iterdir())
    queries = [f"a photo of {index} things" for index in range(BATCH_QUERY_COUNT)]
    queries_path = new_directory.with_name("queries.txt")
    queries_path.write_text("\n".join(queries))
    export_path = new_directory.with_name("vectors.npz")
    return [
        SessionStep("status", ["status"], Library.status),
        SessionStep(
            "status --check", ["status", "--check"], lambda library: library.status(check=True)
        ),
        SessionStep("models list", ["models", "list"], Library.list_models),
        SessionStep(
            "search TEXT", ["search", SAMPLE_QUERY], lambda library: library.search(SAMPLE_QUERY)
        ),
        SessionStep(
            f"index, {len(new_paths)} new photos",
            ["index", new_directory],
            lambda library: library.index(new_directory),
            is_repeatable=False,
            is_required=True,
        ),
        SessionStep(
            "index, nothing new",
            ["index", new_directory],
            lambda library: library.index(new_directory),
        ),
        SessionStep(
            "search --in",
            ["search", SAMPLE_QUERY, "--in", new_directory],
            lambda library: library.search(SAMPLE_QUERY, folders=[new_directory]),
        ),
        SessionStep(
            "search --after",
            ["search", SAMPLE_QUERY, "--after", "2020"],
            lambda library: library.search(SAMPLE_QUERY, after="2020"),
        ),
        SessionStep(
            "search --all",
            ["search", SAMPLE_QUERY, "--all"],
            lambda library: library.search(SAMPLE_QUERY, limit=None),
        ),
        SessionStep(
            "search --like, indexed",
            ["search", "--like", path_a],
            lambda library: library.search(like=[path_a]),
        ),
        SessionStep(
            "search --like, new",
            ["search", "--like", unindexed_path],
            lambda library: library.search(like=[unindexed_path]),
            is_repeatable=False,
        ),
        SessionStep(
            f"search --queries, {len(queries)} texts",
            ["search", "--queries", queries_path],
            lambda library: list(library.search_each(queries)),
            is_repeatable=False,
        ),
        SessionStep(
            "classify",
            ["classify", *CLASSIFICATION_LABELS],
            lambda library: list(library.classify(CLASSIFICATION_LABELS)),
        ),
        SessionStep("export", ["export", export_path], lambda library: library.export(export_path)),
        SessionStep(
            "duplicates --in",
            ["duplicates", "--in", new_directory],
            lambda library: library.duplicates(folders=[new_directory]),
            is_repeatable=False,
        ),
        SessionStep(
            "compare", ["compare", path_a, path_b], lambda library: library.compare(path_a, path_b)
        ),
        SessionStep(
            "mark",
            ["mark", "fruit", "--right", path_a],
            lambda library: library.mark("fruit", [path_a]),
        ),
        SessionStep(
            "search, with a mark", ["search", "fruit"], lambda library: library.search("fruit")
        ),
        SessionStep(
            "unmark",
            ["unmark", "fruit"],
            lambda library: library.unmark("fruit"),
            is_repeatable=False,
        ),
        SessionStep(
            "evaluate",
            ["evaluate", "--folders", new_directory],
            lambda library: library.evaluate(folders=new_directory),
        ),
        SessionStep(
            "train",
            ["train", "--folders", new_directory],
            lambda library: library.train(folders=new_directory),
            is_repeatable=False,
        ),
        SessionStep(
            "forget",
            ["forget", new_directory],
            lambda library: library.forget(new_directory),
            is_repeatable=False,
        ),
    ]


def _build_http_requests(client: ApiClient, new_directory: Path) -> dict[str, Callable[[], object]]:
    """Return the HTTP equivalent of each step that has one, by step name."""
    search = partial(client.send_request, "GET", "search")
    roots_by_key = json.loads(client.send_request("GET", "settings"))["folders"]
    [root_key] = [key for key, path in roots_by_key.items() if Path(path) == new_directory]
    photo_id = json.loads(search(q=SAMPLE_QUERY, folder=root_key))["hits"][0]["id"]
    mark_body = {"text": "fruit", "photo": photo_id, "right": True}
    return {
        "status": partial(client.send_request, "GET", "status"),
        "search TEXT": partial(search, q=SAMPLE_QUERY),
        # Unlike the other two interfaces, this request rescans every root directory.
        "index, nothing new": partial(client.run_job, "index", {}),
        "search --in": partial(search, q=SAMPLE_QUERY, folder=root_key),
        "search --after": partial(search, q=SAMPLE_QUERY, after="2020"),
        "search --like, indexed": partial(search, like=photo_id),
        "mark": partial(client.send_request, "PUT", "marks", mark_body),
        "search, with a mark": partial(search, q="fruit"),
        "unmark": partial(client.send_request, "DELETE", "marks", text="fruit"),
    }
