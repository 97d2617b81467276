"""Checkpoints as torch modules, for CUDA inference, training and conversion."""
