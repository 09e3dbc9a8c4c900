"""Coqui's small helpers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.checkpoints import provenance, run_folder
from trainer.coqui.means import KeepAverage
from trainer.core import storage
from trainer.run import restore

__all__ = [
    "KeepAverage",
    "count_parameters",
    "get_commit_hash",
    "get_cuda",
    "get_experiment_folder_path",
    "get_git_branch",
    "is_pytorch_at_least_2_3",
    "is_pytorch_at_least_2_4",
    "remove_experiment_folder",
    "set_partial_state_dict",
    "to_cuda",
]


def is_pytorch_at_least_2_3() -> bool:
    """True on every torch that this package supports."""
    return bool(torch.__version__ >= "2.3")  # torch's string type compares as a version


def is_pytorch_at_least_2_4() -> bool:
    """True on every torch that this package supports."""
    return bool(torch.__version__ >= "2.4")


def get_cuda() -> tuple[bool, torch.device]:
    """Whether there is a GPU, and the device to use."""
    present = torch.cuda.is_available()
    return present, torch.device("cuda", torch.cuda.current_device()) if present else torch.device("cpu")


def to_cuda(x: Any) -> Any:
    """The tensor `x`, contiguous and on the GPU if there is one. Anything else comes back as it is."""
    return x.contiguous().to(get_cuda()[1]) if isinstance(x, torch.Tensor) else x


def get_git_branch() -> str:
    """The branch of the running script's repository, or "unknown"."""
    return provenance.git("branch", "--show-current") or "unknown"


def get_commit_hash() -> str:
    """The short commit of the running script's repository, or seven zeros."""
    return provenance.git("rev-parse", "--short", "HEAD") or "0" * 7


def get_experiment_folder_path(root_path: storage.Location, model_name: str) -> Path:
    """A path in `root_path` for a new run of `model_name`, named as ours are. The folder is not made."""
    return Path(root_path, run_folder.stamped_name(model_name))


def remove_experiment_folder(experiment_path: storage.Location) -> None:
    """Remove the folder `experiment_path`, unless a `.pth` file is anywhere in it. The trainer never calls this."""

    def holds_weights(path: str) -> bool:
        inside = (storage.join(path, name) for name in storage.names(path))
        return path.endswith(".pth") or (storage.is_folder(path) and any(map(holds_weights, inside)))

    if not holds_weights(storage.normalise(experiment_path)):
        storage.remove(experiment_path)


def count_parameters(model: nn.Module) -> int:
    """The number of trainable values in `model`."""
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


def set_partial_state_dict(
    model_dict: dict[str, Any], checkpoint_state: Mapping[str, Any], config: Any
) -> dict[str, Any]:
    """Put into `model_dict` each tensor of `checkpoint_state` that has the same name and shape.

    Those that the `config`'s `reinit_layers` names are left out.
    """
    model_dict |= restore.fitting_weights(model_dict, checkpoint_state, getattr(config, "reinit_layers", None) or ())
    return model_dict
