"""Training of a head: a gated, low-rank residual adapter per tower, on frozen embeddings."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from nearshot.arrays import Ids, Scores, Vectors
from nearshot.encoders.heads import Adapter, Head, PhotoGate, TextGate
from nearshot.progress import Progress, ignore_progress
from nearshot.trainer import mining
from nearshot.trainer.config import Hyperparameters, TrainingOptions
from nearshot.trainer.data.dataset import LabeledSet, TrainingDataset, concatenate_rows
from nearshot.trainer.engine.loop import TrainingRun
from nearshot.trainer.engine.module import TrainingModule
from nearshot.trainer.engine.objectives import LogitScaleBias
from nearshot.trainer.engine.supervised import train_supervised
from nearshot.trainer.heads.calibration import fit_photo_gate, fit_text_gate
from nearshot.trainer.heads.inputs import HeadInputs

# All of these were set by `python -m benchmarks heads`.
HEAD_HYPERPARAMETERS = Hyperparameters(
    epoch_count=10,
    batch_size=64,
    learning_rate=1.5e-3,
    round_count=5,
    min_steps=120,
    max_steps=16_000,
    pair_step_count=60,
)
MAX_ADAPTER_RANK = 192
PHOTO_LR_SCALE = 2.0
TEXT_LR_SCALE = 0.6
MAX_PHOTO_PROTOTYPES_PER_SET = 1024
MAX_TEXT_PROTOTYPES_PER_SET = {"classes": 16_384, "marks": 16_384, "captions": 1024}
MAX_OFFSETS_PER_SET = 2048
OFFSETS_PER_SAMPLE = 4

_PROTOTYPE_PRIORITY = ("classes", "marks", "captions")


class LowRankAdapter(nn.Module):
    """The residual map `x + (x @ down) @ up`, of which only the zero-initialized `up` is trained.

    `down` holds the principal axes of the training embeddings, partially whitened. The adapter thus
    ignores directions that the training data lacks, and learns low-variance directions about as
    fast as high-variance ones.

    Args:
        embeddings: `(N, D)` training embeddings.
        lr_scale: The RMS norm of `x @ down`, which scales the effective learning rate.
    """

    def __init__(self, embeddings: Vectors, lr_scale: float) -> None:
        super().__init__()
        variances, axes = compute_principal_axes(embeddings)
        axis_scales = (variances + 0.1 * variances.mean()) ** -0.25
        axis_scales *= lr_scale / np.sqrt(variances @ axis_scales**2)
        self.down = torch.tensor(axes * axis_scales, dtype=torch.float32)  # (D, rank)
        self.up = nn.Parameter(torch.zeros(len(variances), embeddings.shape[1]))

    def forward(self, vectors: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        """Adapt `(N, D)` `vectors`. `strength`, a scalar or `(N, 1)`, scales the residual."""
        return torch.addmm(vectors, strength * (vectors @ self.down), self.up)

    def export_weights(self) -> Adapter:
        """Return the NumPy adapter that searches use."""
        return Adapter(self.down.numpy(), self.up.detach().numpy())


class GatedPhotoAdapter(nn.Module):
    """A `LowRankAdapter` that is scaled by `gate`, with feature-space augmentation in training.

    Args:
        gate: Maps an embedding to the adapter's strength. Its prototypes initialize the adapter.
        intra_class_offsets: `(M, D)` vectors, one of which is added to each training embedding.
        photo_count: The number of photo rows.
    """

    def __init__(self, gate: PhotoGate, intra_class_offsets: Vectors, photo_count: int) -> None:
        super().__init__()
        self.gate = gate
        self.adapter = LowRankAdapter(gate.prototypes, PHOTO_LR_SCALE)
        self._offsets = torch.from_numpy(intra_class_offsets)
        self._cached_strengths = np.full((photo_count, 1), np.nan, np.float32)

    def append_strengths(self, photo_rows: Ids, vectors: Vectors) -> Vectors:
        """Return the `(N, D + 1)` input of `forward`: `vectors`, then the gate's strength."""
        is_uncached = np.isnan(self._cached_strengths[photo_rows, 0])
        self._cached_strengths[photo_rows[is_uncached]] = self.gate(vectors[is_uncached])
        return np.hstack([vectors, self._cached_strengths[photo_rows]])

    def forward(self, inputs: Tensor) -> Tensor:
        """Map `(N, D + 1)` embeddings, whose last column is the gate strength, to `(N, D)`."""
        vectors, strengths = inputs[:, :-1], inputs[:, -1:]
        if self.training and len(self._offsets):
            offsets = self._offsets[torch.randint(len(self._offsets), (len(vectors),))]
            vectors = vectors + strengths * offsets
        adapted: Tensor = self.adapter(vectors, strengths)
        return adapted


