"""The `train` command, and the `examples` command group for the labeled sets that it stores."""

import os
from typing import TYPE_CHECKING, Any

import click

from nearshot.commands.options import (
    PATH_TYPE,
    add_labeled_dataset_options,
    device_option,
    json_option,
    open_library,
)
from nearshot.commands.output import (
    escape_control_characters,
    format_link,
    print_json,
    print_message,
    quote_path,
)
from nearshot.commands.serializers import serialize_example_set, serialize_verdict
from nearshot.trainer.config import (
    LOSS_NAMES,
    NEGATIVE_STRATEGIES,
    TOWER_CHOICES,
    TUNING_METHODS,
    TrainingOptions,
)

if TYPE_CHECKING:
    from nearshot.trainer.result import Verdict


# The defaults that depend on the method are set in trainer/heads/adapters.py,
# trainer/finetune/presets.py and trainer/engine/objectives.py. Those modules import torch, so the
# help texts repeat their values, and tests/commands/test_train_help.py compares the two.
@click.command("train")
@add_labeled_dataset_options
@click.option(
    "--unlabelled",
    type=PATH_TYPE,
    metavar="DIR",
    help="Unlabeled photos, for self-supervised training with SimCLR or MoCo.",
)
@click.option(
    "--validate",
    type=PATH_TYPE,
    help="Validation set: class directories, captions or pairs.  "
    "[default: held out from the labeled training data]",
)
@click.option(
    "--tune",
    type=click.Choice(TUNING_METHODS),
    help="Train a head on the stored embeddings, LoRA adapters, or the full encoder.  "
    "[default: head; lora with --unlabelled; full with --scratch]",
)
@click.option(
    "--towers",
    type=click.Choice(TOWER_CHOICES),
    default="both",
    show_default=True,
    help="Towers to train.",
)
@click.option("--scratch", is_flag=True, help="Train a small encoder from random weights.")
@click.option(
    "--distill",
    is_flag=True,
    help="Distill the text model into a faster student with half the input size, on the library's "
    "photos and their stored embeddings.",
)
@click.option(
    "--loss",
    type=click.Choice(LOSS_NAMES),
    help="Loss function.  [default: infonce for marks, --folders and --queue; clip for --captions; "
    "pair for --pairs; ntxent for --unlabelled]",
)
@click.option(
    "--negatives",
    type=click.Choice(NEGATIVE_STRATEGIES),
    default="hard",
    show_default=True,
    help="Mine the highest-scoring negatives, or sample negatives at random.",
)
@click.option(
    "--temperature",
    type=float,
    metavar="T",
    help="Fixed temperature of the loss.  [default: learned for text-photo losses, else 0.1]",
)
@click.option(
    "--margin",
    type=float,
    metavar="M",
    help="Margin of the loss.  [default: 1.0 for pair; 0.2 for triplet]",
)
@click.option(
    "--batch-size",
    type=int,
    metavar="N",
    help="Samples per optimizer step.  [default: 64 for head and --scratch; 16 for the others]",
)
@click.option(
    "--chunk",
    type=int,
    metavar="N",
    help="Micro-batch size of the encoder. Larger batches use gradient caching.  [default: 128 on "
    "a GPU; 32 on a CPU, or 8 with up to 12 GB of RAM; 1024 with --scratch]",
)
@click.option(
    "--queue",
    type=int,
    metavar="N",
    help="With --unlabelled, use MoCo with a queue of N negatives.  [default: SimCLR, no queue]",
)
@click.option(
    "--epochs",
    type=int,
    metavar="N",
    help="Passes over the training data.  [default: 10 for head; 2 for other encoder runs; with "
    "--scratch 30, or 100 for SimCLR and 200 for MoCo; adjusted for very small or large datasets]",
)
@click.option(
    "--lr",
    type=float,
    metavar="X",
    help="Peak learning rate of AdamW.  [default: 1.5e-3 for head; 5e-4 for lora; 1e-5 for full; "
    "1e-3 for --distill; with --scratch up to 4e-3, or 3e-4 with a text tower]",
)
@click.option("--seed", type=int, default=0, show_default=True, metavar="N", help="Random seed.")
@click.option(
    "--resume", is_flag=True, help="Resume an interrupted encoder run. Pass the same options."
)
@click.option(
    "--mined",
    type=PATH_TYPE,
    metavar="FILE",
    help="Write the mined pairs to FILE, in the format of --pairs.",
)
@device_option
@json_option
def train_model(device: str, as_json: bool, **training_options: Any) -> None:
    """Train a model, and activate it if it validates better.

    Without a dataset option, the training data is your marks. The labeled sets of earlier runs are
    included too: see `nearshot examples`. A head needs no photo to be embedded again.

    \b
    Examples:
      nearshot train
      nearshot train --folders birds/
      nearshot train --captions captions.csv --tune lora
    """
    if _is_nonzero_torchrun_rank():
        # Only rank 0 opens the library, and it trains a head alone.
        if TrainingOptions(**training_options).method != "head":
            from nearshot.trainer.finetune.launcher import run_nonzero_rank

            run_nonzero_rank(device)
        return

    verdict = open_library(device).train(**training_options)
    if as_json:
        print_json(serialize_verdict(verdict))
    else:
        _print_verdict(verdict)


