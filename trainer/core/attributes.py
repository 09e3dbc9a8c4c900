"""Putting back what objects keep outside any `state_dict`."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict, Counter)


class AttributeSnapshot:
    """The attributes of some objects, one container or array deep. It refers to live objects, so it cannot be saved."""

    def __init__(self, owners: Iterable[object]) -> None:
        containers: list[Any] = []
        arrays = []
        for attributes in (vars(owner) for owner in owners if hasattr(owner, "__dict__")):
            containers += [attributes, *(value for value in attributes.values() if type(value) in _CONTAINERS)]
            arrays += [each for each in attributes.values() if type(each) is np.ndarray and each.flags.writeable]
        self._arrays = [(each, each.copy()) for each in arrays]
        self._contents = [(each, copy.copy(each)) for each in containers]

    def restore(self) -> None:
        for container, content in self._contents:
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(content)
        for array, values in self._arrays:
            array[...] = values
