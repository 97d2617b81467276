"""Describe nearshot's public behavior as JSON values.

`record_snapshots.py` stores these descriptions for the released commit. The tests compute them
again for the current code, and compare the two.
"""

import importlib
import inspect
import shutil

import click

from nearshot import Library
from nearshot.cli import main

# fmt: off
LIBRARY_METHODS = [
    "__init__", "close", "warm", "index", "watch", "forget", "search", "search_each", "recent",
    "classify", "export", "status", "folders", "cameras", "photo", "thumbnail", "picture",
    "duplicates", "plan_removal", "remove", "compare", "mark", "unmark", "marks", "mark_pair",
    "unmark_pair", "pair_marks", "train", "examples", "remove_examples", "evaluate", "list_models",
    "use_model", "rollback", "remove_model", "export_model",
]
MODULE_FUNCTIONS = {
    "nearshot.trainer.losses": ["pair", "triplet", "infonce", "ntxent", "clip", "siglip"],
    "nearshot.trainer.mining": [
        "usable", "hard_negatives", "random_negatives", "hard_positives", "mates",
    ],
    "nearshot.retrieval.metrics": ["rank", "verify"],
}
# fmt: on
JSON_TYPE_NAMES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def describe_commands(command=main, name="nearshot"):
    """Map the name of `command` and of each subcommand to a description of its flags."""
    context = click.Context(command, **command.context_settings)
    flags = {}
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Option):
            for flag in (*parameter.opts, *parameter.secondary_opts):
                flags[flag] = _describe_option(parameter)
    commands = {name: flags}
    if isinstance(command, click.Group):
        for child_name in command.list_commands(context):
            child = command.get_command(context, child_name)
            commands |= describe_commands(child, f"{name} {child_name}")
    return commands


def _describe_option(option):
    """Omit each property that the option lacks, so that gaining one is not a difference."""
    description = {"takes_value": not option.is_flag}
    if option.multiple:
        description["repeatable"] = True
    if isinstance(option.type, click.Choice):
        description["choices"] = list(option.type.choices)
    if not option.is_flag and isinstance(option.default, str | int | float):
        description["default"] = option.default
    return description


def get_documented_functions():
    functions = {f"Library.{name}": getattr(Library, name) for name in LIBRARY_METHODS}
    for module_name, function_names in MODULE_FUNCTIONS.items():
        module = importlib.import_module(module_name)
        for name in function_names:
            functions[f"{module_name}.{name}"] = getattr(module, name)
    return functions


def describe_signature(function):
    """List the parameters. `**options` is omitted: the tests pass each option by name."""
    descriptions = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        description = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            is_callable = callable(parameter.default)
            description["default"] = "callable" if is_callable else repr(parameter.default)
        descriptions.append(description)
    return descriptions


def describe_json_keys(value, path="$"):
    """Map the path of each nested value, such as `$[].hits[].id`, to its JSON type.

    A path has the type "null" only if all of its values are null.
    """
    types_by_path = {path: JSON_TYPE_NAMES.get(type(value), "null")}
    children = []
    if isinstance(value, dict):
        children = [(item, f"{path}.{key}") for key, item in value.items()]
    elif isinstance(value, list):
        children = [(item, f"{path}[]") for item in value]
    for child, child_path in children:
        for key_path, type_name in describe_json_keys(child, child_path).items():
            if types_by_path.get(key_path, "null") == "null":
                types_by_path[key_path] = type_name
    return types_by_path


def run_json_commands(workspace):
    """Run every command that has `--json`, and map each command line to its records."""
    records_by_command = {}

    def run(command_line, *path_arguments):
        arguments = [*command_line.split(), *path_arguments]
        records_by_command[command_line] = workspace.run_json_command(*arguments)

    root, album = workspace.root, workspace.album
    run("status --check")
    run("search red -n 100")
    run("search café")
    run("search --like", album / "harbor.jpg")
    run("classify red blue")
    run("export", root / "vectors.npz")
    run("duplicates")
    run("compare", album / "forest.jpg", album / "forest-small.jpg")
    run("marks")
    run("examples")
    run("examples list")
    run("evaluate --folders", root / "photos/colors")
    run("evaluate --captions", root / "captions.csv")
    run("evaluate --pairs", root / "pairs.csv")
    run("models list")
    run("models rollback")
    run("models use head-1")
    run("train --epochs 1 --folders", root / "training")

    # An offline directory and a skipped file fill the lists of the index report.
    new_directory, offline_directory = root / "new", root / "offline"
    shutil.copytree(root / "training/red", offline_directory)
    workspace.run_json_command("index", offline_directory)
    shutil.rmtree(offline_directory)
    new_directory.mkdir()
    (new_directory / "broken.jpg").write_bytes(b"not an image")
    workspace.run_json_command("index", new_directory)
    run("index")
    run("status")
    run("forget", new_directory)
    return records_by_command


def get_search_results(workspace, library, **options):
    """Map each hit to its score, best first. The key is the least relative path of its files."""
    scores = {}
    for hit in library.search(**options, limit=1000):
        paths = [workspace.get_relative_path(path) for path in (hit.path, *hit.also)]
        scores[min(paths)] = round(hit.score, 5)
    return scores


def run_searches(workspace, library):
    """Run text and photo queries with the models that are in use."""
    queries = {f"text: {text}": {"text": text} for text in ("red", "blue", "a dog", "our harbor")}
    queries["photo: harbor"] = {"like": [workspace.album / "harbor.jpg"]}
    queries["photo: red"] = {"like": [workspace.root / "photos/colors/red/0.png"]}
    return {
        name: get_search_results(workspace, library, **query) for name, query in queries.items()
    }
