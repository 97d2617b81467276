"""Repeated query texts are not encoded again."""

from unittest import mock

import numpy as np

from nearshot.retrieval import texts


def test_only_texts_outside_the_bounded_cache_are_encoded(library, monkeypatch):
    model = library.registry.get_text_model()
    dog, cat = model.encoder.embed_texts(["dog", "cat"])
    spy = mock.Mock(wraps=model.encoder.embed_texts)
    monkeypatch.setattr(model.encoder, "embed_texts", spy)
    monkeypatch.setattr(texts, "_MAX_CACHED_TEXT_COUNT", 2)

    vectors = texts.embed_texts(model, ["dog", "cat", "dog"])
    np.testing.assert_allclose(vectors, [dog, cat, dog], atol=1e-5)
    vectors[:] = 0  # This must not modify the cache.
    np.testing.assert_allclose(texts.embed_texts(model, ["dog"]), [dog], atol=1e-5)
    for text in ("sky", "dog", "cat"):  # "sky" evicts "cat", the least recently used.
        texts.embed_texts(model, [text])
    assert [call.args[0] for call in spy.call_args_list] == [["dog", "cat"], ["sky"], ["cat"]]
