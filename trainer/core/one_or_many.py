"""The list type of `trainer.optimizer`, `.scheduler` and `.criterion`."""

from collections.abc import Mapping
from typing import Any


class OneOrMany(list[Any]):
    """A list that, with one item, also stands in for that item. One made from a dict keeps the keys."""

    names: tuple[str, ...] = ()
    was_bare = False
    remedy: str | None = None  # if set, items cannot be replaced

    @classmethod
    def of(cls, given: Any) -> "OneOrMany":
        if isinstance(given, Mapping):
            items = cls(given.values())
            items.names = tuple(given)
        elif isinstance(given, OneOrMany):
            items = cls(given)
            items.names, items.was_bare = given.names, given.was_bare
        elif given is None or isinstance(given, list | tuple):
            items = cls(given or ())
        else:
            items = cls([given])
            items.was_bare = True
        return items

    def as_given(self) -> Any:
        if self.names:
            return dict(zip(self.names, self, strict=True))
        return self[0] if self.was_bare else list(self) or None

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self.names.index(key) if key in self.names else key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or len(self) != 1:
            raise AttributeError(f"This list of {len(self)} has no attribute {name!r}. Pick an item by its index.")
        return getattr(self[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name) or len(self) != 1:
            super().__setattr__(name, value)
        else:
            setattr(self[0], name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.remedy is not None:
            raise TypeError(f"An item of this list cannot be replaced. {self.remedy}")
        super().__setitem__(self.names.index(key) if key in self.names else key, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(self) != 1:
            raise TypeError(f"A list of {len(self)} cannot be called. Pick an item by its index.")
        return self[0](*args, **kwargs)
