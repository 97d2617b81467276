"""Datasets for the benchmarks: loaders of public ones, and generators of synthetic ones."""
