"""The `on_*` and `train_log` methods of a model, its criteria and its optimizers, as listeners."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from trainer.coqui.adapters import Coqui04Adapter
from trainer.core import rng
from trainer.core.methods import own_method
from trainer.core.modes import modes_kept
from trainer.core.state import crossed
from trainer.export.checkpoint import shareable_checkpoint
from trainer.hooks.base import CALLBACKS
from trainer.hooks.dispatcher import Dispatcher, Listener
from trainer.logging.async_dashboards import AsyncDashboards


def listen_to_methods(hooks: Dispatcher, owners: Iterable[object]) -> None:
    for owner in {id(each): each for each in owners}.values():
        for name in CALLBACKS:
            if method := own_method(owner, name):
                hooks.listen(name, Listener(method, f"{type(owner).__name__}.{name}"))


def listen_to_saves(hooks: Dispatcher, dashboards: Callable[[], AsyncDashboards]) -> None:
    """With `log_model_step` set, the first checkpoint at or past each multiple goes to the dashboards."""
    last_step = 0

    def send(trainer: Any) -> None:
        nonlocal last_step
        step = int(trainer.last_checkpoint.removesuffix(".pth").rpartition("_")[2])
        if crossed(trainer.config.log_model_step, last_step, step):
            prepare = functools.partial(shareable_checkpoint, config=trainer.config, model=trainer.model)
            dashboards().add_checkpoint(trainer.last_checkpoint, step, prepare)
        last_step = step

    hooks.listen("after_save", Listener(send, "checkpoints to dashboards", main_only=True))


def listen_to_train_log(hooks: Dispatcher, adapter: Coqui04Adapter) -> None:
    def train_log(trainer: Any) -> None:
        step, outputs = trainer.total_steps_done - 1, trainer.result.get("outputs")
        if step % (trainer.config.log_model_step or trainer.config.save_step) == 0 and outputs is not None:
            with rng.isolated(device=trainer.device), modes_kept(adapter.model):
                adapter.log("train_log", trainer.batch, outputs, logger=trainer.model_logger, step=step)

    if own_method(adapter.model, "train_log"):
        hooks.listen(
            "after_step", Listener(train_log, f"{type(adapter.model).__name__}.train_log", 0, False, main_only=True)
        )
