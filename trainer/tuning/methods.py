"""The trainer's methods for tuning and profiling."""

import abc
import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from trainer.assembly import Assembly
from trainer.engine.processes import Processes
from trainer.hooks import LambdaHook
from trainer.hooks.callbacks import listen_to_methods
from trainer.hooks.dispatcher import Dispatcher
from trainer.tuning.batch_size import largest_batch_size
from trainer.tuning.learning_rate import RangeTest, range_test
from trainer.tuning.trial import Trial, attributes_kept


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
        return self._processes.share(result)

    @contextlib.contextmanager
    def _trial(self) -> Iterator[Trial]:
        """Real updates, on this process alone and unseen by hooks, that are undone afterwards."""
        if self._mesh is not None:
            raise ValueError('sharding="fsdp" cannot be combined with the batch-size finder or find_lr.')
        hooks = Dispatcher(self)
        listen_to_methods(hooks, [self.model])
        config = copy.copy(self.config)
        config.on_oom, config.on_nonfinite = "raise", "off"
        bench = dataclasses.replace(self._bench, config=config, hooks=hooks, processes=Processes())
        updater, state = self._updater, self.state.state_dict()
        self._updater = self._make_updater(bench)
        try:
            with attributes_kept(self._modules), self._saver.undone():
                yield Trial(bench, self._updater, self._train_data, self._steps_per_update)
        finally:
            self._updater, self._current.batch, self._current.result = updater, None, {}
            self.state.load_state_dict(state)

    def profile_fit(self, torch_profiler: Any, epochs: int | None = None, small_run: int | None = None) -> Any:
        """Run `fit` under a `torch.profiler.profile`, stepping it after each batch, and return the profiler."""
        self.config.epochs = self.config.epochs if epochs is None else epochs
        if small_run is not None:
            self.args.small_run = small_run
            for slot in (self._train_data, self._eval_data):
                slot.loader = None if slot.build else slot.loader
        stepping = [torch_profiler]
        self._hooks.add_hook(LambdaHook(on_train_step_end=lambda _: [each.step() for each in stepping]))
        try:
            with torch_profiler:
                self.fit()
        finally:
            stepping.clear()
        return torch_profiler
