"""`--tune head`: train a head, cross-validate it, calibrate its thresholds and register it."""

from dataclasses import replace

from nearshot.encoders.heads import Head
from nearshot.progress import Progress
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import Model
from nearshot.registry.stock_queries import DISTILLATION_QUERIES
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.data.builder import TrainingData, check_towers_have_data, describe_training
from nearshot.trainer.data.embeddings import EmbeddingLoader
from nearshot.trainer.engine.supervised import NoPositivePairError
from nearshot.trainer.heads.adapters import HeadInputs, train_head
from nearshot.trainer.heads.calibration import calibrate_thresholds, find_shared_words
from nearshot.trainer.validation.scoring import EvaluationSet, SearchEmbedder
from nearshot.trainer.validation.validator import Candidate, save_fold_heads


def train_head_candidate(
    context: LibraryContext, data: TrainingData, options: TrainingOptions
) -> Candidate:
    """Train and register a head on all of the samples.

    A head trains in seconds, so one more head is trained for each validation fold, without that
    fold. Those heads calibrate the thresholds, and are validated instead of the final head.
    """
    check_towers_have_data(options, data.dataset)
    inputs = _prepare_head_inputs(context, data)
    head, run = train_head(inputs, data.dataset, options, context.progress)

    fold_heads = _train_fold_heads(inputs, data, options, context.progress)
    fold_models = [replace(data.base_model, head=fold_head) for fold_head in fold_heads]
    held_out_folds = _embed_held_out_folds(context, data, fold_models)
    head = calibrate_thresholds(head, data.dataset.labeled_sets, held_out_folds)

    note = describe_training(options, data.dataset)
    model = context.registry.register_head(data.base_model, head, note)
    save_fold_heads(model, fold_heads)
    return Candidate(model, run, fold_models)


def _prepare_head_inputs(context: LibraryContext, data: TrainingData) -> HeadInputs:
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


def _train_fold_heads(
    inputs: HeadInputs, data: TrainingData, options: TrainingOptions, progress: Progress
) -> list[Head]:
    """Return one head per fold, for as many folds as the smallest set requires."""
    fold_count = max(map(data.split.count_required_folds, data.dataset.labeled_sets))
    fold_heads = []
    for fold in range(fold_count):
        fold_progress = _override_title(progress, f"Cross-validating {fold + 1} of {fold_count}")
        training_dataset = data.dataset.restrict_to_photos(data.split.folds != fold)
        try:
            fold_head, _ = train_head(inputs, training_dataset, options, fold_progress)
        except NoPositivePairError:
            fold_head = Head()  # The identity.
        fold_heads.append(fold_head)
    return fold_heads


def _embed_held_out_folds(
    context: LibraryContext, data: TrainingData, fold_models: list[Model]
) -> list[EvaluationSet]:
    """Embed each non-empty fold of each set with the model that was trained without it."""
    embedder = SearchEmbedder(context, data.dataset)
    held_out_folds = []
    for fold, model in enumerate(fold_models):
        for labeled_set in data.dataset.labeled_sets:
            held_out_set = data.split.get_validation_fold(labeled_set, fold)
            if len(held_out_set):
                held_out_folds.append(embedder.embed_labeled_set(held_out_set, model, model))
    return held_out_folds


def _override_title(progress: Progress, title: str) -> Progress:
    return lambda _, total, unit: progress(title, total, unit)
