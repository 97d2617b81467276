import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def root(tmp_path):
    """An empty root directory for photos, with symlinks resolved."""
    directory = tmp_path / "photos"
    directory.mkdir()
    return directory.resolve()


@pytest.fixture
def other_device(tmp_path):
    """An empty directory on another file system than `tmp_path`."""
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("/dev/shm is not a second device")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)


@pytest.fixture
def verified_pairs(monkeypatch):
    """A list that receives the photo ids of each pair that is verified instead of loaded."""
    from nearshot.duplicates.verification.pairs import PairVerifier

    pairs = []
    verify_pair = PairVerifier.verify_pair

    def record_pair(verifier, photo_a, photo_b):
        pairs.append((photo_a.id, photo_b.id))
        return verify_pair(verifier, photo_a, photo_b)

    monkeypatch.setattr(PairVerifier, "verify_pair", record_pair)
    return pairs