@click.group("examples", invoke_without_command=True)
@json_option
@click.pass_context
def manage_examples(click_context: click.Context, as_json: bool) -> None:
    """List or remove the stored training sets.

    Without a subcommand, this runs `list`.

    \b
    Example:
      nearshot examples remove birds/
    """
    if click_context.invoked_subcommand is None:
        click_context.invoke(list_example_sets, as_json=as_json)


@manage_examples.command("list")
@json_option
def list_example_sets(as_json: bool) -> None:
    """List the stored training sets.

    A set that is in use is included in every later training run.
    """
    example_sets = open_library().examples()
    for example_set in example_sets:
        if as_json:
            print_json(serialize_example_set(example_set))
            continue
        state = "in use" if example_set.in_use else "unused"
        name = quote_path(example_set.name)
        click.echo(f"{state}  {example_set.source:8} {example_set.examples:>9,}  {name}")
    if not example_sets:
        print_message("There are no stored examples. `nearshot marks` lists your marks.")


@manage_examples.command("remove")
@click.argument("name", type=PATH_TYPE)
def remove_example_set(name: str) -> None:
    """Remove a set from later training runs.

    NAME is the directory or file that the set was read from.
    """
    open_library().remove_examples(name)
    print_message("Removed. Models that were trained on this set are unchanged.")


def _is_nonzero_torchrun_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("RANK", 0)) != 0


def _print_verdict(verdict: Verdict) -> None:
    model_name = escape_control_characters(verdict.model)
    if verdict.promoted:
        click.echo(f"{model_name} is now in use.")
    else:
        click.echo(f"{model_name} is saved, but not in use.")
    click.echo(escape_control_characters(verdict.reason))

    if verdict.after:
        click.echo(f"\n{'':28}{'before':>8}{'after':>8}")
        baseline_metrics = _flatten_metrics(verdict.before)
        for name, value in _flatten_metrics(verdict.after).items():
            baseline = f"{baseline_metrics[name]:.3f}" if name in baseline_metrics else "-"
            click.echo(f"{name:28}{baseline:>8}{value:8.3f}")

    click.echo(f"\nReport: {format_link(verdict.report)}")
    if verdict.promoted:
        print_message("To undo this: nearshot models rollback")
    else:
        print_message(f"To use it anyway: nearshot models use {model_name}")


def _flatten_metrics(metrics_by_task: dict[str, Any]) -> dict[str, float]:
    """Convert `{task: {metric: value}}` to `{"task metric": value}`. Scalars keep their key."""
    flat_metrics = {}
    for task, metrics in metrics_by_task.items():
        if isinstance(metrics, dict):
            for name, value in metrics.items():
                flat_metrics[f"{task} {name}"] = value
        else:
            flat_metrics[task] = metrics
    return flat_metrics
