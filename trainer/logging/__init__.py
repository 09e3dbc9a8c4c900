"""Where a run's records go: the console, files and dashboards. A vendor is imported only when it is used."""

from trainer.logging.base_dash_logger import BaseDashboardLogger
from trainer.logging.dashboards import logger_factory
from trainer.logging.dummy_logger import DummyLogger
from trainer.logging.tensorboard_logger import TensorboardLogger

__all__ = ["BaseDashboardLogger", "DummyLogger", "TensorboardLogger", "logger_factory"]
