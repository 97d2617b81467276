"""The `--work` cache, and the measurement of commands."""

import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from benchmarks.support import cache
from benchmarks.support.options import work_option
from benchmarks.support.timing import run_command


@click.command()
@work_option
@click.argument("text")
def print_cached_text(work_directory, text):
    path = cache.get_or_create(work_directory / "result.txt", lambda path: path.write_text(text))
    click.echo(path.read_text(), nl=False)


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    directory = tmp_path / "package"
    (directory / "__pycache__").mkdir(parents=True)
    (directory / "module.py").write_text("LIMIT = 1")
    monkeypatch.setattr(cache, "SOURCE_PATHS", [directory])
    return directory


@pytest.mark.parametrize(
    ("changed_name", "expected"),
    [
        ("module.py", "second"),
        ("added.py", "second"),
        ("ranges.npz", "second"),
        ("__pycache__/module.pyc", "first"),
    ],
)
def test_work_cache_is_reused_only_by_same_code(source_directory, tmp_path, changed_name, expected):
    def invoke_with_text(text):
        return CliRunner().invoke(print_cached_text, [f"--work={tmp_path / 'work'}", text]).stdout

    assert invoke_with_text("first") == "first"
    assert invoke_with_text("second") == "first"
    (source_directory / changed_name).write_text("LIMIT = 2")
    assert invoke_with_text("second") == expected


def test_code_hash_depends_on_dependency_versions(source_directory, tmp_path, monkeypatch):
    metadata_path = tmp_path / "site/torch-0.dist-info/METADATA"
    metadata_path.parent.mkdir(parents=True)
    metadata_path.write_text("Name: torch\nVersion: 0\n")
    original_hash = cache.compute_code_hash()
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert cache.compute_code_hash() != original_hash


def test_code_hash_covers_package_and_benchmarks():
    assert all(path.exists() for path in cache.SOURCE_PATHS)
    assert {"nearshot", "benchmarks"} <= {path.name for path in cache.SOURCE_PATHS}


def test_interrupted_result_is_not_cached(tmp_path):
    def write_and_fail(path: Path):
        path.write_text("partial")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.get_or_create(tmp_path / "result", write_and_fail)
    assert list(tmp_path.iterdir()) == []


def test_run_command_parses_json_lines_and_reports_stderr_on_failure():
    assert run_command(sys.executable, "-c", "print('{\"a\": 1}')").parse_json_lines() == [{"a": 1}]
    with pytest.raises(click.ClickException, match="the cause"):
        run_command(sys.executable, "-c", "raise SystemExit('the ' + 'cause')")
