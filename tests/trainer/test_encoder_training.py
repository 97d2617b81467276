"""Without a library: each encoder training method learns a task that the initial model fails."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.errors import NearshotError
from nearshot.trainer.augmentation import Augmentation
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.data.dataset import LabeledSet, TrainingDataset
from nearshot.trainer.data.images import RowCache
from nearshot.trainer.engine.loop import Schedule
from nearshot.trainer.finetune import networks
from nearshot.trainer.finetune.module import EncoderModule
from nearshot.trainer.finetune.self_supervised import (
    MOCO_MOMENTUM,
    PROJECTION_DIMENSION,
    MoCo,
    create_self_supervised_module,
    train_self_supervised,
)
from nearshot.trainer.finetune.worker import FinetuneJob, run_finetune_job
from tests.support.color_classes import (
    CLASS_NAMES,
    DEVICES,
    IMAGE_SIZE,
    create_encoder_module,
    make_class_images,
    write_class_directories,
)
from tests.support.interrupted_training import (
    create_interrupting_progress,
    enable_checkpoint_every_step,
)
from tests.support.tiny_models import make_clip

PHOTOS_PER_CLASS = 12
ROWS = np.arange(PHOTOS_PER_CLASS * len(CLASS_NAMES))
CLASS_INDICES = ROWS % len(CLASS_NAMES)
BOTH_TOWERS = ("photo", "text")
PHOTO_TOWER = ("photo",)


@pytest.fixture(scope="module")
def paths_by_row(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classes")
    return dict(enumerate(write_class_directories(directory, PHOTOS_PER_CLASS)))


@pytest.fixture
def job_factory(paths_by_row, tiny_model):
    def create_job(kind, model_towers=BOTH_TOWERS, **options):
        base_directory = None if options.get("scratch") else tiny_model
        if kind == "unlabelled":
            training_options = TrainingOptions(unlabelled=paths_by_row[0].parent, **options)
            return FinetuneJob(training_options, base_directory, PHOTO_TOWER, paths_by_row)
        dataset = TrainingDataset(
            photo_ids=ROWS,
            texts=CLASS_NAMES,
            labeled_sets=[make_labeled_set(kind)],
            duplicate_group_ids=ROWS,
            background_rows=np.empty(0, np.int64),
        )
        training_options = TrainingOptions(**options)
        return FinetuneJob(
            training_options, base_directory, model_towers, paths_by_row, CLASS_NAMES, dataset
        )

    return create_job


def make_labeled_set(kind):
    if kind != "pairs":
        return LabeledSet(kind, kind, CLASS_INDICES, ROWS, np.ones(len(ROWS), bool))
    # Each photo is paired with one of its own class, and with one of another class.
    anchor_rows = np.tile(ROWS, 2)
    photo_rows = np.append(np.roll(ROWS, len(CLASS_NAMES)), np.roll(ROWS, 1))
    is_same = CLASS_INDICES[anchor_rows] == CLASS_INDICES[photo_rows]
    return LabeledSet(kind, kind, anchor_rows, photo_rows, is_same)


def train_and_load(job, output_directory, device="cpu", **job_options):
    output_directory.mkdir(exist_ok=True)
    run_finetune_job(job, device, output_directory, **job_options)
    return EncoderModel.load(output_directory)


@torch.no_grad()
def embed_test_images(model):
    """Return the embeddings and the classes of 10 unseen photos per class."""
    pixels, class_indices = make_class_images(10, first_seed=1000)
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    return model.eval()(F.interpolate(images, model.transform.height)), class_indices


def embed_texts(model, texts):
    return model(torch.from_numpy(model.create_tokenizer()(texts)))


def compute_neighbor_precision(model):
    """Return the fraction of each test photo's 9 nearest neighbors that share its class."""
    vectors, class_indices = embed_test_images(model)
    neighbor_indices = (vectors @ vectors.T).fill_diagonal_(-2).topk(9).indices.numpy()
    return (class_indices[neighbor_indices] == class_indices[:, None]).mean()


@torch.no_grad()
def compute_zero_shot_accuracy(model):
    photos, class_indices = embed_test_images(model)
    predictions = (photos @ embed_texts(model, CLASS_NAMES).T).argmax(dim=1)
    return (predictions.numpy() == class_indices).mean()


