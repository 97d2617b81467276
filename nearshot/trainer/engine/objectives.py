"""Selection of a loss for a labeled set, and its application to a batch's embeddings and masks."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nearshot.trainer import losses
from nearshot.trainer.config import IMAGE_TEXT_LOSSES, LossName, TrainingOptions
from nearshot.trainer.data.dataset import LabelKind

DEFAULT_LOSSES: dict[LabelKind, LossName] = {
    "classes": "infonce",
    "captions": "clip",
    "marks": "infonce",
    "pairs": "pair",
}

# All three were set by `python -m benchmarks heads`.
PHOTO_TO_PHOTO_TEMPERATURE = 0.1
DEFAULT_PAIR_MARGIN = 1.0
DEFAULT_TRIPLET_MARGIN = 0.2


class LogitScaleBias(nn.Module):
    """The learned scale and bias of text-photo logits, initialized from the base model's."""

    def __init__(self, scale: float, bias: float) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))
        self.bias = nn.Parameter(torch.tensor(float(bias)))


@dataclass(frozen=True)
class LossInputs:
    """`(A, D)` anchor and `(P, D)` photo embeddings, with `(A, P)` masks."""

    anchors: Tensor
    photos: Tensor
    positive_mask: Tensor
    negative_mask: Tensor
    has_text_anchors: bool


def select_loss(kind: LabelKind, anchor_tower: str, options: TrainingOptions) -> LossName:
    """Return `options.loss`, or else the default loss for `kind`.

    CLIP and SigLIP cannot compare two photos, so photo anchors fall back to a loss that can.
    """
    loss_name = options.loss or DEFAULT_LOSSES[kind]
    if loss_name in IMAGE_TEXT_LOSSES and anchor_tower != "text":
        return "pair" if kind == "pairs" else "infonce"
    return loss_name


def compute_loss(
    loss_name: LossName,
    inputs: LossInputs,
    logit_scale_bias: LogitScaleBias,
    options: TrainingOptions,
) -> Tensor:
    """Return the scalar loss. `options` can override the temperature and the margin."""
    scale: float | Tensor
    if options.temperature:
        scale = 1 / options.temperature
    elif inputs.has_text_anchors:
        scale = logit_scale_bias.log_scale.exp()
    else:
        scale = 1 / PHOTO_TO_PHOTO_TEMPERATURE

    anchors, photos = inputs.anchors, inputs.photos
    positive_mask, negative_mask = inputs.positive_mask, inputs.negative_mask
    match loss_name:
        case "infonce":
            return losses.infonce(anchors, photos, 1 / scale, positive_mask, negative_mask)
        case "clip":
            return losses.clip(photos, anchors, scale, positive_mask.T, negative_mask.T)
        case "siglip":
            bias = logit_scale_bias.bias
            return losses.siglip(photos, anchors, scale, bias, positive_mask.T, negative_mask.T)
        case _:
            return _compute_rowwise_loss(loss_name, inputs, scale, options.margin)


def _compute_rowwise_loss(
    loss_name: LossName, inputs: LossInputs, scale: float | Tensor, margin: float | None
) -> Tensor:
    """Apply pair, triplet or ntxent, which take aligned rows instead of masks."""
    anchors = F.normalize(inputs.anchors, dim=-1)
    photos = F.normalize(inputs.photos, dim=-1)
    has_positive, positive_indices = inputs.positive_mask.max(dim=1)
    if loss_name == "pair":
        term_mask = inputs.positive_mask | inputs.negative_mask
    elif loss_name == "triplet":
        term_mask = inputs.negative_mask & has_positive[:, None]
    else:
        term_mask = inputs.positive_mask
    anchor_indices, photo_indices = term_mask.nonzero(as_tuple=True)
    if not len(anchor_indices):  # The mean of no terms would be NaN.
        return 0 * photos.sum()

    term_anchors = anchors[anchor_indices]
    if loss_name == "pair":
        is_same = inputs.positive_mask[anchor_indices, photo_indices]
        return losses.pair(
            term_anchors, photos[photo_indices], is_same, margin or DEFAULT_PAIR_MARGIN
        )
    if loss_name == "triplet":
        positives = photos[positive_indices[anchor_indices]]
        return losses.triplet(
            term_anchors, positives, photos[photo_indices], margin or DEFAULT_TRIPLET_MARGIN
        )
    return losses.ntxent(term_anchors, photos[photo_indices], float(1 / scale))
