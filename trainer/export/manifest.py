"""The list of an export's files, by which the next export tells them from the user's own."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path, PureWindowsPath

from trainer.errors import CheckpointError
from trainer.export.adapters import CONFIG_FILE as ADAPTER_CONFIG_FILE
from trainer.export.adapters import WEIGHTS_FILE as ADAPTER_FILE
from trainer.export.weights import EXTRA_FILE, INFERENCE_FILE, OPTIMIZER_FILE, SCHEDULER_FILE

MANIFEST_FILE = ".exported.json"

_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
# An export of an earlier release has no list. One of the first files shows it, and it may have any of the others.
_SIGNS_OF_AN_EXPORT = ("train/trainer_state.yaml", "train/train_config.yaml")
_USUAL_FILES = (
    *_SIGNS_OF_AN_EXPORT,
    *(ADAPTER_CONFIG_FILE, ADAPTER_FILE, EXTRA_FILE, INFERENCE_FILE, "config.json", "generation_config.json"),
    *(f"train/{name}" for name in (OPTIMIZER_FILE, SCHEDULER_FILE, "dataset_config.yaml", "training_logs.csv")),
)


def encode(names: Collection[str]) -> bytes:
    return json.dumps({"files": sorted(set(names) - {MANIFEST_FILE})}, indent=2).encode() + b"\n"


def base_named_in(export: Path) -> str:
    """Of a new export that is an adapter. If that is its target, the earlier export there must stay."""
    path = export / ADAPTER_CONFIG_FILE
    return (json.loads(path.read_bytes()).get("base_model_name_or_path") or "") if path.is_file() else ""


class EarlierExport:
    """What an earlier export has put into a folder or a repository, whose top level holds the names in `top`."""

    def __init__(self, top: Collection[str], is_file: Callable[[str], bool], read: Callable[[str], bytes]) -> None:
        self._top = top
        names = _decode(read(MANIFEST_FILE)) if MANIFEST_FILE in top else None
        if names is None and any(map(is_file, _SIGNS_OF_AN_EXPORT)):
            names = [*_USUAL_FILES, *filter(_WEIGHTS.fullmatch, top)]
        self.files = [name for name in names or () if is_file(name)]

    def outdated_by(self, new: Collection[str]) -> list[str]:
        """The files to remove. Raises if one of the user's own would change what the new export loads as."""
        outdated = {*self.files}
        if any(map(_WEIGHTS.fullmatch, new)):
            if ADAPTER_CONFIG_FILE in self._top and ADAPTER_CONFIG_FILE not in (*outdated, *new):
                raise CheckpointError(
                    f"The target has an {ADAPTER_CONFIG_FILE} that no export wrote, and from_pretrained would apply "
                    "that adapter to this model. Move the adapter away, or export to another place."
                )
            outdated.update(filter(_WEIGHTS.fullmatch, self._top))  # the same file, whole or in parts
        return sorted(outdated - {*new})


def _decode(content: bytes) -> list[str] | None:
    try:
        paths = {name: PureWindowsPath(name) for name in json.loads(content)["files"]}  # it knows both separators
    except (ValueError, LookupError, TypeError):
        return None
    return [name for name, path in paths.items() if not path.anchor and ".." not in path.parts]
