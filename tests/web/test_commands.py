"""`nearshot serve` as a subprocess, and image previews in a pseudo-terminal."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from io import BytesIO

import httpx
import psutil
import pytest
from PIL import Image

from tests.support.waiting import wait_until

requires_posix = pytest.mark.skipif(os.name != "posix", reason="uses signals or a pseudo-terminal")


@contextmanager
def run_serve_command(library, token=""):
    """Run `nearshot serve`, and yield its process, its login URL and an authenticated client.

    With an empty `token`, the server generates one.
    """
    command = [sys.executable, "-m", "nearshot", "--library", library.path, "serve"]
    with subprocess.Popen(
        [*command, "--port", "0", "--no-open", "--device", "cpu"],
        env={**os.environ, "NEARSHOT_TOKEN": token},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            login_url = httpx.URL(process.stdout.readline().strip())
            with httpx.Client(
                base_url=login_url.copy_with(query=None),
                headers={"Authorization": f"Bearer {login_url.params['token']}"},
                timeout=120,
                trust_env=False,
            ) as client:
                yield process, login_url, client
        finally:
            process.kill()


@requires_posix
def test_serve_binds_loopback_logs_no_requests_and_exits_on_sigint(album_library):
    with run_serve_command(album_library) as (process, login_url, client):
        assert len(login_url.params["token"]) >= 32
        assert client.get(login_url, headers={"Authorization": ""}).status_code == 200
        assert client.get("/api/search?q=private").json()["hits"]
        connections = psutil.Process(process.pid).net_connections()
        listeners = [connection for connection in connections if connection.status == "LISTEN"]
        assert {listener.laddr.ip for listener in listeners} == {"127.0.0.1"}
        process.send_signal(signal.SIGINT)
        remaining_output = "".join(process.communicate())
    assert process.returncode == 0
    assert remaining_output == "Serving at the URL above. Press Ctrl-C to stop.\n"


@requires_posix
def test_jobs_exit_when_server_is_killed(album_library):
    token = "a+token/of&my=own"
    with (
        album_library.store.acquire_lock("testing"),
        run_serve_command(album_library, token) as (process, login_url, client),
    ):
        assert login_url.params["token"] == token
        client.post("/api/index", json={}).raise_for_status()
        # The job logs a notice when it starts to wait for the lock.
        wait_until(lambda: client.get("/api/jobs").json()[0]["notices"])
        process.kill()
        process.communicate(timeout=60)  # The pipes close only after the job has exited too.
    assert process.returncode == -signal.SIGKILL


def test_serve_rejects_busy_port_and_invalid_options(run_cli):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        result = run_cli("serve", "--port", occupied_socket.getsockname()[1])
    assert result.exit_code == 1
    assert "Choose another --host or --port" in result.stderr
    assert run_cli("serve", "--allow-host", "https://photos.example.org").exit_code == 2
    assert run_cli("serve", env={"NEARSHOT_TOKEN": "two words"}).exit_code == 2


@requires_posix
@pytest.mark.parametrize("is_stdin_piped", [False, True], ids=["terminal stdin", "piped stdin"])
def test_preview_prints_image_as_colored_half_blocks(is_stdin_piped):
    import pty
    import termios

    jpeg = BytesIO()
    Image.new("RGB", (60, 40), (254, 0, 0)).save(jpeg, "JPEG", quality=100)
    script = f"from nearshot.commands.preview import print_image; print_image({jpeg.getvalue()!r})"
    reader_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    output = b""
    with subprocess.Popen(
        [sys.executable, "-c", script],
        env={**os.environ, "TERM": "xterm", "COLORTERM": "truecolor", "NO_COLOR": ""},
        stdin=subprocess.PIPE if is_stdin_piped else terminal_fd,
        stdout=terminal_fd,
        stderr=terminal_fd,
    ):
        os.close(terminal_fd)
        # On Linux, reading a closed pseudo-terminal raises EIO instead of returning EOF.
        with open(reader_fd, "rb", buffering=0) as reader, suppress(OSError):
            while chunk := reader.read(65536):
                output += chunk
    row_count, column_count = 10, 30
    red_cell = "\x1b[38;2;254;0;0;48;2;254;0;0m▀".encode()
    assert output.count(b"\n") == row_count
    assert output.count(red_cell) == row_count * column_count
