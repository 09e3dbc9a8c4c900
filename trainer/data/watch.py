"""Noticing a change in anything that loading a batch may read."""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import types
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.core.torch_internals import version_of

_MOST_OBJECTS = 500
_SMALL = 64  # entries. Of a longer container only the length is watched, and of a larger array nothing.
_BY_VALUE = (int, float, str, bytes)
_NAMESPACES = (types.SimpleNamespace, Namespace)


class DataWatch:
    """Follows attributes, closures, a generator's variables, and the globals that the user's own code names."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.reaches_weights = False  # of a module that is being trained, so the data may differ after any update
        self._readers: list[Callable[[], Iterable[object]]] = []
        self._noted: list[object] = []
        self._waiting = deque(roots)
        seen: dict[int, object] = {}
        while self._waiting and len(seen) < _MOST_OBJECTS:
            if id(each := self._waiting.popleft()) not in seen and not isinstance(each, _BY_VALUE):
                seen[id(each)] = each
                self._visit(each)

    def _watch(self, read: Callable[[], Iterable[object]]) -> None:
        self._readers.append(read)
        self._waiting += read()

    def _visit(self, thing: Any) -> None:
        if isinstance(thing, torch.Tensor):
            self.reaches_weights |= thing.requires_grad
            if not thing.is_inference():
                self._readers.append(lambda: [version_of(thing)])
        elif isinstance(thing, np.ndarray):
            if thing.size <= _SMALL:
                self._readers.append(lambda: [thing.tobytes()])
        elif isinstance(thing, dict | list | tuple | set | deque):
            self._watch(functools.partial(_entries, thing))
        elif isinstance(thing, functools.partial):
            self._waiting += [thing.func, thing.args, thing.keywords]
        elif inspect.ismethod(thing):
            self._waiting += [thing.__self__, thing.__func__]
        elif inspect.isfunction(thing):
            self._watch_globals(thing.__code__, thing.__globals__)
            cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
            logs = _only_added_to([thing.__code__])
            self._watch(functools.partial(_contents, [cell for name, cell in cells if name not in logs]))
        elif inspect.isgenerator(thing) and (frame := thing.gi_frame) is not None:
            self._watch_globals(frame.f_code, frame.f_globals)
            self._watch_named(lambda: frame.f_locals, [frame.f_code])
        elif isinstance(thing, nn.Module) and any(each.requires_grad for each in thing.parameters()):
            self.reaches_weights = True
        elif hasattr(thing, "__dict__") and not _is_pythons(thing):
            methods = [each for cls in type(thing).__mro__ for each in vars(cls).values() if inspect.isfunction(each)]
            own = [each for each in methods if _is_users(each.__code__)]
            self._watch_named(lambda: vars(thing), [each.__code__ for each in own])
            self._waiting += own

    def _watch_named(self, read: Callable[[], Mapping[str, object]], readers: list[types.CodeType]) -> None:
        logs = _only_added_to(readers)
        self._watch(lambda: [value for name, value in read().items() if name not in logs])

    def _watch_globals(self, code: types.CodeType, names: dict[str, Any]) -> None:
        if _is_users(code):
            used = {name for each in _with_nested(code) for name in each.co_names} - _only_added_to([code])
            self._watch(functools.partial(map, names.get, used & names.keys()))

    def _read(self) -> list[object]:
        return [value for read in self._readers for value in read()]

    def note(self) -> None:
        self._noted = self._read()

    def has_changed(self) -> bool:
        now = self._read()
        return len(now) != len(self._noted) or not all(map(_is_same, now, self._noted))


def _is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, _BY_VALUE) and new == old)


def _entries(container: Any) -> Iterable[object]:
    if len(container) > _SMALL:
        return [len(container)]
    return container.values() if isinstance(container, dict) else container


def _contents(cells: Iterable[types.CellType]) -> list[object]:
    values = []
    for cell in cells:
        with contextlib.suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def _with_nested(code: types.CodeType) -> list[types.CodeType]:
    return [code, *(inner for each in code.co_consts if inspect.iscode(each) for inner in _with_nested(each))]


def _only_added_to(codes: list[types.CodeType]) -> set[str]:
    """The names of lists that this code writes and never reads, such as a log that hooks write as well."""
    added: set[str] = set()
    read: set[str] = set()
    for code in (inner for each in codes for inner in _with_nested(each) if inner.co_name != "__init__"):
        for step, following in itertools.pairwise(dis.get_instructions(code)):
            if step.opname.startswith("LOAD_") and step.opname != "LOAD_CLOSURE" and isinstance(step.argval, str):
                (added if following.argval in ("append", "extend") else read).add(step.argval)
    return added - read


def _is_users(code: types.CodeType) -> bool:
    return "-packages" not in code.co_filename and not code.co_filename.startswith(
        (sys.base_prefix + "/lib", "<frozen")
    )


def _is_pythons(thing: object) -> bool:
    """Such as a class, a module or a logger."""
    package = type(thing).__module__.partition(".")[0]
    return package in sys.stdlib_module_names and not isinstance(thing, _NAMESPACES)
