"""The path that Coqui's README gives for `trainer.callbacks`."""

from trainer.callbacks import CALLBACK_NAMES, EVENTS

__all__ = ["CALLBACK_NAMES", "EVENTS"]
