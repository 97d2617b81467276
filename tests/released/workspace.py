"""A writable copy of the released library, and the public ways to run nearshot on it."""

import json
import os
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from click.testing import CliRunner

from nearshot import Library
from nearshot.cli import main

ARCHIVE_PATH = Path(__file__).with_name("library.tar.xz")
SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
BUILD_ROOT = "/tmp/nearshot-fixture"  # the prefix of every path that the archive stores
TOKEN = "released-interface-test-token"


def load_snapshot(name):
    return json.loads((SNAPSHOT_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Workspace:
    """The directory that the archive was extracted to."""

    root: Path

    @property
    def library_path(self):
        return self.root / "library"

    @property
    def album(self):
        return self.root / "photos/album"

    def get_relative_path(self, path):
        return Path(path).relative_to(self.root).as_posix()

    def open_library(self):
        return Library(self.library_path, device="cpu")

    def connect(self):
        return closing(sqlite3.connect(self.library_path / "catalog.sqlite"))

    def run_command(self, *arguments):
        arguments = ["--library", str(self.library_path), *map(str, arguments)]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def run_json_command(self, *arguments):
        """Run a command with `--json`, and return one object for each output line."""
        result = self.run_command(*arguments, "--json")
        assert result.exit_code == 0, result.output
        return [json.loads(line) for line in result.stdout.splitlines()]

    @contextmanager
    def start_server(self):
        """Start `nearshot serve` on a free loopback port, and yield an authorized client."""
        command = [sys.executable, "-m", "nearshot", "--library", str(self.library_path)]
        command += ["serve", "--port", "0", "--no-open", "--device", "cpu"]
        environment = os.environ | {"NEARSHOT_TOKEN": TOKEN}
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = urlsplit(server.stdout.readline().strip())
                assert url.query == f"token={TOKEN}"
                with httpx.Client(
                    base_url=f"http://{url.netloc}",
                    headers={"Authorization": f"Bearer {TOKEN}"},
                    timeout=120,
                    trust_env=False,
                ) as client:
                    yield client
            finally:
                server.kill()


def extract_workspace(root):
    """Extract the archive to `root`, and replace `BUILD_ROOT` with `root` in all stored paths."""
    workspace = Workspace(root.resolve())
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(workspace.root, filter="data")

    with workspace.connect() as connection, connection:
        for table_name in get_table_names(connection):
            _relocate_table(connection, table_name, str(workspace.root))

    escaped_root = json.dumps(str(workspace.root))[1:-1]
    for name in ("removed.jsonl", "cache/encoder.json"):
        json_path = workspace.library_path / name
        json_path.write_text(json_path.read_text().replace(BUILD_ROOT, escaped_root))
    return workspace


def get_table_names(connection):
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
    return sorted(name for (name,) in connection.execute(query))


def get_column_names(connection, table_name):
    return [row[1] for row in connection.execute(f'PRAGMA table_info("{table_name}")')]


def _relocate_table(connection, table_name, root):
    """Paths are stored as BLOB values, so this edits no other type."""
    old_prefix, new_prefix = os.fsencode(BUILD_ROOT), os.fsencode(root)
    for column_name in get_column_names(connection, table_name):
        select = f'SELECT DISTINCT "{column_name}" FROM "{table_name}"'
        update = f'UPDATE "{table_name}" SET "{column_name}" = ? WHERE "{column_name}" = ?'
        for (value,) in connection.execute(select).fetchall():
            if isinstance(value, bytes) and value.startswith(old_prefix):
                connection.execute(update, [new_prefix + value.removeprefix(old_prefix), value])
