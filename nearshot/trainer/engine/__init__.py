"""The training loop, with its sampler, objectives and checkpoints."""
