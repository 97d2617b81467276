"""Measurement and reporting code that the benchmarks share."""