class HeadModule(TrainingModule):
    """Applies the adapters to stored embeddings. A tower without an adapter is the identity."""

    def __init__(
        self,
        inputs: HeadInputs,
        text_adapter: LowRankAdapter | None,
        photo_adapter: GatedPhotoAdapter | None,
    ) -> None:
        super().__init__(search_device=inputs.search_device)
        self._inputs = inputs
        self.text_adapter = text_adapter
        self.photo_adapter = photo_adapter

    def load_inputs(self, tower: str, rows: Ids) -> Tensor:
        """Return the stored embeddings of `rows`. Gated photos get a last column of strengths."""
        if tower == "text":
            return torch.from_numpy(self._inputs.load_texts(rows))
        vectors = self._inputs.load_photos(rows)
        if self.photo_adapter:
            vectors = self.photo_adapter.append_strengths(rows, vectors)
        return torch.from_numpy(vectors)

    def forward(self, tower: str, inputs: Tensor) -> Tensor:
        """Apply the adapter of `tower` to the output of `load_inputs`, and return `(N, D)`."""
        adapter = self.text_adapter if tower == "text" else self.photo_adapter
        return adapter(inputs) if adapter else inputs


def train_head(
    inputs: HeadInputs,
    dataset: TrainingDataset,
    options: TrainingOptions,
    progress: Progress = ignore_progress,
) -> tuple[Head, TrainingRun]:
    """Train a new head jointly on all sets of `dataset`. Its thresholds are not yet calibrated.

    Raises:
        NoPositivePairError: No set has a usable positive pair.
    """
    text_sets = []
    if options.towers != "photo":
        text_sets = [
            labeled_set for labeled_set in dataset.labeled_sets if labeled_set.has_text_anchors
        ]
    photo_sets = []
    if options.towers != "text":
        photo_sets = _select_photo_sets(dataset, trains_text_adapter=bool(text_sets))

    text_gate, text_adapter = _create_text_tower(inputs, text_sets) if text_sets else (None, None)
    photo_adapter = _create_photo_tower(inputs, dataset, photo_sets) if photo_sets else None
    hyperparameters = replace(
        HEAD_HYPERPARAMETERS.with_overrides(options),
        use_text_anchors=bool(text_sets),
        use_same_class_positives=bool(photo_sets),
    )
    run = train_supervised(
        HeadModule(inputs, text_adapter, photo_adapter),
        dataset,
        options,
        hyperparameters,
        LogitScaleBias(inputs.spec.logit_scale, inputs.spec.logit_bias),
        progress=progress,
    )
    head = Head(
        photo_adapter=photo_adapter.adapter.export_weights() if photo_adapter else None,
        photo_gate=photo_adapter.gate if photo_adapter else None,
        text_adapter=text_adapter.export_weights() if text_adapter else None,
        text_gate=text_gate,
    )
    return head, run


def compute_principal_axes(embeddings: Vectors) -> tuple[Scores, Vectors]:
    """Return the largest uncentered variances of `(N, D)` `embeddings`, and their axes.

    The variances are `(rank,)` and ascending, and the axes are `(D, rank)`. The rank is the
    smallest of N, D and `MAX_ADAPTER_RANK`.
    """
    row_count = len(embeddings)
    if row_count <= MAX_ADAPTER_RANK:  # Far cheaper than decomposing a (D, D) matrix.
        _, singular_values, axes = np.linalg.svd(embeddings, full_matrices=False)
        return (singular_values[::-1] ** 2 / row_count).astype(np.float32), axes[::-1].T
    variances, axes = np.linalg.eigh(embeddings.T @ embeddings / row_count)
    return variances[-MAX_ADAPTER_RANK:].clip(0), axes[:, -MAX_ADAPTER_RANK:]


