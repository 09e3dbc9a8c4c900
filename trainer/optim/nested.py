"""Objects inside a scheduler's state, such as the scheduler that a warm-up hands over to."""

import copy
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from trainer.core.serialization import is_plain_data, is_storable
from trainer.settings.values import merge


def _left_out(owner: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """What the owner's `state_dict` holds and a checkpoint cannot, by its path, at any depth."""
    seen.add(id(owner))
    for key, value in getattr(owner, "state_dict", dict)().items():
        items: Any = enumerate(value) if isinstance(value, list | tuple) else [("", value)]
        items = value.items() if isinstance(value, dict) else items
        for place, item in items if not is_storable(value) else ():
            if id(item) in seen or isinstance(item, Optimizer) or is_storable(item):
                continue
            yield f"{prefix}{key}{place}", item
            if _has_state(item):
                yield from _left_out(item, f"{prefix}{key}{place}.", seen)


def _has_state(item: object) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict") and not hasattr(item, "param_groups")


def storable_state(owner: Any) -> dict[str, Any]:
    """Without a `state_dict`, the attributes that are plain data."""
    if not hasattr(owner, "state_dict"):
        return {key: value for key, value in getattr(owner, "__dict__", {}).items() if is_plain_data(value)}
    return {key: value for key, value in owner.state_dict().items() if is_storable(value)}


class NestedState:
    """The states of those objects that have one. A setting that the script has changed since the save wins."""

    def __init__(self, scheduler: Any) -> None:
        found = dict(_left_out(scheduler, "", set()))
        self._objects = {path: each for path, each in found.items() if _has_state(each)}
        # A function is made again by the scheduler's constructor.
        others = {path: each for path, each in found.items() if not (_has_state(each) or hasattr(each, "param_groups"))}
        self.unsaved = [path for path, each in others.items() if not callable(each) and not isinstance(each, dict)]
        self._as_built = copy.deepcopy(self._states())

    def _states(self) -> dict[str, Any]:
        return {path: storable_state(each) for path, each in self._objects.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"as_built": self._as_built, "states": self._states()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for path, each in self._objects.items():
            if path in saved["states"]:
                state, before, now = saved["states"][path], saved["as_built"][path], self._as_built[path]
                each.load_state_dict(copy.deepcopy(state if repr(before) == repr(now) else merge(before, now, state)))
