"""The released commands, flags, exit codes and `--json` keys."""

import pytest

from tests.released import observations
from tests.released.workspace import extract_workspace, load_snapshot

RELEASED_COMMANDS = load_snapshot("commands")
RELEASED_JSON_KEYS = load_snapshot("json_keys")


@pytest.fixture(scope="module")
def records_by_command(tmp_path_factory):
    return observations.run_json_commands(extract_workspace(tmp_path_factory.mktemp("released")))


@pytest.mark.parametrize("command_name", RELEASED_COMMANDS)
def test_command_accepts_released_flags(command_name):
    current_flags = observations.describe_commands()[command_name]
    for flag, released in RELEASED_COMMANDS[command_name].items():
        current = current_flags[flag]
        for property_name, released_value in released.items():
            if property_name == "choices":
                assert set(released_value) <= set(current["choices"]), flag
            else:
                assert current.get(property_name) == released_value, (flag, property_name)


@pytest.mark.parametrize("command_line", RELEASED_JSON_KEYS)
def test_json_output_has_released_keys_and_types(command_line, records_by_command):
    current_types = observations.describe_json_keys(records_by_command[command_line])
    released_types = RELEASED_JSON_KEYS[command_line]
    assert released_types.keys() - current_types.keys() == set()
    for key_path, released_type in released_types.items():
        if released_type != "null":
            assert current_types[key_path] == released_type, key_path


def test_json_snapshot_covers_every_released_json_flag():
    for command_name, flags in RELEASED_COMMANDS.items():
        if "--json" in flags:
            prefix = command_name.removeprefix("nearshot ")
            assert any(line.startswith(prefix) for line in RELEASED_JSON_KEYS), command_name


def test_mark_commands_accept_released_arguments(workspace):
    forest, market = workspace.album / "forest.jpg", workspace.album / "market.jpg"
    original_marks = workspace.run_json_command("marks")

    arguments = ["mark", "tall", "trees", "--right", forest, "--wrong", market]
    assert workspace.run_command(*arguments).exit_code == 0
    marks = workspace.run_json_command("marks", "tall trees")
    assert {mark["path"]: mark["right"] for mark in marks} == {
        str(forest): True,
        str(market): False,
    }
    assert workspace.run_command("mark", "--different", forest, market).exit_code == 0
    assert len(workspace.run_json_command("marks")) == len(original_marks) + 3

    assert workspace.run_command("unmark", "tall trees", forest).exit_code == 0
    assert workspace.run_command("unmark", "tall trees").exit_code == 0
    assert workspace.run_command("unmark", "--pair", forest, market).exit_code == 0
    assert workspace.run_json_command("marks") == original_marks


def test_model_and_example_commands_accept_released_arguments(workspace):
    export_directory = workspace.root / "new-export"
    assert workspace.run_command("models", "export", "encoder-1", export_directory).exit_code == 0
    assert (export_directory / "model.safetensors").is_file()
    assert workspace.run_command("models", "remove", "encoder-1").exit_code == 0
    assert "encoder-1" not in [row["name"] for row in workspace.run_json_command("models", "list")]
    assert workspace.run_command("examples", "remove", workspace.root / "training").exit_code == 0
    assert workspace.run_json_command("examples") == []


def test_paths_flag_prints_null_terminated_paths(workspace):
    photo_path = workspace.album / "market.jpg"
    result = workspace.run_command("search", "--like", photo_path, "-n", 1, "--paths", "-0")
    assert result.stdout == f"{photo_path}\0"


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [
        (["status"], 0),
        (["models", "remove", "head-1"], 1),  # the model is in use
        (["search", "red", "--all", "-n", "3"], 2),
        (["search", "--unknown-flag"], 2),
    ],
)
def test_exit_code(workspace, arguments, exit_code):
    assert workspace.run_command(*arguments).exit_code == exit_code