def _select_photo_sets(dataset: TrainingDataset, *, trains_text_adapter: bool) -> list[LabeledSet]:
    """Return the sets that train the photo adapter.

    Marks and captions say little about which photos are similar, so they are used only if there is
    no text adapter for them to train.
    """
    photo_sets = []
    for labeled_set in dataset.labeled_sets:
        is_used = labeled_set.kind in ("classes", "pairs") or not trains_text_adapter
        if is_used and len(labeled_set.unique_photo_rows) > 1:
            photo_sets.append(labeled_set)
    return photo_sets


def _create_text_tower(
    inputs: HeadInputs, text_sets: list[LabeledSet]
) -> tuple[TextGate, LowRankAdapter]:
    prototypes = [
        inputs.load_texts(_select_text_prototypes(text_set, text_sets)) for text_set in text_sets
    ]
    gate = fit_text_gate(
        [labeled_set.kind for labeled_set in text_sets],
        prototypes,
        center=inputs.generic_query_vectors.mean(axis=0),
        excluded_vectors=inputs.excluded_query_vectors,
    )
    return gate, LowRankAdapter(np.concatenate(prototypes), TEXT_LR_SCALE)


def _create_photo_tower(
    inputs: HeadInputs, dataset: TrainingDataset, photo_sets: list[LabeledSet]
) -> GatedPhotoAdapter:
    prototypes, offsets = [], []
    for labeled_set in photo_sets:
        prototype_rows = _subsample_rows(
            labeled_set.unique_photo_rows, MAX_PHOTO_PROTOTYPES_PER_SET
        )
        prototypes.append(inputs.load_photos(prototype_rows))
        offsets.append(_sample_intra_class_offsets(inputs, labeled_set))
    gate = fit_photo_gate(prototypes, inputs.load_photos(dataset.background_rows))
    return GatedPhotoAdapter(gate, np.concatenate(offsets), len(dataset.photo_ids))


def _sample_intra_class_offsets(inputs: HeadInputs, labeled_set: LabeledSet) -> Vectors:
    """Return differences between embeddings of one class, such as from pose, light or background.

    Adding them to other embeddings is augmentation in feature space (Hariharan and Girshick 2017).
    """
    positives = labeled_set.select_positives()
    rng = np.random.default_rng(0)
    offset_count = min(MAX_OFFSETS_PER_SET, OFFSETS_PER_SAMPLE * len(positives))
    sample_indices = np.resize(rng.permutation(len(positives)), offset_count)  # Repeats cyclically.
    if positives.has_text_anchors:
        same_class_rows = mining.mates(
            positives.anchor_rows, positives.photo_rows, OFFSETS_PER_SAMPLE, rng
        )
        partner_rows = same_class_rows[sample_indices, np.arange(offset_count) % OFFSETS_PER_SAMPLE]
    else:
        partner_rows = positives.anchor_rows[sample_indices]
    has_partner = partner_rows >= 0
    photos = inputs.load_photos(positives.photo_rows[sample_indices][has_partner])
    partners = inputs.load_photos(partner_rows[has_partner])
    return (photos - partners) / np.float32(2**0.5)  # A difference has twice the class's variance.


def _select_text_prototypes(labeled_set: LabeledSet, text_sets: list[LabeledSet]) -> Ids:
    """Return the text rows that represent `labeled_set` in the gate.

    A text that is in several of `text_sets` represents only the one with the highest priority,
    because the gate rejects a query that is equally close to two prototypes.
    """
    sets_by_priority = sorted(
        text_sets, key=lambda text_set: _PROTOTYPE_PRIORITY.index(text_set.kind)
    )
    preceding_sets = sets_by_priority[: sets_by_priority.index(labeled_set)]
    claimed_rows = concatenate_rows([text_set.unique_text_rows for text_set in preceding_sets])
    text_rows = np.setdiff1d(labeled_set.unique_text_rows, claimed_rows)
    return _subsample_rows(text_rows, MAX_TEXT_PROTOTYPES_PER_SET[labeled_set.kind])


def _subsample_rows(rows: Ids, max_count: int) -> Ids:
    return np.sort(np.random.default_rng(0).permutation(rows)[:max_count])
