"""Labeled training data as arrays of row indices, and the lookup of any pair's label.

A photo row indexes `TrainingDataset.photo_ids`, and a text row indexes `TrainingDataset.texts`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nearshot.arrays import Ids, Mask
from nearshot.trainer.mining import COPY, RIGHT, UNKNOWN, WRONG, CandidateLabels

LabelKind = Literal["classes", "captions", "marks", "pairs"]


@dataclass(frozen=True, eq=False)
class LabeledSet:
    """The samples from one source, as parallel arrays of (anchor, photo, is_positive).

    Attributes:
        name: Identifies the set within a run. For a stored set, it is the path of its source.
        kind: With "classes", an unlisted (anchor, photo) pair is a negative. With the other kinds,
            its label is unknown.
        anchor_rows: Photo rows if `kind` is "pairs", and text rows otherwise.
        photo_rows: The photo that each anchor is compared with.
        is_positive: Whether the photo matches the anchor.
    """

    name: str
    kind: LabelKind
    anchor_rows: Ids
    photo_rows: Ids
    is_positive: Mask

    def __len__(self) -> int:
        return len(self.photo_rows)

    @property
    def has_text_anchors(self) -> bool:
        """Whether `anchor_rows` are text rows. In a set of pairs they are photo rows."""
        return self.kind != "pairs"

    @cached_property
    def unique_photo_rows(self) -> Ids:
        """The sorted rows of all photos in the set, including photo anchors."""
        if self.has_text_anchors:
            return np.unique(self.photo_rows)
        return np.union1d(self.photo_rows, self.anchor_rows)

    @cached_property
    def unique_text_rows(self) -> Ids:
        """The sorted rows of all texts in the set."""
        return np.unique(self.anchor_rows) if self.has_text_anchors else np.empty(0, np.int64)

    @property
    def has_anchor_with_multiple_positives(self) -> bool:
        """Whether some anchor occurs in more than one positive sample."""
        positive_anchor_rows = self.anchor_rows[self.is_positive]
        return len(np.unique(positive_anchor_rows)) < len(positive_anchor_rows)

    def select_samples(self, selection: Mask | Ids) -> Self:
        """Return the samples that `selection`, a mask or an index array, picks."""
        return replace(
            self,
            anchor_rows=self.anchor_rows[selection],
            photo_rows=self.photo_rows[selection],
            is_positive=self.is_positive[selection],
        )

    def select_positives(self) -> Self:
        """Return the samples whose photo matches their anchor."""
        return self.select_samples(self.is_positive)

    def restrict_to_photos(self, photo_mask: Mask) -> Self:
        """Return the samples whose photos are all in `photo_mask`, a mask over photo rows."""
        is_selected = photo_mask[self.photo_rows]
        if not self.has_text_anchors:
            is_selected &= photo_mask[self.anchor_rows]
        return self.select_samples(is_selected)


@dataclass(frozen=True, eq=False)
class TrainingDataset:
    """The labeled sets of a run, and the photos and texts that their rows refer to.

    Attributes:
        photo_ids: The catalog id of each photo row, in ascending order.
        texts: The text of each text row.
        labeled_sets: The sets to train on. The last one is the newest.
        duplicate_group_ids: For each photo row, an id that its copies and burst frames share.
        background_rows: The photo rows of a sample of the library that is in no labeled set.
    """

    photo_ids: Ids
    texts: list[str]
    labeled_sets: list[LabeledSet]
    duplicate_group_ids: Ids
    background_rows: Ids

    @property
    def set_names(self) -> list[str]:
        """The names of `labeled_sets`, in order."""
        return [labeled_set.name for labeled_set in self.labeled_sets]

    @property
    def has_text_anchors(self) -> bool:
        """Whether any labeled set has text anchors."""
        return any(labeled_set.has_text_anchors for labeled_set in self.labeled_sets)

    def get_texts(self, text_rows: Ids) -> list[str]:
        """Return the text of each of `text_rows`."""
        return [self.texts[row] for row in text_rows]

    def restrict_to_photos(self, photo_mask: Mask) -> Self:
        """Drop the samples and background photos outside `photo_mask`. Rows keep their indices."""
        subsets = [labeled_set.restrict_to_photos(photo_mask) for labeled_set in self.labeled_sets]
        return replace(
            self,
            labeled_sets=[subset for subset in subsets if len(subset)],
            background_rows=self.background_rows[photo_mask[self.background_rows]],
        )


class LabelLookup:
    """Labels any (group, photo) pair for one labeled set, including pairs that it does not list.

    Each sample belongs to a group. With text anchors, the group is the text, and the labels that
    other sets give to that text apply too. With photo anchors, the group is the anchor's connected
    component in the graph of positive pairs.

    Attributes:
        group_ids: The group of each sample.
    """

    def __init__(self, labeled_set: LabeledSet, dataset: TrainingDataset) -> None:
        self._photo_count = len(dataset.photo_ids)
        self._duplicate_group_ids = dataset.duplicate_group_ids
        self._default_labels = np.full(self._photo_count, UNKNOWN, np.int8)
        if labeled_set.kind == "classes":
            self._default_labels[labeled_set.unique_photo_rows] = WRONG

        # Both lists hold (group ids, photo rows).
        positives: list[tuple[Ids, Ids]] = []
        negatives: list[tuple[Ids, Ids]] = []
        if labeled_set.has_text_anchors:
            self.group_ids = labeled_set.anchor_rows
            for text_set in dataset.labeled_sets:
                if text_set.has_text_anchors:
                    matches = text_set.select_positives()
                    mismatches = text_set.select_samples(~text_set.is_positive)
                    positives.append((matches.anchor_rows, matches.photo_rows))
                    negatives.append((mismatches.anchor_rows, mismatches.photo_rows))
        else:
            matches = labeled_set.select_positives()
            mismatches = labeled_set.select_samples(~labeled_set.is_positive)
            component_ids = label_connected_components(
                self._photo_count, matches.anchor_rows, matches.photo_rows
            )
            self.group_ids = component_ids[labeled_set.anchor_rows]
            photo_rows = labeled_set.unique_photo_rows
            positives.append((component_ids[photo_rows], photo_rows))
            negatives.append((component_ids[mismatches.anchor_rows], mismatches.photo_rows))
            negatives.append((component_ids[mismatches.photo_rows], mismatches.anchor_rows))

        self._positive_keys = self._build_key_set(positives)
        self._negative_keys = self._build_key_set(negatives)
        self._near_duplicate_keys = self._build_key_set(
            [(group_ids, self._duplicate_group_ids[rows]) for group_ids, rows in positives]
        )
        if not labeled_set.has_text_anchors:
            # A negative pair inside one component contradicts the positives, so it is not mined.
            self._negative_keys = np.setdiff1d(self._negative_keys, self._positive_keys)

    def get_labels(self, group_ids: Ids, photo_rows: Ids) -> CandidateLabels:
        """Return the `mining` label of each (group, photo) pair. The arguments are broadcast."""
        keys = self._encode_keys(group_ids, photo_rows)
        labels = np.broadcast_to(self._default_labels[photo_rows], keys.shape).copy()

        duplicate_keys = self._encode_keys(group_ids, self._duplicate_group_ids[photo_rows])
        is_positive_or_copy = _is_in_sorted(duplicate_keys, self._near_duplicate_keys)
        is_positive = _is_in_sorted(keys[is_positive_or_copy], self._positive_keys)
        labels[is_positive_or_copy] = np.where(is_positive, RIGHT, COPY)
        labels[_is_in_sorted(keys, self._negative_keys)] = WRONG
        return labels

    def _encode_keys(self, group_ids: Ids, photo_rows: Ids) -> Ids:
        return group_ids * self._photo_count + photo_rows

    def _build_key_set(self, pairs: list[tuple[Ids, Ids]]) -> Ids:
        keys = [self._encode_keys(group_ids, photo_rows) for group_ids, photo_rows in pairs]
        return np.unique(np.concatenate(keys))


def label_connected_components(node_count: int, edge_starts: Ids, edge_ends: Ids) -> Ids:
    """Return the component id of each node of an undirected graph."""
    edge_weights = np.ones(len(edge_starts), np.bool_)
    adjacency = coo_array((edge_weights, (edge_starts, edge_ends)), shape=(node_count, node_count))
    _, component_ids = connected_components(adjacency, directed=False)
    return np.asarray(component_ids, np.int64)


def concatenate_rows(row_arrays: list[Ids]) -> Ids:
    """Concatenate index arrays. Unlike `np.concatenate`, this accepts an empty list."""
    return np.concatenate(row_arrays) if row_arrays else np.empty(0, np.int64)


def concatenate_photo_rows(labeled_sets: list[LabeledSet]) -> Ids:
    """Return the photo rows of each set in turn. A photo in several sets is repeated."""
    return concatenate_rows([labeled_set.unique_photo_rows for labeled_set in labeled_sets])


def _is_in_sorted(keys: Ids, sorted_keys: Ids) -> Mask:
    """Return `np.isin(keys, sorted_keys)` by binary search, without sorting again."""
    if not len(sorted_keys):
        return np.zeros(keys.shape, np.bool_)
    return np.asarray(sorted_keys.take(sorted_keys.searchsorted(keys), mode="clip") == keys)
