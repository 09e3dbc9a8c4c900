"""Training under a profiler."""

from collections.abc import Callable
from typing import Any

from trainer.hooks.dispatcher import Listener
from trainer.logging.messages import log
from trainer.parts import Parts


def profile(parts: Parts, fit: Callable[[], None], profiler: Any, epochs: int | None, small_run: int | None) -> None:
    """The epochs stay with the run. The two limits hold for this call only."""
    args, config, state = parts.launch.args, parts.launch.config, parts.run.state
    planned, size = config.epochs, args.small_run
    last = state.epoch + epochs if epochs else planned
    if small_run not in (None, size) and (state.has_begun or args.auto_resume):
        with parts.launch.messages.attached():
            log.warning("These epochs of %d samples become part of the run, for good.", small_run)
    listeners = {
        "on_train_step_end": Listener(lambda trainer: profiler.step(), "profiler", is_ours=True),
        "after_epoch": Listener(lambda trainer: state.epoch + 1 >= last and trainer.request_stop(), "profiler"),
    }
    config.epochs = max(planned, last)
    parts.datasets.limit_samples(size if small_run is None else small_run)
    try:
        with parts.hooks.listening(listeners), profiler:
            fit()
    finally:
        config.epochs = planned
        parts.datasets.limit_samples(size)
        parts.launch.write_settings()
