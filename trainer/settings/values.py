"""Fitting values to the declared types of settings. Coqpit's own loading drops what it does not understand."""

import dataclasses
import enum
import functools
import inspect
import json
import math
import numbers
import os
import pathlib
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

from trainer.core.duration import parse_duration
from trainer.errors import SettingError, nearest, unknown
from trainer.settings.names import unknown_setting

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
NUMBER = re.compile(r"[-+]?(\d[\d_]*+\.?[\d_]*+|\.\d[\d_]*+)([eE][-+]?\d+)?")


class _Misfit(Exception):
    """A value does not fit the type that was tried. It never leaves this module."""


class Numeral(str):
    """A number in YAML, as it is spelt. A setting that is text keeps the spelling: `007`, `1.10`, `12e3456`."""


def _with_numbers(value: Any) -> Any:
    if type(value) is dict:
        return {_with_numbers(key): _with_numbers(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_numbers, value))
    return parse_number(value) if isinstance(value, Numeral) else value


def field_types(cls: Any) -> dict[str, Any]:
    return _field_types(cls)


@functools.cache
def _field_types(cls: Any) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(cls)
    except NameError:
        hints = {}
    return {each.name: hints.get(each.name, each.type) for each in dataclasses.fields(cls)}


def options(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def type_name(hint: Any) -> str:
    return hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")


def _fit(value: Any, hint: Any, parse: bool) -> Any:
    """`value` as the type `hint`. With `parse`, text may stand for a number or a boolean, and the reverse."""
    if len(members := options(hint)) > 1:
        if parse and type(None) in members and isinstance(value, str) and value.lower() in ("none", "null"):
            return None
        for lenient in (False, True) if parse else (False,):
            for member in members:
                try:
                    return _fit(value, member, lenient)
                except _Misfit:
                    continue
        raise _Misfit
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (list, tuple):
        if not isinstance(value, list | tuple):
            raise _Misfit
        return kind(_fit(item, inner[0] if kind is list and inner else Any, parse) for item in value)
    if kind is dict:
        if not isinstance(value, Mapping):
            raise _Misfit
        return dict(value)
    if kind is Literal:
        for choice in inner:
            if value == choice or (parse and str(value).lower() == str(choice).lower()):
                return choice
        raise _Misfit
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        nested = kind()
        for name, item in value.items():
            assign(nested, name, item)
        return nested
    return _fit_scalar(value, kind, parse)


def _fit_scalar(value: Any, kind: Any, parse: bool) -> Any:
    if isinstance(value, Numeral) and not (parse and kind in (str, pathlib.Path)):
        value = parse_number(value)
    if kind is type(None):
        if value is None:
            return None
    elif kind is bool:
        if isinstance(value, bool):
            return value
        if parse and str(value).strip().lower() in BOOLEANS:
            return BOOLEANS[str(value).strip().lower()]
    elif kind in (int, float):
        number = parse_number(value) if parse and isinstance(value, str) else value
        if isinstance(number, numbers.Real) and not isinstance(number, bool):
            if kind is float and abs(number) < 10**308:  # type: ignore[operator]
                return float(number)
            if kind is int and (isinstance(number, numbers.Integral) or (parse and float(number).is_integer())):
                return math.trunc(number)
            if kind is int and parse and number == math.inf:  # for "never" or "without end"
                return sys.maxsize
            if kind is float and isinstance(number, float):
                return number
    elif kind in (str, pathlib.Path):
        if isinstance(value, str | os.PathLike):
            return kind(os.fspath(value))
        if parse and isinstance(value, int | float) and not isinstance(value, bool):
            return kind(str(value))
    elif isinstance(kind, enum.EnumType):
        members: dict[str, Any] = dict(kind.__members__)
        for name, member in members.items():
            if value in (member, member.value, name):
                return member
    else:
        return value
    raise _Misfit


def parse_number(text: str) -> Any:
    """The number that a text spells, else the text."""
    if NUMBER.fullmatch(text := text.strip()):
        for kind in (int, float):
            try:
                return kind(text)
            except ValueError:
                continue
    return text


def resolve(settings: Any, path: str) -> tuple[Any, Any, Any]:
    """Follow a dotted name. Returns the object that holds the last part, that part's key, and its declared type."""
    holder, hint = settings, Any
    *parents, _ = parts = path.split(".")
    for depth, part in enumerate(parts):
        key: Any = part
        if dataclasses.is_dataclass(holder):
            known = field_types(type(holder))
            key = part.replace("-", "_")
            if key not in known:
                owner = ".".join(parts[:depth])
                raise SettingError(unknown(f"{owner} setting", part, known) if owner else unknown_setting(part, known))
            hint = known[key]
        elif isinstance(holder, list) and part.isdecimal() and int(part) < len(holder):
            key, hint = int(part), Any
        elif isinstance(holder, dict):
            are_arguments = parts[0].replace("-", "_") in ("optimizer_params", "lr_scheduler_params")
            key, hint = part.replace("-", "_") if are_arguments else part, Any
        else:
            raise SettingError(f"Unknown setting {path!r}: {'.'.join(parts[:depth])!r} has no part {part!r}.")
        if depth < len(parents):
            holder = holder.setdefault(key, {}) if isinstance(holder, dict) else _get(holder, key)
    return holder, key, hint


def _get(holder: Any, key: Any) -> Any:
    return vars(holder).get(key) if dataclasses.is_dataclass(holder) else holder[key]


# Coqpit's own flag parser, which TTS's training scripts use, turns these into None when they are empty or 0.
_EMPTIED: dict[str, Callable[[], object]] = {"grad_clip": float, "optimizer_params": dict, "lr_scheduler_params": dict}
# And so does YAML, where they are left empty or say None.
_EMPTIED |= {"run_description": str, "dashboard_logger": lambda: "none"}


def assign(settings: Any, path: Any, value: Any, *, strict: bool = True) -> None:
    """Set a field from a file or flag. Nested settings change in place, since a model may hold on to them."""
    value = _EMPTIED[path]() if value is None and path in _EMPTIED else value
    holder, key, hint = resolve(settings, str(path))
    if not dataclasses.is_dataclass(holder):
        holder[key] = _with_numbers(value)
        return
    if dataclasses.is_dataclass(_get(holder, key)) and isinstance(value, Mapping):
        for name, item in value.items():
            assign(settings, f"{path}.{name}", item, strict=strict)
        return
    field = holder.__dataclass_fields__[key]
    if value is False and "off" in field.metadata.get("choices", ()):
        value = "off"  # other YAML readers turn the word into a boolean
    if hint is bool and field.default is None:
        hint = bool | None
    try:
        value = _fit(value, hint, parse=True)
    except _Misfit:
        if strict and not (value is None and (field.default is None or _takes_none(field))):
            raise SettingError(f"{path} must be {type_name(hint)}, not {_with_numbers(value)!r:.80}.") from None
    setattr(holder, key, _with_numbers(value))


def _takes_none(field: "dataclasses.Field[Any]") -> bool:
    """Coqui's trainer checks no type, and scripts give None to what they do not use. For text it means the default."""
    return isinstance(field.default, str) or field.metadata.get("may_be_none", False)


def check_values(settings: Any, base: type) -> None:
    """Check the type and range of each field that `base` declares, and bring its value into normal form."""
    cls = type(settings)
    if not isinstance(settings, base):
        raise SettingError(f"Expected a {base.__name__}, not {cls.__name__}. The order is Trainer(args, config).")
    declared, annotated = field_types(cls), inspect.get_annotations(cls)
    if "__dataclass_fields__" not in vars(cls) and (annotated or vars(cls).keys() & declared):
        raise SettingError(f"{cls.__name__} needs the @dataclass decorator, or its fields have no effect.")
    for name in vars(cls).keys() & declared.keys() - annotated.keys():
        raise SettingError(f"{cls.__name__}.{name} needs a type annotation, or its new default has no effect.")
    for name in vars(settings).keys() - declared.keys():
        if not name.startswith("_") and nearest(name, field_types(base), cutoff=0.85):
            raise SettingError(unknown_setting(name, declared))
    for field in dataclasses.fields(base):
        name, value = field.name, getattr(settings, field.name)
        if value is None and (field.default == "" or cls.__dataclass_fields__[name].default is None):
            continue
        if value is None and name in _EMPTIED:
            setattr(settings, name, _EMPTIED[name]())
            continue
        if value is None and _takes_none(field):
            setattr(settings, name, field.default if isinstance(field.default, str) else None)
            continue
        try:
            # A number may be of another kind, such as 1e4 for a count or 0 for a switch.
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            value = _fit(value, field_types(base)[name] | declared[name], parse=is_number)
        except _Misfit:
            raise SettingError(f"{name} must be {type_name(declared[name])}, not {value!r:.80}.") from None
        except TypeError:  # a subclass gave the field a type that cannot be part of a union
            continue
        value = _check_limits(name, value, field.metadata)
        if not isinstance(value, dict | list):
            setattr(settings, name, value)


def _check_limits(name: str, value: Any, limits: Mapping[str, Any]) -> Any:
    if limits.get("is_duration") and value is not None:
        try:
            parse_duration(str(value))
        except SettingError as error:
            raise SettingError(f"{name}: {error}") from None
    if "choices" in limits and value is not None:
        word = limits.get("synonyms", {}).get(str(value).lower(), str(value).lower())
        if word not in limits["choices"]:
            raise SettingError(unknown(name, value, limits["choices"]))
        return word
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, float) and math.isnan(item):
            raise SettingError(f"{name} must be a number, not {item!r}.")
        if isinstance(item, int | float) and "least" in limits:
            if not item >= limits["least"] or (name == "lr" and math.isinf(item)):
                raise SettingError(f"{name} must be a number of at least {limits['least']}, not {item!r}.")
            if item > limits.get("most", math.inf):
                raise SettingError(f"{name} must be at most {limits['most']}, not {item!r}.")
    return value


