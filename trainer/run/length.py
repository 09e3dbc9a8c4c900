"""How long a run is, for the loop, the progress bar and the schedules that are to end with it."""

import math
from fractions import Fraction
from typing import NamedTuple

from trainer.config import TrainerArgs, TrainerConfig, quick_view
from trainer.core.duration import Duration, Unit
from trainer.core.notices import Notices
from trainer.core.state import RunState
from trainer.data.loaders import LoaderSlot
from trainer.data.window import Window
from trainer.optim.schedules import NOT_YET_KNOWN, Schedule, warn_of_misfit
from trainer.run.durations import Durations


class Limit(NamedTuple):
    """What will end the run, and how far that is."""

    done: float
    total: float
    unit: str


class RunLength:
    """Counts in "epoch" or "update", from the settings and the data as they are now. None means unknown.

    Where only the batches tell how many updates `train_for` takes, the length is estimated anew before each update.
    """

    def __init__(
        self, args: TrainerArgs, config: TrainerConfig, state: RunState, data: LoaderSlot, durations: Durations
    ) -> None:
        self._args = args
        self._config = quick_view(config)
        self._state = state
        self._data = data
        self._durations = durations
        self._notices = Notices()
        self._estimated: list[Schedule] = []
        self.cut_off_at = math.inf  # the update at which a dry run ends. Schedules keep the real run's length.

    @property
    def steps_per_epoch(self) -> int | None:
        return self._durations.steps_per_epoch

    @property
    def epochs(self) -> int:
        limit = self._durations.of("train_for")
        return min(self._config.epochs, int(limit.amount)) if limit and limit.is_whole_epochs else self._config.epochs

    @property
    def is_reached_by_updates(self) -> bool:
        most = min(self._config.max_updates or math.inf, self.cut_off_at)
        return self._state.updates_done >= most or self._durations.has_trained_enough

    @property
    def is_ended_by_another_limit(self) -> bool:
        """So that the default number of epochs means nothing."""
        return self.epochs == TrainerConfig.epochs and bool(self._config.max_updates or self._config.train_for)

    def reached_setting(self) -> str | None:
        """The setting that has ended the run."""
        if self._state.epoch >= self._config.epochs:
            return "epochs"
        if self._state.epoch >= self.epochs or self._durations.has_trained_enough:
            return "train_for"
        return "max_updates" if self.is_reached_by_updates else None

    def warn_if_cut_short(self) -> None:
        limit, epochs = self._durations.of("train_for"), self._config.epochs
        is_default = self._state.epoch >= epochs == TrainerConfig.epochs
        if limit and is_default and self._durations.done(limit.unit) < limit.amount:
            self._notices.warn("The default of %d epochs has ended the run before train_for. Raise epochs.", epochs)

    def limit(self) -> Limit | None:
        """None if the epochs will end the run."""
        config, state, duration = self._config, self._state, self._durations.of("train_for")
        steps = self._durations.steps_per_epoch
        by_epochs = math.inf if steps is None else self.epochs * -(-steps // self._args.grad_accum_steps)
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

    def stretch(self, schedules: list[Schedule]) -> None:
        """Make each schedule whose length the run filled in end with the run."""
        timed = [each for each in schedules if each.unit != "evaluation"]
        self._estimated = timed if timed and self._is_estimated() else []
        for schedule in [] if self._estimated else timed:
            if (length := self.total(schedule.unit)) is not None:
                if not self._state.has_begun:
                    warn_of_misfit(schedule, length)
                    self._warn_of_time(schedule)
                schedule.stretch(length, self._from(self._state, schedule.unit) or 0)

    def _warn_of_time(self, schedule: Schedule) -> None:
        config, limit = self._config, self._durations.of("train_for")
        is_open = config.epochs == TrainerConfig.epochs and not config.max_updates
        if limit and limit.unit is Unit.SECONDS and is_open and schedule.length_argument:
            self._notices.warn(
                "A schedule cannot take its length from a time, so it spans the default of %d epochs. Set epochs or "
                "max_updates too.",
                config.epochs,
            )

    def estimate(self, window: Window) -> None:
        """Before an update, from the mean size of all updates so far and this one."""
        if not self._estimated or (limit := self._durations.of("train_for")) is None:
            return
        state, done = self._state, self._durations.done(limit.unit)
        size = window.total_tokens if limit.unit is Unit.TOKENS else window.samples
        left = math.ceil((limit.amount - done) * (state.updates_done + 1) / max(done + size, 1))
        for schedule in self._estimated:
            remaining = self._from(state, schedule.unit, left) or 0
            schedule.resize(remaining)
            if not state.steps_done:
                warn_of_misfit(schedule, remaining)

    def _is_estimated(self) -> bool:
        limit = self._durations.of("train_for")
        if limit is None or limit.unit not in (Unit.TOKENS, Unit.SAMPLES) or not self._data.exists:
            return False
        return limit.unit is Unit.TOKENS or self._data.source.sizes() is None

    def _from(self, state: RunState, unit: str, allowed: int | None = None) -> int | None:
        config, accumulation = self._config, self._args.grad_accum_steps
        steps = self._durations.steps_per_epoch if allowed is not None else self._steps_per_epoch()
        if allowed is None and (limit := self._durations.of("train_for")):
            allowed = self._updates_left(limit, state, steps)
        if config.max_updates:
            left = config.max_updates - state.updates_done
            allowed = left if allowed is None else min(allowed, left)
        if steps is None:
            return self.epochs - state.epoch if unit == "epoch" else allowed
        per_epoch = max(1, -(-steps // accumulation))
        done = state.epoch * per_epoch + min(per_epoch, state.batch_idx // accumulation)
        updates = self.epochs * per_epoch - done
        if allowed is not None:
            updates = min(updates, allowed)
        return updates if unit == "update" else -(-(updates + done % per_epoch) // per_epoch)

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
