"""A step's result: one dict with `loss`, other scalars, and whatever the metrics and log methods need."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainer.core import batches
from trainer.tasks import Mean, logits_of

Result = dict[str, Any]


def from_step(returned: Any, source: str) -> dict[str, Any]:
    """What a function or an override returned, as a result."""
    if type(returned) is dict:
        return returned
    if isinstance(returned, Mapping):
        return dict(returned)
    if returned is None or isinstance(returned, torch.Tensor | Mean):
        return {} if returned is None else {"loss": returned}
    raise TypeError(f"{source} must return a dict with 'loss', not {type(returned).__name__}.")


def of_forward(loss: Any, outputs: Any, labels: Any) -> Result:
    """With any scalars among the model's `outputs`."""
    if loss is None:
        raise ValueError("compute_loss returned None. It must return the batch's mean loss.")
    result = {"loss": loss, "logits": logits_of(outputs), "labels": labels, "outputs": outputs}
    if not isinstance(outputs, torch.Tensor):
        result |= {name: value for name, value in _scalars_among(outputs).items() if name not in result}
    return result


def _scalars_among(outputs: Any) -> Result:
    named = outputs._asdict() if hasattr(outputs, "_asdict") else batches.named_parts(outputs) or {}
    return {
        name: value
        for name, value in named.items()
        if isinstance(name, str)
        and (isinstance(value, numbers.Real | Mean) or (torch.is_tensor(value) and not value.ndim))
    }


def scalar_loss(loss: Any) -> torch.Tensor:
    if type(loss) is Mean:
        loss = loss.value
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"The loss must be a tensor, not {type(loss).__name__}. Return it without .item().")
    if loss.ndim and loss.numel() != 1:
        raise ValueError(f"The loss must be a scalar, but has the shape {list(loss.shape)}. Take its mean.")
    return loss.reshape(()) if loss.ndim else loss


def missing_loss(result: Mapping[str, Any]) -> ValueError:
    found = [name for name in result if name != "outputs"]
    return ValueError(
        f"The step returned no 'loss'{f', only {found}' if found else ''}. Return a dict such as {{'loss': loss}}, "
        "or {'loss': None} to skip the update."
    )


def merged(results: list[dict[str, Any]], merge_outputs: Callable[[list[Any]], Any]) -> dict[str, Any]:
    """One result from those of several optimizers. `loss`, and a name that several use, gets the index added."""
    result = {}
    for index, each in enumerate(results):
        for name, value in each.items():
            if name != "outputs" and value is not None:
                shared = name == "loss" or sum(name in other for other in results) > 1
                result[f"{name}_{index}" if shared else name] = value
                if shared and name in ("logits", "labels"):
                    result[name] = value
    result["outputs"] = merge_outputs([each.get("outputs") for each in results])
    return result


def without_arrays(means: dict[str, Any]) -> dict[str, Any]:
    """An array is for the caller of `evaluate` and for hooks. It is not printed, and stays out of the history."""
    arrays = [name for name, each in means.items() if isinstance(each, list) or getattr(each, "shape", ()) != ()]
    return {name: each for name, each in means.items() if name not in arrays}


def as_numbers(means: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(means, dict):
        raise TypeError(f"inner_training_loop must return a dict of means, not {type(means).__name__}.")
    return {name: value.item() if getattr(value, "ndim", None) == 0 else value for name, value in means.items()}