def find_changed_weights(directory_before, directory_after):
    before = load_file(directory_before / "model.safetensors")
    after = load_file(directory_after / "model.safetensors")
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(("tune", "loss", "lr"), [("lora", "clip", 5e-3), ("full", "siglip", 1e-3)])
@pytest.mark.parametrize("device", DEVICES)
def test_caption_training_improves_zero_shot_accuracy(
    job_factory, tiny_model, tmp_path, tune, loss, lr, device
):
    job = job_factory("captions", tune=tune, loss=loss, lr=lr, epochs=30)
    model = train_and_load(job, tmp_path, device)
    assert compute_zero_shot_accuracy(EncoderModel.load(tiny_model)) < 0.5
    assert compute_zero_shot_accuracy(model) > 0.9
    assert "logit_scale" in find_changed_weights(tiny_model, tmp_path)


@pytest.mark.parametrize("loss", ["pair", "triplet"])
def test_siamese_training_improves_neighbor_precision(job_factory, tiny_model, tmp_path, loss):
    job = job_factory("pairs", PHOTO_TOWER, tune="full", loss=loss, lr=5e-4, epochs=40, margin=1)
    model = train_and_load(job, tmp_path)
    assert not model.has_text_tower
    assert compute_neighbor_precision(EncoderModel.load(tiny_model)) < 0.5
    assert compute_neighbor_precision(model) > 0.9


def test_scratch_resnet_learns_classes(job_factory, tmp_path):
    job = job_factory("classes", PHOTO_TOWER, scratch=True, epochs=10, batch_size=16)
    model = train_and_load(job, tmp_path)
    assert compute_neighbor_precision(networks.create_small_resnet()) < 0.5
    assert compute_neighbor_precision(model) > 0.9


def test_scratch_siglip_learns_captions_and_tokenizer(job_factory, tmp_path):
    assert compute_zero_shot_accuracy(networks.create_small_siglip(CLASS_NAMES, tmp_path)) <= 0.5
    job = job_factory("captions", scratch=True, epochs=30, batch_size=16)
    assert compute_zero_shot_accuracy(train_and_load(job, tmp_path / "trained")) > 0.9


@pytest.mark.parametrize("queue_size", [None, 32], ids=["simclr", "moco"])
@pytest.mark.parametrize("device", DEVICES)
def test_self_supervised_training_learns_augmentation_invariant_feature(queue_size, device):
    torch.manual_seed(0)
    resnet = networks.create_small_resnet().model
    model = EncoderModel(resnet, networks.create_preprocessor_config(IMAGE_SIZE))
    assert compute_neighbor_precision(model) < 0.6

    # Two views of a photo share only the tint.
    augmentation = Augmentation(output_scale=0.5, crop_area_range=(0.05, 0.3), color_jitter=0.5)
    pixels, _ = make_class_images(PHOTOS_PER_CLASS + 2)
    validation_rows = np.arange(len(ROWS), len(pixels))
    encoder = EncoderModule(model, lambda rows: pixels[rows], (), augmentation, device)
    module = create_self_supervised_module(encoder, queue_size)
    schedule = Schedule(300 if queue_size else 150, learning_rate=4e-3)
    history = train_self_supervised(module, ROWS, validation_rows, 16, schedule)

    assert compute_neighbor_precision(model.cpu()) > 0.9
    bound_before, bound_after = (metrics["information bound"] for _, metrics in history.metrics)
    assert bound_before + 0.5 < bound_after


def test_moco_updates_key_encoder_by_ema_and_queues_newest_keys(tiny_model):
    module = MoCo(create_encoder_module(tiny_model), queue_size=5)
    inputs = module.load_inputs("key", ROWS[:3])
    initial_keys = module("key", inputs)
    module.projection[-1].bias.data += 1
    assert torch.equal(module("key", inputs), initial_keys)

    for rows in (ROWS[:3], ROWS[3:6]):
        keys = torch.randn(3, PROJECTION_DIMENSION)
        module.update_running_state(module.create_batch(rows), {"key": keys})
    torch.testing.assert_close(module("key", inputs), initial_keys + 1 - MOCO_MOMENTUM**2)
    assert module.queued_rows.tolist() == [3, 4, 5, 0, 1]
    assert torch.equal(module.queued_keys[:3], keys)


def test_moco_negatives_are_queued_keys_of_other_photos(tiny_model):
    module = MoCo(create_encoder_module(tiny_model), queue_size=8)
    key = torch.ones(1, PROJECTION_DIMENSION)
    module.update_running_state(module.create_batch(ROWS[:3]), {"key": key.expand(3, -1)})
    loss = module.create_batch(ROWS[:1]).compute_loss({"view": key, "key": key})
    assert loss.item() == pytest.approx(np.log(3))  # The positive, and the keys of rows 1 and 2.


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize(("towers", "prefix"), [("photo", "vision_model"), ("text", "text_model")])
def test_only_selected_tower_changes(job_factory, tiny_model, tmp_path, tune, towers, prefix):
    train_and_load(job_factory("captions", tune=tune, towers=towers, epochs=1), tmp_path)
    changed_names = find_changed_weights(tiny_model, tmp_path) - {"logit_scale"}
    assert {name.partition(".")[0] for name in changed_names} == {prefix}
    assert any("layer_norm" in name for name in changed_names) == (tune == "full")
    assert not any("token_embedding" in name for name in changed_names)


