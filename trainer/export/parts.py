"""Writing a sharded model's weights as several safetensors files with an index, never holding all of them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.core import liveness
from trainer.core.weights import whole
from trainer.export import weights as export_weights

LARGE = 100 << 20  # bytes. From this size on, a model is not gathered whole, and its optimizer is not exported.
_LARGEST_FILE = 2 << 30
_FEWEST_FILES = 8


def size_of(weights: Mapping[str, Any]) -> int:
    return sum(getattr(each, "nbytes", 0) for each in weights.values())


def write_parts(folder: Path | None, weights: Mapping[str, Any]) -> OSError | None:
    """Of sharded or stored tensors. Every process must call it, and the one with a `folder` writes.

    Its failure is returned, so that it takes part in all of the gathering.
    """
    tensors = {name: value for name, value in weights.items() if hasattr(value, "nbytes")}
    groups = _grouped(tensors, min(_LARGEST_FILE, size_of(tensors) // _FEWEST_FILES))
    files = {f"model-{number:05d}-of-{len(groups):05d}.safetensors": names for number, names in enumerate(groups, 1)}
    failure = None
    for file, names in files.items():
        part = export_weights.gathered({name: whole(tensors[name]) for name in names}, keep=folder is not None)
        liveness.beat()
        if folder is not None and failure is None:
            try:
                export_weights.write(folder / file, part)
            except Exception as error:  # safetensors has errors of its own
                failure = OSError(f"Could not write {file}: {error}")
        del part
    if folder is not None and failure is None:
        places = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": size_of(tensors)}, "weight_map": places}
        (folder / export_weights.INDEX_FILE).write_text(json.dumps(index, indent=2))
        if others := {name: value for name, value in weights.items() if name not in tensors}:
            export_weights.write_torch(folder / export_weights.EXTRA_FILE, {"model": others})
    return failure


def _grouped(tensors: Mapping[str, Any], limit: int) -> list[list[str]]:
    groups: list[list[str]] = []
    size = 0
    for name, tensor in tensors.items():
        if not groups or size + tensor.nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += tensor.nbytes
    return groups
