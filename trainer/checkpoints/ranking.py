"""The record of the best models. It is the best one's entry, with any others under `runners_up`."""

from collections.abc import Callable
from typing import Any

from trainer.checkpoints.format import BEST_FILE

Entry = dict[str, Any]  # name, mode, value, step, epoch and file
Improves = Callable[[float | None, float | None], bool]


def entries(best: Entry | None) -> list[Entry]:
    """The best first."""
    if not best:
        return []
    return [{key: value for key, value in best.items() if key != "runners_up"}, *best.get("runners_up", ())]


def files(best: Entry | None) -> list[str]:
    return [each["file"] for each in entries(best) if each["file"]]


def admits(best: Entry | None, value: float | None, improves: Improves, places: int) -> bool:
    ranked = entries(best)
    return improves(value, ranked[places - 1]["value"] if len(ranked) >= places else None)


def joined(best: Entry | None, entry: Entry, improves: Improves, places: int) -> Entry:
    """The record with an entry that it admits. Of equal values the earlier stays ahead."""
    ranked = [each for each in entries(best) if each["file"] != entry["file"]]
    place = sum(not improves(entry["value"], each["value"]) for each in ranked) if places > 1 else 0
    return _record_of([*ranked[:place], entry, *ranked[place:]][:places])


def without_repeat(best: Entry | None, step: int, value: float | None) -> Entry | None:
    """A run that has gone back may come to the very result that it has kept. That is then saved as any other."""
    others = [each for each in entries(best) if (each["step"], each["value"], each["file"]) != (step, value, BEST_FILE)]
    return _record_of(others) if others else None


def _record_of(ranked: list[Entry]) -> Entry:
    first, *others = ranked
    others = [each for each in others if each["file"]]
    return {**first, "runners_up": others} if others else first
