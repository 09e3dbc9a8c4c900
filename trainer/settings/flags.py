"""The command line. Flags that are not ours are left alone, and an abbreviation matches nothing."""

import dataclasses
import typing
from collections.abc import Iterator
from typing import Any

from trainer.errors import SettingError, nearest
from trainer.settings.files import parse_yaml
from trainer.settings.values import BOOLEANS, NUMBER, assign, field_types, options, resolve, type_name

CONFIG_PREFIXES = ("config", "coqpit")


def read_flags(argv: list[str], args: Any, config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that `argv` gives to fields of `args` and of `config`, by dotted name."""
    for_args: dict[str, Any] = {}
    for_config: dict[str, Any] = {}
    argv = _before_separator(argv)
    for position, token in enumerate(argv):
        if not token.startswith("--"):
            continue
        name, has_value, attached = token[2:].partition("=")
        prefix, dot, rest = name.partition(".")
        ours = bool(dot) and prefix in CONFIG_PREFIXES
        name = rest if ours else name
        field = name.replace("-", "_")
        if field in field_types(type(args)) and not (ours and field in field_types(type(config))):
            found, settings, name = for_args, args, field
        elif ours:
            found, settings = for_config, config
        else:
            continue
        words = [attached] if has_value else _words_after(argv, position)
        if found is for_config and _is_duration(config, field):
            words = [" ".join(words[:2])] if words and words[0].rstrip("kKmMbBgGtT")[-1:].isdigit() else words
        try:
            found[name] = _value(words, resolve(settings, name)[2], optional=not (ours or has_value))
        except ValueError as error:
            raise SettingError(f"{token}: {error}") from None
    return for_args, for_config


def others(argv: list[str], args: Any) -> Iterator[tuple[str, list[str]]]:
    """The flags that `read_flags` leaves to the script, each with the words that follow it."""
    argv = _before_separator(argv)
    for position, token in enumerate(argv):
        flag, has_value, attached = token.partition("=")
        prefix, dot, _ = flag[2:].partition(".")
        is_ours = (dot and prefix in CONFIG_PREFIXES) or flag[2:].replace("-", "_") in field_types(type(args))
        if flag.startswith("--") and not is_ours:
            yield flag, [attached] if has_value else _words_after(argv, position)


def _before_separator(argv: list[str]) -> list[str]:
    return argv[: argv.index("--")] if "--" in argv else argv


def _is_duration(config: Any, name: str) -> bool:
    """Its amount and unit may be typed as two words."""
    return name in config.__dataclass_fields__ and config.__dataclass_fields__[name].metadata.get("is_duration", False)


def apply_flags(settings: Any, flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        assign(settings, name, value)


def _words_after(argv: list[str], position: int) -> list[str]:
    words = []
    for word in argv[position + 1 :]:
        if word.startswith("-") and not NUMBER.fullmatch(word):
            break
        words.append(word)
    return words


def _value(words: list[str], hint: Any, optional: bool) -> Any:
    kinds = {typing.get_origin(each) or each for each in options(hint)}
    if bool in kinds and (not words or (optional and words[0].lower() not in BOOLEANS)):
        # A word after a switch may be the script's own argument.
        if words and nearest(words[0].lower(), ("true", "false"), cutoff=0.75):
            raise ValueError(f"write true or false, not {words[0]!r}.")
        return True
    if not words:
        raise ValueError("a value must follow.")
    structured = kinds - {str, int, float, bool, type(None)}
    if words[0].lstrip().startswith(("[", "{")) and structured:
        return parse_yaml(" ".join(words))
    several_numbers = hint is Any and len(words) > 1 and all(map(NUMBER.fullmatch, words))
    if several_numbers or (kinds & {list, tuple} and (len(words) > 1 or kinds <= {list, tuple, type(None)})):
        return [parse_yaml(word) for word in words]
    return parse_yaml(words[0]) if hint is Any and words[0] else words[0]


def help_text(args: Any, config: Any) -> str:
    lines = ["Flags that the trainer reads. --config.NAME may also be spelt --coqpit.NAME.", ""]
    for prefix, settings in (("--", args), ("--config.", config)):
        for field in dataclasses.fields(settings):
            kind, value = type_name(field_types(type(settings))[field.name]), vars(settings).get(field.name)
            lines += [f"  {prefix}{field.name} {kind}  (now {value!r:.60})", f"      {field.metadata.get('help', '')}"]
    return "\n".join(line.rstrip() for line in lines)
