"""Finding out which optional methods a user's object has, and how they are called."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])

_placeholders: dict[str, object] = {}


def with_placeholders(cls: Class) -> Class:
    """Declare that the class's methods only document what a subclass may define."""
    _placeholders.update(vars(cls))
    return cls


def own_method(owner: object, name: str) -> Callable[..., Any] | None:
    """The method, if the owner has one other than a placeholder."""
    method = getattr(owner, name, None)
    is_placeholder = name in _placeholders and getattr(method, "__func__", None) is _placeholders[name]
    return method if callable(method) and not isinstance(method, nn.Module) and not is_placeholder else None


def weakly(method: Function) -> Function:
    """The bound method as a function that does not keep its object alive."""
    bound: Any = method
    owner, function = weakref.ref(bound.__self__), bound.__func__
    return cast(Function, lambda *args, **kwargs: function(owner(), *args, **kwargs))


def parameter_names(function: Callable[..., Any] | None) -> list[str]:
    parameters = inspect.signature(function).parameters.values() if function else ()
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def takes_positional(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True
