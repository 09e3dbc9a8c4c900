"""Which of a PEFT model's tensors make up its adapters, and under which names PEFT reads them."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainer.core.weights import is_sharded, plain_parameters, plain_state
from trainer.export import weights as export_weights

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
WRAPPERS = re.compile(r"^base_model\.model\.|\.base_layer|\.original_module|\.modules_to_save\.\w+")  # in a name


def active_adapter(model: Any) -> str | None:
    """Of a `PeftModel`, or of a Transformers model after `add_adapter`."""
    if getattr(model, "_hf_peft_config_loaded", False) is True:
        return next(iter(model.active_adapters()), None)
    name = getattr(model, "active_adapter", None) if hasattr(model, "peft_config") else None
    return name if isinstance(name, str) else None


def describe(model: Any, active: str) -> dict[str, Any]:
    """The active adapter, with the `others` by name."""
    others = {name: _describe_one(model, name) for name in model.peft_config if name != active}
    return _describe_one(model, active) | ({"others": others} if others else {})


def _describe_one(model: Any, name: str) -> dict[str, Any]:
    """Each of the adapter's tensors is given by its name in the model, or itself if PEFT derives it."""
    import peft

    config = model.peft_config[name]
    # PEFT would gather a sharded tensor, and only its name is wanted.
    state = {k: torch.empty(v.shape, device="meta") if is_sharded(v) else v for k, v in plain_state(model).items()}
    names = {id(tensor): key for key, tensor in state.items()}
    is_resized = _is_resized(model, config.base_model_name_or_path)
    own = peft.get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=is_resized)
    adapter = {key: names.get(id(tensor), tensor) for key, tensor in own.items()}
    taken = {each for each in adapter.values() if isinstance(each, str)}
    trained = [key for key, each in plain_parameters(model).items() if each.requires_grad]
    beside = (key for key in (*trained, *_missing_from_the_base(model, config)) if key not in taken)
    adapter |= {key: key for key in beside if model.peft_config.keys().isdisjoint(key.split("."))}
    prefix = "base_model.model." * (getattr(model, "_hf_peft_config_loaded", False) is True)
    text = json.dumps(config.to_dict() | {"inference_mode": True}, indent=2, default=_as_json)
    return {"files": {CONFIG_FILE: text}, "adapter": {prefix + key: each for key, each in adapter.items()}}


def _missing_from_the_base(model: Any, config: Any) -> list[str]:
    """The parameters of a part that the base's files lack, such as a pooler. Each load would draw other values."""
    stored = stored_weights(config.base_model_name_or_path, config.revision) if config.base_model_name_or_path else {}
    if not (parts := {part for name in stored for part in name.split(".")}):
        return []
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    prefix = f"{getattr(inner, 'base_model_prefix', '')}."
    own = (name for name in plain_parameters(model) if ".original_module." not in name)
    own = (name for name in own if name.startswith("base_model.") or inner is model)
    paths = {name: WRAPPERS.sub("", name).removeprefix(prefix).split(".") for name in own}
    return [name for name, path in paths.items() if len(path) > 1 and path[0] not in parts]


def stored_weights(base: str, revision: str | None) -> dict[str, Any]:
    """A base's safetensors, unread, if they are on this machine."""
    from huggingface_hub import try_to_load_from_cache

    for file in (export_weights.MODEL_FILE, export_weights.INDEX_FILE):
        with contextlib.suppress(OSError, ValueError):  # it is no id on the Hub, or not all of it is here
            path: Any = os.path.join(base, file)
            path = path if os.path.isdir(base) else try_to_load_from_cache(base, file, revision=revision)
            if isinstance(path, str):
                return export_weights.read(path, lazily=True)
    return {}


def _as_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _is_resized(model: Any, base: str | None) -> bool:
    """Whether the embeddings have rows that the base lacks. PEFT's own test would ask the Hub at each save."""
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if not size or not base:
        return False
    return _vocabulary_size(base) not in (None, size)


def _vocabulary_size(base: str) -> int | None:
    from transformers import PretrainedConfig

    try:
        stored, _ = PretrainedConfig.get_config_dict(base, local_files_only=True)
    except (OSError, ValueError):  # it was not loaded from there
        return None
    size: int | None = stored.get("vocab_size")
    return size


def _tensors(described: Mapping[str, Any]) -> Iterator[Any]:
    for each in (described, *described.get("others", {}).values()):
        yield from each.get("adapter", {}).values()


def tensor_names(described: Mapping[str, Any]) -> list[str]:
    return [each for each in _tensors(described) if isinstance(each, str)]


def has_derived_tensors(described: Mapping[str, Any]) -> bool:
    return not all(isinstance(each, str) for each in _tensors(described))


def has_tensors_of_the_base(described: Mapping[str, Any]) -> bool:
    """Such as a norm that is trained beside the adapter. PEFT stores its own under other names."""
    return any(isinstance(each, str) and key.endswith(each) for key, each in described["adapter"].items())


def beyond_the_base(model: Any) -> set[str]:
    """The tensors that a pretrained base does not give, frozen or not. PEFT keeps the original of a new head."""
    if (active := active_adapter(model)) is None:
        return set()
    originals = (name for name in plain_parameters(model) if ".original_module." in name)
    return {*tensor_names(describe(model, active)), *originals}
