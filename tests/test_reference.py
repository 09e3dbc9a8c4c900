"""Every public class, method and argument is documented, and the reference lists it."""

import dataclasses
import importlib
import inspect
import re

import pytest

from tests.kit import ROOT

MODULES = ["trainer"] + [
    f"trainer.{name}"
    for name in (
        *("hooks", "schedulers", "metrics", "logging", "hub"),
        *("io", "generic_utils", "torch", "trainer_utils", "utils.cuda_memory", "utils.distributed"),
    )
]


def is_ours(thing):
    return (inspect.isclass(thing) or inspect.isfunction(thing)) and thing.__module__.startswith("trainer")


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
    if is_ours(getattr(module, name))
}


def arguments_missing(function, text):
    """One is documented in an `Args` section, or named in a sentence."""
    names = (name for name in inspect.signature(function).parameters if name not in ("self", "cls"))
    return [name for name in names if not re.search(rf"`{name}`|^ +\**{name}: ", text, re.MULTILINE)]


def undocumented(cls):
    for name in (each for each in dir(cls) if each[0] != "_"):
        owner = [each for each in cls.__mro__ if name in vars(each)][-1]  # an override says nothing new
        member = inspect.getattr_static(owner, name)
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if is_ours(owner) and inspect.isfunction(function):
            shared = owner.__doc__.partition("Args:")[0]
            missing = arguments_missing(function, function.__doc__ + shared) if function.__doc__ else ["all"]
            yield from (f"{name}: {each}" for each in missing)
    if dataclasses.is_dataclass(cls) and all("help" in each.metadata for each in dataclasses.fields(cls)):
        return
    if is_ours(owner := next(each for each in cls.__mro__ if "__init__" in vars(each))):
        yield from arguments_missing(cls.__init__, owner.__doc__)


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_documented(name):
    thing = PUBLIC[name]
    assert thing.__doc__
    assert list(undocumented(thing) if inspect.isclass(thing) else arguments_missing(thing, thing.__doc__)) == []


def test_the_reference_lists_each():
    text = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    listed = set(re.findall(r"^::: (\S+)", text, re.MULTILINE))
    assert [name for name in PUBLIC if not {name, name.rpartition(".")[0]} & listed] == []
