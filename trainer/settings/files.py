"""Reading settings from JSON, YAML or a mapping, as people write them."""

import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.core import storage
from trainer.errors import SettingError
from trainer.settings.values import NUMBER, Numeral

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000
_CHARACTERS_IN_A_VALUE = 100  # long text counts for more, or its aliases could fill the memory
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_MANY = f"it holds more than the limit of {MAX_VALUES} values, with aliases expanded"
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'


def read_settings(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    origin = "the given mapping" if isinstance(source, Mapping) else os.fspath(source)
    try:
        if isinstance(source, Mapping):
            data: Any = source
        else:
            with storage.open_file(source) as file:
                raw = file.read(MAX_BYTES + 1)
            if len(raw) > MAX_BYTES:
                raise ValueError("it is larger than the limit of 1 MiB")
            text = decode(raw)
            data = parse_json(text) if origin.lower().endswith((".json", ".jsonc")) else parse_yaml(text)
        if not isinstance(data, Mapping | None):
            raise ValueError(f"it must hold names and their values, not a {type(data).__name__}")
        settings: dict[str, Any] = _bounded_copy(data or {}, 0, [MAX_VALUES])
    except ValueError as error:
        raise SettingError(f"Cannot read settings from {origin}: {error}") from None
    _unique([(str(name).replace("-", "_"), None) for name in settings])
    return settings


def decode(raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None


def parse_json(text: str) -> Any:
    """JSON that may have comments and trailing commas."""

    def blank(match: re.Match[str]) -> str:  # keeps the line and column in error messages true
        return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])

    text = re.sub(rf"{_STRING}|(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z)", blank, text)
    text = re.sub(rf"{_STRING}|,(?=\s*[\]}}])", blank, text)
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def parse_yaml(text: str) -> Any:
    import yaml

    try:
        _check_yaml_size(text)
        return yaml.load(text, Loader=_yaml_loader())
    except (yaml.YAMLError, TypeError, KeyError, AttributeError) as error:  # the last two, for a tag's bad value
        raise ValueError(_TOO_DEEP if "nesting depth" in str(error) else " ".join(str(error).split())) from None


def _check_yaml_size(text: str) -> None:
    """Count values on the event stream, before an alias or a merge key has been expanded."""
    import yaml

    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, Loader=_yaml_loader()):
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        if len(opened) > MAX_DEPTH or count > 2 * MAX_VALUES:  # a key is an event too
            raise ValueError(_TOO_DEEP if len(opened) > MAX_DEPTH else _TOO_MANY)


@functools.cache
def _yaml_loader() -> Any:
    """A safe loader in which `1e-3` and `010` are numerals, and `off` or a date stay text."""
    import yaml

    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {"yaml_implicit_resolvers": {}})
    for tag, pattern in {
        "null": "~|null|Null|NULL|None|",
        "bool": "(?i:true|false)",
        "number": NUMBER.pattern,
        "float": r"[-+]?\.(?i:inf|nan)",
        "merge": "<<",
    }.items():
        loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$"), None)

    def mapping(self: Any, node: Any) -> Any:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key.value, str) and key.value != "<<"])
        return self.construct_mapping(node, deep=True)

    loader.add_constructor("tag:yaml.org,2002:number", lambda _, node: Numeral(node.value))
    loader.add_constructor("tag:yaml.org,2002:map", mapping)
    return loader


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise SettingError(f"the key {key!r} is given twice")
        result[key] = value
    return result


def _bounded_copy(value: Any, depth: int, budget: list[int]) -> Any:
    """Plain dicts and lists from any mappings and sequences, such as Hydra's."""
    budget[0] -= 1 + (len(value) // _CHARACTERS_IN_A_VALUE if isinstance(value, str | bytes) else 0)
    if depth > MAX_DEPTH or budget[0] < 0:
        raise ValueError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
    if isinstance(value, Mapping):
        return {key: _bounded_copy(value[key], depth + 1, budget) for key in value}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_bounded_copy(item, depth + 1, budget) for item in value]
    return value
