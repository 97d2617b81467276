"""The default settings for each way of training an encoder.

The values were set by `python -m benchmarks tuning` and `python -m benchmarks scratch`.
"""

from dataclasses import dataclass, replace

import psutil

from nearshot.trainer.augmentation import Augmentation
from nearshot.trainer.config import Hyperparameters, TrainingOptions

# Labels and captions can refer to color and to left and right, so only cropping is safe.
_CROP_AUGMENTATION = Augmentation(crop_area_range=(0.7, 1.0))

# SimCLR's full color distortion would make a pretrained encoder lose its sensitivity to color.
_MILD_SIMCLR_AUGMENTATION = Augmentation(
    crop_area_range=(0.2, 1.0),
    flip_probability=0.5,
    blur_probability=0.5,
    grayscale_probability=0.05,
    color_jitter=0.2,
    hue_jitter=0.02,
)

# Small crops at half resolution cost a quarter as much, and keep the object scale of inference.
_SMALL_CROP_AUGMENTATION = Augmentation(
    output_scale=0.5,
    crop_area_range=(0.05, 0.4),
    flip_probability=0.5,
    blur_probability=0.5,
    grayscale_probability=0.01,
    color_jitter=0.2,
    hue_jitter=0.01,
)

_FINETUNE_LEARNING_RATES = {"lora": 5e-4, "full": 1e-5}
_SCRATCH_MICRO_BATCH_SIZE = 1024


@dataclass(frozen=True)
class TrainingPreset:
    """The hyperparameters, image augmentation and micro-batch size of an encoder run."""

    hyperparameters: Hyperparameters
    augmentation: Augmentation
    micro_batch_size: int


def get_preset(options: TrainingOptions, device: str, *, has_text_tower: bool) -> TrainingPreset:
    """Return the preset for the method in `options`, with the overrides in `options` applied."""
    if options.scratch:
        preset = _get_scratch_preset(options, has_text_tower)
    else:
        preset = _get_finetune_preset(options, device, has_text_tower)
    return TrainingPreset(
        preset.hyperparameters.with_overrides(options),
        preset.augmentation,
        options.chunk or preset.micro_batch_size,
    )


def _get_finetune_preset(
    options: TrainingOptions, device: str, has_text_tower: bool
) -> TrainingPreset:
    hyperparameters = Hyperparameters(
        epoch_count=2,
        batch_size=16,
        learning_rate=_FINETUNE_LEARNING_RATES[options.method],
        negatives_per_anchor=1,
        round_count=2,
        mining_pool_size=1024,
        min_steps=10,
        weight_decay=0.01,
        max_gradient_norm=1.0,
        use_text_anchors=has_text_tower,
        use_same_class_positives=False,
    )
    augmentation = _MILD_SIMCLR_AUGMENTATION if options.unlabelled else _CROP_AUGMENTATION
    if device == "cuda":
        micro_batch_size = 128
    else:
        # In float32, 32 photos take about 9 GB. Fewer require gradient caching's second pass.
        micro_batch_size = 32 if psutil.virtual_memory().total > 12e9 else 8
    return TrainingPreset(hyperparameters, augmentation, micro_batch_size)


def _get_scratch_preset(options: TrainingOptions, has_text_tower: bool) -> TrainingPreset:
    defaults = Hyperparameters(
        epoch_count=100, batch_size=64, learning_rate=4e-3, weight_decay=0.05, max_steps=20_000
    )
    if options.unlabelled:
        # Adam's learning rate scales with the square root of the batch size (Malladi et al. 2022).
        batch_size = options.batch_size or defaults.batch_size
        lr_scale = min(1, batch_size / defaults.batch_size) ** 0.5
        # MoCo backpropagates through one view of each photo, and SimCLR through two.
        epoch_count = 2 * defaults.epoch_count if options.queue else defaults.epoch_count
        self_supervised = replace(
            defaults, learning_rate=defaults.learning_rate * lr_scale, epoch_count=epoch_count
        )
        return TrainingPreset(self_supervised, _SMALL_CROP_AUGMENTATION, _SCRATCH_MICRO_BATCH_SIZE)

    supervised = replace(
        defaults,
        epoch_count=30,
        negatives_per_anchor=1,
        round_count=10,
        min_steps=100,
        use_text_anchors=has_text_tower,
    )
    if not has_text_tower:
        return TrainingPreset(supervised, _SMALL_CROP_AUGMENTATION, _SCRATCH_MICRO_BATCH_SIZE)
    # A vision transformer has a fixed input size, and needs a lower learning rate than the ResNet.
    supervised = replace(
        supervised, learning_rate=3e-4, max_gradient_norm=1.0, use_same_class_positives=False
    )
    return TrainingPreset(supervised, _CROP_AUGMENTATION, _SCRATCH_MICRO_BATCH_SIZE)
