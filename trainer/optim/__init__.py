"""Optimizers, their schedules, and the guard against non-finite updates."""
