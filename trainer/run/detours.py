"""The pieces of the loop's work that a script may wrap, replace or switch off."""

from collections.abc import Callable


class Detours:
    """Each method is handed the loop's own work. These just do it. An adapter's may run other code around it."""

    @property
    def has_evaluation(self) -> bool:
        """Whether `evaluate` can do without the trainer's data."""
        return False

    @property
    def has_test(self) -> bool:
        return False

    def save(self, write: Callable[[], None], path_when_written: Callable[[], str | None]) -> None:
        """On the main process. With sharding, on all."""
        write()

    @property
    def may_revise_best(self) -> bool:
        return False

    def save_best(self, write_if_better: Callable[[dict[str, float]], None], wait: Callable[[], None]) -> None:
        """Likewise, after each scored evaluation. `write_if_better` takes the means that the script has revised."""
        write_if_better({})

    def evaluate(self, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """The means, which are empty if there was no evaluation."""
        return measure()

    def test(self, run_test: Callable[[], None]) -> None:
        run_test()
