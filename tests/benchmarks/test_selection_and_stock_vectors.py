"""`benchmarks commands --only`, and the benchmark that regenerates the shipped stock vectors."""

import numpy as np

from nearshot.encoders import checkpoints
from nearshot.registry.stock_queries import REGRESSION_QUERIES
from nearshot.trainer.data import stock_vectors


def test_stock_vectors_benchmark(run_benchmark, tmp_path, monkeypatch):
    monkeypatch.setattr(stock_vectors, "STOCK_VECTORS_PATH", tmp_path / "stock_vectors.npz")
    run_benchmark("stock_vectors")
    vectors_by_text = stock_vectors.load_stock_vectors(checkpoints.DEFAULT_CHECKPOINT.revision)
    norms = np.linalg.norm([vectors_by_text[text] for text in REGRESSION_QUERIES], axis=1)
    np.testing.assert_allclose(norms, 1, atol=1e-5)


def test_commands_benchmark_measures_only_selected_rows(run_benchmark):
    [table] = run_benchmark("commands", "--rounds=1", "--only=export").values()
    assert [name.partition(",")[0] for name in table] == ["index", "export"]
