import pytest

from nearshot.media.decoders import jpeg, pillow


@pytest.fixture
def low_memory_decoders(monkeypatch):
    """Decode small files as very large ones are: with libvips, or from their JPEG DC scans."""
    monkeypatch.setattr(pillow, "STREAMING_THRESHOLD_PIXELS", 0)
    monkeypatch.setattr(jpeg, "DC_DECODING_THRESHOLD_PIXELS", 0)


@pytest.fixture(params=["default", "low-memory"])
def all_decoders(request):
    """Run a test once with the default decoders, and once with `low_memory_decoders`."""
    if request.param == "low-memory":
        request.getfixturevalue("low_memory_decoders")
