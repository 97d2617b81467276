"""Latency and robustness of `nearshot serve`, on a large synthetic library.

- `--queries`: the latency of a search request, and how much of it is text encoding.
- `--screens`: the time until Chromium has painted every thumbnail in the viewport.
- `--seconds`: the errors that concurrent clients see while another process indexes.

The queries are distinct flickr8k captions, so the first two parts never hit a server-side cache.
"""

import json
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from pathlib import Path
from random import Random
from statistics import median

import click
import numpy as np

from benchmarks.data.flickr import read_raw_captions
from benchmarks.data.photo_directories import get_flickr_directory
from benchmarks.data.synthetic import prepare_synthetic_library
from benchmarks.support.options import data_option, json_option, work_option
from benchmarks.support.reporting import (
    BenchmarkResults,
    ResultRow,
    ResultTable,
    log_status,
    print_results,
)
from benchmarks.support.server import ApiClient, start_nearshot, start_server
from benchmarks.support.timing import time_call_ms
from nearshot import Library

CLIENT_COUNT = 16
HIT_LIMITS = (20, 80)  # The web page requests 80 hits at a time.
WARMUP_QUERY_COUNT = 10
THUMBNAILS_PER_SEARCH = 8
PAGE_IDLE_MS = 500
INDEXING_POLL_INTERVAL_SECONDS = 0.5

# Submits `queryText` if there is one, and waits until every tile in the viewport is decoded and
# painted. Returns the milliseconds since the submission or since navigation, and the tile count.
FIRST_SCREEN_SCRIPT = """async (queryText) => {
    const waitForFrame = () => new Promise(requestAnimationFrame);
    const previousResults = document.querySelector(".results");
    const startTime = queryText ? performance.now() : 0;
    if (queryText) {
        document.querySelector("[name=q]").value = queryText;
        document.querySelector("#query").requestSubmit();
    }
    while (!document.querySelector(".tile") || (queryText && previousResults.isConnected)) {
        await waitForFrame();
    }
    const visibleImages = [...document.querySelectorAll(".tile img")]
        .filter((image) => image.getBoundingClientRect().top < innerHeight);
    while (!visibleImages.every((image) => image.naturalWidth)) await waitForFrame();
    await Promise.all(visibleImages.map((image) => image.decode()));
    await waitForFrame();
    return [performance.now() - startTime, visibleImages.length];
}"""


@click.command()
@data_option
@work_option
@click.option("--photos", "photo_count", default=100_000, help="Library size.")
@click.option("--queries", "query_count", default=300, help="Timed searches per hit limit.")
@click.option("--screens", "screen_count", default=10, help="Timed page loads.")
@click.option("--seconds", "load_seconds", default=60, help="Duration of the load test.")
@json_option
def command(
    data_directory: Path,
    work_directory: Path,
    photo_count: int,
    query_count: int,
    screen_count: int,
    load_seconds: int,
    as_json: bool,
) -> None:
    """Measure the web server. 0 for --queries, --screens or --seconds skips that part."""
    library_path = prepare_synthetic_library(
        photo_count, data_directory, work_directory, with_thumbnails=True
    )
    captions = sorted({caption.lower() for caption in read_raw_captions(data_directory)})
    queries = iter(Random(0).sample(captions, len(captions)))
    results: BenchmarkResults = {"photos": photo_count}
    with Library(library_path) as library, start_server(library_path) as server_url:
        client = ApiClient(server_url)
        for _ in range(WARMUP_QUERY_COUNT):
            client.send_request("GET", "search", q=next(queries))
            library.registry.get_text_model().encoder.embed_texts([next(queries)])
        if query_count:
            results["query latency, ms"] = {
                f"{limit} hits": _measure_latency(library, client, queries, limit, query_count)
                for limit in HIT_LIMITS
            }
        if screen_count:
            results["first screen, ms"] = _measure_first_screen(server_url, queries, screen_count)
        if load_seconds:
            new_directories = [get_flickr_directory(data_directory), data_directory / "grocery"]
            results[f"{CLIENT_COUNT} clients during indexing"] = _run_load_test(
                library, server_url, list(queries), new_directories, load_seconds
            )
    print_results(results, as_json)


