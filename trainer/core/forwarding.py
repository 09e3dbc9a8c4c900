"""Attributes that live on another object."""

import operator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Forwarded(Generic[T]):
    """An attribute of the trainer that lives on one of its parts, under a dotted path. It keeps no value itself."""

    def __init__(self, path: str, writable: bool = False) -> None:
        holder, _, self._name = path.rpartition(".")
        self._read = operator.attrgetter(path)
        self._holder = operator.attrgetter(holder)
        self._writable = writable

    def __get__(self, trainer: Any, owner: type) -> T:
        return self if trainer is None else self._read(trainer)  # type: ignore[return-value]

    def __set__(self, trainer: Any, value: T) -> None:
        if not self._writable:
            raise AttributeError(f"The trainer's {self._name} cannot be replaced. Pass it to the constructor.")
        setattr(self._holder(trainer), self._name, value)
