"""Undoing what a step did to a model's buffers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.core.notices import Notices
from trainer.core.torch_internals import buffers_of, copy_each, entry_of, unsaved_buffer_names, version_of
from trainer.core.weights import by_kind, kind_of, plain_name

Place = tuple[nn.Module, str]

_LARGE = 1 << 16  # elements
_SECOND_COMPARISON = 32  # updates


def _places(modules: list[nn.Module]) -> Iterator[Place]:
    for module in (each for root in modules for each in root.modules()):
        yield from (
            (module, name) for name, _ in buffers_of(module).items() if name not in unsaved_buffer_names(module)
        )


def saved_buffers(modules: list[nn.Module]) -> dict[str, Tensor]:
    """Those that have a value, and are in the `state_dict`. A name starts with its module's place in the list."""
    found = {}
    for place, root in enumerate(modules):
        for prefix, module in root.named_modules():
            for name, value in buffers_of(module).items():
                if value is not None and not is_lazy(value) and name not in unsaved_buffer_names(module):
                    found[f"{place}:" + plain_name(root, f"{prefix}.{name}".lstrip("."))] = value
    return found


def _put_back(module: nn.Module, name: str, value: Tensor) -> None:
    live = entry_of(buffers_of(module), name)
    if live is not None and live.shape == value.shape:
        live.copy_(value)
    else:
        buffers_of(module)[name] = value.clone()


def _count_bad(values: Tensor | None) -> int:
    """A NaN counts twice, so that an infinity which turns into one shows."""
    return 0 if values is None else int(2 * values.isnan().sum() + values.isposinf().sum())


class _Constant:
    """The one copy of a large buffer that updates leave alone, such as a table or a mask.

    Its version counter misses a write through `.data`, so the values are compared as well, at ever longer intervals.
    """

    def __init__(self, live: Tensor) -> None:
        self.copy = live.detach().clone()
        self.is_fresh = True  # the copy was made or compared just before the current update
        self.mark(live)
        self._updates = 0  # that it has lasted

    def mark(self, live: Any) -> None:
        """`live` equals the copy. An update that was undone has proved nothing, so the count starts over."""
        self._updates = -1
        self._live = live
        self._mark = (version_of(live), live.data_ptr())

    @property
    def is_new(self) -> bool:
        return self._updates <= 1

    def seems_unchanged(self, live: Tensor | None) -> bool:
        return live is self._live and (version_of(live), live.data_ptr()) == self._mark

    def holds(self, live: Tensor) -> bool:
        self._updates += 1
        self.is_fresh = self.is_new or (self._updates >= _SECOND_COMPARISON and self._updates.bit_count() == 1)
        return self.seems_unchanged(live) and (not self.is_fresh or torch.equal(live, self.copy))


