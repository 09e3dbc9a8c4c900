"""Undoing what a step did to a model's buffers."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.core.notices import Notices
from trainer.core.torch_internals import buffers_of, copy_each, entry_of, unsaved_buffer_names


def _places(modules: list[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    for module in (each for root in modules for each in root.modules()):
        yield from (
            (module, name) for name, _ in buffers_of(module).items() if name not in unsaved_buffer_names(module)
        )


def saved_buffers(modules: list[nn.Module]) -> list[Tensor]:
    """Those that have a value, and are in the `state_dict`."""
    values = (buffers_of(module)[name] for module, name in _places(modules))
    return [each for each in values if each is not None and not is_lazy(each)]


class BufferSnapshot:
    """A copy of the saved buffers, such as BatchNorm's statistics. It follows a buffer that is replaced or filled in.

    A buffer that is new to the model is covered from the next `find` on.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._notices = Notices()
        self._copied: list[tuple[nn.Module, str]] = []
        self._copies: list[Tensor] = []
        self._empty: list[tuple[nn.Module, str]] = []
        self.find()

    def find(self) -> None:
        self._places = [(module, name, buffers_of(module)) for module, name in _places(self._modules)]

    def take(self) -> None:
        if not self._places:
            return
        live: list[Tensor] = []
        self._copied, self._empty = [], []
        for module, name, buffers in self._places:
            if (value := entry_of(buffers, name)) is None:
                self._empty.append((module, name))
            elif type(value) is Tensor or not is_lazy(value):
                self._copied.append((module, name))
                live.append(value)
        with torch.no_grad():
            if live and [(x.shape, x.dtype) for x in live] == [(x.shape, x.dtype) for x in self._copies]:
                copy_each(self._copies, live)
            else:
                self._copies = [each.clone() for each in live]

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name), value in zip(self._copied, self._copies, strict=True):
            live = entry_of(buffers_of(module), name)
            if live is not None and live.shape == value.shape:
                live.copy_(value)
            else:
                buffers_of(module)[name] = value.clone()
        for module, name in self._empty:
            buffers_of(module)[name] = None
        covered = {*self._copied, *self._empty}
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

    def _known(self) -> set[tuple[nn.Module, str]]:
        return {(module, name) for module, name, _ in self._places}
