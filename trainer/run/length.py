"""How long a run is, for the loop, the progress bar and the schedules that are to end with it."""

import math
import sys
from fractions import Fraction
from typing import NamedTuple

from trainer.core.duration import Duration, Unit
from trainer.core.state import RunState
from trainer.data.loaders import LazyLoader
from trainer.data.rollouts import Rollouts
from trainer.data.window import Window
from trainer.hooks.loop import LoopHook
from trainer.optim.schedules import NOT_YET_KNOWN, Schedule
from trainer.optim.units import check_fit, nearer_unit
from trainer.run.durations import Durations
from trainer.run.launch import Launch

_ENDLESS = sys.maxsize


class Limit(NamedTuple):
    """What will end the run, and how far that is."""

    done: float
    total: float
    unit: str


class RunLength(LoopHook):
    """Counts in "epoch" or "update", from the settings and the data as they are now. None means unknown.

    Where only the batches tell how many updates `train_for` takes, the length is estimated anew before each update.
    """

    def __init__(self, launch: Launch, state: RunState, data: LazyLoader, durations: Durations) -> None:
        self._launch = launch
        self._args = launch.args
        self._config = launch.config
        self._state = state
        self._data = data
        self._durations = durations
        self.schedules: list[Schedule] = []  # once they are made
        self._estimated: list[Schedule] = []
        self.cut_off_at = math.inf  # the update at which a dry run ends. Schedules keep the real run's length.

    @property
    def steps_per_epoch(self) -> int | None:
        return self._durations.steps_per_epoch

    @property
    def epochs(self) -> int:
        limit = self._durations.of("train_for")
        return min(self._epochs_allowed, int(limit.amount)) if limit and limit.is_whole_epochs else self._epochs_allowed

    @property
    def _epochs_allowed(self) -> int:
        """By the setting `epochs`, whose default ends no run that has another limit."""
        config = self._config
        gives_way = (config.max_updates or config.train_for) and not self._launch.has_epochs
        return _ENDLESS if gives_way else config.epochs

    @property
    def planned_epochs(self) -> int:
        """A number to show, or to loop to, also where the epochs are not what ends the run."""
        return max(self._config.epochs, self._state.epoch + 1) if self.is_ended_by_another_limit else self.epochs

    @property
    def most_updates(self) -> float:
        return min(self._config.max_updates or math.inf, self.cut_off_at)

    @property
    def is_reached_by_updates(self) -> bool:
        return self._state.updates_done >= self.most_updates or self._durations.has_trained_enough

    @property
    def is_ended_by_another_limit(self) -> bool:
        return self.epochs == _ENDLESS

    def reached_setting(self) -> str | None:
        """The setting that has ended the run."""
        if self._state.epoch >= self._epochs_allowed:
            return "epochs"
        if self._state.epoch >= self.epochs or self._durations.has_trained_enough:
            return "train_for"
        return "max_updates" if self.is_reached_by_updates else None

    def limit(self) -> Limit | None:
        """None if the epochs will end the run."""
        config, state, duration = self._config, self._state, self._durations.of("train_for")
        steps = self._durations.steps_per_epoch
        by_epochs = math.inf if steps is None else self.epochs * self._updates_in(steps)
        updates = config.max_updates or math.inf
        if duration and duration.unit is Unit.UPDATES:
            updates = min(updates, int(duration.amount))
        elif duration and not duration.is_whole_epochs:
            done = self._durations.done(duration.unit)
            if done / duration.amount >= state.updates_done / min(updates, by_epochs):
                return Limit(float(done), float(duration.amount), duration.unit)
        return Limit(state.updates_done, updates, Unit.UPDATES) if updates < by_epochs else None

    def share_done(self) -> float | None:
        if limit := self.limit():
            return limit.done / limit.total
        return float(self._durations.done(Unit.EPOCHS)) / self.epochs if self.epochs and self.steps_per_epoch else None

    # For schedules

    def total(self, unit: str) -> int | None:
        return NOT_YET_KNOWN if self._is_estimated() else self._from(RunState(), unit)

    def unit_to_fill_in(self) -> str:
        """For a schedule that is to span the run: epochs, if the run is known to have several."""
        epochs = self.total("epoch")
        may_end_within_one = self._steps_per_epoch() is None and self.total("update") is not None
        return "epoch" if epochs is not None and epochs > 1 and not may_end_within_one else "update"

    def choose_units(self, schedules: list[Schedule], updates: int | None = None) -> None:
        """Of those whose own length has to tell it. `updates` is the first estimate of the run's."""
        for each in schedules:
            if each.own_length and (updates is not None or not self._is_estimated()):
                run = [self._from(RunState(), unit, updates) for unit in ("epoch", "update")]
                if run[1] and (every := self._config.optimizer_every):
                    run[1] //= every[each.optimizer_idx]
                is_cut_short = each.own_length != run[1] and each.own_length in self._launch.stated_epochs
                each.unit = "epoch" if is_cut_short else nearer_unit(each.scheduler, each.own_length, *run)

    def epoch_opened(self) -> None:
        """Make each schedule whose length the run filled in end with the run."""
        timed = [each for each in self.schedules if each.unit != "evaluation"]
        self._estimated = timed if timed and self._is_estimated() else []
        self.is_idle = not self._estimated
        if self._estimated:
            return
        if not self._state.has_begun:
            self._settle(timed)
        for schedule in timed:
            if (length := self.total(schedule.unit)) is not None:
                schedule.stretch(length, self._from(self._state, schedule.unit) or 0)

    def _settle(self, schedules: list[Schedule], updates: int | None = None) -> None:
        """Before the run's first update."""
        self.choose_units(schedules, updates)
        for each in schedules:
            length, epochs = (self._from(RunState(), unit, updates) for unit in (each.unit, "epoch"))
            check_fit(each.scheduler, each.unit, each.is_unit_stated, length, epochs)

    def window_taken(self, window: Window) -> None:
        """Estimate the length, from the mean size of all updates so far and this one."""
        if not self._estimated or (limit := self._durations.of("train_for")) is None:
            return
        state, done = self._state, self._durations.done(limit.unit)
        size = window.total_tokens if limit.unit is Unit.TOKENS else window.samples
        left = math.ceil((limit.amount - done) * (state.updates_done + 1) / max(done + size, 1))
        for schedule in self._estimated:
            schedule.resize(self._from(state, schedule.unit, left) or 0)
        if not state.steps_done:
            self._settle(self._estimated, left)

    def _is_estimated(self) -> bool:
        limit = self._durations.of("train_for")
        if limit is None or limit.unit not in (Unit.TOKENS, Unit.SAMPLES) or not self._data.exists:
            return False
        return limit.unit is Unit.TOKENS or self._data.source.sizes() is None

    def _from(self, state: RunState, unit: str, allowed: int | None = None) -> int | None:
        config = self._config
        steps = self._durations.steps_per_epoch if allowed is not None else self._steps_per_epoch()
        if allowed is None and (limit := self._durations.of("train_for")):
            allowed = self._updates_left(limit, state, steps)
        if config.max_updates:
            left = config.max_updates - state.updates_done
            allowed = left if allowed is None else min(allowed, left)
        if self.is_ended_by_another_limit and (allowed is None or (steps is None and unit == "epoch")):
            return None
        if steps is None:
            return self.epochs - state.epoch if unit == "epoch" else allowed
        per_epoch = max(1, self._updates_in(steps))
        done = state.epoch * per_epoch + min(per_epoch, self._updates_before(state.batch_idx, steps))
        updates = self.epochs * per_epoch - done
        if allowed is not None:
            updates = min(updates, allowed)
        return updates if unit == "update" else -(-(updates + done % per_epoch) // per_epoch)

    @property
    def _reuse(self) -> int:
        """How often each window comes, the epoch's short last one too."""
        return self._data.given.reuse if isinstance(self._data.given, Rollouts) else 1

    def _updates_in(self, steps: int) -> int:
        return -(-steps // (self._reuse * self._args.grad_accum_steps)) * self._reuse

    def _updates_before(self, step: int, steps: int) -> int:
        """In an epoch of so many `steps`."""
        accumulation = self._args.grad_accum_steps
        short = steps // self._reuse % accumulation
        in_whole_windows = steps - short * self._reuse
        if self._reuse == 1 or not short or step <= in_whole_windows:
            return step // accumulation
        return in_whole_windows // accumulation + (step - in_whole_windows) // short

    def _steps_per_epoch(self) -> int | None:
        return self._data.source.length() if self._data.exists else 0

    def _updates_left(self, limit: Duration, state: RunState, steps: int | None) -> int | None:
        if limit.unit is Unit.UPDATES:
            return int(limit.amount) - state.updates_done
        if not steps or limit.unit is Unit.SECONDS or limit.is_whole_epochs:
            return None
        accumulation = self._args.grad_accum_steps
        per_epoch, per_step, end = steps, 1, (limit.amount - state.epoch) * steps  # from the start of this epoch
        if limit.unit is Unit.SAMPLES and (sizes := self._data.source.sizes()):
            per_epoch, per_step = sizes
            end = limit.amount - state.samples_seen + min(per_epoch, state.batch_idx * per_step)
        epochs, rest = divmod(end, per_epoch)
        updates = epochs * -(-steps // accumulation) + math.ceil(Fraction(rest, per_step * accumulation))
        return updates - -(-state.batch_idx // accumulation)