class BufferSnapshot:
    """A copy of the saved buffers, such as BatchNorm's statistics. It follows a buffer that is replaced or filled in.

    A buffer that is new to the model is covered from the next `find` on.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._notices = Notices()
        self._copied: list[Place] = []
        self._copies: list[Tensor] = []
        self._empty: list[Place] = []
        self._constants: dict[Place, _Constant] = {}
        self._changing: set[Place] = set()  # large, and copied each time
        self.find()

    def find(self) -> None:
        self._places = [(module, name, buffers_of(module)) for module, name in _places(self._modules)]
        known = self._known()
        self._constants = {place: each for place, each in self._constants.items() if place in known}

    def take(self) -> None:
        if not self._places:
            return
        live: list[Tensor] = []
        self._copied, self._empty = [], []
        for module, name, buffers in self._places:
            if (value := entry_of(buffers, name)) is None:
                self._empty.append((module, name))
            elif type(value) is not Tensor and is_lazy(value):
                continue
            elif value.numel() < _LARGE or not self._is_constant((module, name), value):
                self._copied.append((module, name))
                live.append(value)
        if not live:
            self._copies = []
            return
        with torch.no_grad():
            if [(x.shape, kind_of(x)) for x in live] == [(x.shape, kind_of(x)) for x in self._copies]:
                for copies, values in zip(by_kind(self._copies), by_kind(live), strict=True):
                    copy_each(copies, values)
            else:
                self._copies = [each.clone() for each in live]

    def _is_constant(self, place: Place, live: Tensor) -> bool:
        if place in self._changing or type(live) is not Tensor or live.layout != torch.strided or live.is_inference():
            return False
        if (constant := self._constants.get(place)) is None:
            self._constants[place] = _Constant(live)
        elif not constant.holds(live):
            del self._constants[place]
            if constant.is_new or constant.seems_unchanged(live):
                self._changing.add(place)
                return False
            self._constants[place] = _Constant(live)  # one that is set now and then, as by a load or a hook
        return True

    def _maybe_changed(self) -> Iterator[tuple[Place, Tensor]]:
        """The floating-point buffers that steps since `take` may have written to."""
        for module, name, buffers in self._places:
            live = entry_of(buffers, name)
            if type(live) is Tensor and live.is_floating_point() and live.layout == torch.strided and live.itemsize > 1:
                constant = self._constants.get((module, name))
                if live.numel() and not (constant and constant.seems_unchanged(live)):
                    yield (module, name), live

    def peaks(self) -> list[Tensor]:
        """A scalar for each device and type, which is finite unless a buffer there holds a NaN or plus infinity."""
        if not self._places:
            return []
        values = [live.detach().flatten() for _, live in self._maybe_changed()]
        return [torch.cat(alike).max().clamp(min=0) for alike in by_kind(values)]

    def has_gone_bad(self) -> bool:
        """Whether a buffer has more such values than at `take`. Some hold them by design, as for "nothing seen yet"."""
        before = {place: each.copy for place, each in self._constants.items()}
        before |= zip(self._copied, self._copies, strict=True)
        return any(_count_bad(live) > _count_bad(before.get(place)) for place, live in self._maybe_changed())

    def _restore_constants(self) -> None:
        for place, constant in list(self._constants.items()):
            live = entry_of(buffers_of(place[0]), place[1])
            if place in self._copied or place in self._empty:
                continue
            if live is None or constant.is_fresh or not constant.seems_unchanged(live):
                _put_back(*place, constant.copy)
                constant.mark(buffers_of(place[0])[place[1]])
            elif not torch.equal(live, constant.copy):
                live.copy_(live.where(live.isfinite(), constant.copy))
                del self._constants[place]
                self._changing.add(place)
                self._notices.warn(
                    "The large buffer %s of a %s is written to now and then through .data, so it may keep finite "
                    "values from a skipped update. Write to the buffer itself, under torch.no_grad().",
                    place[1],
                    type(place[0]).__name__,
                )

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name), value in zip(self._copied, self._copies, strict=True):
            _put_back(module, name, value)
        self._restore_constants()
        for module, name in self._empty:
            buffers_of(module)[name] = None
        covered = {*self._copied, *self._empty, *self._constants, *self._changing}
        for module, name in (place for place in _places(self._modules) if place not in covered):
            self._start_over(module, name)
        self.find()

    def _start_over(self, module: nn.Module, name: str) -> None:
        """The buffer got its first value in the steps that are being undone."""
        if (value := buffers_of(module)[name]) is None or is_lazy(value):
            return
        if callable(reset := getattr(module, "reset_running_stats", None)) and (module, name) in self._known():
            reset()
        elif value.is_floating_point() and value.isnan().any():
            self._notices.warn(
                "The buffer %s of a %s is new, so what a skipped update did to it cannot be undone, and it holds NaN. "
                "Register it in the module's constructor.",
                name,
                type(module).__name__,
            )

    def _known(self) -> set[Place]:
        return {(module, name) for module, name, _ in self._places}
