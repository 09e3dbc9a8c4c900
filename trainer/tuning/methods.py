"""The trainer's methods for tuning and profiling."""

import abc
import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from torch import nn

from trainer.assembly import Assembly
from trainer.coqui.callbacks import listen_to_methods
from trainer.hooks import LambdaHook
from trainer.hooks.dispatcher import Dispatcher
from trainer.parallel.processes import Processes
from trainer.tuning.batch_size import largest_batch_size
from trainer.tuning.learning_rate import RangeTest, range_test
from trainer.tuning.trial import Trial, attributes_kept

log = logging.getLogger("trainer")


class Tuning(Assembly):
    @abc.abstractmethod
    def fit(self) -> None: ...

    def fit_with_largest_batch_size(self, starting_batch_size: int = 2048) -> None:
        """Halve the batch size until real updates fit in memory, then train as a fresh run at that size would."""
        if not self.state.has_begun:
            with self._messages.attached():
                largest_batch_size(self._trial, self._train_data, self.config, self._processes, starting_batch_size)
            made = self._optimization.schedules
            made[:] = [each.remake() if each.remake else each for each in made]
            self._saver.optimizer_state.note_as_built()
            self._launch.write_config()
        self.fit()

    def find_lr(self, start_lr: float = 1e-7, end_lr: float = 10.0, num_updates: int = 100) -> RangeTest:
        """Raise the rate from update to update, and suggest one from the loss. The run is left untouched."""
        with self._messages.attached(), self._trial() as trial:
            result = range_test(trial, start_lr, end_lr, num_updates)
        return self._processes.broadcast(result)

    @contextlib.contextmanager
    def _trial(self) -> Iterator[Trial]:
        """Real updates, on this process alone and unseen by hooks, that are undone afterwards."""
        if self._mesh is not None:
            raise ValueError('sharding="fsdp" cannot be combined with the batch-size finder or find_lr.')
        if any(map(nn.parameter.is_lazy, self.model.state_dict().values())):
            raise ValueError("The model has lazy layers, which a trial cannot put back. Run it on one batch first.")
        hooks = Dispatcher(self)
        listen_to_methods(hooks, [self.model])
        config = copy.copy(self.config)
        config.on_oom, config.on_nonfinite = "raise", "off"
        bench = dataclasses.replace(self._bench, config=config, hooks=hooks, processes=Processes())
        updater, state = self._updater, self.state.state_dict()
        self._updater = self._make_updater(bench)
        try:
            with self._supervisor.requests_dropped(), self._saver.undone(), attributes_kept(self._modules):
                yield Trial(bench, self._updater, self._train_data, self._steps_per_update)
        finally:
            self._updater, self._current.batch, self._current.result = updater, None, {}
            self.state.load_state_dict(state)

    def profile_fit(self, torch_profiler: Any, epochs: int | None = None, small_run: int | None = None) -> Any:
        """Train under a `torch.profiler.profile`, stepping it after each batch, and return the profiler.

        `epochs` counts from where the run stands. It and `small_run` hold for this call only.
        """
        config, state, active = self.config, self.state, True
        planned, size = config.epochs, self.args.small_run
        last = state.epoch + epochs if epochs else planned
        if small_run not in (None, size) and (state.has_begun or self.args.auto_resume):
            with self._messages.attached():
                log.warning("These epochs of %d samples become part of the run, for good.", small_run)
        self._hooks.add_hook(
            LambdaHook(
                on_train_step_end=lambda trainer: active and torch_profiler.step(),
                after_epoch=lambda trainer: active and state.epoch + 1 >= last and trainer.request_stop(),
            )
        )
        config.epochs = max(planned, last)
        self._limit_samples(size if small_run is None else small_run)
        try:
            with torch_profiler:
                self.fit()
        finally:
            config.epochs, active = planned, False
            self._limit_samples(size)
            self._launch.write_config()
        return torch_profiler

    def _limit_samples(self, size: int | None) -> None:
        if size != self.args.small_run:
            self.args.small_run = size
            for slot in (self._train_data, self._eval_data):
                slot.loader = None if slot.build else slot.loader
