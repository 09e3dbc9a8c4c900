"""Hooks: objects that are told of the loop's events, and whose state is saved with the run."""

from trainer.hooks.base import BaseHook, LambdaHook, MainProcessHook
from trainer.hooks.early_stopping import EarlyStoppingHook
from trainer.hooks.ema import EMAHook
from trainer.hooks.memory_profiler import MemoryProfilerHook
from trainer.hooks.progress import ProgressBarHook
from trainer.hooks.rollback import RollbackHook

__all__ = [
    "BaseHook",
    "EMAHook",
    "EarlyStoppingHook",
    "LambdaHook",
    "MainProcessHook",
    "MemoryProfilerHook",
    "ProgressBarHook",
    "RollbackHook",
]
