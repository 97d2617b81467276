"""Compares the real default model with transformers, on scikit-image's sample photos."""

import json
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from PIL import Image

from nearshot.arrays import l2_normalize
from nearshot.encoders.checkpoints import DEFAULT_CHECKPOINT, fetch_checkpoint
from nearshot.encoders.factory import create_encoder
from nearshot.encoders.openvino_backend.cache import ensure_converted
from nearshot.encoders.tokenizer import Tokenizer
from nearshot.encoders.torch_backend.fused_siglip import MERGE_SCHEDULE, FusedSiglipVision
from nearshot.trainer.heads.calibration import fit_text_gate
from tests.encoders.reference import compute_min_cosine

pytestmark = pytest.mark.real_model

CAPTIONS = {"chelsea": "a cat", "coffee": "a cup of coffee", "rocket": "a rocket on its launch pad"}
IMAGES = [Image.fromarray(getattr(skimage.data, name)()) for name in CAPTIONS]
TEXTS = [*CAPTIONS.values(), "猫とコーヒー", "it's 5 o'clock, naïve café 🚀", "a long way " * 40]
CONTEXT_LENGTH = 64

# As sitecustomize.py, this also covers decoder processes, and threads that swallow exceptions.
SOCKET_AUDIT_HOOK = """
import os, sys
def exit_on_socket_use(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "socket.gethostbyname"):
        print(event, arguments, file=sys.stderr, flush=True)
        open(os.environ["SOCKET_MARKER_PATH"], "w").close()
        os._exit(9)
sys.addaudithook(exit_on_socket_use)
"""


@pytest.fixture(scope="module")
def reference():
    """The transformers `model`, with its `inputs` and `outputs` for `TEXTS` and `IMAGES`."""
    directory = fetch_checkpoint(DEFAULT_CHECKPOINT)
    model = transformers.AutoModel.from_pretrained(directory)
    inputs = transformers.AutoProcessor.from_pretrained(directory)(
        text=[text.strip() for text in TEXTS],
        images=IMAGES,
        padding="max_length",
        max_length=CONTEXT_LENGTH,
        truncation=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        outputs = model(input_ids=inputs.input_ids, pixel_values=inputs.pixel_values)
    return SimpleNamespace(model=model, inputs=inputs, outputs=outputs)


@pytest.fixture(scope="module")
def encoder():
    return create_encoder(DEFAULT_CHECKPOINT, "cpu")


@pytest.fixture(scope="module")
def pixels(encoder):
    return np.stack([encoder.spec.transform(image) for image in IMAGES])


def test_preprocessing_matches_transformers(reference, pixels):
    pixel_values = pixels.transpose(0, 3, 1, 2) / 127.5 - 1
    np.testing.assert_allclose(pixel_values, reference.inputs.pixel_values, atol=1e-5)
    tokenizer = Tokenizer(ensure_converted(DEFAULT_CHECKPOINT), CONTEXT_LENGTH)
    assert tokenizer(TEXTS).tolist() == reference.inputs.input_ids.tolist()


def test_embeddings_match_transformers(reference, encoder, pixels):
    outputs = reference.outputs
    assert compute_min_cosine(encoder.embed_pixels(pixels), outputs.image_embeds.numpy()) > 0.985
    assert compute_min_cosine(encoder.embed_texts(TEXTS), outputs.text_embeds.numpy()) > 0.995


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="verified on x86 only")
def test_both_towers_run_in_static_int8():
    checks = json.loads((ensure_converted(DEFAULT_CHECKPOINT) / "checks.json").read_bytes())
    assert checks["photo"]["form"] == checks["text"]["form"] == "static int8"


def test_text_gate_fitted_in_another_precision_accepts_its_texts(reference, encoder):
    fp32_vectors = reference.outputs.text_embeds.numpy()
    taught_vectors, excluded_vectors = fp32_vectors[:4], fp32_vectors[4:]
    gate = fit_text_gate(["marks"], [taught_vectors], fp32_vectors.mean(axis=0), excluded_vectors)
    assert gate(encoder.embed_texts(TEXTS)).tolist() == [0, 0, 0, 0, -1, -1]


def test_merging_variant_matches_each_caption_to_its_photo(reference, pixels):
    tower = FusedSiglipVision(reference.model.vision_model, MERGE_SCHEDULE)
    image_embeddings = l2_normalize(tower(torch.from_numpy(pixels)))
    caption_embeddings = reference.outputs.text_embeds[: len(CAPTIONS)].numpy()
    assert (caption_embeddings @ image_embeddings.T).argmax(axis=1).tolist() == [0, 1, 2]


def test_index_and_search_use_no_socket_and_import_no_torch(tmp_path, encoder):
    encoder.load_tower("text")
    photo_directory = tmp_path / "photos"
    photo_directory.mkdir()
    for name, image in zip(CAPTIONS, IMAGES, strict=True):
        image.save(photo_directory / f"{name}.jpg")

    (tmp_path / "sitecustomize.py").write_text(SOCKET_AUDIT_HOOK)
    marker_path = tmp_path / "socket-used"
    environment = {}
    for name, value in os.environ.items():  # Drop the variables that would disable telemetry.
        is_opt_out = any(word in name for word in ("TELEMETRY", "OFFLINE", "USAGE_STATS"))
        if name != "CI" and not is_opt_out:
            environment[name] = value
    import_paths = [str(tmp_path), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    environment["SOCKET_MARKER_PATH"] = str(marker_path)

    def run_python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def run_search(*arguments):
        program = ["-Ximporttime", "-m", "nearshot", f"--library={tmp_path / 'library'}"]
        options = [f"--in={photo_directory}", "--device=cpu", "--json"]
        return run_python(*program, "search", *arguments, *options)

    matching_search = run_search("a cat")
    unrelated_search = run_search("a tax form")
    assert not marker_path.exists(), matching_search.stderr[-500:]
    hits = json.loads(matching_search.stdout)["hits"]
    assert hits[0]["path"].endswith("chelsea.jpg")
    assert [hit["match"] for hit in hits] == [True, False, False]
    assert not any(hit["match"] for hit in json.loads(unrelated_search.stdout)["hits"])
    assert json.loads(run_search("a cat", "--all").stdout)["hits"] == [hits[0]]

    import_log = matching_search.stderr.splitlines()
    imported_modules = {line.split()[-1] for line in import_log if line.strip()}
    assert "openvino" in imported_modules
    assert not {"torch", "transformers"} & imported_modules

    # The hook is active, so the absence of the marker was meaningful.
    assert run_python("-c", "import socket; socket.getaddrinfo('127.0.0.1', 1)").returncode == 9
