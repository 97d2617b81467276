import pytest


@pytest.fixture
def in_process_decoding(monkeypatch):
    """Skip the start-up cost of decoder processes, in tests that index many times."""
    from nearshot.media.decode_pool import DecoderPool
    from nearshot.media.decode_worker import decode_photo

    monkeypatch.setattr(DecoderPool, "decode", staticmethod(decode_photo))
