"""Means, metrics, and the target that picks the best model."""
