"""Splitting a batch across micro-batches and ranks does not change its gradient.

The two-rank test runs this module as a script under `torchrun`.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from nearshot.trainer import distributed, losses
from nearshot.trainer.augmentation import Augmentation
from nearshot.trainer.engine.grad_cache import accumulate_gradients
from nearshot.trainer.engine.module import Batch, embed_rows
from nearshot.trainer.engine.objectives import LogitScaleBias
from nearshot.trainer.finetune.self_supervised import SimCLR, create_self_supervised_module
from tests.support.color_classes import DEVICES, create_encoder_module
from tests.support.process_group import run_torchrun

ROWS = np.arange(11)  # Divisible by neither the micro-batch size nor the world size.
STRONG_AUGMENTATION = Augmentation(
    crop_area_range=(0.5, 1.0),
    flip_probability=0.5,
    blur_probability=0.5,
    grayscale_probability=0.2,
    color_jitter=0.3,
    hue_jitter=0.1,
)


def create_two_tower_case(model_directory, micro_batch_size=None, *, loss_name, text_rows=ROWS):
    """Return a module, a batch, and the loss's own parameters by name."""
    module = create_encoder_module(model_directory, micro_batch_size=micro_batch_size)
    network = module.model.model
    scale_bias = LogitScaleBias(network.logit_scale.exp().item(), network.logit_bias.item())

    def compute_loss(features):
        scale = scale_bias.log_scale.exp()
        if loss_name == "clip":
            return losses.clip(features["photo"], features["text"], scale)
        return losses.siglip(features["photo"], features["text"], scale, scale_bias.bias)

    batch = Batch({"photo": ROWS, "text": text_rows}, compute_loss)
    return module, batch, dict(scale_bias.named_parameters())


def create_two_view_case(model_directory, micro_batch_size=None, *, queue_size=None):
    torch.manual_seed(0)
    encoder = create_encoder_module(model_directory, micro_batch_size=micro_batch_size)
    module = create_self_supervised_module(encoder, queue_size)
    return module.train(), module.create_batch(ROWS), {}


CASE_FACTORIES = {
    "clip": partial(create_two_tower_case, loss_name="clip"),
    "siglip": partial(create_two_tower_case, loss_name="siglip"),
    "fewer texts than ranks": partial(
        create_two_tower_case, loss_name="siglip", text_rows=ROWS[:1]
    ),
    "simclr": create_two_view_case,
    "moco": partial(create_two_view_case, queue_size=8),
}


def get_gradients(module, loss_parameters):
    parameters = dict(module.named_parameters()) | loss_parameters
    return {name: tensor.grad for name, tensor in parameters.items() if tensor.grad is not None}


def run_plain_backward(module, batch, loss_parameters):
    """Return the loss and the gradients from one ordinary forward and backward pass."""
    features = {
        tower: module(tower, module.load_inputs(tower, rows))
        for tower, rows in batch.rows_by_tower.items()
    }
    loss = batch.compute_loss(features)
    loss.backward()
    return loss.detach(), get_gradients(module, loss_parameters)


def run_cached_backward(module, batch, loss_parameters):
    """Return the loss and the gradients from gradient caching."""
    inputs = {
        tower: module.load_shard_inputs(tower, rows) for tower, rows in batch.rows_by_tower.items()
    }
    loss, _ = accumulate_gradients(module, batch, inputs, list(loss_parameters.values()))
    return loss, get_gradients(module, loss_parameters)


def assert_same_loss_and_gradients(actual, expected):
    _, expected_gradients = expected
    max_gradient = max(gradient.abs().max() for gradient in expected_gradients.values())
    assert max_gradient > 0.01
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * float(max_gradient))


@pytest.mark.parametrize("case_name", CASE_FACTORIES)
@pytest.mark.parametrize("micro_batch_size", [4, 11])
def test_gradient_caching_matches_plain_backward(tiny_model, case_name, micro_batch_size):
    create_case = CASE_FACTORIES[case_name]
    actual = run_cached_backward(*create_case(tiny_model, micro_batch_size))
    assert_same_loss_and_gradients(actual, run_plain_backward(*create_case(tiny_model)))


@pytest.mark.parametrize("device", DEVICES)
def test_recomputation_repeats_augmentation_of_first_pass(tiny_model, device):
    encoder = create_encoder_module(tiny_model, STRONG_AUGMENTATION, device, micro_batch_size=4)
    module = SimCLR(encoder).train()
    outputs = []
    module.register_forward_hook(lambda _, __, output: outputs.append(output.detach()))
    run_cached_backward(module, module.create_batch(ROWS[:6]), {})
    first, second, _, recomputed_first, recomputed_second = outputs
    torch.testing.assert_close([recomputed_first, recomputed_second], [first, second])


def test_only_one_micro_batch_holds_activations_at_a_time(tiny_model):
    module, batch, loss_parameters = create_two_view_case(tiny_model, micro_batch_size=16)
    passes = []
    module.register_forward_hook(
        lambda _, __, output: passes.append((len(output), output.requires_grad))
    )
    run_cached_backward(module, batch, loss_parameters)
    assert passes == [(6, False), (16, True), (6, True)]


def test_two_ranks_match_plain_backward(tiny_model, tmp_path):
    run_torchrun("tests.trainer.test_grad_cache", tiny_model, tmp_path)
    expected_embeddings = embed_rows(create_encoder_module(tiny_model), "photo", ROWS)
    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pt")
        for case_name, create_case in CASE_FACTORIES.items():
            expected = run_plain_backward(*create_case(tiny_model))
            assert_same_loss_and_gradients(results[case_name], expected)
        np.testing.assert_allclose(results["embeddings"], expected_embeddings, atol=1e-5)


def save_rank_results(model_directory, output_directory):
    with distributed.init_process_group("cpu"):
        assert distributed.get_world_size() == 2
        results = {
            case_name: run_cached_backward(*create_case(model_directory, micro_batch_size=4))
            for case_name, create_case in CASE_FACTORIES.items()
        }
        embeddings = embed_rows(create_encoder_module(model_directory), "photo", ROWS)
        results["embeddings"] = torch.from_numpy(embeddings)
        torch.save(results, output_directory / f"{distributed.get_rank()}.pt")


if __name__ == "__main__":
    save_rank_results(*map(Path, sys.argv[1:]))
