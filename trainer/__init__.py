"""A PyTorch trainer whose runs give the same weights when killed, resumed, accumulated or spread over processes.

The names are imported on first use, so that `trainer status` can do without torch.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from trainer.errors import CheckpointError, DataError, DivergenceError, NonFiniteError, SettingError
from trainer.version import __version__

if TYPE_CHECKING:
    from trainer.base import BaseTrainer
    from trainer.config import TrainerArgs, TrainerConfig
    from trainer.data.rollouts import Rollouts
    from trainer.huggingface.chat import Chat
    from trainer.model import TrainerModel
    from trainer.tasks import Classifier, JointTask, LanguageModel, Mean, Regressor, Seq2Seq, Task
    from trainer.trainer import Trainer

__all__ = [
    "BaseTrainer",
    "Chat",
    "CheckpointError",
    "Classifier",
    "DataError",
    "DivergenceError",
    "JointTask",
    "LanguageModel",
    "Mean",
    "NonFiniteError",
    "Regressor",
    "Rollouts",
    "Seq2Seq",
    "SettingError",
    "Task",
    "Trainer",
    "TrainerArgs",
    "TrainerConfig",
    "TrainerModel",
    "__version__",
]

_MODULES = {
    "base": ("BaseTrainer",),
    "config": ("TrainerArgs", "TrainerConfig"),
    "data.rollouts": ("Rollouts",),
    "huggingface.chat": ("Chat",),
    "model": ("TrainerModel",),
    "tasks": ("Classifier", "JointTask", "LanguageModel", "Mean", "Regressor", "Seq2Seq", "Task"),
    "trainer": ("Trainer",),
}


def _load(name: str) -> Any:
    module = next((module for module, names in _MODULES.items() if name in names), None)
    if module is not None:
        globals()[name] = getattr(importlib.import_module(f"trainer.{module}"), name)
    elif name.isidentifier() and importlib.util.find_spec(f"trainer.{name}"):
        importlib.import_module(f"trainer.{name}")
    else:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return globals()[name]


if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
