"""Child processes end with their parent, and leave stdin alone."""

import subprocess
import sys

import pytest

CHILD = """
import signal, sys, time
from nearshot.concurrency import exit_with_parent
signal.signal(signal.SIGTERM, signal.default_int_handler)
exit_with_parent(int(sys.argv[1]), exit_signal=signal.SIGTERM if sys.argv[2] == "signal" else None)
try:
    print(input(), flush=True)
    time.sleep(60)
    print("outlived the parent")
except KeyboardInterrupt:
    print("cleaned up")
"""
PARENT = """
import os, subprocess, sys
subprocess.run([sys.executable, "-c", sys.argv[1], str(os.getpid()), sys.argv[2]])
"""


@pytest.mark.parametrize("mode", ["exit", "signal"])
def test_child_keeps_stdin_and_exits_when_its_parent_is_killed(mode):
    command = [sys.executable, "-c", PARENT, CHILD, mode]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        print("request", file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "request\n"
        parent.kill()
        remaining_output = parent.stdout.read()  # returns once the child has closed stdout
    runs_handler = mode == "signal" and sys.platform != "win32"
    assert remaining_output == ("cleaned up\n" if runs_handler else "")


def test_child_exits_if_its_parent_exited_before_the_call():
    with subprocess.Popen([sys.executable, "-c", ""]) as exited:
        exited.wait()
    program = (
        "import time; from nearshot.concurrency import exit_with_parent; "
        f"exit_with_parent({exited.pid}); time.sleep(60)"
    )
    child = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (child.returncode, child.stderr) == (1, b"")
