"""Per-round mining of triplets for one labeled set, and the sampling of batches from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nearshot.arrays import Ids, Mask, Vectors
from nearshot.trainer import mining
from nearshot.trainer.config import MARGIN_LOSSES, Hyperparameters, TrainingOptions
from nearshot.trainer.data.dataset import (
    LabeledSet,
    LabelLookup,
    TrainingDataset,
    concatenate_rows,
)
from nearshot.trainer.engine.module import Batch, Features, TrainingModule, embed_rows
from nearshot.trainer.engine.objectives import (
    LogitScaleBias,
    LossInputs,
    compute_loss,
    select_loss,
)
from nearshot.trainer.engine.task import MinedTriplets, get_shuffled_batch
from nearshot.trainer.mining import RIGHT, UNKNOWN, WRONG, CandidateLabels
from nearshot.vector_index.knn import search_knn

NEGATIVE_OVERSAMPLING = 2
"""A round mines this multiple of the negatives that a step uses, so that its steps differ."""

# Hard positives come from a small random sample, since a class's hardest is often mislabeled.
POSITIVE_CANDIDATE_COUNT = 8
HARD_POSITIVE_COUNT = 4


@dataclass(frozen=True)
class _LossTerm:
    """One anchor tower's part of a batch's loss. The masks are `(samples, batch photos)`."""

    anchor_tower: str
    anchor_indices: Ids  # Into the batch's rows of `anchor_tower`.
    positive_mask: Mask
    negative_mask: Mask


class TripletSampler:
    """Mines triplets for `labeled_set` once per round, and samples batches from them.

    A sample can have two anchors: its text, and its photo, whose positives are the other photos
    with that text. In a set of pairs, the anchor is the pair's first photo.

    Attributes:
        anchor_towers: The towers that supply anchors. Empty if the set has no usable positive.
        loss_names: The loss for each of `anchor_towers`.
    """

    def __init__(
        self,
        labeled_set: LabeledSet,
        dataset: TrainingDataset,
        options: TrainingOptions,
        hyperparameters: Hyperparameters,
    ) -> None:
        self.labeled_set = labeled_set
        self.anchor_towers = _select_anchor_towers(labeled_set, hyperparameters)
        self.loss_names = {
            tower: select_loss(labeled_set.kind, tower, options) for tower in self.anchor_towers
        }
        self._label_lookup = LabelLookup(labeled_set, dataset)
        self._options = options
        self._hyperparameters = hyperparameters
        # Other classes supply enough negatives, and unlike background photos they are certain.
        is_class_set = labeled_set.kind == "classes"
        self._background_rows = np.empty(0, np.int64) if is_class_set else dataset.background_rows

    def get_anchor_rows(self, tower: str, sample_indices: Ids) -> Ids:
        """Return each sample's anchor, as a row of `tower`."""
        if self._uses_same_text_positives(tower):
            return self.labeled_set.photo_rows[sample_indices]
        return self.labeled_set.anchor_rows[sample_indices]

    def sample_positives(
        self, tower: str, sample_indices: Ids, count: int, rng: np.random.Generator
    ) -> Ids:
        """Return the photo rows of positives for each sample's anchor in `tower`, or -1.

        The shape is `(samples, count)` for a photo anchor that draws from the other photos with its
        text. Otherwise it is `(samples, 1)`, and the positive is the sample's own photo.
        """
        photo_rows = self.labeled_set.photo_rows[sample_indices]
        is_positive = self.labeled_set.is_positive[sample_indices]
        if not self._uses_same_text_positives(tower):
            return np.where(is_positive, photo_rows, -1)[:, None]
        group_ids = self._label_lookup.group_ids[sample_indices]
        positive_rows = mining.mates(group_ids[is_positive], photo_rows[is_positive], count, rng)
        return _scatter_rows(positive_rows, is_positive)

    def mine_triplets(self, module: TrainingModule, round_index: int) -> list[MinedTriplets]:
        """Embed this round's pool of samples with `module`, and mine it for each anchor tower."""
        seed = self._options.seed
        rng = np.random.default_rng([seed, round_index])
        pool_size = self._hyperparameters.mining_pool_size
        sample_indices = np.sort(
            get_shuffled_batch(len(self.labeled_set), pool_size, round_index, seed)
        )
        sample_photo_rows = self.labeled_set.select_samples(sample_indices).unique_photo_rows
        pool_rows = np.union1d(sample_photo_rows, self._background_rows)
        pool_vectors = embed_rows(module, "photo", pool_rows)
        return [
            self._mine_tower(module, tower, sample_indices, pool_rows, pool_vectors, rng)
            for tower in self.anchor_towers
        ]

    def sample_batch(
        self,
        triplets: Sequence[MinedTriplets],
        logit_scale_bias: LogitScaleBias,
        rng: np.random.Generator,
    ) -> Batch:
        """Sample a batch from `triplets`, which is this sampler's result of `mine_triplets`."""
        pool_sample_indices = triplets[0].sample_indices  # The same for every anchor tower.
        selection = rng.permutation(len(pool_sample_indices))[: self._hyperparameters.batch_size]
        samples = self.labeled_set.select_samples(pool_sample_indices[selection])
        group_ids = self._label_lookup.group_ids[pool_sample_indices[selection]]
        # The photo of a negative sample is always a negative, whether or not it was mined.
        labeled_negative_rows = np.where(samples.is_positive, -1, samples.photo_rows)[:, None]

        anchor_rows: dict[str, Ids] = {}
        target_rows: dict[str, Ids] = {}  # (samples, 2 + negatives). Column 0 is the positive.
        for tower_triplets in triplets:
            positive_rows = rng.permuted(tower_triplets.positive_rows[selection], axis=1)[:, :1]
            negative_rows = rng.permuted(tower_triplets.negative_rows[selection], axis=1)
            negative_rows = negative_rows[:, : self._hyperparameters.negatives_per_anchor]
            tower = tower_triplets.anchor_tower
            anchor_rows[tower] = tower_triplets.anchor_rows[selection]
            target_rows[tower] = np.hstack([positive_rows, negative_rows, labeled_negative_rows])

        # Each distinct text and photo is embedded once, however many samples use it.
        rows_by_tower = {tower: np.unique(rows) for tower, rows in anchor_rows.items()}
        photo_rows = concatenate_rows([rows.ravel() for rows in target_rows.values()])
        if "photo" in anchor_rows:
            photo_rows = np.concatenate([photo_rows, anchor_rows["photo"]])
        rows_by_tower["photo"] = np.unique(photo_rows[photo_rows >= 0])

        terms = []
        for tower in self.anchor_towers:
            anchor_indices = rows_by_tower[tower].searchsorted(anchor_rows[tower])
            positive_mask, negative_mask = self._build_masks(
                tower, group_ids, target_rows[tower], rows_by_tower["photo"]
            )
            terms.append(_LossTerm(tower, anchor_indices, positive_mask, negative_mask))
        return Batch(rows_by_tower, partial(self._compute_loss, terms, logit_scale_bias))

    def _uses_same_text_positives(self, tower: str) -> bool:
        return tower == "photo" and self.labeled_set.has_text_anchors

    def _mine_tower(
        self,
        module: TrainingModule,
        tower: str,
        sample_indices: Ids,
        pool_rows: Ids,
        pool_vectors: Vectors,
        rng: np.random.Generator,
    ) -> MinedTriplets:
        """Mine one tower's anchors. `pool_vectors` embeds the sorted photo rows `pool_rows`."""
        anchor_rows = self.get_anchor_rows(tower, sample_indices)
        if tower == "text":
            text_rows, text_indices = np.unique(anchor_rows, return_inverse=True)
            anchors = embed_rows(module, "text", text_rows)[text_indices]
        else:
            anchors = pool_vectors[pool_rows.searchsorted(anchor_rows)]

        candidate_rows = self.sample_positives(tower, sample_indices, POSITIVE_CANDIDATE_COUNT, rng)
        has_positive = candidate_rows[:, 0] >= 0
        anchors = anchors[has_positive]
        group_ids = self._label_lookup.group_ids[sample_indices[has_positive]]
        candidate_indices = pool_rows.searchsorted(candidate_rows[has_positive])
        positive_indices = mining.hard_positives(
            anchors, pool_vectors, candidate_indices, HARD_POSITIVE_COUNT
        )

        def get_labels(anchor_indices: Ids, pool_indices: Ids) -> CandidateLabels:
            return self._label_lookup.get_labels(group_ids[anchor_indices], pool_rows[pool_indices])

        hardest_positives = pool_vectors[positive_indices[:, 0]]
        negative_count = NEGATIVE_OVERSAMPLING * self._hyperparameters.negatives_per_anchor
        if self._options.negatives == "random":
            negative_indices = mining.random_negatives(
                anchors, hardest_positives, pool_vectors, get_labels, negative_count, rng
            )
        else:
            negative_indices = mining.hard_negatives(
                anchors,
                hardest_positives,
                lambda queries, k: search_knn(queries, pool_vectors, k, module.search_device),
                get_labels,
                negative_count,
            )
        negative_rows = np.where(negative_indices < 0, -1, pool_rows[negative_indices])
        return MinedTriplets(
            set_name=self.labeled_set.name,
            anchor_tower=tower,
            sample_indices=sample_indices,
            anchor_rows=anchor_rows,
            positive_rows=_scatter_rows(pool_rows[positive_indices], has_positive),
            negative_rows=_scatter_rows(negative_rows, has_positive),
        )

    def _build_masks(
        self, tower: str, group_ids: Ids, target_rows: Ids, batch_photo_rows: Ids
    ) -> tuple[Mask, Mask]:
        """Return the `(samples, batch photos)` masks of positives and of negatives."""
        positive_mask = _build_membership_mask(target_rows[:, :1], batch_photo_rows)
        negative_mask = _build_membership_mask(target_rows[:, 1:], batch_photo_rows)
        unique_group_ids, first_indices, group_indices = np.unique(
            group_ids, return_index=True, return_inverse=True
        )
        loss_name = self.loss_names[tower]
        if loss_name == "ntxent":
            # NT-Xent takes no mask, so a second sample of a group would be a false negative.
            positive_mask[np.setdiff1d(np.arange(len(group_ids)), first_indices)] = False
        elif tower == "text" and loss_name not in MARGIN_LOSSES:
            # Add the in-batch positives and negatives.
            labels = self._label_lookup.get_labels(unique_group_ids[:, None], batch_photo_rows)
            labels = labels[group_indices]
            positive_mask |= labels == RIGHT
            negative_mask |= labels == WRONG
            if self.labeled_set.kind == "captions":
                # Another caption's photo is in the batch by chance, so it is rarely a positive.
                negative_mask |= labels == UNKNOWN
        return positive_mask, negative_mask

    def _compute_loss(
        self, terms: list[_LossTerm], logit_scale_bias: LogitScaleBias, features: Features
    ) -> Tensor:
        photos = features["photo"]
        total_loss = photos.new_zeros(())
        for term in terms:
            inputs = LossInputs(
                anchors=features[term.anchor_tower][torch.from_numpy(term.anchor_indices)],
                photos=photos,
                positive_mask=torch.from_numpy(term.positive_mask).to(photos.device),
                negative_mask=torch.from_numpy(term.negative_mask).to(photos.device),
                has_text_anchors=term.anchor_tower == "text",
            )
            loss_name = self.loss_names[term.anchor_tower]
            loss = compute_loss(loss_name, inputs, logit_scale_bias, self._options)
            total_loss = total_loss + loss
        return total_loss


