"""A model's `train_log`, and the checkpoints that go to the dashboards, as listeners."""

import functools
from typing import Any

from trainer.context import RunContext
from trainer.coqui.adapters import Coqui04Adapter
from trainer.core.isolation import Undo, isolated
from trainer.core.state import crossed
from trainer.export.checkpoint import shareable_checkpoint
from trainer.hooks.dispatcher import Dispatcher, Listener


def listen_to_logs(hooks: Dispatcher, adapter: Coqui04Adapter, run: RunContext) -> None:
    if run.processes.is_main and adapter.has("train_log"):
        label = f"{type(adapter.model).__name__}.train_log"
        train_log = functools.partial(_train_log, adapter)
        hooks.listen("after_step", Listener(train_log, label, in_evaluation=False, main_only=True))
    if run.processes.is_main and run.config.log_model_step:
        hooks.listen("after_save", Listener(_CheckpointSender(), "checkpoints to dashboards", main_only=True))


def _train_log(adapter: Coqui04Adapter, trainer: Any) -> None:
    step, outputs = trainer.total_steps_done - 1, trainer.result.get("outputs")
    if step % (trainer.config.log_model_step or trainer.config.save_step) == 0 and outputs is not None:
        with isolated(Undo.RNG | Undo.MODES, [adapter.model], trainer.device):
            adapter.log("train_log", trainer.batch, outputs, logger=trainer.model_logger, step=step)


class _CheckpointSender:
    """Sends the first checkpoint at or past each multiple of `log_model_step`."""

    def __init__(self) -> None:
        self._last_step = 0

    def __call__(self, trainer: Any) -> None:
        step = int(trainer.last_checkpoint.removesuffix(".pth").rpartition("_")[2])
        if crossed(trainer.config.log_model_step, self._last_step, step):
            prepare = functools.partial(shareable_checkpoint, config=trainer.config, model=trainer.model)
            trainer._parts.reporter.dashboards.add_checkpoint(trainer.last_checkpoint, step, prepare)
        self._last_step = step
