"""Six contrastive losses. Each takes embeddings, one per row, and returns a scalar.

The masks `positives` and `negatives` are boolean, with the shape of the similarity matrix.
`positives` defaults to the diagonal, and `negatives` to every other entry. An entry in neither mask
is ignored, so two photos of one class need not be each other's negatives.

The function and parameter names are public API.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_NORM = 1e-12
_MASKED_LOGIT = -1e9  # Finite, because logsumexp of a row of −∞ has NaN gradients.


def pair(a: Tensor, b: Tensor, same: Tensor, margin: float = 1.0) -> Tensor:
    """Return the mean of `y·D² + (1 − y)·max(0, m − D)²`, where `D = ‖a − b‖₂`.

    This is the contrastive loss of Hadsell, Chopra and LeCun 2006, whose y is inverted.

    Args:
        a: `(N, D)` embeddings. They are not normalized here.
        b: `(N, D)` embeddings, paired with `a` by row.
        same: `(N,)` labels y: 1 or True for a similar pair.
        margin: The distance m beyond which a dissimilar pair has no loss.
    """
    distances = _compute_distances(a, b)
    return torch.where(same.bool(), distances, F.relu(margin - distances)).square().mean()


def triplet(anchors: Tensor, positives: Tensor, negatives: Tensor, margin: float = 0.2) -> Tensor:
    """Return the mean of `max(0, D(a, p) − D(a, n) + m)` (Schroff et al. 2015).

    Args:
        anchors: `(N, D)` embeddings. No input is normalized here.
        positives: `(N, D)` embeddings, one for each anchor.
        negatives: `(N, D)` embeddings, one for each anchor.
        margin: The gap m between the two Euclidean distances at which the loss reaches zero.
    """
    positive_distances = _compute_distances(anchors, positives)
    negative_distances = _compute_distances(anchors, negatives)
    return F.relu(positive_distances - negative_distances + margin).mean()


def infonce(
    anchors: Tensor,
    candidates: Tensor,
    temperature: float | Tensor = 0.1,
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
) -> Tensor:
    """Return the mean of `−log(exp(sim(a, p)/τ) / Σₖ exp(sim(a, k)/τ))` (van den Oord et al. 2018).

    `sim` is the cosine, and k ranges over the positive p and the negatives of the anchor a.

    Args:
        anchors: `(N, D)` embeddings.
        candidates: `(K, D)` embeddings: positives, and in-batch, mined or queued negatives.
        temperature: τ.
        positives: An `(N, K)` mask.
        negatives: An `(N, K)` mask.
    """
    logits = _compute_cosines(anchors, candidates) / temperature
    positives, negatives = _resolve_masks(logits, positives, negatives)
    return _compute_masked_cross_entropy(logits, positives, negatives)


def ntxent(a: Tensor, b: Tensor, temperature: float = 0.1) -> Tensor:
    """Return InfoNCE over 2N views, each with 1 positive and 2N − 2 negatives (Chen et al. 2020).

    Args:
        a: `(N, D)` embeddings of one view of each photo.
        b: `(N, D)` embeddings of a second view, in the same order.
        temperature: τ.
    """
    views = torch.cat([a, b])
    is_same_view = torch.eye(len(views), dtype=torch.bool, device=views.device)
    is_paired_view = is_same_view.roll(len(a), dims=1)
    return infonce(views, views, temperature, is_paired_view, ~(is_same_view | is_paired_view))


def clip(
    photos: Tensor,
    texts: Tensor,
    scale: float | Tensor,
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
) -> Tensor:
    """Return the symmetric cross-entropy of `scale·sim(photo, text)` (Radford et al. 2021).

    Args:
        photos: `(P, D)` embeddings.
        texts: `(T, D)` embeddings.
        scale: 1/τ, usually a learned parameter.
        positives: A `(P, T)` mask.
        negatives: A `(P, T)` mask.
    """
    logits = scale * _compute_cosines(photos, texts)
    positives, negatives = _resolve_masks(logits, positives, negatives)
    photo_to_text_loss = _compute_masked_cross_entropy(logits, positives, negatives)
    text_to_photo_loss = _compute_masked_cross_entropy(logits.T, positives.T, negatives.T)
    return (photo_to_text_loss + text_to_photo_loss) / 2


def siglip(
    photos: Tensor,
    texts: Tensor,
    scale: float | Tensor,
    bias: float | Tensor,
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
) -> Tensor:
    """Return `−Σ log σ(y·(scale·sim(photo, text) + bias))` per photo (Zhai et al. 2023).

    y is 1 for a positive and −1 for a negative.

    Args:
        photos: `(P, D)` embeddings.
        texts: `(T, D)` embeddings.
        scale: The logit scale, usually a learned parameter.
        bias: The logit bias, usually a learned parameter.
        positives: A `(P, T)` mask.
        negatives: A `(P, T)` mask.
    """
    logits = scale * _compute_cosines(photos, texts) + bias
    positives, negatives = _resolve_masks(logits, positives, negatives)
    pair_losses = -F.logsigmoid(torch.where(positives, logits, -logits))
    return (pair_losses * (positives | negatives)).sum() / len(photos)


def _compute_distances(a: Tensor, b: Tensor) -> Tensor:
    # Unlike the square root of a sum, vector_norm has a finite gradient at zero.
    distances: Tensor = torch.linalg.vector_norm(a - b, dim=-1)
    return distances


def _compute_cosines(rows: Tensor, columns: Tensor) -> Tensor:
    return _normalize_rows(rows) @ _normalize_rows(columns).T


def _normalize_rows(vectors: Tensor) -> Tensor:
    """Like `F.normalize`, whose division has a much slower backward pass than a product."""
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors * norms.clamp_min(_MIN_NORM).reciprocal()


def _resolve_masks(
    logits: Tensor, positives: Tensor | None, negatives: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return disjoint masks on the device of `logits`, with the defaults filled in."""
    if positives is None:
        positives = torch.eye(*logits.shape, dtype=torch.bool)
    positives = positives.to(logits.device)
    if negatives is None:
        return positives, ~positives
    return positives, negatives.to(logits.device) & ~positives


def _compute_masked_cross_entropy(logits: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """Contrast each positive with its row's negatives. Rows with a positive have equal weight."""
    negative_logits = logits.masked_fill(~negatives, _MASKED_LOGIT)
    negative_logsumexp = negative_logits.logsumexp(dim=1, keepdim=True)  # (rows, 1)
    pair_losses = F.softplus(negative_logsumexp - logits) * positives  # −log(eᵖ / (eᵖ + Σeⁿ))
    positive_counts = positives.sum(dim=1)
    row_losses = pair_losses.sum(dim=1) / positive_counts.clamp(min=1)
    return row_losses.sum() / positive_counts.count_nonzero().clamp(min=1)
