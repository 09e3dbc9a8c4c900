"""Finding a batch size or a learning rate, and profiling."""

from collections.abc import Callable
from typing import Any

from trainer.core.state import RunState
from trainer.hooks.dispatcher import Dispatcher, Listener
from trainer.logging.messages import log
from trainer.optim.optimizer_state import OptimizerState
from trainer.run.datasets import Datasets
from trainer.run.launch import Launch
from trainer.tuning.batch_size import OpenTrial, largest_batch_size
from trainer.tuning.learning_rate import RangeTest, range_test


class Tuner:
    """Behind the trainer's tuning methods. Only a found batch size, and profiled epochs, stay with the run."""

    def __init__(
        self, launch: Launch, state: RunState, datasets: Datasets, optimizer_state: OptimizerState, hooks: Dispatcher
    ) -> None:
        self._launch = launch
        self._state = state
        self._datasets = datasets
        self._optimizer_state = optimizer_state
        self._hooks = hooks

    def find_batch_size(self, open_trial: OpenTrial, start: int) -> None:
        """A run that has begun keeps its size."""
        if self._state.has_begun:
            return
        launch = self._launch
        with launch.messages.attached():
            largest_batch_size(open_trial, self._datasets.train, launch.config, launch.processes, start)
        self._optimizer_state.remake_schedules()
        launch.write_settings()

    def find_lr(self, open_trial: OpenTrial, start_lr: float, end_lr: float, num_updates: int) -> RangeTest:
        with self._launch.messages.attached(), open_trial() as trial:
            result = range_test(trial, start_lr, end_lr, num_updates)
        return self._launch.processes.broadcast(result)

    def profile(self, fit: Callable[[], None], profiler: Any, epochs: int | None, small_run: int | None) -> None:
        args, config, state = self._launch.args, self._launch.config, self._state
        planned, size = config.epochs, args.small_run
        last = state.epoch + epochs if epochs else planned
        if small_run not in (None, size) and (state.has_begun or args.auto_resume):
            with self._launch.messages.attached():
                log.warning("These epochs of %d samples become part of the run, for good.", small_run)
        listeners = {
            "on_train_step_end": Listener(lambda trainer: profiler.step(), "profiler"),
            "after_epoch": Listener(lambda trainer: state.epoch + 1 >= last and trainer.request_stop(), "profiler"),
        }
        config.epochs = max(planned, last)
        self._datasets.limit_samples(size if small_run is None else small_run)
        try:
            with self._hooks.listening(listeners), profiler:
                fit()
        finally:
            config.epochs = planned
            self._datasets.limit_samples(size)
            self._launch.write_settings()
