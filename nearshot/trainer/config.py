"""The options of a training run, their validation, and the hyperparameters that they override.

The CLI imports this module to build `--help`, so it must not import torch or NumPy.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self, get_args

from nearshot.errors import UsageError

TuningMethod = Literal["head", "lora", "full"]
TowerChoice = Literal["both", "photo", "text"]
LossName = Literal["pair", "triplet", "infonce", "ntxent", "clip", "siglip"]
NegativeStrategy = Literal["hard", "random"]

TUNING_METHODS: tuple[TuningMethod, ...] = get_args(TuningMethod)
TOWER_CHOICES: tuple[TowerChoice, ...] = get_args(TowerChoice)
LOSS_NAMES: tuple[LossName, ...] = get_args(LossName)
NEGATIVE_STRATEGIES: tuple[NegativeStrategy, ...] = get_args(NegativeStrategy)

MARGIN_LOSSES = ("pair", "triplet")
"""The losses that take a margin. The others take a temperature."""

IMAGE_TEXT_LOSSES = ("clip", "siglip")
"""The losses that can only compare photos with texts."""

MAX_QUEUE_SIZE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The flags of `nearshot train`, which are also the keywords of `Library.train`.

    The field names are public API. None selects the default for the method and the data.

    Attributes:
        folders: A directory with one subdirectory of photos for each class.
        captions: A table with the columns `image` and `caption`.
        pairs: A table with the columns `a`, `b` and `same`.
        unlabelled: A directory of photos for self-supervised training.
        validate: Classes, captions or pairs to validate on, instead of a held-out fold.
        tune: Which weights to train. See `method` for the default.
        towers: Which towers to train.
        scratch: Whether to train a small encoder from random weights.
        loss: The contrastive loss.
        negatives: Whether negatives are mined by k-NN search or sampled uniformly.
        temperature: A fixed softmax temperature.
        margin: The margin of the pair or triplet loss.
        batch_size: The number of samples per step.
        queue: The number of keys in the MoCo queue. Without it, `unlabelled` uses SimCLR.
        chunk: The micro-batch size for gradient caching.
        epochs: The number of passes over each labeled set.
        lr: The peak learning rate.
        seed: The seed of every random draw in training.
        resume: Whether to continue from the checkpoint of an interrupted run.
        mined: A file to which the last round's mined pairs are written.

    Raises:
        UsageError: A value is out of range, or two options conflict.
    """

    folders: Path | None = None
    captions: Path | None = None
    pairs: Path | None = None
    unlabelled: Path | None = None
    validate: Path | None = None
    tune: TuningMethod | None = None
    towers: TowerChoice = "both"
    scratch: bool = False
    loss: LossName | None = None
    negatives: NegativeStrategy = "hard"
    temperature: float | None = None
    margin: float | None = None
    batch_size: int | None = None
    queue: int | None = None
    chunk: int | None = None
    epochs: int | None = None
    lr: float | None = None
    seed: int = 0
    resume: bool = False
    mined: Path | None = None

    def __post_init__(self) -> None:
        for field_name in ("folders", "captions", "pairs", "unlabelled", "validate", "mined"):
            path = getattr(self, field_name)
            if path is not None:
                object.__setattr__(self, field_name, Path(path).expanduser().absolute())
        self._validate_values()
        self._validate_method()
        self._validate_loss()

    @property
    def method(self) -> TuningMethod:
        """`tune`, or else the cheapest method that applies. A head needs labels and a base."""
        if self.tune:
            return self.tune
        if self.scratch:
            return "full"
        return "lora" if self.unlabelled else "head"

    @property
    def source_paths(self) -> dict[str, Path]:
        """The training data that was passed, by option name. Valid options have at most one."""
        paths = {
            "folders": self.folders,
            "captions": self.captions,
            "pairs": self.pairs,
            "unlabelled": self.unlabelled,
        }
        return {option_name: path for option_name, path in paths.items() if path}

    def _validate_values(self) -> None:
        _validate_choice("--tune", self.tune, TUNING_METHODS)
        _validate_choice("--towers", self.towers, TOWER_CHOICES)
        _validate_choice("--loss", self.loss, LOSS_NAMES)
        _validate_choice("--negatives", self.negatives, NEGATIVE_STRATEGIES)
        _validate_minimum("--batch-size", self.batch_size, 2)
        _validate_minimum("--queue", self.queue, 1)
        _validate_minimum("--chunk", self.chunk, 1)
        _validate_minimum("--epochs", self.epochs, 1)
        _validate_minimum("--seed", self.seed, 0)
        if self.queue and self.queue > MAX_QUEUE_SIZE:
            raise UsageError(f"--queue must be at most {MAX_QUEUE_SIZE:,}, got {self.queue:,}.")
        _validate_positive("--temperature", self.temperature)
        _validate_positive("--margin", self.margin)
        _validate_positive("--lr", self.lr)

    def _validate_method(self) -> None:
        if len(self.source_paths) > 1:
            flags = " and ".join(f"--{option_name}" for option_name in self.source_paths)
            raise UsageError(
                f"Pass only one of {flags} per run. The library keeps the sets of earlier runs."
            )
        if self.scratch and self.method != "full":
            raise UsageError(
                f"--scratch trains every weight, so it conflicts with --tune {self.tune}. "
                "Omit --tune."
            )
        if self.unlabelled and self.method == "head":
            raise UsageError(
                "--tune head needs labels. With --unlabelled, use --tune lora or --tune full."
            )
        if self.queue and not self.unlabelled:
            raise UsageError("--queue applies only to MoCo. Add --unlabelled, or omit --queue.")
        if self.mined and self.unlabelled:
            raise UsageError("--unlabelled mines no negatives. Omit --mined.")
        if self.towers == "text" and (self.pairs or self.unlabelled or self.scratch):
            raise UsageError(
                "--towers text needs texts and a pretrained photo tower, so it conflicts with "
                "--pairs, --unlabelled and --scratch. Omit --towers."
            )

    def _validate_loss(self) -> None:
        defaults_to_pair_loss = self.pairs and self.loss is None
        if self.margin and not (self.loss in MARGIN_LOSSES or defaults_to_pair_loss):
            raise UsageError(
                "--margin applies only to --loss pair or triplet. Choose one, or omit --margin."
            )
        if self.temperature and self.loss in MARGIN_LOSSES:
            raise UsageError(
                f"--loss {self.loss} has a margin and no temperature. Omit --temperature."
            )
        if self.loss in IMAGE_TEXT_LOSSES and (self.pairs or self.unlabelled):
            raise UsageError(
                f"--loss {self.loss} needs texts, which --pairs and --unlabelled lack. "
                "Choose another loss."
            )
        self_supervised_loss = "infonce" if self.queue else "ntxent"
        if self.unlabelled and self.loss not in (None, self_supervised_loss):
            raise UsageError(
                "--unlabelled uses --loss ntxent (SimCLR), or infonce with --queue (MoCo), "
                f"got {self.loss}. Omit --loss."
            )


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """The optimization and sampling settings of a run. Each training method has its defaults."""

    epoch_count: int
    batch_size: int
    """Samples per step. Each sample contributes an anchor, a positive and its negatives."""
    learning_rate: float
    negatives_per_anchor: int = 4
    round_count: int = 1
    """The minimum number of times that negatives are mined."""
    mining_pool_size: int = 4096
    """The maximum number of samples per set that one round embeds, mines and batches."""
    min_steps: int = 1
    max_steps: int | None = None
    pair_step_count: int | None = None
    """If set, a set of pairs gets this many steps, or one epoch if that is longer. Training for
    longer overfits the classes in the pairs, and verification of unseen classes gets worse."""
    weight_decay: float = 0.0
    max_gradient_norm: float | None = None
    use_text_anchors: bool = True
    """Whether texts are contrasted with photos, which requires a text tower."""
    use_same_class_positives: bool = True
    """Whether the photos of a class are contrasted with each other, as well as with its text."""

    def with_overrides(self, options: TrainingOptions) -> Self:
        """Return a copy with the values in `options`. Explicit `epochs` lift the step limits."""
        batch_size = options.batch_size or self.batch_size
        overridden = replace(
            self,
            batch_size=batch_size,
            learning_rate=options.lr or self.learning_rate,
            mining_pool_size=max(self.mining_pool_size, batch_size),
        )
        if not options.epochs:
            return overridden
        return replace(
            overridden,
            epoch_count=options.epochs,
            min_steps=1,
            max_steps=None,
            pair_step_count=None,
        )

    def count_steps(self, sample_count: int, *, is_pair_set: bool = False) -> int:
        """Return the number of steps for one set. It does not depend on the run's other sets."""
        steps_per_epoch = math.ceil(sample_count / self.batch_size)
        if is_pair_set and self.pair_step_count:
            step_count = max(self.pair_step_count, steps_per_epoch)
        else:
            step_count = max(self.min_steps, self.epoch_count * steps_per_epoch)
        return min(step_count, self.max_steps) if self.max_steps else step_count


def _validate_choice(flag: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"{flag} must be one of {', '.join(choices)}, got {value!r}.")


def _validate_minimum(flag: str, value: int | None, minimum: int) -> None:
    if value is not None and value < minimum:
        raise UsageError(f"{flag} must be at least {minimum}, got {value}.")


def _validate_positive(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise UsageError(f"{flag} must be a finite number above 0, got {value}.")
