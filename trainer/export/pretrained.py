"""What lets `trainer export` write a folder for Transformers or PEFT, without the model's code."""

import json
import logging
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.core import storage
from trainer.core.weights import swapped_in
from trainer.export import adapters
from trainer.export import weights as export_weights
from trainer.export.install import files_in
from trainer.settings.privacy import without_secrets

log = logging.getLogger("trainer")

TOKENIZER_FOLDER = "tokenizer"


def can_save_pretrained(thing: object) -> bool:
    return callable(getattr(thing, "save_pretrained", None))


def _is_of_transformers(thing: object) -> bool:
    return any(base.__module__.startswith("transformers.") for base in type(thing).__mro__)


def describe(model: Any) -> dict[str, Any]:
    """For a checkpoint's `about_model`: the text of the model's config files, and the adapter's tensors."""
    if (active := adapters.active_adapter(model)) is not None:
        return {"pretrained": adapters.describe(model, active)}
    if not (_is_of_transformers(model) and _is_of_transformers(getattr(model, "config", None))):
        return {}
    name = type(model).__name__.removeprefix("FSDP")
    configs = {"config.json": json.loads(model.config.to_json_string()) | {"architectures": [name]}}
    configs["config.json"]["dtype"] = str(model.dtype).removeprefix("torch.")
    if model.can_generate() and model.generation_config is not None:
        configs["generation_config.json"] = json.loads(model.generation_config.to_json_string())
    files = {file: json.dumps(without_secrets(data), indent=2) for file, data in configs.items()}
    return {"pretrained": {"files": files}}


def derived_anew(about: dict[str, Any], model: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """`about_model` for other weights than the model's own."""
    if not adapters.has_derived_tensors(about.get("pretrained", {})):
        return about
    with swapped_in(model, weights):
        return about | describe(model)


def keep_tokenizer(tokenizer: Any, run_folder: str) -> None:
    if not can_save_pretrained(tokenizer):
        return
    try:
        with tempfile.TemporaryDirectory(prefix="trainer-") as scratch:
            tokenizer.save_pretrained(scratch)
            for name in files_in(Path(scratch)):
                storage.copy(Path(scratch, name), storage.join(run_folder, f"{TOKENIZER_FOLDER}/{name}"))
    except Exception as error:  # the libraries of tokenizers and stores have errors of their own
        log.warning("The tokenizer could not be kept in the run folder, so `trainer export` will lack it: %s", error)


def only_adapter(described: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: weights[name] for name in adapters.tensor_names(described) if name in weights}


def write(folder: Path, described: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    for name, text in described["files"].items():
        (folder / Path(name).name).write_text(text, encoding="utf-8")
    if (adapter := described.get("adapter")) is None:
        if weights:
            export_weights.write(folder / export_weights.MODEL_FILE, weights)
        return
    tensors = {key: weights.get(each) if isinstance(each, str) else each for key, each in adapter.items()}
    export_weights.write(
        folder / adapters.WEIGHTS_FILE, {key: each for key, each in tensors.items() if each is not None}
    )
    for name, other in described.get("others", {}).items():  # where PEFT puts them
        (inner := folder / re.sub(r"[^\w-]", "_", name)).mkdir()
        write(inner, other, weights)


def copy_tokenizer(run_folder: str, folder: Path) -> None:
    source = storage.join(run_folder, TOKENIZER_FOLDER)
    for name in storage.names(source):
        if storage.is_file(storage.join(source, name)):
            storage.copy(storage.join(source, name), folder / name)
