"""Contrastive training: labeled data in, a validated model and a promotion decision out.

`pipeline.train_model` is the entry point. Imports run downwards through these layers:
pipeline > heads | finetune > validation > engine > data > the other top-level modules.
"""
