"""The defaults that `nearshot train --help` states are the ones that the trainer uses."""

import re

import pytest

from nearshot.commands.train import train_model
from nearshot.trainer.config import TrainingOptions
from nearshot.trainer.engine import objectives
from nearshot.trainer.finetune.presets import get_preset
from nearshot.trainer.heads.adapters import HEAD_HYPERPARAMETERS


def get_help_defaults(flag):
    """Return the numbers in the `[default: ...]` part of the help text of `flag`, in order."""
    [option] = [parameter for parameter in train_model.params if flag in parameter.opts]
    _, default_text = option.help.split("[default:")
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?(?:e-\d+)?", default_text)]


def get_hyperparameters(*, has_text_tower=False, **options):
    preset = get_preset(TrainingOptions(**options), "cpu", has_text_tower=has_text_tower)
    return preset.hyperparameters


def test_help_states_preset_defaults():
    head = HEAD_HYPERPARAMETERS
    lora = get_hyperparameters(tune="lora")
    full = get_hyperparameters(tune="full")
    distill = get_hyperparameters(distill=True)
    scratch = get_hyperparameters(scratch=True)
    scratch_with_text = get_hyperparameters(scratch=True, has_text_tower=True)
    simclr = get_hyperparameters(scratch=True, unlabelled="photos")
    moco = get_hyperparameters(scratch=True, unlabelled="photos", queue=64)

    assert get_help_defaults("--batch-size") == [head.batch_size, lora.batch_size]
    assert get_help_defaults("--batch-size") == [scratch.batch_size, full.batch_size]
    expected_epochs = [preset.epoch_count for preset in (head, lora, scratch, simclr, moco)]
    assert get_help_defaults("--epochs") == expected_epochs
    expected_rates = [
        preset.learning_rate for preset in (head, lora, full, distill, scratch, scratch_with_text)
    ]
    assert get_help_defaults("--lr") == pytest.approx(expected_rates)


def test_help_states_loss_defaults():
    expected_margins = [objectives.DEFAULT_PAIR_MARGIN, objectives.DEFAULT_TRIPLET_MARGIN]
    assert get_help_defaults("--margin") == expected_margins
    assert get_help_defaults("--temperature") == [objectives.PHOTO_TO_PHOTO_TEMPERATURE]