def as_data(settings: Any) -> dict[str, Any]:
    """The settings as they come back from JSON. A value that JSON cannot hold becomes its text."""

    def other(value: Any) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {each.name: vars(value).get(each.name) for each in dataclasses.fields(value)}
        if isinstance(value, enum.Enum):
            return value.value
        return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x[0-9a-f]+", "", str(value))

    data: dict[str, Any] = json.loads(json.dumps(settings, default=other, skipkeys=True))
    return data


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Dotted name to (old, new), for each setting that differs."""
    found = {}
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            found.update(differences(before, after, f"{prefix}{name}."))
        elif before != after and repr(before) != repr(after):  # NaN differs from itself
            found[f"{prefix}{name}"] = (before, after)
    return found


def merge(earlier: Any, now: Any, stored: Any) -> Any:
    """`stored`, but for the parts that were changed from `earlier` to `now`."""
    if all(isinstance(each, dict) for each in (earlier, now, stored)):
        merged = {key: value for key, value in stored.items() if key in now or key not in earlier}
        for key, value in now.items():
            if key in earlier and key in stored:
                merged[key] = merge(earlier[key], value, stored[key])
            elif key not in earlier or repr(earlier[key]) != repr(value):
                merged[key] = value
        return merged
    nested = all(isinstance(each, list) for each in (earlier, now, stored)) and any(isinstance(x, dict) for x in now)
    if nested and len(earlier) == len(now) == len(stored):
        return [merge(*three) for three in zip(earlier, now, stored, strict=True)]
    return stored if repr(earlier) == repr(now) else now
