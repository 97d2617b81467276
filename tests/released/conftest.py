import pytest

from tests.released.workspace import extract_workspace


@pytest.fixture
def workspace(tmp_path):
    return extract_workspace(tmp_path)


@pytest.fixture
def library(workspace):
    with workspace.open_library() as library:
        yield library
