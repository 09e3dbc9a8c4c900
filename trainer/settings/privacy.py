"""What of settings and command lines may leave the run folder: for the Hub, exports, dashboards and provenance.

Patterns for secrets always miss some, so text is held back unless it is known to be harmless. Patterns are the second
line, and the only one for what a model needs in order to load.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from trainer.core.storage import without_credentials
from trainer.settings.values import BOOLEANS, NUMBER

REMOVED = "[removed]"
MAPPING_KEY = "__key__"  # stands for the name of a text that is itself a name

# The arguments of torch's optimizers and schedules that are text.
TEXT_ARGUMENTS = ("adjust_lr_fn", "anneal_strategy", "line_search_fn", "mode", "scale_mode", "threshold_mode")

_SECRET_NAME = re.compile(
    r"token|.*(secret|password|passwd|passphrase|credential|webhook|authorization|cookie|connection_?string).*"
    r"|.*(hf|hub|huggingface|auth|access|api|bearer|refresh|private|license)_?(token|key)s?(_.*)?"
    r"|(.*_)?(auth|bearer|dsn|jwt|pwd|sas)"
)
# Models have such names too: `image_token`, `text_key`. So the value decides.
_DOUBTFUL_NAME = re.compile(r"(.*_)?(token|keys?|pass|pat)")
_LIKE_A_SECRET = re.compile(r"[^<\[\s]\S{7,}")
_COLUMN_NAME = re.compile(r"[a-z_.]{1,24}")
_SECRET_IN_TEXT = re.compile(
    r"\b(?:hf_|gh[opsur]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_|AIza)(?=[\w-]*[A-Z\d])[\w-]*[A-Za-z\d]{16}[\w-]*"
    r"|\bA[KS]IA[A-Z\d]{16}\b|\beyJ[\w-]+\.[\w-]+\.[\w-]+|\bBearer [\w.~+/=-]{12,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
    r"|https://(?:hooks\.slack\.com|discord(?:app)?\.com/api/webhooks)/[^\s\"']+"
    r"|(?i:\b(?:password|pwd|secret|token|api_?key|accountkey)=)[^\s;&\"']+"
)
# A model needs these as they are, however much "</s>" or the label "/m/09x0r" looks like a path.
_VOCABULARY_NAME = re.compile(
    r"(bos|eos|unk|sep|pad|cls|mask|.*special|added)_tokens?(_decoder)?|chat_template|id2label|label2id"
    r"|characters|punctuations|phonemes|vocab(ulary)?"
)
_FLAG = re.compile(r"(--[A-Za-z][\w.-]*)(=|$)|([+~]{0,2}[A-Za-z][\w.]*)(=)(?=[^=])|(-[A-Za-z])()")
_WITHHELD: Any = object()


def _in_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower().strip("_")


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(_in_snake_case(name)))


def each_text(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """Plain data, with `change` applied to each text and the name that it stands under. Vocabularies stay."""
    if isinstance(value, str):
        return change(value, name)
    if isinstance(value, PurePath):
        return type(value)(change(str(value), "path"))
    if type(value) in (list, tuple):
        return type(value)(each_text(item, change, name) for item in value)
    if type(value) is not dict:
        return value
    changed = {}
    is_secret = _is_secret_name(name)  # then so is all that it holds
    for key, item in value.items():
        if is_secret or not _VOCABULARY_NAME.fullmatch(str(key)):
            item = each_text(item, change, name if is_secret else str(key))
        changed[change(key, MAPPING_KEY) if isinstance(key, str) else key] = item
    return changed


def without_secrets(value: Any, name: str = "") -> Any:
    """Plain data, without the text that looks like a secret, or stands under the name of one."""
    return each_text(value, _text_without_secrets, name)


def _text_without_secrets(text: str, name: str) -> str:
    if text and name != MAPPING_KEY and (_is_secret_name(name) or _is_secret_by_value(text, _in_snake_case(name))):
        return REMOVED
    return _SECRET_IN_TEXT.sub(REMOVED, without_credentials(text))


def _is_secret_by_value(text: str, name: str) -> bool:
    if not (_DOUBTFUL_NAME.fullmatch(name) and _LIKE_A_SECRET.fullmatch(text) and text.isascii()):
        return False
    return name.endswith("token") or not _COLUMN_NAME.fullmatch(text)


def shareable(data: Any, settings: Any) -> Any:
    """Of `data`, the numbers, the booleans, and the text in the fields that `settings` marks with "publish".

    `data` is `settings` as plain data, or a stored form of it. Other text is left out, with the key that it has.
    """
    kept = _shareable(data, settings)
    return None if kept is _WITHHELD else kept


def _shareable(data: Any, settings: Any) -> Any:
    if isinstance(data, str):
        return _WITHHELD if data else data
    if isinstance(data, list | tuple):
        is_parallel = isinstance(settings, list | tuple) and len(settings) == len(data)
        items = [_shareable(item, settings[place] if is_parallel else None) for place, item in enumerate(data)]
        return _WITHHELD if any(item is _WITHHELD for item in items) else items
    if not isinstance(data, Mapping):
        return data
    kept = {}
    for name, value in data.items():
        mark = _mark_of(type(settings), name)
        if mark is None or mark is False:
            value = _shareable(value, _member(settings, name))
        elif mark is True:
            value = without_secrets(value)
        else:
            value = _arguments(value, mark)
        if value is not _WITHHELD:
            kept[without_secrets(name)] = value
    return kept


def _arguments(value: Any, known: Sequence[str]) -> Any:
    """The user chooses the keys of a field such as `optimizer_params`, so only the `known` ones may have text."""
    if isinstance(value, list):
        return [_arguments(each, known) for each in value]
    if not isinstance(value, Mapping):
        return shareable(value, None)
    kept = {name: item if name in known else _shareable(item, None) for name, item in value.items()}
    return without_secrets({name: item for name, item in kept.items() if item is not _WITHHELD})


def _member(settings: Any, name: str) -> Any:
    members = vars(settings) if dataclasses.is_dataclass(settings) and hasattr(settings, "__dict__") else settings
    return members.get(name) if isinstance(members, Mapping) else None


def _mark_of(cls: type, name: str) -> Any:
    """A subclass that gives a field another default keeps its mark."""
    declared = (vars(each).get("__dataclass_fields__", {}).get(name) for each in cls.__mro__)
    return next((each.metadata["publish"] for each in declared if each and "publish" in each.metadata), None)


def shareable_command(argv: Sequence[str], *classes: type) -> list[str]:
    """The script and its flags. A value stays if it is a number, a boolean, a local path or a setting of `classes`."""
    words = [without_credentials(word) for word in argv[:1]]
    name = ""
    for word in argv[1:]:
        start = ""
        if flag := _FLAG.match(word):
            start = flag[0]
            name = start.strip("+~-=").removeprefix("config.").removeprefix("coqpit.").replace("-", "_")
        value = word.removeprefix(start)
        is_published = any(_mark_of(cls, name) is True for cls in classes)
        words.append(start + (without_secrets(value) if is_published or _is_harmless(value, name) else REMOVED))
        if not flag or value:  # a further word may be the script's own
            name = name if _is_secret_name(name) else ""
    return words


def _is_harmless(value: str, name: str) -> bool:
    if value in ("", "--"):
        return True
    is_plain = bool(NUMBER.fullmatch(value)) or value.lower() in BOOLEANS or os.path.exists(value)
    return is_plain and not _is_secret_name(name)
