"""Each loss against a naive loop or an independent implementation."""

import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import NTXentLoss
from transformers import CLIPConfig, CLIPModel, SiglipConfig, SiglipModel

from nearshot.trainer import losses


@pytest.fixture(autouse=True, params=range(2))
def seed(request):
    torch.manual_seed(request.param)


def compute_naive_infonce(anchors, candidates, temperature, positive_mask, negative_mask):
    anchor_losses = []
    for anchor, is_positive, is_negative in zip(anchors, positive_mask, negative_mask, strict=True):
        positive_weights, negative_weight_sum = [], 0
        for index, candidate in enumerate(candidates):
            weight = math.exp(F.cosine_similarity(anchor, candidate, dim=0) / temperature)
            if is_positive[index]:
                positive_weights.append(weight)
            if is_negative[index]:
                negative_weight_sum += weight
        pair_losses = [
            -math.log(weight / (weight + negative_weight_sum)) for weight in positive_weights
        ]
        if pair_losses:
            anchor_losses.append(sum(pair_losses) / len(pair_losses))
    return sum(anchor_losses) / len(anchor_losses)


def sample_masks(row_count, column_count):
    """Return disjoint positive and negative masks. A third of the entries are in neither."""
    categories = torch.randint(3, (row_count, column_count))
    return categories == 0, categories == 1


def run_transformers_model(model_class, config_class):
    """Return a tiny random two-tower model, and its output with the loss of a random batch."""
    layer_config = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = config_class(
        text_config={**layer_config, "vocab_size": 20, "bos_token_id": 0, "eos_token_id": 2},
        vision_config={**layer_config, "image_size": 8, "patch_size": 4},
    )
    model = model_class(config)
    for name, parameter in model.named_parameters():
        if name.startswith("logit_"):
            torch.nn.init.uniform_(parameter, 1, 2)
    inputs = {"input_ids": torch.randint(20, (6, 5)), "pixel_values": torch.randn(6, 3, 8, 8)}
    return model, model(**inputs, return_loss=True)


@pytest.mark.parametrize(
    ("distance", "same", "expected"), [(0.5, 1, 0.25), (2, 0, 0), (0.2, 0, 0.64), (3, 1, 9)]
)
def test_pair_loss_matches_known_values(distance, same, expected):
    embedding_a = torch.tensor([[5.0, 1.0]])
    embedding_b = embedding_a + torch.tensor([[0.6, 0.8]]) * distance
    loss = losses.pair(embedding_a, embedding_b, torch.tensor([same]))
    assert loss.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("same", [True, False])
def test_pair_loss_gradient_is_finite_at_zero_distance(same):
    embedding = torch.ones(1, 4, requires_grad=True)
    losses.pair(embedding, torch.ones(1, 4), torch.tensor([same])).backward()
    assert embedding.grad.isfinite().all()


def test_triplet_loss_matches_torch():
    anchors, positives, negatives = torch.randn(3, 32, 8)
    expected = F.triplet_margin_loss(anchors, positives, negatives, 0.7)
    torch.testing.assert_close(losses.triplet(anchors, positives, negatives, 0.7), expected)


def test_infonce_defaults_to_diagonal_positives_and_other_negatives():
    anchors, candidates = torch.randn(4, 8), torch.randn(9, 8)
    diagonal = torch.eye(4, 9, dtype=torch.bool)
    expected = compute_naive_infonce(anchors, candidates, 0.2, diagonal, ~diagonal)
    assert losses.infonce(anchors, candidates, 0.2).item() == pytest.approx(expected, rel=1e-4)


def test_infonce_with_masks_matches_naive_loop():
    anchors, candidates, masks = torch.randn(12, 8), torch.randn(4, 8), sample_masks(12, 4)
    expected = compute_naive_infonce(anchors, candidates, 0.3, *masks)
    loss = losses.infonce(anchors, candidates, 0.3, *masks)
    assert loss.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("is_positive", [True, False])
def test_infonce_is_zero_without_negatives_or_without_positives(is_positive):
    anchors = torch.randn(3, 8, requires_grad=True)
    loss = losses.infonce(anchors, torch.randn(3, 8), 0.01, torch.full((3, 3), is_positive))
    loss.backward()
    assert loss == 0
    assert (anchors.grad == 0).all()


def test_ntxent_matches_naive_loop_and_pytorch_metric_learning():
    first_views, second_views = torch.randn(2, 5, 8)
    views = torch.cat([first_views, second_views])
    photo_indices = torch.arange(5).repeat(2)
    is_same_photo = photo_indices[:, None] == photo_indices
    positive_mask = is_same_photo & ~torch.eye(10).bool()
    expected = compute_naive_infonce(views, views, 0.1, positive_mask, ~is_same_photo)

    loss = losses.ntxent(first_views, second_views, 0.1)
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(loss, NTXentLoss(temperature=0.1)(views, photo_indices))


def test_clip_matches_transformers():
    model, output = run_transformers_model(CLIPModel, CLIPConfig)
    loss = losses.clip(output.image_embeds, output.text_embeds, model.logit_scale.exp())
    torch.testing.assert_close(loss, output.loss)


def test_siglip_matches_transformers():
    model, output = run_transformers_model(SiglipModel, SiglipConfig)
    scale, bias = model.logit_scale.exp(), model.logit_bias
    loss = losses.siglip(output.image_embeds, output.text_embeds, scale, bias)
    torch.testing.assert_close(loss, output.loss)


def test_clip_with_masks_is_mean_of_infonce_in_both_directions():
    photos, texts = torch.randn(7, 8), torch.randn(4, 8)
    positive_mask, negative_mask = sample_masks(7, 4)
    photo_to_text = compute_naive_infonce(photos, texts, 1 / 5, positive_mask, negative_mask)
    text_to_photo = compute_naive_infonce(texts, photos, 1 / 5, positive_mask.T, negative_mask.T)
    loss = losses.clip(photos, texts, 5, positive_mask, negative_mask)
    assert loss.item() == pytest.approx((photo_to_text + text_to_photo) / 2, rel=1e-4)


def test_siglip_with_masks_matches_naive_loop():
    photos, texts = torch.randn(7, 8), torch.randn(4, 8)
    positive_mask, negative_mask = sample_masks(7, 4)
    expected_sum = 0
    for mask, sign in [(positive_mask, 1), (negative_mask, -1)]:
        for photo_index, text_index in mask.nonzero():
            logit = 5 * F.cosine_similarity(photos[photo_index], texts[text_index], dim=0) - 2
            expected_sum += math.log(1 + math.exp(-sign * logit))
    loss = losses.siglip(photos, texts, 5, -2, positive_mask, negative_mask)
    assert loss.item() == pytest.approx(expected_sum / len(photos), rel=1e-4)
