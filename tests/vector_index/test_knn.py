"""Exact k-NN agrees with a full sort, and uses a GPU only when FAISS can."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearshot.arrays import l2_normalize
from nearshot.vector_index import knn


def assert_matches_full_sort(result, queries, vectors, k):
    """Compare the returned rows by their scores, which allows for ties."""
    scores, row_indices = result
    assert scores.shape == row_indices.shape == (len(queries), k)
    all_scores = queries @ vectors.T
    hit_count = min(k, len(vectors))
    hit_scores, hit_rows = scores[:, :hit_count], row_indices[:, :hit_count]
    np.testing.assert_allclose(hit_scores, -np.sort(-all_scores)[:, :hit_count], atol=1e-5)
    np.testing.assert_allclose(
        np.take_along_axis(all_scores, hit_rows, axis=1), hit_scores, atol=1e-5
    )
    assert all(len(set(query_rows)) == hit_count for query_rows in hit_rows)
    assert (row_indices[:, hit_count:] == -1).all()
    assert np.isneginf(scores[:, hit_count:]).all()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 12), st.integers(0, 60), st.integers(0, 70), st.integers(0, 99))
def test_search_matches_full_sort_for_any_shape(query_count, vector_count, k, seed):
    rng = np.random.default_rng(seed)
    queries = l2_normalize(rng.normal(size=(query_count, 3)))
    vectors = l2_normalize(rng.integers(-2, 3, size=(vector_count, 3)))  # Produces many ties.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(knn, "_MAX_SCORES_PER_BLOCK", 40)
        patch.setattr(knn, "_QUERIES_PER_BLOCK", 5)
        assert_matches_full_sort(knn.search_knn(queries, vectors, k), queries, vectors, k)

    batches = [(ids, vectors[ids]) for ids in np.array_split(rng.permutation(vector_count), 4)]
    assert_matches_full_sort(knn.search_knn_batches(queries, batches, k), queries, vectors, k)


def test_ties_are_ordered_by_row_index():
    vectors = l2_normalize([[0, 1], [1, 0], [1, 0], [1, 0]])
    result = knn.search_knn(l2_normalize([[1, 0]]), vectors, 4)
    assert result.ids.tolist() == [[1, 2, 3, 0]]


@pytest.mark.parametrize("k", [10, 3000])  # 3000 exceeds the largest k of a GPU search.
@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_large_query_batch_is_exact(device, k):
    pytest.importorskip("faiss")
    if device == "cuda":
        search_device, reason = knn.choose_search_device("cuda")
        if search_device != "cuda":
            pytest.skip(reason)
    rng = np.random.default_rng(0)
    queries = l2_normalize(rng.normal(size=(260, 16)))
    vectors = l2_normalize(rng.normal(size=(2500, 16)))
    if device == "cuda" and k == 10:  # `search_knn` would hide a GPU error by using the CPU.
        result = knn._search_on_gpu(queries, vectors, k)
    else:
        result = knn.search_knn(queries, vectors, k, device="auto")
    assert_matches_full_sort(result, queries, vectors, k)


@pytest.mark.skipif(sys.platform != "linux", reason="faiss-gpu exists only for Linux")
@pytest.mark.parametrize(
    ("device", "probe_program", "expects_gpu"),
    [("auto", "pass", True), ("cpu", "pass", False), ("auto", "import os; os.abort()", False)],
)
def test_gpu_search_needs_device_option_and_passing_probe(
    monkeypatch, device, probe_program, expects_gpu
):
    fake_faiss_gpu = SimpleNamespace(StandardGpuResources=object, get_num_gpus=lambda: 1)
    monkeypatch.setitem(sys.modules, "faiss", fake_faiss_gpu)
    monkeypatch.setattr(knn, "_GPU_PROBE_PROGRAM", probe_program)
    uncached_function = knn.choose_search_device.__wrapped__
    monkeypatch.setattr(knn, "choose_search_device", uncached_function)
    assert knn.should_use_gpu(1000, 10, device) == expects_gpu


def test_cpu_search_imports_neither_faiss_nor_sqlalchemy():
    program = """
import sys, numpy
from nearshot.vector_index.knn import search_knn
search_knn(numpy.eye(3), numpy.eye(3), 2)
assert not {"faiss", "sqlalchemy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
