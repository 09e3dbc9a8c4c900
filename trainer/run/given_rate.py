"""A learning rate from outside the script: from `--config.lr`, or sent to a live run."""

import logging
from collections.abc import Callable

from trainer.config import TrainerConfig
from trainer.core import rng
from trainer.core.one_or_many import OneOrMany
from trainer.data.window import Window
from trainer.engine.update import UpdateResult
from trainer.hooks.loop import LoopHook
from trainer.optim.optimization import Optimization
from trainer.optim.optimizer_state import OptimizerState
from trainer.optim.rates import base_rate, base_rates, change_rate
from trainer.run.launch import Launch

log = logging.getLogger("trainer")


class RateFlag:
    """Brings `--config.lr` to optimizers that were built without reading it.

    It also holds in later launches, until the script builds them with another rate.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._config = launch.config
        self._is_unread = False

    def build(self, make: Callable[[], OneOrMany], is_ready_made: bool) -> OneOrMany:
        """Whether `make` reads the rate shows in the optimizers that it gives, or in those for another rate."""
        launch, config, optimizers = self._launch, self._config, make()
        if not (launch.has_flag("lr") or launch.replaced_rate is not None):
            return optimizers
        rate, built = config.lr, base_rates(optimizers)
        has_it = all(each in built for each in (rate if isinstance(rate, list) else [rate]))
        if is_ready_made:  # a script that has read the flag itself has it in its config, and may have scaled it
            has_read_it = launch.scripts_config["lr"] == rate and (has_it or rate != TrainerConfig.lr)
            self._is_unread = not has_read_it
        if is_ready_made or has_it:
            return optimizers
        config.lr = [2 * each + 1 for each in rate] if isinstance(rate, list) else 2 * rate + 1
        try:
            with rng.isolated(device=launch.device):
                self._is_unread = base_rates(make()) == built
        finally:
            config.lr = rate
        return make()  # anew, since a model may keep the last that it made

    def apply(self, optimization: Optimization) -> None:
        """Once the schedules are made too."""
        launch, built = self._launch, base_rate(optimization)
        applies = self._is_unread and (launch.has_flag("lr") or launch.replaced_rate == built)
        launch.replaced_rate = built if applies else None
        if applies:
            change_rate(optimization, self._config.lr)


class SentRate(LoopHook):
    """Sets a rate in mid-run, and warns if the user's own code has set it back by the next update."""

    def __init__(self, optimization: Optimization, optimizer_state: OptimizerState) -> None:
        self._optimization = optimization
        self._optimizer_state = optimizer_state
        self._change: tuple[float, float] | None = None  # the rate before and after
        self.is_idle = True

    def set(self, rate: float) -> None:
        before = self._optimization.rates()[0]
        self._optimizer_state.set_rate(rate)
        if not self._optimization.schedules:  # which would move it on
            self._change = (before, self._optimization.rates()[0])
            self.is_idle = False

    def window_done(self, window: Window, result: UpdateResult) -> None:
        if self._change is None or not result.applied:
            return
        (before, wanted), now = self._change, self._optimization.rates()[0]
        self._change = None
        self.is_idle = True
        if abs(now - before) < abs(now - wanted):
            log.warning(
                "The learning rate was changed to %.3g, and your own code has set it back to %.3g. Let that code scale "
                "the optimizer's current rate, or use an lr_scheduler.",
                wanted,
                now,
            )
