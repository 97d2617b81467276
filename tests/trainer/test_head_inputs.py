"""The shipped stock vectors, the principal axes, and the imports that precede a head's training."""

import subprocess
import sys

import numpy as np
import pytest

from nearshot.arrays import l2_normalize
from nearshot.encoders.checkpoints import DEFAULT_CHECKPOINT
from nearshot.registry.stock_queries import DISTILLATION_QUERIES, REGRESSION_QUERIES
from nearshot.trainer.data import stock_vectors
from nearshot.trainer.data.embeddings import EmbeddingLoader
from nearshot.trainer.heads.adapters import MAX_ADAPTER_RANK, compute_principal_axes


def test_shipped_vectors_cover_the_stock_queries_of_the_default_model_only():
    vectors_by_text = stock_vectors.load_stock_vectors(DEFAULT_CHECKPOINT.revision)
    assert vectors_by_text.keys() == {*DISTILLATION_QUERIES, *REGRESSION_QUERIES}
    assert stock_vectors.load_stock_vectors("another revision") == {}


def test_shipped_vector_replaces_a_query_but_not_a_training_text(library, tmp_path, monkeypatch):
    model = library.registry.get_text_model()
    shipped = np.eye(1, model.encoder.spec.dimension, dtype=np.float32)
    monkeypatch.setattr(stock_vectors, "STOCK_VECTORS_PATH", tmp_path / "stock_vectors.npz")
    stock_vectors.save_stock_vectors(model.checkpoint.revision, ["cat"], shipped)
    cat, dog = model.encoder.embed_texts(["cat", "dog"])
    loader = EmbeddingLoader(library.context, model, np.arange(0))

    np.testing.assert_allclose(loader.embed_texts(["cat"]), shipped)
    np.testing.assert_allclose(loader.embed_texts(["cat", "dog"]), [shipped[0], dog], atol=2e-3)
    np.testing.assert_allclose(loader.embed_text_table(["cat"])(np.arange(1)), [cat], atol=2e-3)


@pytest.mark.parametrize("shape", [(5, 32), (40, 32), (MAX_ADAPTER_RANK + 10, 256)])
def test_principal_axes_are_the_top_eigenvectors(shape):
    embeddings = l2_normalize(np.random.default_rng(0).standard_normal(shape))
    second_moments = embeddings.T @ embeddings / len(embeddings)
    rank = min(MAX_ADAPTER_RANK, *shape)
    variances, axes = compute_principal_axes(embeddings)
    np.testing.assert_allclose(variances, np.linalg.eigvalsh(second_moments)[-rank:], atol=1e-5)
    np.testing.assert_allclose(axes.T @ second_moments @ axes, np.diag(variances), atol=1e-5)


def test_pipeline_module_leaves_the_import_of_torch_to_its_thread():
    script = "import sys, nearshot.trainer.pipeline; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
