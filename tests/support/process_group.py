"""Run Python programs in subprocesses, with the repository root as the working directory."""

import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_python(*arguments):
    """Run Python with `arguments`, assert that it succeeds, and return its stdout."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_torchrun(module_name, *arguments):
    """Run `module_name` on two local ranks, and return their combined stdout."""
    launcher_flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return run_python("-m", "torch.distributed.run", *launcher_flags, "-m", module_name, *arguments)
