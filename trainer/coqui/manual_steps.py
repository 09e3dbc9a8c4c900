"""Scripts that drive the loop by hand: one batch at a time through `train_step`, or epochs without `end_epoch`."""

import numbers
from typing import Any

import torch

from trainer.coqui.means import Means
from trainer.core import samples
from trainer.core.state import Phase, Progress
from trainer.data.batch import Batch
from trainer.data.source import Feed
from trainer.engine.update import Update
from trainer.hooks.loop import LoopHook
from trainer.parts import Parts

StepResult = tuple[Any, dict[str, float] | None]


class _OneBatch(Feed):
    """What the script has passed. It keeps the position itself."""

    def __init__(self, batch: Any, is_last: bool) -> None:
        self._batch = batch
        self._is_last = is_last

    def take(self, count: int) -> list[Batch]:
        return [Batch(self._batch, samples.count(self._batch).samples)]

    def exhausted(self) -> bool:
        return self._is_last


class ManualSteps(LoopHook):
    """Keeps an update open from one `train_step` to the next. Each batch runs at once, and the last one applies it."""

    def __init__(self, parts: Parts, means: Means) -> None:
        self._parts = parts
        self._state = parts.run.state
        self._notices = parts.run.notices
        self._means = means
        self.awaits_end = False  # `train_epoch` has returned, and `end_epoch` has not been called
        self._is_in_epoch = False  # `fit` has called an override of `train_epoch`, which calls `train_step`
        self._idle_at: object = None  # where `fit` last found that such an override had trained nothing

    def step(self, batch: Any, steps_in_epoch: int, step: int) -> StepResult:
        parts, control = self._parts, self._parts.control
        is_in_fit = control.is_running
        parts.readers.has_user_code = True  # the script gets the outputs
        with parts.session.call(None):
            if control.was_cut_short or (self._means.open_update is None and self._is_at_limit()):
                control.was_cut_short = is_in_fit
                if not is_in_fit:
                    self._notices.warn("The run has ended, so train_step trains no more. Raise max_updates to go on.")
                return None, None
            if is_in_fit and not self._is_in_epoch:
                self._open_epoch()
            if step == 0:
                parts.reporter.averages.start_over("whole")
                self._means.count_whole_epoch()
            parts.durations.steps_per_epoch = steps_in_epoch
            rates, feed = parts.optimization.rates(), _OneBatch(batch, is_last=step + 1 == steps_in_epoch)
            if not self._train(feed, step):
                return None, None
            result = _as_coquis(parts.run.step.result, rates)
            if self._means.open_update is None and parts.run.trainer()._at_safe_point(feed).leave:
                control.was_cut_short = is_in_fit and not feed.exhausted()
            return result

    def _is_at_limit(self) -> bool:
        """It opens the run, unless that is known to have ended."""
        parts = self._parts
        if not (parts.start_events.is_run_open or parts.control.has_reached_limit()):
            parts.session.open_run()
            parts.optimizer_modes.train()
        if parts.control.has_reached_limit():
            return True
        parts.reporter.open_logs(parts.checkpointer.store)
        return False

    def _open_epoch(self) -> None:
        self._is_in_epoch = True
        if self._state.phase == Phase.TRAINING and self._state.batch_idx:
            self._notices.warn(
                "The run was saved within an epoch, and a train_epoch that reads the loader itself starts that epoch "
                "over. To continue exactly, override training_step or use hooks."
            )
        self._parts.epochs.open()

    def _train(self, feed: _OneBatch, step: int) -> bool:
        """Returns whether there was anything to train on."""
        parts, control = self._parts, self._parts.control
        window = parts.engine.windows.next_window(feed, 1, parts.hooks.may_edit_batches)
        if window is None or not window.steps:
            return False
        (batch,) = window
        if (update := self._take_open_update()) is None:
            self._state.enter_step(Progress(self._state.steps_done, step), 0)
            update = parts.engine.update(window)
        else:
            update.extend(window)
            self._state.enter_step(update.start, 0)
        update.awaits_batches = update.window.steps < parts.engine.steps_per_update and not feed.exhausted()
        if not update.awaits_batches:
            parts.run.trainer()._run_update(update, [batch])
            return True
        control.is_whole = False
        with update:
            update.add(batch)
        control.is_whole = control.has_open_update = True
        self._means.open_update = update
        return True

    def _take_open_update(self) -> Update | None:
        update, self._means.open_update = self._means.open_update, None
        self._parts.control.has_open_update = False
        return update

    def drop_open_update(self) -> None:
        """Before the loop's own updates, or an epoch's end."""
        if (update := self._take_open_update()) is not None:
            update.abandon()
            self._notices.warn(
                "The last %d batch(es) given to train_step completed no update, and are dropped. Pass the number of "
                "batches as batch_n_steps, and count step from 0.",
                update.window.steps,
            )

    def start_over(self) -> None:
        """`fit` goes on from wherever the run stands."""
        self.drop_open_update()
        self.awaits_end = self._is_in_epoch = False
        self._idle_at = None

    def checkpoint_loaded(self) -> None:
        self.awaits_end = False

    def close_epoch(self) -> None:
        """Before `end_epoch`. An override of `train_epoch` may have done the epoch's training through `train_step`."""
        parts, state = self._parts, self._state
        was_in_epoch = self._is_in_epoch
        self.awaits_end = self._is_in_epoch = False
        self.drop_open_update()
        if was_in_epoch and not parts.control.was_cut_short and state.phase == Phase.TRAINING:
            parts.epochs.close_training(parts.reporter.epoch_means())
        if parts.control.is_running and state.has_training_left:
            if self._idle_at == (place := (state.epoch, state.steps_done)):
                raise RuntimeError(
                    "An override of train_epoch must call super().train_epoch(), or train_step for each batch."
                )
            self._idle_at = place


def _as_coquis(result: dict[str, Any], rates: list[float]) -> StepResult:
    names = ["current_lr"] if len(rates) == 1 else [f"current_lr_{index}" for index in range(len(rates))]
    losses = dict(zip(names, rates, strict=True))
    for name, value in result.items():
        if isinstance(value, torch.Tensor) and value.ndim == 0 and name not in ("outputs", "logits", "labels"):
            losses[name] = value.detach().item()
        elif isinstance(value, numbers.Real):
            losses[name] = float(value)
    return result.get("outputs"), losses
