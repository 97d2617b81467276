"""The commands' output, exit codes and imports."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import click
import pytest

from nearshot.cli import main
from nearshot.commands import output
from nearshot.commands.preview import PREVIEW_HEIGHT_ROWS
from tests.support.images import save_image

# On Linux: a quote, a newline, an ANSI escape, a byte that is not UTF-8, and a backslash.
UNPRINTABLE_FILENAME = (
    os.fsdecode(b"it's\n\x1b[31m\xff\\.jpg") if sys.platform == "linux" else "it's.jpg"
)

# A sitecustomize.py that logs and blocks network calls in every Python process, decoders included.
NETWORK_AUDIT_HOOK = """
import os, sys

def block_network_call(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        with open(os.environ["NETWORK_LOG_PATH"], "a") as log_file:
            print(event, arguments, file=log_file)
        raise OSError("network access is blocked in this test")

sys.addaudithook(block_network_call)
"""


@pytest.fixture
def photo_directory(library, tmp_path):
    """Three photos, an identical copy of one, and an empty file. None is indexed."""
    directory = tmp_path / "photos"
    for seed, filename in enumerate(["a.jpg", "b.jpg", UNPRINTABLE_FILENAME]):
        save_image(directory / filename, seed)
    shutil.copy(directory / "a.jpg", directory / "copy.jpg")
    (directory / "bad.jpg").touch()
    return directory


@pytest.fixture
def run_json(run_cli):
    """A function that runs a command with --json, asserts success and returns its records."""

    def run_json_command(*arguments):
        result = run_cli(*arguments, "--json")
        assert result.exit_code == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run_json_command


def build_command_line(library, *arguments):
    return [sys.executable, "-m", "nearshot", "--library", library.path, *arguments]


def list_imported_modules(command_line):
    """Run a Python `command_line`, and return the names of the modules that it imports."""
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = subprocess.run(command_line, env=environment, capture_output=True, check=True)
    return {line.split("|")[-1].strip() for line in process.stderr.decode().splitlines()}


def iter_commands(group):
    for command in group.commands.values():
        yield command
        if isinstance(command, click.Group):
            yield from iter_commands(command)


def test_json_output_has_documented_keys(run_json, photo_directory, tmp_path):
    [report] = run_json("index", photo_directory)
    expected_counts = {
        "added": 4,
        "changed": 0,
        "moved": 0,
        "unchanged": 0,
        "missing": 0,
        "embedded": 3,
    }
    assert expected_counts.items() <= report.items()
    assert report["skipped"] == [{"path": str(photo_directory / "bad.jpg"), "reason": "empty file"}]

    queries_path = tmp_path / "queries.txt"
    queries_path.write_text("a dog\n\na cat\n")
    results = run_json("search", "--queries", queries_path)
    assert [result["query"] for result in results] == ["a dog", "a cat"]
    hits_by_path = {hit["path"]: hit for hit in results[0]["hits"]}
    path_a, path_b, unprintable_path = (
        str(photo_directory / filename) for filename in ("a.jpg", "b.jpg", UNPRINTABLE_FILENAME)
    )
    assert hits_by_path.keys() == {path_a, path_b, unprintable_path}
    assert hits_by_path[path_a]["also"] == [str(photo_directory / "copy.jpg")]
    assert {"id", "score", "match", "taken", "offline"} <= hits_by_path[unprintable_path].keys()

    classifications = run_json("classify", "a dog", "a cat")
    assert [row.keys() for row in classifications] == [{"path", "label", "score"}] * 3

    [status] = run_json("status", "--check")
    assert (status["photos"], status["files"], status["problems"]) == (3, 4, [])
    assert {"folders", "models", "device"} <= status.keys()
    assert run_json("models", "list") == status["models"]
    assert run_json("export", tmp_path / "vectors.npz")[0]["files"] == 4
    assert run_json("forget", photo_directory) == [{"files": 4}]


def test_index_counts_skip_reasons_and_status_lists_skipped_paths(run_cli, photo_directory):
    assert "1  empty file" in run_cli("index", photo_directory).stdout
    assert f"{photo_directory / 'bad.jpg'}: empty file" in run_cli("status").stdout


@pytest.mark.skipif(not shutil.which("bash") or os.name != "posix", reason="needs bash")
def test_unprintable_path_is_raw_with_paths_flag_and_shell_quoted_otherwise(
    run_cli, photo_directory
):
    path = photo_directory / UNPRINTABLE_FILENAME
    arguments = ["search", "--like", path, "--in", photo_directory, "-n", "1"]
    assert run_cli(*arguments, "--paths", "-0").stdout_bytes == os.fsencode(path) + b"\0"

    terminal_output = run_cli(*arguments, color=True).stdout
    assert "\x1b[31m" not in terminal_output
    quoted_path = output.quote_path(path)
    assert quoted_path in terminal_output
    assert subprocess.run(["bash", "-c", f"test -f {quoted_path}"]).returncode == 0


def test_no_refresh_does_not_index_new_files(run_json, photo_directory):
    def count_hits(*options):
        [result] = run_json("search", "a dog", "--in", photo_directory, *options)
        return len(result["hits"])

    assert count_hits() == 3
    save_image(photo_directory / "new.jpg", 9)
    assert count_hits("--no-refresh") == 3
    assert count_hits() == 4


def test_all_flag_requires_match_threshold(run_cli, photo_directory):
    result = run_cli("search", "a dog", "--in", photo_directory, "--all")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "calibrated match threshold" in result.stderr


def test_preview_is_printed_below_its_hit(run_cli, photo_directory):
    arguments = ["search", "a dog", "--in", photo_directory, "-n", 1]
    plain_output = run_cli(*arguments).stdout
    preview_output = run_cli(*arguments, "--preview").stdout
    assert preview_output.startswith(plain_output)
    added_line_count = len(preview_output.splitlines()) - len(plain_output.splitlines())
    assert added_line_count == PREVIEW_HEIGHT_ROWS


def test_model_switch_export_rollback_and_removal(
    run_cli, run_json, photo_directory, tiny_clip, tmp_path
):
    def get_is_active_by_model():
        return {model["name"]: bool(model["roles"]) for model in run_json("models", "list")}

    initial_models = get_is_active_by_model()
    assert run_json("index", photo_directory, "--model", tiny_clip)[0]["embedded"] == 3
    [new_name] = get_is_active_by_model().keys() - initial_models.keys()
    assert get_is_active_by_model()[new_name]

    export_directory = tmp_path / "export"
    assert run_cli("models", "export", new_name, export_directory).exit_code == 0
    expected_weights = (tiny_clip / "model.safetensors").read_bytes()
    assert (export_directory / "model.safetensors").read_bytes() == expected_weights

    assert "in use" in run_cli("models", "remove", new_name).stderr
    run_cli("models", "rollback")
    assert get_is_active_by_model() == initial_models | {new_name: False}
    run_cli("models", "remove", new_name)
    assert get_is_active_by_model() == initial_models


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
def test_watch_reports_new_photo_and_exits_cleanly_on_sigint(library, photo_directory):
    command_line = build_command_line(library, "index", photo_directory, "--watch", "--json")
    with subprocess.Popen(
        command_line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        timeout_timer = threading.Timer(60, process.kill)
        timeout_timer.start()
        assert json.loads(process.stdout.readline())["added"] == 4
        save_image(photo_directory / "new.jpg", 9)
        assert any(json.loads(line)["added"] == 1 for line in process.stdout)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate()
        assert "Traceback" not in stderr
        timeout_timer.cancel()
    assert process.returncode == 0


def test_marks_are_added_listed_and_removed(run_cli, run_json, photo_directory):
    run_cli("index", photo_directory)
    path_a, path_b = photo_directory / "a.jpg", photo_directory / "b.jpg"
    text_with_escape = "a \x1b[2Jdog"
    run_cli("mark", text_with_escape, "--right", path_a, "--wrong", path_b)
    run_cli("mark", "--different", path_a, path_b)

    *text_marks, pair_mark = run_json("marks")
    assert sorted(mark["right"] for mark in text_marks) == [False, True]
    assert pair_mark["same"] is False
    assert "\x1b" not in run_cli("marks", color=True).stdout

    assert "2 marks" in run_cli("unmark", text_with_escape).stderr
    assert "1 mark" in run_cli("unmark", "--pair", path_b, path_a).stderr
    assert run_json("marks") == []


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["search", "a dog"], 1, "no photos yet"),
        (["search"], 2, "query is empty"),
        (["search", "a", "-n", "3", "--all"], 2, "cannot be used together"),
        (["search", "a", "--json", "--paths"], 2, "cannot be used together"),
        (["search", "--queries", "missing.txt"], 1, "missing.txt"),
        (["search", "a", "--in", ""], 2, "is empty"),
        (["index", "mis\x1b[2Jsing"], 2, "mis\\x1b[2Jsing does not exist"),
        (["mark", "a dog"], 2, "--right"),
        (["mark", "--same", "a.jpg"], 2, "two photos"),
        (["evaluate"], 2, "exactly one"),
        (["models", "use", "nonsense"], 2, "no model"),
    ],
)
def test_expected_error_prints_short_message(run_cli, arguments, exit_code, message):
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (exit_code, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 2


def test_closed_stdout_pipe_prints_no_traceback(library, photo_directory):
    library.index(photo_directory)
    command_line = build_command_line(library, "search", "a dog")
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_progress_bar_shows_rate_and_remaining_time(capsys, monkeypatch):
    monkeypatch.setattr(output, "_PROGRESS_DELAY_SECONDS", -1)
    with output.show_progress("Indexing", 10, "photos") as advance_progress:
        for _ in range(5):
            advance_progress(1)
    stderr = capsys.readouterr().err
    assert "5/10 [00:00<00:00" in stderr
    assert "photos/s" in stderr


def test_index_and_search_make_no_network_call(library, photo_directory, tmp_path):
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    (site_directory / "sitecustomize.py").write_text(NETWORK_AUDIT_HOOK)
    network_log_path = tmp_path / "network.log"
    # Inherited variables could disable telemetry, and hide a failure of nearshot to do so.
    opt_out_prefixes = ("CI", "OPENVINO_", "HF_", "ORT_", "RAY_")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(opt_out_prefixes)
    }
    python_paths = [str(site_directory), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, python_paths))
    environment["HOME"] = str(tmp_path)
    environment["NETWORK_LOG_PATH"] = str(network_log_path)

    command_line = build_command_line(library, "search", "a dog", "--in", photo_directory)
    subprocess.run(command_line, env=environment, check=True)
    assert not network_log_path.exists()

    # Positive control: the hook does log, and block, a network call.
    control_program = "import socket; socket.getaddrinfo('localhost', 1)"
    subprocess.run([sys.executable, "-c", control_program], env=environment, capture_output=True)
    assert network_log_path.exists()


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"numpy", "sqlalchemy", "PIL"}),
        (
            ["search", "a dog", "--device", "cpu"],
            {"torch", "transformers", "faiss", "scipy", "alembic", "PIL"},
        ),
        (["marks"], {"openvino", "torch"}),
    ],
)
def test_command_skips_unneeded_imports(library, photo_directory, arguments, forbidden_modules):
    library.index(photo_directory)
    imported_modules = list_imported_modules(build_command_line(library, *arguments))
    assert "click" in imported_modules
    assert forbidden_modules & imported_modules == set()


def test_importing_library_loads_no_inference_backend():
    imported_modules = list_imported_modules([sys.executable, "-c", "from nearshot import Library"])
    assert "nearshot.library.api" in imported_modules
    assert {"openvino", "torch", "faiss"} & imported_modules == set()


def test_every_command_help_has_an_example():
    for name, command in main.commands.items():
        assert f"nearshot {name}" in command.help


def test_help_shows_every_option_default():
    for command in iter_commands(main):
        for option in command.params:
            takes_value = isinstance(option, click.Option) and not option.is_flag
            if takes_value and isinstance(option.default, str | int | float):
                assert option.show_default, (command.name, option.name)


def test_shell_completion_lists_commands():
    completion_variables = {
        "_NEARSHOT_COMPLETE": "bash_complete",
        "COMP_WORDS": "nearshot sea",
        "COMP_CWORD": "1",
    }
    process = subprocess.run(
        [sys.executable, "-m", "nearshot"],
        env=os.environ | completion_variables,
        capture_output=True,
    )
    assert process.stdout.split() == [b"plain,search"]
