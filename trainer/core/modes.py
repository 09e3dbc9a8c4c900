"""Train and eval mode. It is always changed through `train(mode)`, because overrides of that method do work.

A LoRA layer, for one, adds its adapter to the weight on leaving train mode, and takes it out again on entering it.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.weights import is_sharded, plain_state

log = logging.getLogger("trainer")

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


class _Unrounded:
    """Adding to a weight and taking away again rounds. A module that is back in its mode gets its very weights."""

    def __init__(self, modes: Modes) -> None:
        self._modes = modes
        self._kept = [
            (owner, each, each.detach().to("cpu", copy=True)) for owner in modes for each in _folded_into(owner)
        ]

    def sums(self) -> list[float]:
        return [float(weight.detach().sum(dtype=torch.float32)) for _, weight, _ in self._kept]

    def restore(self, among: Sequence[bool] | None = None) -> None:
        in_another_mode = {id(weight) for owner, weight, _ in self._kept if owner.training != self._modes[owner]}
        for _, weight, value in self._kept if among is None else itertools.compress(self._kept, among):
            if id(weight) not in in_another_mode and weight.shape == value.shape:
                weight.data.copy_(value)


@contextlib.contextmanager
def modes_kept(*roots: nn.Module) -> Iterator[None]:
    """Put back each submodule's own mode. What the block does to a weight stays, unless `train` changes that weight."""
    modes = _modes_of(list(roots))
    weights = _Unrounded(modes)
    try:
        yield
    finally:
        before = weights.sums()
        _set(modes)
        weights.restore([one != other for one, other in zip(before, weights.sums(), strict=True)])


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

    def note_users_choice(self, keeps_earlier: bool = False) -> None:
        if not self._trains_all:
            model, *criteria = self._roots
            candidates = [*(_users_children(model) if model.training else ()), *criteria]
            found = (each for candidate in candidates for each in _topmost_in_eval(candidate))
            earlier = self._left_by_user if keeps_earlier else []
            if keeps_earlier and not model.training:  # all of it is in eval mode, which tells nothing
                return
            self._left_by_user = [each for each in found if each not in self._held_by_events]
            if self._left_by_user != earlier and (idle := self._idle()):
                kinds = ", ".join(dict.fromkeys(type(each).__name__ for each in idle))
                log.info("Left in eval mode, with nothing to train: %s.", kinds)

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
        weights = _Unrounded({each: modes[each] for each in exceptions if each in modes})
        for root in self._roots:
            root.train()
        _set({each: exceptions[each] for each in modes if each in exceptions})
        weights.restore()


def _topmost_in_eval(module: nn.Module) -> list[nn.Module]:
    if not module.training:
        return [module]
    return [each for child in _users_children(module) for each in _topmost_in_eval(child)]


def _users_children(module: nn.Module) -> Iterator[nn.Module]:
    """The base of a PEFT model is in eval mode because it was loaded, and is what the adapters are trained through."""
    return iter(()) if type(module).__module__.startswith("peft.") else module.children()
