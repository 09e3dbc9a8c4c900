"""`train_step`: a script feeds the loop one batch at a time."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from trainer.core import samples
from trainer.core.notices import Notices
from trainer.core.state import Phase, Progress, RunState, StepContext
from trainer.data.source import Feed, Item
from trainer.data.window import Weigher, Window
from trainer.engine.update import Updater
from trainer.optim.optimization import Optimization
from trainer.parallel.processes import Processes
from trainer.run.control import Control
from trainer.run.durations import Durations
from trainer.run.reporter import Reporter
from trainer.run.session import Session

StepResult = tuple[Any, dict[str, float] | None]


class Loop(NamedTuple):
    """The pieces of the trainer's loop."""

    begin: Callable[[], None]  # once, before any training
    start_epoch: Callable[[], None]
    train_update: Callable[[Feed, Window], None]
    between_updates: Callable[[Feed, int], bool]
    end_training: Callable[[dict[str, Any]], None]
    has_reached_limit: Callable[[], bool]
    announce_end: Callable[[], None]


class _OneBatch(Feed):
    """What the script has passed. It keeps the position itself."""

    def __init__(self, batch: Any, is_last: bool) -> None:
        self.loader = None
        self._batch = batch
        self._is_last = is_last

    def take(self, count: int) -> list[Item]:
        return [(self._batch, samples.count(self._batch).samples, None)]

    def commit(self) -> None:
        """There is nothing to move."""

    def exhausted(self) -> bool:
        return self._is_last


class HandFed:
    """Gathers the batches into the loop's own updates. Each runs at once, and the update is applied with its last."""

    def __init__(
        self,
        loop: Loop,
        session: Session,
        control: Control,
        updater: Updater,
        weigher: Weigher,
        optimization: Optimization,
        reporter: Reporter,
        processes: Processes,
        state: RunState,
        context: StepContext,
        durations: Durations,
    ) -> None:
        self._durations = durations
        self._loop = loop
        self._session = session
        self._control = control
        self._updater = updater
        self._weigher = weigher
        self._optimization = optimization
        self._reporter = reporter
        self._processes = processes
        self._state = state
        self._context = context
        self._notices = Notices()
        self._window: Window | None = None  # of an update that waits for more batches
        self._start = state.progress  # of that update
        self._is_in_epoch = False  # `fit` has called an override of `train_epoch`, which calls us
        self._has_stopped = False

    def step(self, batch: Any, steps_in_epoch: int, step: int, steps_per_update: int) -> StepResult:
        is_in_fit = self._control.is_running and self._session.is_whole_run
        with self._session.running():
            self._loop.begin()
            if self._has_stopped or (self._window is None and self._loop.has_reached_limit()):
                self._has_stopped = is_in_fit
                if not is_in_fit:
                    self._notices.warn("The run has ended, so train_step trains no more. Raise max_updates to go on.")
                return None, None
            if is_in_fit and not self._is_in_epoch:
                self._open_epoch()
            if step == 0:
                self._reporter.averages.start_over("whole")
            self._durations.steps_per_epoch = steps_in_epoch
            rates = self._optimization.rates()
            feed = _OneBatch(batch, is_last=step + 1 == steps_in_epoch)
            if not self._train(feed, step, steps_per_update):
                return None, None
            result = _as_coquis(self._context.result, rates)
            if self._window is None and self._loop.between_updates(feed, self._start.steps_done):
                self._has_stopped = is_in_fit and not feed.exhausted()
                if not is_in_fit:
                    self._session.stop_now()
                    self._loop.announce_end()
            return result

    def _open_epoch(self) -> None:
        self._is_in_epoch = True
        if self._state.phase == Phase.TRAINING and self._state.batch_idx:
            self._notices.warn(
                "The run was saved within an epoch, and a train_epoch that reads the loader itself starts that epoch "
                "over. To continue exactly, override training_step or use hooks."
            )
        self._loop.start_epoch()

    def _train(self, feed: _OneBatch, step: int, steps_per_update: int) -> bool:
        """Returns whether there was anything to train on."""
        window, self._window = self._window, None
        more = self._weigher.next_window(feed, 1, self._processes, self._updater.may_edit_batches)
        if more is None or not more.steps:
            self._window = window
            return False
        if window is None:
            window = more
            self._start = Progress(self._state.steps_done, step)
        else:
            self._updater.extend(window, more)
        window.is_open = window.steps < steps_per_update and not feed.exhausted()
        self._control.has_open_update = False
        self._state.enter_step(self._start, 0)
        if not window.is_open:
            self._loop.train_update(feed, window)
            return True
        self._control.mark(consistent=False)
        self._updater.run(window)
        self._control.mark(consistent=True)
        self._control.has_open_update = True
        self._window = window
        return True

    def drop_open_update(self) -> None:
        """Before the loop's own updates, or an epoch's end."""
        if (window := self._window) is not None:
            self._window = None
            self._control.has_open_update = False
            self._updater.abandon()
            self._notices.warn(
                "The last %d batch(es) given to train_step completed no update, and are dropped. Pass the number of "
                "batches as batch_n_steps, and count step from 0.",
                window.steps,
            )

    def close_epoch(self) -> None:
        """After `train_epoch`, if an override has done the epoch's training through us."""
        was_in_epoch, has_stopped = self._is_in_epoch, self._has_stopped
        self._is_in_epoch = self._has_stopped = False
        self.drop_open_update()
        if was_in_epoch and not has_stopped and self._state.phase == Phase.TRAINING:
            self._loop.end_training(self._reporter.epoch_means())


def _as_coquis(result: dict[str, Any], rates: list[float]) -> StepResult:
    names = ["current_lr"] if len(rates) == 1 else [f"current_lr_{index}" for index in range(len(rates))]
    losses = dict(zip(names, rates, strict=True))
    for name, value in result.items():
        if isinstance(value, torch.Tensor) and value.ndim == 0 and name not in ("outputs", "logits", "labels"):
            losses[name] = value.detach().item()
        elif isinstance(value, numbers.Real):
            losses[name] = float(value)
    return result.get("outputs"), losses
