"""The `models` command group and the `evaluate` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from nearshot.commands.options import (
    PATH_TYPE,
    add_labeled_dataset_options,
    device_option,
    json_option,
    open_library,
)
from nearshot.commands.output import escape_control_characters, format_link, print_json
from nearshot.commands.serializers import serialize_model

if TYPE_CHECKING:
    from nearshot.library.api import Library
    from nearshot.registry.models import ModelSummary


@click.group("models")
def manage_models() -> None:
    """List, switch, remove and export models.

    \b
    Examples:
      nearshot models use facebook/dinov2-small
      nearshot models rollback
    """


@manage_models.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """List the registered models.

    An active model is shown with `*` and its roles: text, photo or duplicates.
    """
    print_models(open_library().list_models(), as_json)


@manage_models.command("use")
@click.argument("name", type=PATH_TYPE, metavar="NAME|DIR")
@device_option
@json_option
def use_model(name: str, device: str, as_json: bool) -> None:
    """Switch to another model.

    The model is a name from `models list`, `fast`, a Hugging Face Hub name, or a directory.
    Searches use the old model until the new one has embedded every photo. Run the command again to
    resume an interrupted switch.
    """
    library = open_library(device)
    library.use_model(name)
    _print_active_models(library, as_json)


@manage_models.command("rollback")
@device_option
@json_option
def rollback_model(device: str, as_json: bool) -> None:
    """Undo the last model switch or promotion."""
    library = open_library(device)
    library.rollback()
    _print_active_models(library, as_json)


@manage_models.command("remove")
@click.argument("name")
def remove_model(name: str) -> None:
    """Delete an inactive model and its embeddings."""
    open_library().remove_model(name)
    click.echo(f"Removed {escape_control_characters(name)}.")


@manage_models.command("export")
@click.argument("name")
@click.argument("output_directory", type=PATH_TYPE, metavar="DIR")
def export_model(name: str, output_directory: str) -> None:
    """Write a model to a new directory.

    Another library loads it with `nearshot models use DIR`.
    """
    open_library().export_model(name, output_directory)
    click.echo(f"Exported {escape_control_characters(name)} to {format_link(output_directory)}.")


@click.command("evaluate")
@add_labeled_dataset_options
@click.option("--model", metavar="NAME", help="Model to evaluate.  [default: the active models]")
@device_option
@json_option
def evaluate_model(device: str, as_json: bool, **evaluation_options: str | None) -> None:
    """Compute retrieval or verification metrics.

    Pass exactly one dataset. Classes and captions give recall@k and mAP. Pairs give ROC AUC and the
    equal error rate.

    \b
    Examples:
      nearshot evaluate --folders birds/
      nearshot evaluate --captions captions.csv --model fast
    """
    metrics_by_task = open_library(device).evaluate(**evaluation_options)
    if as_json:
        print_json(metrics_by_task)
        return
    for task, metrics in metrics_by_task.items():
        if isinstance(metrics, dict):
            summary = "  ".join(f"{name} {value:.3f}" for name, value in metrics.items())
        else:
            summary = f"{metrics:.3f}"
        click.echo(f"{task.replace('_', ' '):16}{summary}")


def print_models(models: Sequence[ModelSummary], as_json: bool = False) -> None:
    """Print one line per model, with `*` and the roles for an active one."""
    if as_json:
        print_json(*map(serialize_model, models))
        return
    names = [escape_control_characters(model.name) for model in models]
    name_width = max(map(len, names))
    for name, model in zip(names, models, strict=True):
        marker = "*" if model.roles else " "
        roles = f"[{', '.join(model.roles)}]" if model.roles else ""
        description = f"{roles} {escape_control_characters(model.note)}".strip()
        click.echo(f"{marker} {name:{name_width}}  {description}".rstrip())


def _print_active_models(library: Library, as_json: bool) -> None:
    print_models([model for model in library.list_models() if model.roles], as_json)
