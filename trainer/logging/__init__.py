"""Where a run's records go: the console, files and dashboards. A vendor is imported only when it is used."""

from trainer.logging.aim_logger import AimLogger
from trainer.logging.base_dash_logger import BaseDashboardLogger
from trainer.logging.clearml_logger import ClearMLLogger
from trainer.logging.console_logger import ConsoleLogger
from trainer.logging.dashboards import logger_factory
from trainer.logging.dummy_logger import DummyLogger
from trainer.logging.mlflow_logger import MLFlowLogger
from trainer.logging.tensorboard_logger import TensorboardLogger
from trainer.logging.trackio_logger import TrackioLogger
from trainer.logging.wandb_logger import WandbLogger

__all__ = [
    "AimLogger",
    "BaseDashboardLogger",
    "ClearMLLogger",
    "ConsoleLogger",
    "DummyLogger",
    "MLFlowLogger",
    "TensorboardLogger",
    "TrackioLogger",
    "WandbLogger",
    "logger_factory",
]
