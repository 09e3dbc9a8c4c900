"""How long a run is, for the schedules that are to end with it."""

from trainer.config import TrainerArgs, TrainerConfig
from trainer.core.state import RunState
from trainer.data.loaders import LoaderSlot
from trainer.optim.schedules import Schedule, warn_of_misfit


class RunLength:
    """Counts in "epoch" or "update", from the settings and the data as they are now. None means unknown."""

    def __init__(self, args: TrainerArgs, config: TrainerConfig, state: RunState, data: LoaderSlot) -> None:
        self._args = args
        self._config = config
        self._state = state
        self._data = data

    def total(self, unit: str) -> int | None:
        return self._from(RunState(), unit)

    def stretch(self, schedules: list[Schedule]) -> None:
        """Make each schedule whose length the run filled in end with the run."""
        for schedule in schedules:
            if schedule.unit != "evaluation" and (length := self.total(schedule.unit)) is not None:
                if not self._state.has_begun:
                    warn_of_misfit(schedule, length)
                schedule.stretch(length, self._from(self._state, schedule.unit) or 0)

    def _from(self, state: RunState, unit: str) -> int | None:
        config, accumulation = self._config, self._args.grad_accum_steps
        allowed = config.max_updates and config.max_updates - state.updates_done
        steps = self._data.source.length() if self._data.exists else 0
        if steps is None:
            return config.epochs - state.epoch if unit == "epoch" else allowed
        per_epoch = max(1, -(-steps // accumulation))
        done = state.epoch * per_epoch + min(per_epoch, state.batch_idx // accumulation)
        updates = config.epochs * per_epoch - done
        if allowed is not None:
            updates = min(updates, allowed)
        return updates if unit == "update" else -(-(updates + done % per_epoch) // per_epoch)
