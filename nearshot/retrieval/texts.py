"""Validation and batched embedding of query texts."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from nearshot.arrays import Vectors, iter_batches
from nearshot.encoders.base import Encoder
from nearshot.encoders.tokenizer import normalize_text
from nearshot.errors import UsageError
from nearshot.progress import Progress, ignore_progress, logger
from nearshot.registry.models import Model

MAX_TEXT_LENGTH = 10_000  # In characters.
_TEXT_BATCH_SIZE = 256
_MAX_CACHED_TEXT_COUNT = 2048  # Per encoder: 6 MB of the default model's embeddings.

# Each encoder's embeddings by text, least recently used first. They are freed with the encoder.
_caches_by_encoder: WeakKeyDictionary[Encoder, OrderedDict[str, Vectors]] = WeakKeyDictionary()
_cache_lock = threading.Lock()


def validate_query_text(text: str) -> str:
    """Return the normalized form of `text`, in which queries are embedded and compared.

    Raises:
        UsageError: If `text` is not a string, is blank, or exceeds `MAX_TEXT_LENGTH`.
    """
    if not isinstance(text, str):
        raise UsageError(f"A text must be a str, got {type(text).__name__}.")
    if len(text) > MAX_TEXT_LENGTH:
        raise UsageError(
            f"A text may have at most {MAX_TEXT_LENGTH:,} characters, got {len(text):,}. "
            "Shorten it."
        )
    normalized_text = normalize_text(text)
    if not normalized_text:
        raise UsageError('The text is empty. Pass a description, such as "a dog on a beach".')
    return normalized_text


def embed_texts(
    model: Model, texts: Sequence[str], progress: Progress = ignore_progress
) -> Vectors:
    """Return the `(len(texts), dimension)` embeddings from `model`'s encoder, without its head."""
    vectors = np.empty((len(texts), model.encoder.spec.dimension), np.float32)
    start = 0
    for batch, batch_vectors in iter_text_embeddings(model, texts, progress):
        vectors[start : start + len(batch)] = batch_vectors
        start += len(batch)
    return vectors


def iter_text_embeddings(
    model: Model, texts: Sequence[str], progress: Progress = ignore_progress
) -> Iterator[tuple[list[str], Vectors]]:
    """Yield consecutive batches of `texts`, each with its embeddings from `model`'s encoder.

    Recently embedded texts come from an in-memory cache. Logs one warning if any text exceeds the
    encoder's context length and is truncated.
    """
    if not texts:
        return
    _warn_about_truncation(model, texts)
    with progress("Embedding texts", len(texts), "texts") as advance:
        for batch in iter_batches(list(texts), _TEXT_BATCH_SIZE):
            yield batch, _embed_with_cache(model.encoder, batch)
            advance(len(batch))


def _embed_with_cache(encoder: Encoder, texts: list[str]) -> Vectors:
    with _cache_lock:
        cache = _caches_by_encoder.setdefault(encoder, OrderedDict())
        vectors_by_text = {text: cache[text] for text in texts if text in cache}

    missing_texts = [text for text in dict.fromkeys(texts) if text not in vectors_by_text]
    if missing_texts:
        for text, vector in zip(missing_texts, encoder.embed_texts(missing_texts), strict=True):
            vectors_by_text[text] = vector.copy()  # A view would keep its whole batch in memory.

    with _cache_lock:
        for text, vector in vectors_by_text.items():
            cache[text] = vector
            cache.move_to_end(text)
        while len(cache) > _MAX_CACHED_TEXT_COUNT:
            cache.popitem(last=False)
    return np.stack([vectors_by_text[text] for text in texts])


def _warn_about_truncation(model: Model, texts: Sequence[str]) -> None:
    truncated_texts = [text for text in texts if model.encoder.is_truncated(text)]
    if not truncated_texts:
        return
    message = f"Text truncated to the model's context length: {truncated_texts[0][:40]!r}..."
    if len(truncated_texts) > 1:
        message += f" and {len(truncated_texts) - 1:,} more"
    logger.warning(message)
