"""Build the wheel, install it outside the checkout, and index, search and serve with it.

The wheel is installed without dependencies, and imports them from the environment of this script.
"""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import ProxyHandler, build_opener

CHECKOUT_DIRECTORY = Path(__file__).resolve().parent.parent
SERVER_START_TIMEOUT_SECONDS = 120


def run_command(*command: object, cwd: Path | None = None) -> str:
    """Run `command` and return its stdout. Raises CalledProcessError if it fails."""
    return subprocess.check_output([str(argument) for argument in command], cwd=cwd, text=True)


def build_wheel() -> Path:
    """Build the wheel, and check that it contains every tracked file of the package.

    uv builds the wheel from the source distribution, so this checks both.
    """
    run_command(
        sys.executable, "-m", "uv", "build", "--quiet", "--out-dir=dist", CHECKOUT_DIRECTORY
    )
    [wheel_path] = Path("dist").glob("*.whl")
    tracked_files = run_command("git", "ls-files", "nearshot", cwd=CHECKOUT_DIRECTORY).splitlines()
    missing_files = set(tracked_files) - set(zipfile.ZipFile(wheel_path).namelist())
    assert not missing_files, f"{wheel_path.name} is missing {sorted(missing_files)}"
    return wheel_path


def install_wheel(wheel_path: Path) -> None:
    """Install the wheel into `./venv`, and check that `nearshot` is imported from there."""
    run_command(sys.executable, "-m", "venv", "--without-pip", "venv")
    run_command(
        sys.executable, "-m", "uv", "pip", "install", "--python=venv", "--no-deps", wheel_path
    )
    [site_packages] = Path("venv").resolve().glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    import_path = run_command("venv/bin/python", "-c", "import nearshot; print(nearshot.__file__)")
    assert Path(import_path).is_relative_to(site_packages), (
        f"nearshot was imported from {import_path.strip()}, expected {site_packages}"
    )


def run_json_command(*arguments: object) -> dict:
    """Run the installed `nearshot` with `--json`, and return its parsed output."""
    return json.loads(run_command("venv/bin/nearshot", *arguments, "--json"))


def check_index_and_search() -> None:
    """Index three generated photos with a tiny model, and check that a search returns them."""
    sys.path.insert(0, str(CHECKOUT_DIRECTORY))
    from tests.support.images import save_image
    from tests.support.tiny_models import make_siglip

    make_siglip(Path("model"))
    Path("photos").mkdir()
    photo_paths = [save_image(Path(f"photos/{seed}.jpg").resolve(), seed) for seed in range(3)]

    index_report = run_json_command("index", "photos", "--model", "./model")
    assert index_report["embedded"] == len(photo_paths)
    hits = run_json_command("search", "a dog")["hits"]
    assert {Path(hit["path"]) for hit in hits} == set(photo_paths)


def check_server() -> None:
    """Check that `nearshot serve` returns the page, and each script and style sheet in it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free_port = listener.getsockname()[1]
    base_url = f"http://127.0.0.1:{free_port}/"
    token = secrets.token_urlsafe()
    os.environ["NEARSHOT_TOKEN"] = token
    http_client = build_opener(ProxyHandler({}))
    http_client.addheaders = [("Authorization", f"Bearer {token}")]
    command = ["venv/bin/nearshot", "serve", "--no-open", f"--port={free_port}"]
    with subprocess.Popen(command) as server:
        try:
            wait_for_server(server, free_port)
            html = http_client.open(base_url).read().decode()
            asset_urls = re.findall(r'(?:src|href)="([^":]+\.(?:js|css))"', html)
            assert asset_urls, "The page references no script or style sheet"
            for url in asset_urls:
                assert http_client.open(urljoin(base_url, url)).read(), f"{url} is empty"
        finally:
            server.terminate()


def wait_for_server(server: subprocess.Popen, port: int) -> None:
    """Wait until `port` accepts connections. Exit if `server` ends or times out first."""
    deadline = time.monotonic() + SERVER_START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    sys.exit(f"The server did not listen on port {port} (exit code: {server.returncode}).")


def main() -> None:
    """Run all checks in a temporary working directory, with an empty library and model cache."""
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        os.environ["NEARSHOT_LIBRARY"] = f"{working_directory}/library"
        os.environ["NEARSHOT_CACHE"] = f"{working_directory}/cache"
        install_wheel(build_wheel())
        check_index_and_search()
        check_server()
    print("The wheel indexes, searches and serves outside the checkout.")


if __name__ == "__main__":
    main()
