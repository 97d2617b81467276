"""The frozen embeddings that a head trains on. Preparing them does not need torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nearshot.arrays import VectorLoader, Vectors
from nearshot.encoders.base import EncoderSpec
from nearshot.registry.context import LibraryContext
from nearshot.registry.stock_queries import DISTILLATION_QUERIES
from nearshot.trainer.data.builder import TrainingData
from nearshot.trainer.data.embeddings import EmbeddingLoader

MAX_SHARED_WORDS = 100


@dataclass(frozen=True)
class HeadInputs:
    """The frozen encoder's embeddings, which all heads of a run share.

    Attributes:
        spec: The encoder's logit scale and bias.
        load_photos: Loads the embeddings of photo rows.
        load_texts: Loads the embeddings of text rows.
        generic_query_vectors: Embeddings of common queries. Their mean centers the text gate.
        excluded_query_vectors: Embeddings of the texts that the text gate must reject.
        search_device: The `--device` value for the miner's k-NN search.
    """

    spec: EncoderSpec
    load_photos: VectorLoader
    load_texts: VectorLoader
    generic_query_vectors: Vectors
    excluded_query_vectors: Vectors
    search_device: str = "cpu"


def prepare_head_inputs(context: LibraryContext, data: TrainingData) -> HeadInputs:
    """Embed the texts of `data` and the texts of the gate, and load the photo embeddings."""
    dataset = data.dataset
    class_and_mark_texts = []
    for labeled_set in dataset.labeled_sets:
        if labeled_set.kind in ("classes", "marks"):
            class_and_mark_texts += dataset.get_texts(labeled_set.unique_text_rows)
    generic_queries = DISTILLATION_QUERIES if dataset.has_text_anchors else []
    training_texts = set(dataset.texts)
    excluded_queries = [
        text
        for text in (*generic_queries, *find_shared_words(class_and_mark_texts))
        if text not in training_texts
    ]
    loader = EmbeddingLoader(context, data.base_model, dataset.photo_ids)
    return HeadInputs(
        spec=data.base_model.encoder.spec,
        load_photos=loader.load_photo_table(),
        load_texts=loader.embed_text_table(dataset.texts),
        generic_query_vectors=loader.embed_texts(generic_queries),
        excluded_query_vectors=loader.embed_texts(excluded_queries),
        search_device=context.registry.device,
    )


def find_shared_words(texts: Sequence[str]) -> list[str]:
    """Return the words that occur in several of `texts`, such as "milk" among brands of milk.

    Such a word is broader than any one class. The head separates those classes, so it would degrade
    the results for the word, and the text gate must reject it.
    """
    text_counts: Counter[str] = Counter()
    for text in texts:
        text_counts.update(dict.fromkeys(text.split(), 1))
    return [word for word, count in text_counts.most_common(MAX_SHARED_WORDS) if count > 1]
