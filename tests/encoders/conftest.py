import pytest


@pytest.fixture(params=["tiny_model", "tiny_clip", "tiny_image_model"])
def checkpoint_directory(request):
    """A tiny checkpoint of each supported architecture: SigLIP, CLIP and image-only."""
    return request.getfixturevalue(request.param)