def _select_anchor_towers(labeled_set: LabeledSet, hyperparameters: Hyperparameters) -> list[str]:
    if not labeled_set.is_positive.any():
        return []
    if not labeled_set.has_text_anchors:
        return ["photo"]
    has_photo_positives = labeled_set.has_anchor_with_multiple_positives
    if not hyperparameters.use_text_anchors:
        return ["photo"] if has_photo_positives else []
    is_class_set = labeled_set.kind == "classes"
    if is_class_set and hyperparameters.use_same_class_positives and has_photo_positives:
        return ["text", "photo"]
    return ["text"]


def _build_membership_mask(target_rows: Ids, sorted_rows: Ids) -> Mask:
    """Return a mask whose `[i, j]` is whether `sorted_rows[j]` is in `target_rows[i]`."""
    mask = np.zeros((len(target_rows), len(sorted_rows)), np.bool_)
    sample_indices, columns = np.nonzero(target_rows >= 0)
    mask[sample_indices, sorted_rows.searchsorted(target_rows[sample_indices, columns])] = True
    return mask


def _scatter_rows(values: Ids, is_present: Mask) -> Ids:
    """Return an array with the rows of `values` where `is_present`, and -1 in the other rows."""
    scattered = np.full((len(is_present), values.shape[1]), -1, np.int64)
    scattered[is_present] = values
    return scattered
