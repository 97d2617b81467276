"""Validation of a trained model, the promotion decision and the report."""
