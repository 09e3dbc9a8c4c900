"""Following `train_for`, and the intervals at which the run prints, records, evaluates and saves."""

import logging
import time
from fractions import Fraction

from trainer.context import RunContext
from trainer.core.activity import Activity
from trainer.core.duration import Amount, Duration, Unit, parse_duration
from trainer.core.state import Phase
from trainer.core.table import Stateful
from trainer.data.window import Window
from trainer.engine.update import UpdateResult
from trainer.errors import SettingError
from trainer.hooks.loop import LoopHook

log = logging.getLogger("trainer")

_SETTINGS = ("train_for", "evaluate_every", "checkpoint_every")
_STEP_INTERVALS = ("print_step", "plot_step", "save_step", "run_eval_steps")


class Durations(LoopHook, Stateful):
    """Measures the run in any unit, with the same result on every process. Its state is the training time.

    That is the main process's time over all launches, without evaluations and saves.
    """

    def __init__(self, run: RunContext) -> None:
        self._config = run.config
        self._state = run.state
        self._processes = run.processes
        self._clock = run.clock
        self._seconds = 0.0
        self._mark = self._now()
        self._before: dict[str, Amount] = {}  # by setting: where the run stood before the current update
        self.crossed: set[str] = set()  # the intervals of which the current update reaches or passes a multiple
        self.steps_per_epoch: int | None = None

    def of(self, setting: str) -> Duration | None:
        text = getattr(self._config, setting)
        return None if text is None else parse_duration(text)

    def done(self, unit: Unit) -> Amount:
        state = self._state
        if unit is Unit.EPOCHS:
            length = self.steps_per_epoch
            if not length or state.phase == Phase.NEW:
                return state.epoch
            return state.epoch + Fraction(min(state.steps_done - state.steps_before_epoch, length), length)
        counts = {Unit.TOKENS: state.tokens_seen, Unit.SAMPLES: state.samples_seen, Unit.UPDATES: state.updates_done}
        return counts.get(unit, self._seconds)

    @property
    def has_trained_enough(self) -> bool:
        """Whole epochs are not judged here: such a run ends as one that has done its `epochs`."""
        if self._config.train_for is None:
            return False
        limit = parse_duration(self._config.train_for)
        return not limit.is_whole_epochs and self.done(limit.unit) >= limit.amount

    def warn_of_idle_ones(self, has_evaluation: bool) -> None:
        config, every = self._config, self.of("evaluate_every")
        if every and not has_evaluation:
            log.warning("evaluate_every has no effect without evaluation data.")
        elif every and every.is_whole_epochs and every.amount > 1 and config.run_eval:
            log.warning("run_eval evaluates after each epoch, whatever evaluate_every says. Set run_eval=False.")
        if config.checkpoint_every and not config.save_checkpoints:
            log.warning("checkpoint_every has no effect with save_checkpoints=False.")

    def run_opened(self) -> None:
        self._mark = self._now()

    def epoch_opened(self) -> None:
        self._mark = self._now()

    def _now(self) -> float:
        spent = self._clock.seconds
        return time.perf_counter() - spent[Activity.EVALUATING] - spent[Activity.SAVING]

    def window_taken(self, window: Window) -> None:
        config, first = self._config, self._state.steps_done
        self.crossed = set()
        for setting in _STEP_INTERVALS:
            if (interval := getattr(config, setting)) and (first + window.steps) // interval > first // interval:
                self.crossed.add(setting)
        if config.train_for or config.evaluate_every or config.checkpoint_every:
            for setting in _SETTINGS:
                if (duration := self.of(setting)) and not duration.is_whole_epochs:
                    self._check_unit(setting, duration.unit, window)
                    self._before[setting] = self.done(duration.unit)

    def _check_unit(self, setting: str, unit: Unit, window: Window) -> None:
        if unit is Unit.TOKENS and not (window.total_tokens or self._state.tokens_seen):
            raise SettingError(
                f"{setting} is in tokens, but the first batch has none. A token is an item of 'input_ids'. Define "
                "count_tokens(batch) on the task, the model or the trainer, or choose another unit."
            )
        if unit is Unit.EPOCHS and self.steps_per_epoch is None:
            raise SettingError(f"{setting} is part of an epoch, but the data has no length. Choose another unit.")

    def may_be_crossed_by(self, window: Window) -> bool:
        """Within its update: whether any interval or limit ends with it, unless by the clock."""
        gains: dict[Unit, Amount] = {Unit.TOKENS: window.total_tokens, Unit.SAMPLES: window.samples, Unit.UPDATES: 1}
        gains[Unit.EPOCHS] = Fraction(window.steps, self.steps_per_epoch or 1)
        stretches = ((each, before) for setting, before in self._before.items() if (each := self.of(setting)))
        return bool(self.crossed) or any(x.crossed(before, before + gains.get(x.unit, 0)) for x, before in stretches)

    def window_done(self, window: Window, result: UpdateResult) -> None:
        now = self._now()
        self._seconds += now - self._mark
        self._mark = now
        if self._before:
            before, self._before = self._before, {}
            durations = {setting: each for setting in before if (each := self.of(setting))}
            if any(each.unit is Unit.SECONDS for each in durations.values()):
                (self._seconds,) = self._processes.sum([self._seconds * self._processes.is_main])
            self.crossed |= {
                setting for setting, each in durations.items() if each.crossed(before[setting], self.done(each.unit))
            }

    def is_due_after(self, setting: str, epochs: int) -> bool:
        duration = self.of(setting)
        return duration is not None and duration.is_whole_epochs and epochs % duration.amount == 0

    def state_dict(self) -> float:
        return self._seconds

    def load_state_dict(self, state: float) -> None:
        self._seconds = state
