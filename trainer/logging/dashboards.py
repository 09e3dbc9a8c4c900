"""From the names in a config to dashboards that continue a run's earlier dashboard runs."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from trainer.config import TrainerConfig
from trainer.core import storage
from trainer.errors import SettingError, unknown
from trainer.logging.aim_logger import AimLogger
from trainer.logging.async_dashboards import AsyncDashboards
from trainer.logging.base_dash_logger import BaseDashboardLogger, VendorLogger, require
from trainer.logging.clearml_logger import ClearMLLogger
from trainer.logging.dummy_logger import DummyLogger
from trainer.logging.mlflow_logger import MLFlowLogger
from trainer.logging.tensorboard_logger import TensorboardLogger
from trainer.logging.trackio_logger import TrackioLogger
from trainer.logging.wandb_logger import WandbLogger

NAMES = ("aim", "clearml", "mlflow", "tensorboard", "trackio", "wandb")
RUN_IDS = "dashboards.json"

Given = str | BaseDashboardLogger | Sequence[str | BaseDashboardLogger] | None
_writing_ids = threading.Lock()


def check_dashboards(names: str | None) -> list[str]:
    """The dashboards that a setting names. Raises for one that is unknown or not installed."""
    parts = (part.strip().lower() for part in (names or "").split(","))
    chosen = list(dict.fromkeys(part for part in parts if part not in ("", "none")))
    for name in chosen:
        if name not in NAMES:
            raise SettingError(unknown("dashboard_logger", name, [*NAMES, "none"]))
        require(name)
    return chosen


def open_dashboards(config: TrainerConfig, folder: Path, given: Given = None) -> AsyncDashboards:
    """The dashboards of the run in the local `folder`. Nothing starts until the first record."""
    items = config.dashboard_logger if given is None else given
    loggers: list[BaseDashboardLogger] = []
    objects = []
    for item in items if isinstance(items, list | tuple) else [items]:
        if item is None or isinstance(item, str):
            loggers += [_build(name, config, folder) for name in check_dashboards(item)]
        elif isinstance(item, BaseDashboardLogger) or (hasattr(item, "add_scalar") and not isinstance(item, type)):
            loggers.append(item)  # type: ignore[arg-type]
            objects.append(loggers[-1])
        else:
            raise SettingError(f"dashboard_logger takes names or BaseDashboardLogger objects, not {item!r:.80}.")
    _tie_to_run(loggers, folder)
    public = objects[0] if len(loggers) == len(objects) == 1 else None
    return AsyncDashboards([logger for logger in loggers if type(logger) is not DummyLogger], public)


def logger_factory(config: TrainerConfig, output_path: str | os.PathLike[str]) -> BaseDashboardLogger:
    """The dashboard that `config.dashboard_logger` names, for a loop of your own. Several come as one.

    Args:
        config: The run's config.
        output_path: The run folder.
    """
    loggers = [_build(name, config, output_path) for name in check_dashboards(config.dashboard_logger)]
    _tie_to_run(loggers, output_path)
    if len(loggers) > 1:
        return AsyncDashboards(loggers)
    return loggers[0] if loggers else DummyLogger()


def _build(name: str, config: TrainerConfig, folder: storage.Location) -> BaseDashboardLogger:
    project, run, uri = config.project_name, config.run_name, config.logger_uri
    # One setting serves two vendors, and each would misread the other's address.
    aim_uri = uri if uri and (uri.startswith("aim://") or "://" not in uri) else None
    mlflow_uri = uri if uri and not uri.startswith("aim://") else None
    builders: dict[str, Callable[[], BaseDashboardLogger]] = {
        "aim": lambda: AimLogger(aim_uri, project, run_name=run),
        "clearml": lambda: ClearMLLogger(None, folder, project, run),
        "mlflow": lambda: MLFlowLogger(mlflow_uri, project, run_name=run),
        "tensorboard": lambda: TensorboardLogger(folder, run),
        "trackio": lambda: TrackioLogger(project, run),
        "wandb": lambda: WandbLogger(project=project, name=run, entity=config.wandb_entity),
    }
    return builders[name]()


def _tie_to_run(loggers: Sequence[BaseDashboardLogger], folder: storage.Location) -> None:
    """Give each built-in logger the id that it had in this folder, and have it write down a new one."""
    path = storage.join(folder, RUN_IDS)
    known = _read_ids(path)
    vendors = [logger for logger in loggers if isinstance(logger, VendorLogger)]
    for index, logger in enumerate(vendors):
        twins = sum(other.package == logger.package for other in vendors[:index])
        key = f"{logger.package}-{twins + 1}" if twins else logger.package
        # An object that an earlier trainer used must not bring that trainer's run along.
        if key in known or logger.on_run_id is not None:
            logger.run_id = known.get(key)
        logger.on_run_id = functools.partial(_write_id, path, key)
        if logger.is_open and logger.run_id and key not in known:
            logger.on_run_id(logger.run_id)


def _read_ids(path: str) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a damaged file costs only a new dashboard run
        return {key: value for key, value in json.loads(storage.read_bytes(path)).items() if isinstance(value, str)}
    return {}


def _write_id(path: str, key: str, run_id: str) -> None:
    with _writing_ids:
        if (known := _read_ids(path)).get(key) != run_id:
            storage.write_bytes(path, json.dumps({**known, key: run_id}, indent=2).encode())