@pytest.mark.parametrize("keep_text_tower", [True, False])
def test_merging_lora_adapters_preserves_embeddings(tmp_path, keep_text_tower):
    model = networks.load_pretrained(make_clip(tmp_path / "clip"), keep_text_tower=keep_text_tower)
    pixels = torch.from_numpy(make_class_images(1)[0])
    initial_embeddings = model(pixels)
    merge_adapters = networks.prepare_for_tuning(model, "lora", BOTH_TOWERS)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    adapted_embeddings = model(pixels)

    merge_adapters()
    model.save(tmp_path / "merged")
    assert (adapted_embeddings - initial_embeddings).abs().max() > 0.05
    torch.testing.assert_close(EncoderModel.load(tmp_path / "merged")(pixels), adapted_embeddings)


def test_distillation_reduces_drift_of_unrelated_texts(job_factory, tiny_model, tmp_path):
    unrelated_texts = ["a dog", "the beach", "a white cat", "sky"]
    initial_embeddings = embed_texts(EncoderModel.load(tiny_model), unrelated_texts)

    def measure_drift(job):
        embeddings = embed_texts(train_and_load(job, tmp_path), unrelated_texts)
        return 1 - (embeddings * initial_embeddings).sum(dim=1).mean()

    job = job_factory("captions", tune="full", lr=1e-3, epochs=5)
    job = replace(job, texts=CLASS_NAMES + unrelated_texts)
    distilled_job = replace(job, distillation_rows={"text": np.arange(4, 8)})
    assert measure_drift(distilled_job) < measure_drift(job) / 5


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "classes", "tune": "lora", "chunk": 8, "epochs": 2},
        {"kind": "unlabelled", "scratch": True, "queue": 20, "epochs": 2, "batch_size": 16},
    ],
    ids=["lora", "moco"],
)
def test_resumed_run_saves_same_weights(job_factory, tmp_path, monkeypatch, options):
    job = replace(job_factory(**options), distillation_rows={"photo": ROWS[:6]})
    train_and_load(job, tmp_path / "uninterrupted")

    enable_checkpoint_every_step(monkeypatch)
    job = replace(job, checkpoint_path=tmp_path / "training.pt")
    with pytest.raises(KeyboardInterrupt):
        train_and_load(job, tmp_path / "resumed", progress=create_interrupting_progress(4))
    train_and_load(replace(job, options=replace(job.options, resume=True)), tmp_path / "resumed")
    assert not find_changed_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_unlabeled_run_skips_unreadable_and_repeated_images(
    job_factory, paths_by_row, tmp_path, caplog
):
    (tmp_path / "text.jpg").write_text("not an image")
    copies = [shutil.copy(paths_by_row[0], tmp_path / f"{index}.png") for index in range(9)]
    paths = [*copies, tmp_path / "text.jpg", paths_by_row[1], paths_by_row[2]]
    job = replace(job_factory("unlabelled", scratch=True), paths_by_row=dict(enumerate(paths)))
    with pytest.raises(NearshotError, match="has 3 distinct"):
        train_and_load(job, tmp_path)
    assert "text.jpg" in caplog.text


def test_error_names_missing_photo_file(job_factory, paths_by_row, tmp_path):
    job = job_factory("classes", tune="full")
    job = replace(job, paths_by_row=paths_by_row | {3: tmp_path / "missing.png"})
    with pytest.raises(NearshotError, match=r"missing\.png"):
        train_and_load(job, tmp_path)


def test_row_cache_computes_each_row_once_until_full(monkeypatch):
    monkeypatch.setattr("nearshot.trainer.data.images.MAX_CACHE_BYTES", 16)  # Two int64 values.
    computed_batches = []

    def compute_squares(rows):
        computed_batches.append(rows)
        return np.square(rows)

    cache = RowCache(compute_squares)
    assert cache.load_rows(np.array([3, 1, 3, 2])).tolist() == [9, 1, 9, 4]
    assert cache.load_rows(np.array([1, 2, 3])).tolist() == [1, 4, 9]
    assert computed_batches == [[3, 1, 2], [2]]
