"""Train and eval mode. It is always changed through `train(mode)`, because overrides of that method do work.

A LoRA layer, for one, adds its adapter to the weight on leaving train mode, and takes it out again on entering it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from trainer.core.weights import is_sharded, plain_state

Modes = Mapping[nn.Module, bool]


def _modes_of(roots: list[nn.Module]) -> dict[nn.Module, bool]:
    return {each: each.training for root in roots for each in root.modules()}


def _set(modes: Modes) -> None:
    """Parents come first, since each call reaches the children too."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
            module.training = training  # an override may refuse


def _folded_into(module: nn.Module) -> list[Tensor]:
    """The weights that the module's own `train` is likely to change."""
    if type(module).train.__module__.partition(".")[0] in ("torch", "transformers"):
        return []
    own = (each for holder in (module, *module.children()) for each in holder.parameters(recurse=False))
    return [each for each in own if not (nn.parameter.is_lazy(each) or is_sharded(each))]


@contextlib.contextmanager
def _without_rounding(modes: Modes) -> Iterator[None]:
    """Adding to a weight and taking away again rounds. A module that ends in the mode it had gets its very weights."""
    kept = [(module, each, each.detach().to("cpu", copy=True)) for module in modes for each in _folded_into(module)]
    try:
        yield
    finally:
        has_changed = {id(each) for module, each, _ in kept if module.training != modes[module]}
        for _, weight, value in kept:
            if id(weight) not in has_changed and weight.shape == value.shape:
                weight.data.copy_(value)


@contextlib.contextmanager
def modes_kept(*roots: nn.Module) -> Iterator[None]:
    """Put back each submodule's own mode."""
    modes = _modes_of(list(roots))
    with _without_rounding(modes):
        try:
            yield
        finally:
            _set(modes)


def _is_folded(model: nn.Module) -> bool:
    return not model.training and any(map(_folded_into, model.modules()))


def trained_state(model: nn.Module) -> dict[str, Any]:
    """The model's state as it is in train mode, which is how a checkpoint holds it."""
    if not _is_folded(model):
        return plain_state(model)
    with modes_kept(model):
        model.train()
        folded = {each.data_ptr() for module in model.modules() for each in _folded_into(module)}
        state = plain_state(model)
        return {k: v.clone() if isinstance(v, Tensor) and v.data_ptr() in folded else v for k, v in state.items()}


@contextlib.contextmanager
def taking_trained_state(model: nn.Module) -> Iterator[None]:
    """Around the loading of such a state."""
    if not _is_folded(model):
        yield
        return
    modes = _modes_of([model])
    model.train()
    try:
        yield
    finally:
        _set(modes)


class TrainingModes:
    """Puts the model and its criteria in train mode for an epoch, but for the parts that are meant to stay out.

    Those are what the epoch's start events put in eval mode, such as a BatchNorm, and what the user left in eval mode
    under a parent in train mode, such as a teacher, for as long as it has nothing to train.
    """

    def __init__(self, roots: list[nn.Module], optimized: Callable[[], list[Tensor]], trains_all: bool) -> None:
        self._roots = roots
        self._optimized = optimized
        self._trains_all = trains_all  # whatever the user left in eval mode
        self._left_by_user: list[nn.Module] = []
        self._held_by_events: set[nn.Module] = set()

    def note_users_choice(self) -> None:
        if not self._trains_all:
            model, *criteria = self._roots
            candidates = [*(model.children() if model.training else ()), *criteria]
            found = (each for candidate in candidates for each in _topmost_in_eval(candidate))
            self._left_by_user = [each for each in found if each not in self._held_by_events]

    @contextlib.contextmanager
    def around_start_events(self) -> Iterator[None]:
        idle = _modes_of(self._idle())
        self._train_except(idle)
        before = _modes_of(self._roots)
        yield
        now = _modes_of([root for root in self._roots if root.training])
        self._held_by_events = {each for each, training in now.items() if not training and before.get(each, True)}
        held = {each: now[each] for top in self._held_by_events for each in top.modules()}
        self._train_except(held | {each: now.get(each, idle.get(each, False)) for each in _modes_of(self._idle())})

    def _idle(self) -> list[nn.Module]:
        trained = {id(each) for each in self._optimized() if each.requires_grad}
        return [module for module in self._left_by_user if not any(id(p) in trained for p in module.parameters())]

    def _train_except(self, exceptions: Modes) -> None:
        modes = _modes_of(self._roots)
        with _without_rounding({each: modes[each] for each in exceptions if each in modes}):
            for root in self._roots:
                root.train()
            _set({each: exceptions[each] for each in modes if each in exceptions})


def _topmost_in_eval(module: nn.Module) -> list[nn.Module]:
    return [each for child in module.children() for each in _topmost_in_eval(child)] if module.training else [module]
