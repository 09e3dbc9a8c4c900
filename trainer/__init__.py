"""A PyTorch trainer whose runs give the same weights when killed, resumed, accumulated or spread over processes."""

from trainer.config import TrainerArgs, TrainerConfig
from trainer.errors import CheckpointError, NonFiniteError, SettingError
from trainer.model import TrainerModel
from trainer.tasks import Classifier, LanguageModel, Regressor, Seq2Seq, Task
from trainer.trainer import Trainer
from trainer.version import __version__

__all__ = [
    "CheckpointError",
    "Classifier",
    "LanguageModel",
    "NonFiniteError",
    "Regressor",
    "Seq2Seq",
    "SettingError",
    "Task",
    "Trainer",
    "TrainerArgs",
    "TrainerConfig",
    "TrainerModel",
    "__version__",
]