def _measure_latency(
    library: Library, client: ApiClient, queries: Iterator[str], limit: int, query_count: int
) -> ResultRow:
    """Encode each query locally just before sending it, so that both see the same machine load."""
    encoder = library.registry.get_text_model().encoder
    encoding_ms, request_ms = [], []
    for _ in range(query_count):
        query = next(queries)
        send_search = partial(client.send_request, "GET", "search", q=query, limit=limit)
        encoding_ms.append(time_call_ms(partial(encoder.embed_texts, [query])))
        request_ms.append(time_call_ms(send_search))
    return {
        "encoding": median(encoding_ms),
        "median": median(request_ms),
        "median - encoding": median(request_ms) - median(encoding_ms),
        "p99": float(np.percentile(request_ms, 99)),
    }


def _measure_first_screen(server_url: str, queries: Iterator[str], round_count: int) -> ResultTable:
    """In each round, load the page with nothing cached, and then submit a query."""
    from playwright.sync_api import sync_playwright

    chromium_path = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium_path is None:
        raise click.ClickException("Chromium is not on PATH. Install it, or pass --screens 0.")
    load_samples, submit_samples = [], []  # (milliseconds, visible thumbnails)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path)
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        for _ in range(1 + round_count):  # The first round is a warm-up.
            page.goto(server_url, wait_until="commit")
            load_samples.append(page.evaluate(FIRST_SCREEN_SCRIPT))
            page.wait_for_timeout(PAGE_IDLE_MS)
            submit_samples.append(page.evaluate(FIRST_SCREEN_SCRIPT, next(queries)))
            page.wait_for_timeout(PAGE_IDLE_MS)
    table = {}
    for name, samples in ("after submit", submit_samples), ("after page load", load_samples):
        durations_ms, thumbnail_counts = zip(*samples[1:], strict=True)
        table[name] = {
            "median": median(durations_ms),
            "max": max(durations_ms),
            "thumbnails": round(median(thumbnail_counts)),
        }
    return table


def _run_load_test(
    library: Library, server_url: str, queries: list[str], new_directories: list[Path], seconds: int
) -> BenchmarkResults:
    """Run concurrent clients for `seconds`, from the moment that an indexer first commits."""
    initial_photo_count = library.status().photos
    try:
        with start_nearshot(library.path, "index", *new_directories) as indexer:
            while library.status().photos == initial_photo_count and indexer.poll() is None:
                time.sleep(INDEXING_POLL_INTERVAL_SECONDS)
            start_photo_count = library.status().photos
            simulate_client = partial(_simulate_client, server_url, time.monotonic() + seconds)
            query_shards = [queries[index::CLIENT_COUNT] for index in range(CLIENT_COUNT)]
            with ThreadPoolExecutor(CLIENT_COUNT) as executor:
                counts = sum(executor.map(simulate_client, query_shards), Counter[str]())
            is_still_indexing = indexer.poll() is None
            indexed_count = library.status().photos - start_photo_count
    finally:
        for directory in new_directories:  # Restore the cached library for the next run.
            library.forget(directory)
    return {
        "seconds": seconds,
        "searches": counts["searches"],
        "requests": counts["requests"],
        "errors": counts["errors"],
        "photos indexed meanwhile": indexed_count,
        "indexing ran throughout": is_still_indexing,
    }


def _simulate_client(server_url: str, deadline: float, queries: list[str]) -> Counter[str]:
    """Search, fetch thumbnails and details, mark, unmark and search by photo, until `deadline`.

    Returns:
        The counts of "requests", "searches" and "errors".
    """
    client = ApiClient(server_url)
    counts = Counter[str]()

    def send_request(method: str, route: str, body: object = None, **query: object) -> bytes:
        counts["requests"] += 1
        if route == "search":
            counts["searches"] += 1
        return client.send_request(method, route, body, **query)

    while time.monotonic() < deadline:
        text = queries[counts["searches"] % len(queries)]
        try:
            hits = json.loads(send_request("GET", "search", q=text))["hits"]
            for hit in hits[:THUMBNAILS_PER_SEARCH]:
                send_request("GET", f"photos/{hit['id']}/thumbnail")
            top_photo_id = hits[0]["id"]
            send_request("GET", f"photos/{top_photo_id}")
            send_request("PUT", "marks", {"text": text, "photo": top_photo_id, "right": True})
            send_request("DELETE", "marks", text=text)
            send_request("GET", "search", like=top_photo_id)
        except (HTTPException, OSError) as error:
            log_status(str(error))
            counts["errors"] += 1
            client = ApiClient(server_url)
    return counts
