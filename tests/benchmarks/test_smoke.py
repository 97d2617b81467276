"""Every benchmark runs at a small size, and reports plausible results.

The test of benchmark NAME is called `test_NAME_benchmark`.
"""

import importlib
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from benchmarks.__main__ import BenchmarkGroup
from benchmarks.data import photo_directories, synthetic
from benchmarks.support import throughput
from nearshot.encoders.export import quantization
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.trainer.finetune import networks, self_supervised
from tests.support import benchmark_data

BENCHMARK_NAMES = BenchmarkGroup().list_commands(None)


@pytest.fixture
def set_constants(monkeypatch):
    """Return a function that overrides constants of the module `benchmarks.NAME`."""

    def set_values(name, **values):
        module = importlib.import_module(f"benchmarks.{name}")
        for constant_name, value in values.items():
            monkeypatch.setattr(module, constant_name, value)

    return set_values


@pytest.fixture(autouse=True)
def _reduce_shared_sizes(monkeypatch):
    monkeypatch.setattr(photo_directories, "CAMERA_IMAGE_SIZE", (400, 300))
    monkeypatch.setattr(synthetic, "QUERY_PHOTO_COUNT", 5)
    monkeypatch.setattr(synthetic, "RARE_CAMERA_INTERVAL", 100)
    monkeypatch.setattr(networks, "create_small_resnet", _create_narrow_resnet)
    # Each worker process of a DataLoader would import torch again.
    monkeypatch.setattr(throughput, "DataLoader", partial(_create_loader, throughput.DataLoader))


def _create_narrow_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return EncoderModel(transformers.ResNetModel(config), networks.create_preprocessor_config(32))


def _create_loader(loader_class, *arguments, **options):
    return loader_class(*arguments, **options | {"num_workers": 0})


@pytest.fixture
def ranges_path(run_benchmark, tmp_path, monkeypatch):
    """Run `ranges` on the tiny model, without overwriting the package's own file."""
    monkeypatch.setattr(quantization, "RANGES_PATH", tmp_path / "ranges.npz")
    run_benchmark("ranges")
    return quantization.RANGES_PATH


def get_column(table, column_name):
    return [row[column_name] for row in table.values()]


def assert_fractions(values):
    values = list(values)
    assert values
    assert all(0 <= value <= 1 for value in values), values


def assert_positive(values):
    values = list(values)
    assert values
    assert all(value > 0 for value in values), values


@pytest.mark.parametrize("name", BENCHMARK_NAMES)
def test_benchmark_has_smoke_test(name):
    test_names = [key for key in globals() if key.startswith("test_")]
    assert f"test_{name}_benchmark" in test_names


def test_all_benchmark(run_benchmark, work_root, monkeypatch, capfd):
    group, published_names = BenchmarkGroup(), set()
    for line in run_benchmark("all", "--dry-run").splitlines():
        name, *arguments = shlex.split(line.removeprefix("$ python -m benchmarks "))
        group.get_command(None, name).make_context(name, arguments).close()  # Parses the arguments.
        published_names.add(name)
    assert published_names == set(BENCHMARK_NAMES) - {"all", "gpu", "ranges"}

    monkeypatch.chdir(Path(__file__).parents[2])
    small_run = [["--kills=0", "--json"]]
    monkeypatch.setattr("benchmarks.crashes.PUBLISHED_RUNS", small_run, raising=False)
    run_benchmark("all", *(f"--skip={name}" for name in BENCHMARK_NAMES if name != "crashes"))
    assert '"kills": 0' in capfd.readouterr().out
    [work_directory] = work_root.iterdir()
    assert (work_directory / "crashes/uninterrupted").is_dir()


def test_captions_benchmark(run_benchmark):
    table = run_benchmark("captions", "--rows=1000")["1,000 rows"]
    assert list(table) == ["evaluate", "train"]
    assert_positive(get_column(table, "seconds"))


