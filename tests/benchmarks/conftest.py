"""Run benchmarks in this process, on synthetic data, with a tiny model as the default model."""

import io
import json
import runpy
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import psutil
import pytest
from click.testing import CliRunner

from benchmarks.__main__ import BenchmarkGroup
from benchmarks.support import timing
from benchmarks.support.reporting import format_results
from nearshot.cli import main
from nearshot.encoders import base, checkpoints
from nearshot.trainer.config import Hyperparameters
from tests.support import benchmark_data

MAX_TRAINING_STEPS = 2

_run_in_subprocess = timing.run_command


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmark-data")
    benchmark_data.write_datasets(directory)
    return directory


@pytest.fixture(scope="session")
def work_root(tmp_path_factory):
    """One `--work` for all benchmarks, as in `benchmarks all`."""
    return tmp_path_factory.mktemp("benchmark-work")


@pytest.fixture(scope="session")
def default_checkpoint(tmp_path_factory, tiny_model):
    directory = benchmark_data.write_default_model(tmp_path_factory.mktemp("model"), tiny_model)
    return checkpoints.resolve_checkpoint(str(directory))


def run_in_process(*command, **options):
    """Like `timing.run_command`, but run `nearshot` and the peer scripts in this process."""
    executable, *arguments = map(str, command)
    start_time = time.perf_counter()
    if executable == str(timing.prepare_nearshot_executable()):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        stdout = result.stdout
    elif Path(arguments[0]).parent.name == "peers":
        with mock.patch.object(sys, "argv", arguments), redirect_stdout(io.StringIO()) as stream:
            runpy.run_path(arguments[0], run_name="__main__")
        stdout = stream.getvalue()
    else:
        return _run_in_subprocess(*command, **options)
    resident_mb = psutil.Process().memory_info().rss / 1e6
    return timing.CommandRun(time.perf_counter() - start_time, resident_mb, stdout)


@pytest.fixture
def run_benchmark(data_directory, work_root, default_checkpoint, monkeypatch):
    """Return a function that runs a benchmark, and returns its results if it has `--json`."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(checkpoints, "DEFAULT_CHECKPOINT", default_checkpoint)
    monkeypatch.setitem(base._MATCH_LOGITS, default_checkpoint.revision, -5.0)
    monkeypatch.setattr(Hyperparameters, "count_steps", lambda *_, **__: MAX_TRAINING_STEPS)

    def invoke_benchmark(name, *arguments, use_subprocesses=False):
        if not use_subprocesses:
            monkeypatch.setattr(timing, "run_command", run_in_process)
        group = BenchmarkGroup()
        parameters = group.get_command(None, name).params
        flags = {flag for parameter in parameters for flag in parameter.opts}
        arguments = [name, *map(str, arguments)]
        for flag, value in (("--data", data_directory), ("--work", work_root)):
            if flag in flags:
                arguments.append(f"{flag}={value}")
        if "--json" in flags:
            arguments.append("--json")
        invocation = CliRunner().invoke(group, arguments, catch_exceptions=False)
        assert invocation.exit_code == 0, invocation.output
        if "--json" not in flags:
            return invocation.stdout
        results = json.loads(invocation.stdout, parse_constant=_reject_non_finite_value)
        assert format_results(results), "The results must also print as text."
        return results

    return invoke_benchmark


def _reject_non_finite_value(constant):
    raise AssertionError(f"A benchmark reported {constant}.")
