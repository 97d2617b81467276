"""Smoke tests of the benchmarks that calibrate and evaluate the encoders."""

import numpy as np

from nearshot.encoders.export import quantization


def test_encoders_benchmark(run_benchmark, work_root):
    results = run_benchmark("encoders")
    assert len(results["recall@1"]) == 3
    assert len(results["match threshold"]) == 4
    for table_name in ("recall@1", "text mAP", "match threshold"):
        for row in results[table_name].values():
            assert all(0 <= value <= 1 for value in row.values()), row
    assert min(row["cosine"] for row in results["conversion"].values()) >= 0.99
    assert list(results["text tower"]) == ["as converted", "dynamic int8"]

    [library_path] = work_root.glob("*/flickr8k.nearshot")
    library_option = f"--library={library_path}"
    reused_results = run_benchmark("encoders", "--no-fp32", "--no-text-timing", library_option)
    assert reused_results["text mAP"] == results["text mAP"]


def test_ranges_benchmark(run_benchmark, tmp_path, monkeypatch):
    for tower in ("photo", "text"):  # The package's own files must not be overwritten.
        monkeypatch.setitem(quantization.RANGES_PATHS, tower, tmp_path / f"{tower}.npz")
    run_benchmark("ranges")
    for tower, block_count in (("photo", 2), ("text", 1)):
        with np.load(tmp_path / f"{tower}.npz") as arrays:
            assert set(arrays) == {
                f"{block_index}.{name}"
                for block_index in range(block_count)
                for name in quantization.LINEAR_LAYER_NAMES
            }
            for minima, maxima, means in arrays.values():
                assert np.all((minima <= means) & (means <= maxima))
