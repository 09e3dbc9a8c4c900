"""Modules that the model's `state_dict` lacks: those in a plain dict or list of it, and those in `stateful`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from trainer.config import TrainerConfig
from trainer.core.table import Stateful
from trainer.run.model_state import Weights

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_DEEPEST = 3  # containers within containers


class HeldModules(Stateful):
    """Each is saved as the model is, under the path that leads to it."""

    def __init__(self, modules: Sequence[nn.Module], given: Mapping[str, nn.Module], config: TrainerConfig) -> None:
        self._modules = modules  # the model, then the criteria
        self._given = {f"stateful.{name}": each for name, each in given.items()}
        self._config = config
        self._weights: dict[nn.Module, Weights] = {}

    def found(self) -> dict[str, nn.Module]:
        named = [pair for place, each in enumerate(self._modules) for pair in each.named_modules(prefix=str(place))]
        known = {id(module) for _, module in named}
        found = dict(self._given)
        for prefix, owner in named:  # it grows, since a held module may hold others
            attributes = {name: value for name, value in vars(owner).items() if name not in _OF_EVERY_MODULE}
            for path, module in _modules_in(attributes, prefix, _DEEPEST):
                if id(module) not in known and not any(each is self._modules[0] for each in module.modules()):
                    found[path] = module
                    named += [pair for pair in module.named_modules(prefix=path) if id(pair[1]) not in known]
                    known.update(map(id, module.modules()))
        return found

    def _parts(self) -> dict[str, Weights]:
        found = self.found()
        self._weights = {each: self._weights.get(each) or Weights(each, self._config) for each in found.values()}
        return {path: self._weights[each] for path, each in found.items()}

    def note_base(self) -> None:
        for each in self._parts().values():
            each.note_base("")

    def state_dict(self) -> dict[str, Any]:
        return {path: each.state_dict() for path, each in self._parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path, each in self._parts().items():
            if path in state:
                each.load_state_dict(state[path])

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._parts().values():
                stack.enter_context(each.undone())
            yield


def _modules_in(value: object, path: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield path, value
    elif depth >= 0 and isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, nn.Module | dict | list | tuple):
                yield from _modules_in(item, f"{path}.{key}", depth - 1)
