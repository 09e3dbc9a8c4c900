"""Attributes that live on another object."""

import operator
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Forwarded(Generic[T]):
    """An attribute of the trainer that lives on one of its parts, under a dotted path. It keeps no value itself."""

    def __init__(self, path: str, writable: bool = False, remedy: str = "Pass it to the constructor.") -> None:
        holder, _, self._name = path.rpartition(".")
        self._read = operator.attrgetter(path)
        self._holder = operator.attrgetter(holder)
        self._writable = writable
        self._remedy = remedy

    def __set_name__(self, owner: type, name: str) -> None:
        self._public_name = name

    def __get__(self, trainer: Any, owner: type) -> T:
        return self if trainer is None else self._read(trainer)  # type: ignore[return-value]

    def __set__(self, trainer: Any, value: T) -> None:
        if not self._writable:
            raise AttributeError(f"The trainer's {self._public_name} cannot be replaced. {self._remedy}")
        setattr(self._holder(trainer), self._name, value)


class Computed(Generic[T]):
    """A value that gives way to anything that is stored under its name: a subclass may have had that name first."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, trainer: Any, owner: type) -> T:
        return self if trainer is None else self._compute(trainer)  # type: ignore[return-value]
