"""Thumbnail matching: feature extraction, alignment, geometric verification, edit traces."""
