"""A driver for rclip 4, installed in its own environment. It never uses the user's rclip index."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import click
import numpy as np

from benchmarks.support import timing
from benchmarks.support.cache import get_or_create
from benchmarks.support.options import get_work_root
from benchmarks.support.timing import CommandRun

DATABASE_NAME = "db.sqlite3"
EMBEDDING_DIMENSION = 512

rclip_option = click.option(
    "--rclip",
    "rclip_executable",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="The rclip executable to compare with. Its model is cached in WORK/rclip.",
)


@dataclass(frozen=True)
class Rclip:
    """An rclip executable, and the `RCLIP_DATADIR` that holds its model and its index."""

    executable: Path
    state_directory: Path

    @classmethod
    def prepare(cls, executable: Path, work_directory: Path, index_name: str) -> Self:
        """Return an rclip with its own index, and with symlinks to one shared copy of the model."""
        shared_rclip = cls(executable, get_work_root(work_directory) / "rclip")

        def link_model_files(state_directory: Path) -> None:
            shared_rclip.run_search("a photo", work_directory)  # Downloads the model if needed.
            state_directory.mkdir()
            for path in shared_rclip.state_directory.iterdir():
                if path.name != DATABASE_NAME:
                    (state_directory / path.name).symlink_to(path)

        state_directory = get_or_create(work_directory / f"rclip-{index_name}", link_model_files)
        return cls(executable, state_directory)

    def run_search(self, text: str, photo_directory: Path) -> CommandRun:
        """Run one text query, without scanning `photo_directory` for changes."""
        return self._run_in_directory(photo_directory, "--no-indexing", text)

    def rebuild_index(self, photo_directory: Path) -> CommandRun:
        """Delete the index, and index `photo_directory`.

        Raises:
            click.ClickException: rclip skipped some files.
        """
        (self.state_directory / DATABASE_NAME).unlink(missing_ok=True)
        paths = sorted(photo_directory.iterdir())
        # rclip requires a query. With a photo as the query, it does not load its text tower.
        run = self._run_in_directory(photo_directory, paths[0])
        indexed_count = self.count_photos()
        if indexed_count != len(paths):
            raise click.ClickException(f"rclip indexed {indexed_count} of {len(paths)} photos.")
        return run

    def fill_index(self, photo_directory: Path, photo_count: int) -> None:
        """Fill the index with random vectors. Its exhaustive search costs the same for any."""
        self.run_search("a photo", photo_directory)  # Creates the tables.
        if self.count_photos() == photo_count:
            return
        rng = np.random.default_rng(0)
        with closing(self._connect_to_index()) as connection, connection:
            connection.execute("DELETE FROM images")
            for index in range(photo_count):
                path = os.path.join(photo_directory, f"{index}.jpg")
                vector = rng.random(EMBEDDING_DIMENSION, np.float32)
                connection.execute(
                    "INSERT INTO images (filepath, modified_at, vector, size) VALUES (?, ?, ?, 1)",
                    (path, index, vector.tobytes()),
                )

    def count_photos(self) -> int:
        """Return the number of rows in rclip's index."""
        with closing(self._connect_to_index()) as connection:
            return int(connection.execute("SELECT count(*) FROM images").fetchone()[0])

    def _connect_to_index(self) -> sqlite3.Connection:
        return sqlite3.connect(self.state_directory / DATABASE_NAME)

    def _run_in_directory(self, photo_directory: Path, *arguments: object) -> CommandRun:
        extra_env = {
            "RCLIP_DATADIR": str(self.state_directory),
            "ORT_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        return timing.run_command(
            self.executable, *arguments, cwd=photo_directory, extra_env=extra_env
        )
