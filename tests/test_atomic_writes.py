"""A failed write leaves the previous content, and no temporary file."""

import pytest

from nearshot.atomic_writes import create_temporary_directory, publish_directory, write_atomically


def fail_while_writing(path, is_exclusive):
    with write_atomically(path, is_exclusive=is_exclusive) as file:
        file.write(b"partial")
        raise OSError("disk full")


@pytest.mark.parametrize("is_exclusive", [True, False])
def test_file_is_replaced_only_after_a_complete_write(tmp_path, is_exclusive):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="disk full"):
        fail_while_writing(path, is_exclusive)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])

    with write_atomically(path, is_exclusive=is_exclusive) as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"new", [path])


def test_directory_appears_only_when_published(tmp_path):
    path = tmp_path / "model"
    with create_temporary_directory(path) as temporary_directory:
        (temporary_directory / "abandoned").touch()
    assert list(tmp_path.iterdir()) == []

    with create_temporary_directory(path) as temporary_directory:
        (temporary_directory / "weights").touch()
        publish_directory(temporary_directory, path)
    assert sorted(tmp_path.rglob("*")) == [path, path / "weights"]
