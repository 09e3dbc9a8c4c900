"""Stopping a run whose processes keep drifting apart."""

from trainer.parallel.strategy import Strategy
from trainer.run.checkpointer import Checkpointer
from trainer.run.observer import Observer


class DriftStop(Observer):
    """A save finds the drift, and must still be written. So the run stops at the safe point that follows it."""

    def __init__(self, strategy: Strategy, checkpointer: Checkpointer) -> None:
        self._strategy = strategy
        self._checkpointer = checkpointer

    def at_safe_point(self) -> bool:
        self._stop_if_drifting()
        return False

    def run_ended(self) -> None:
        self._stop_if_drifting()

    def _stop_if_drifting(self) -> None:
        if (reason := self._strategy.lasting_drift) is not None:
            self._checkpointer.finish(save=self._checkpointer.saves_at_the_end)
            self._strategy.lasting_drift = None
            raise RuntimeError(reason)
