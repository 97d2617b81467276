"""Keeper selection, and the partition of connected components into groups."""
