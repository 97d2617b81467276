"""`nearshot train` from end to end: prepare the data, train, validate, report and promote."""

import os
from pathlib import Path

from nearshot.errors import UsageError
from nearshot.indexer.model_switch import switch_model
from nearshot.registry.context import LibraryContext
from nearshot.store.training_sets import link_model_to_sets
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.data.builder import prepare_training_data
from nearshot.trainer.heads.pipeline import train_head_candidate
from nearshot.trainer.result import Verdict
from nearshot.trainer.validation.mined_pairs import write_mined_pairs
from nearshot.trainer.validation.promotion import decide_promotion
from nearshot.trainer.validation.report import write_report
from nearshot.trainer.validation.validator import Validator


def train_model(context: LibraryContext, options: TrainingOptions) -> Verdict:
    """Train a head or an encoder, add it to the library, and activate it if it validates better.

    Raises:
        UsageError: There is no training data, or `options.mined` is not a writable file.
        NearshotError: The labels or photos cannot be read, or training diverged.
    """
    context.store.check_writable()
    if options.mined:
        _check_mined_path(options.mined, options)
    data = prepare_training_data(context, options)

    if options.method == "head":
        candidate = train_head_candidate(context, data, options)
    else:
        # Imported here because it loads transformers, which a head does not need.
        from nearshot.trainer.finetune.launcher import train_encoder_candidate

        candidate = train_encoder_candidate(context, data, options)
    link_model_to_sets(context.store, candidate.model.id, data.stored_set_ids)
    if options.mined:
        write_mined_pairs(context.store, data, candidate.run.triplets, options.mined)

    results = Validator(context, data, candidate).validate()
    decision = decide_promotion(
        results.new_sets, results.earlier_sets, results.retention, results.held_out_fraction
    )
    report_path = write_report(context.store, data, options, candidate, results, decision)
    if decision.is_promoted:
        switch_model(context, candidate.model)

    metrics_before, metrics_after = results.merge_new_set_metrics()
    return Verdict(
        model=candidate.model.name,
        promoted=decision.is_promoted,
        reason=decision.reason,
        before=metrics_before,
        after=metrics_after,
        report=report_path,
        comparisons=results.comparisons,
    )


def _check_mined_path(mined_path: Path, options: TrainingOptions) -> None:
    """Reject an unusable `--mined` before training, so that the error does not waste a run."""
    existing_path = mined_path if mined_path.exists() else mined_path.parent
    if mined_path.is_dir() or not os.access(existing_path, os.W_OK):
        raise UsageError(
            f"Cannot write --mined {mined_path}. Pass a file in an existing, writable directory."
        )
    for input_path in (*options.source_paths.values(), options.validate):
        if input_path and input_path.resolve() == mined_path.resolve():
            raise UsageError(
                f"--mined {mined_path} would overwrite the labels that this run reads. "
                "Pass another file."
            )
