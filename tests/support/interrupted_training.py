"""Helpers for tests that interrupt a training run and resume it."""

import math
from contextlib import contextmanager

from nearshot.trainer.engine import checkpoint


def create_interrupting_progress(step_count):
    """Return a progress callback that raises `KeyboardInterrupt` after `step_count` steps."""

    @contextmanager
    def progress(title, total, unit):
        completed_count = 0

        def advance(item_count):
            nonlocal completed_count
            completed_count += item_count
            if title == "Training" and completed_count >= step_count:
                raise KeyboardInterrupt

        yield advance

    return progress


def enable_checkpoint_every_step(monkeypatch):
    """Remove the minimum interval between two checkpoints."""
    monkeypatch.setattr(checkpoint, "INITIAL_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "MAX_SAVE_TIME_FRACTION", math.inf)