def test_claims_benchmark(run_benchmark, set_constants, tmp_path, monkeypatch):
    set_constants("claims", SEEDS=range(1), COLLAPSE_STEP_COUNT=40)
    monkeypatch.setattr(self_supervised, "MAX_VALIDATION_PHOTOS", 8)
    results = run_benchmark("claims", "--epochs=1", "--plot", tmp_path / "plot.png")
    collapse_table, *retrieval_tables = results.values()
    collapsed_variance = collapse_table["positives only"]["total variance"]
    assert collapsed_variance < collapse_table["with negatives"]["total variance"]
    assert [len(table) for table in retrieval_tables] == [2, 5, 5, 3, 2]
    for table in retrieval_tables:
        assert_fractions(get_column(table, "mAP"))
    with Image.open(tmp_path / "plot.png") as plot:
        assert plot.size == (960, 512)


def test_cold_start_benchmark(run_benchmark):
    results = run_benchmark("cold_start", "--rounds=1")
    assert results["one query"]["nearshot"]["nearshot speedup"] == 1
    assert_positive(get_column(results["start-up"], "seconds"))


def test_commands_benchmark(run_benchmark, set_constants):
    set_constants("commands", NEW_CLASS_COUNT=2)
    table = run_benchmark("commands", "--rounds=1")[f"{benchmark_data.FLICKR_PHOTO_COUNT} photos"]
    assert {"status", "index, 32 new photos", "train", "forget"} <= table.keys()
    assert_positive(get_column(table, "cli_ms") + get_column(table, "python_ms"))
    assert table["search TEXT"]["http_ms"] > 0


def test_crashes_benchmark(run_benchmark):
    results = run_benchmark("crashes", "--kills=2", use_subprocesses=True)
    assert results["kills"] == results["integrity checks passed"] == 2
    assert results["trials"] == results["trials equal to reference"] >= 1
    assert results["search errors"] == []


def test_decoding_benchmark(run_benchmark, set_constants):
    decoding = importlib.import_module("benchmarks.decoding")
    patterns = {
        name: pattern for name, pattern in decoding.SAMPLE_PATTERNS.items() if "RAW" not in name
    }
    huge_files = {name: ((640, 480), options) for name, (_, options) in decoding.HUGE_FILES.items()}
    set_constants("decoding", SAMPLE_PATTERNS=patterns, HUGE_FILES=huge_files)
    results = run_benchmark("decoding")
    assert (
        results["CPU ms per photo"].keys() == patterns.keys() | decoding.CONVERSION_OPTIONS.keys()
    )
    assert min(get_column(results["reduced vs. full decode"], "mean cosine")) > 0.9
    assert results["huge files"].keys() == huge_files.keys()
    assert_positive(get_column(results["huge files"], "file_mb"))


def test_duplicates_benchmark(run_benchmark, set_constants):
    set_constants("duplicates", UKBENCH_OBJECT_COUNT=0, GROCERY_CLASS_COUNT=0, FLICKR_PHOTO_COUNT=1)
    set_constants("duplicates", PAGE_PAIR_COUNT=1, COLLAGE_COUNTS=(12,))
    parts = [part for [part] in importlib.import_module("benchmarks.duplicates").PUBLISHED_RUNS]
    results = {part: run_benchmark("duplicates", part) for part in parts}

    methods = results["quality"]["method"]
    assert_fractions(get_column(methods, "precision") + get_column(methods, "recall"))
    assert methods["nearshot"]["precision"] == 1
    assert methods["nearshot"]["recall"] > 0
    assert list(results["speed"]["set"]) == ["variants", "ordinary"]
    assert_positive(get_column(results["speed"]["set"], "first_run_s"))
    assert results["rerun"]["photos"]["12"]["groups"] >= 1


def test_encoders_benchmark(run_benchmark):
    results = run_benchmark("encoders")
    assert len(results["recall@1"]) == 3
    assert_fractions(get_column(results["recall@1"], "English"))
    assert len(results["match threshold"]) == 4
    for row in results["match threshold"].values():
        assert_fractions(row.values())
    assert min(get_column(results["conversion"], "cosine")) > 0.85


def test_gpu_benchmark(run_benchmark):
    sizes = ["--photos=6", "--batch-size=2", "--vectors=100"]
    results = run_benchmark("gpu", "--device=cpu", "--tiny", *sizes)
    assert_positive(get_column(results["embedding"], "photos/s"))
    assert_positive(get_column(results["training"], "photos/s"))
    assert results["search"]["recall"] == 1


