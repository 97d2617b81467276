"""Evaluates a model on a labeled dataset, whose photos need not be indexed."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nearshot.arrays import Ids, VectorLoader, Vectors
from nearshot.datasets.labels import (
    CaptionedPhoto,
    LabeledPair,
    read_captions,
    read_class_directories,
    read_pairs,
)
from nearshot.errors import UsageError
from nearshot.indexer.ingest import ingest_photos
from nearshot.paths import AnyPath
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.retrieval.evaluation import (
    Evaluation,
    evaluate_captions,
    evaluate_pairs,
    index_captions,
)
from nearshot.retrieval.texts import embed_texts
from nearshot.store.database import Store
from nearshot.store.photos import load_vectors


def evaluate_dataset(
    context: LibraryContext,
    model: Model | None,
    *,
    classes_directory: AnyPath | None,
    captions_path: AnyPath | None,
    pairs_path: AnyPath | None,
) -> Evaluation:
    """Compute retrieval metrics on classes or captions, or verification metrics on pairs.

    Photos without a stored embedding are embedded and stored first.

    Args:
        context: The open library.
        model: The model to evaluate. If None, text queries use the active text model, and image
            queries and pairs use the active photo model, as in a search.
        classes_directory: A directory with one subdirectory per class.
        captions_path: A table with the columns `image` and `caption`.
        pairs_path: A table with the columns `a`, `b` and `same`.

    Raises:
        UsageError: Not exactly one of the three datasets is set.
    """
    text_model = model or context.registry.get_text_model()
    photo_model = model or context.registry.get_photo_model()
    if classes_directory is not None and captions_path is None and pairs_path is None:
        captions = read_class_directories(Path(classes_directory))
    elif captions_path is not None and classes_directory is None and pairs_path is None:
        captions = read_captions(Path(captions_path))
    elif pairs_path is not None and classes_directory is None and captions_path is None:
        return _evaluate_verification(context, photo_model, read_pairs(Path(pairs_path)))
    else:
        raise UsageError("Pass exactly one of --folders, --captions and --pairs.")

    evaluation = _evaluate_retrieval(context, text_model, captions, use_text_queries=True)
    if photo_model is not text_model and evaluation.image_to_image:
        photo_evaluation = _evaluate_retrieval(
            context, photo_model, captions, use_text_queries=False
        )
        return replace(evaluation, image_to_image=photo_evaluation.image_to_image)
    return evaluation


def _evaluate_retrieval(
    context: LibraryContext, model: Model, captions: list[CaptionedPhoto], *, use_text_queries: bool
) -> Evaluation:
    photo_ids = ingest_photos(context, model, [caption.path for caption in captions])
    texts = [caption.text for caption in captions]
    caption_index = index_captions(zip(photo_ids.tolist(), texts, strict=True))

    def load_text_vectors(text_indices: Ids) -> Vectors:
        text_batch = [caption_index.texts[index] for index in text_indices]
        return embed_texts(model, text_batch, context.progress)

    has_text_queries = use_text_queries and model.encoder.spec.has_text_tower
    return evaluate_captions(
        caption_index.relevance,
        _create_vector_loader(context.store, model, np.array(caption_index.photo_keys)),
        load_text_vectors if has_text_queries else None,
        model.head,
        temporary_directory=context.store.directory,
    )


def _evaluate_verification(
    context: LibraryContext, model: Model, pairs: list[LabeledPair]
) -> Evaluation:
    interleaved_paths = []
    for pair in pairs:
        interleaved_paths += [pair.path_a, pair.path_b]
    photo_ids = ingest_photos(context, model, interleaved_paths)
    return evaluate_pairs(
        _create_vector_loader(context.store, model, photo_ids[0::2]),
        _create_vector_loader(context.store, model, photo_ids[1::2]),
        [pair.is_same for pair in pairs],
        model.head,
    )


def _create_vector_loader(store: Store, model: Model, photo_ids: Ids) -> VectorLoader:
    """Return a function that maps indices into `photo_ids` to their stored encoder embeddings."""

    def load_photo_vectors(indices: Ids) -> Vectors:
        _, vectors = load_vectors(store, model.encoder_id, photo_ids[indices])
        return vectors

    return load_photo_vectors
