"""Taking out of settings and logs what says where, and by whom, a model was trained."""

import contextlib
import getpass
import os
import platform
import re
import sys
from collections.abc import Mapping
from typing import Any

from trainer.settings.privacy import MAPPING_KEY, REMOVED, each_text

_LEFT_OUT = ("output_path", "logger_uri", "wandb_entity", "distributed_url", "restore_path", "github_branch")
_PRIVATE_KEY = re.compile(r"host(_?name)?|user(_?name)?|argv|command(_line)?", re.IGNORECASE)
_PATH_KEY = re.compile(r"(.*_)?(path|dir|directory|folder|root|file|filename)s?(_.*)?", re.IGNORECASE)
_PATH_START = r"(?:file://|sqlite:///|~\w*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|/[\w.@+-]+/)"
_PATH_IN_TEXT = re.compile(rf"(?<![\w/<.~\]-]){_PATH_START}[^\s\"'<>|,;)]*")
# These accounts and machines identify nobody, and the words have other uses in settings.
_COMMON_WORDS = {"root", "user", "admin", "localhost", "runner", "test", "dev", "app", "gpu", "cpu", "max", "adam"}


class Redactor:
    """Called on plain data that is free of secrets, it returns what of it may go to the Hub."""

    def __init__(self, provenance: list[dict[str, Any]], token: str | None = None) -> None:
        self._token = token
        # The provenance has the machines and commands of the run's earlier launches.
        records = [{"host": platform.node(), "command_line": sys.argv}, *provenance]
        with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
            records.append({"user": getpass.getuser()})
        names = {record.get(key) or "" for record in records for key in ("host", "user")}
        names |= {name.partition(".")[0] for name in names}
        names = {name for name in names if len(name) > 2 and name.lower() not in _COMMON_WORDS}
        commands = {" ".join(words) for record in records if len(words := record.get("command_line", ())) > 1}
        longest_first = sorted(names | commands, key=len, reverse=True)
        self._names = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})(?![^\W_])")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            value = {name: item for name, item in value.items() if name not in _LEFT_OUT}
        return each_text(value, self._text)

    def _text(self, text: str, key: str) -> str:
        if text and (_PRIVATE_KEY.fullmatch(key) or _is_local_path(text, key)):
            return REMOVED
        if self._token:
            text = text.replace(self._token, REMOVED)
        if key.endswith("name_or_path") and "://" not in text:  # an id on the Hub, which may hold the user's name
            return text
        text = _PATH_IN_TEXT.sub(REMOVED, text)
        return text if key == MAPPING_KEY else self._names.sub(REMOVED, text)


def _is_local_path(text: str, key: str) -> bool:
    if re.match(_PATH_START, text):
        return True
    if "://" in text or not re.search(r"\w", text):
        return False
    named_so, separators = bool(_PATH_KEY.fullmatch(key)), len(re.findall(r"[/\\]", text))
    if (named_so or separators) and os.path.exists(text):
        return True
    # "owner/name" may be an id on the Hub.
    is_file = separators == 1 and re.search(r"\.[a-z]{2,7}$", text) is not None
    return named_so and (separators > 1 or is_file or text.startswith("/"))