def test_heads_benchmark(run_benchmark, set_constants):
    set_constants("heads", NEGATIVES_SEED_COUNT=1, PAIR_SPLIT_COUNT=1)
    # A random model ranks few relevant photos among the first hits.
    set_constants("heads", MARKED_CLASS_COUNT=3, MARKED_HIT_COUNT=80)
    results = run_benchmark("heads")
    assert list(results) == ["folders", "negatives", "marks", "pairs", "captions", "shuffled"]
    for table in (results["folders"]["metric"], results["pairs"], results["captions"]["recall@1"]):
        assert_fractions(get_column(table, "before") + get_column(table, "after"))
    assert_fractions(get_column(results["negatives"], "seed 0"))
    assert_fractions(get_column(results["marks"]["mAP"], "marked classes"))
    assert results["shuffled"]["promoted"] is False


def test_indexing_benchmark(run_benchmark, set_constants):
    set_constants("indexing", MEMORY_PHOTO_COUNTS=(3,))
    results = run_benchmark("indexing", "--small=18", "--sample=16", "--large=2", "--rounds=1")
    for name in ("small photos", "12 MP JPEGs"):
        assert len(results[name]) == 4  # Both models, ONNX Runtime and transformers.
        assert_positive(get_column(results[name], "photos/s"))
    assert results["memory"]["3 photos"]["peak_mb"] > 0


def test_merging_benchmark(run_benchmark, ranges_path):
    results = run_benchmark("merging", "--schedule=0,48")
    assert results["selection"]["0,48"]["mean tokens per layer"] == (196 + 148) / 2
    assert_fractions(get_column(results["selection"] | results["held out"], "recall@1"))


def test_ranges_benchmark(ranges_path):
    with np.load(ranges_path) as arrays:
        assert set(arrays) == {
            f"{layer}.{name}" for layer in (0, 1) for name in quantization.LINEAR_LAYER_NAMES
        }
        for minima, maxima, means in arrays.values():
            assert np.all((minima <= means) & (means <= maxima))


def test_refresh_benchmark(run_benchmark):
    results = run_benchmark("refresh", "--files=20", "--renamed=5")
    assert_positive(results["seconds"].values())
    assert (results["rename"]["moved"], results["rename"]["embedded"]) == (5, 0)


def test_scale_benchmark(run_benchmark, set_constants):
    set_constants(
        "scale", ADDED_PHOTO_COUNT=benchmark_data.UKBENCH_OBJECT_COUNT, FILTERED_QUERY_COUNT=3
    )
    # With fewer than 2,000 photos, a search saves no index file.
    results = run_benchmark("scale", "--photos=2100", "--rounds=1")
    # An index of this size is exact.
    assert results["recall_text"] == results["recall_photo"] == 1
    assert get_column(results["filters"], "recall") == [1, 1, 1]
    assert_positive(results[name] for name in ("index_bytes_per_photo", "cold_s", "add_s"))


def test_scratch_benchmark(run_benchmark):
    table = run_benchmark("scratch", "--method=moco")["embeddings"]
    assert list(table) == ["untrained", "color histogram", "moco"]
    assert_fractions(get_column(table, "mAP"))
    assert table["color histogram"]["top-1"] > 0.5  # The classes differ in color.


def test_serving_benchmark(run_benchmark, set_constants):
    set_constants("serving", CLIENT_COUNT=2, WARMUP_QUERY_COUNT=1)
    screen_count = 1 if shutil.which("chromium") else 0
    sizes = ["--photos=1000", "--queries=2", f"--screens={screen_count}", "--seconds=1"]
    results = run_benchmark("serving", *sizes)
    assert_positive(get_column(results["query latency, ms"], "median"))
    if screen_count:
        assert_positive(get_column(results["first screen, ms"], "thumbnails"))
    load_test = results["2 clients during indexing"]
    assert load_test["searches"] > 0
    assert load_test["errors"] == 0


def test_throughput_benchmark(run_benchmark):
    table = run_benchmark("throughput", "--batch-size=2", "--steps=1")["training"]
    assert list(table) == ["transformers baseline", "--tune full", "--tune lora"]
    assert_positive(get_column(table, "photos/s"))


def test_tuning_benchmark(run_benchmark):
    table = run_benchmark("tuning", "--tune=lora")["model"]
    assert list(table) == ["pretrained", "lora"]
    assert_fractions(get_column(table, "text mAP") + get_column(table, "search R-precision"))
