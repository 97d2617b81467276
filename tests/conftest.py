"""Shared fixtures: tiny checkpoints of the real architectures, a library, and the CLI."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

# Converted models persist between test runs, separately from the user's own cache.
CACHE_DIRECTORY = Path(__file__).parent.parent / ".test_cache"
os.environ["NEARSHOT_CACHE"] = str(CACHE_DIRECTORY)
# A shell makes its background jobs ignore SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """With `-m gpu`, collect only files with GPU tests: the others need every dependency."""
    if config.option.markexpr != "gpu":
        return None
    paths = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    has_gpu_tests = any(re.search(rb"DEVICES|mark\.gpu", path.read_bytes()) for path in paths)
    return None if has_gpu_tests else True


@pytest.fixture(autouse=True)
def _isolate_default_library(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NEARSHOT_LIBRARY", str(tmp_path_factory.getbasetemp() / "default-library"))


def get_or_build_checkpoint(architecture):
    """Return a tiny checkpoint's directory. It is cached, since building it imports torch."""
    import hashlib
    import tempfile

    from filelock import FileLock

    from tests.support import tiny_models

    source_hash = hashlib.sha256(Path(tiny_models.__file__).read_bytes()).hexdigest()[:12]
    directory = CACHE_DIRECTORY / f"{architecture}-{source_hash}" / f"tiny-{architecture}"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.parent / "lock"):  # Other pytest workers share the cache.
        if not directory.exists():
            make_checkpoint = getattr(tiny_models, f"make_{architecture}")
            make_checkpoint(Path(tempfile.mkdtemp(dir=directory.parent))).rename(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_model():
    return get_or_build_checkpoint("siglip")


@pytest.fixture(scope="session")
def tiny_clip():
    return get_or_build_checkpoint("clip")


@pytest.fixture(scope="session")
def tiny_image_model():
    return get_or_build_checkpoint("dinov2")


@pytest.fixture(scope="session")
def create_library(tiny_model, tmp_path_factory):
    """A function that opens an empty library on the tiny model, at a given path."""
    from nearshot import Library

    template_path = tmp_path_factory.mktemp("template") / "library"
    with Library(template_path) as library:
        library.use_model(tiny_model)
    return lambda path: Library(shutil.copytree(template_path, path), device="cpu")


@pytest.fixture
def library(create_library, tmp_path):
    with create_library(tmp_path / "library") as library:
        yield library


@pytest.fixture
def run_cli(library):
    """A function that runs a `nearshot` command on `library`, in this process."""
    from click.testing import CliRunner

    from nearshot.cli import main

    def run_command(*arguments, **invoke_options):
        command_line = ["--library", str(library.path), *map(str, arguments)]
        return CliRunner().invoke(main, command_line, catch_exceptions=False, **invoke_options)

    return run_command
