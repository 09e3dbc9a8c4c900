"""The default step of a plain module or a task, and steps that the user has written as functions."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import torch

from trainer.core import batches
from trainer.core.methods import parameter_names, takes_positional
from trainer.core.state import StepContext
from trainer.engine import results
from trainer.engine.protocols import ModelAdapter, Result, StepFunction
from trainer.errors import SettingError
from trainer.tasks import logits_of


def forward_step(
    forward: Callable[[Any], Any],
    compute_loss: Callable[..., Any],
    labels_of: Callable[[Any], Any],
    passes_batch: bool,
) -> StepFunction:
    """With `passes_batch`, `compute_loss` also gets those of a batch's other entries that it takes."""
    other_entries = _other_entries_for(compute_loss) if passes_batch else None

    def step(batch: Any) -> Result:
        labels = labels_of(batch)  # first, in case `forward` takes them out of the batch
        others = other_entries(batch) if other_entries else {}
        outputs = forward(batch)
        loss = compute_loss(outputs, labels, **others)
        if loss is None:
            raise ValueError("compute_loss returned None. It must return the batch's mean loss.")
        result = {"loss": loss, "logits": logits_of(outputs), "labels": labels, "outputs": outputs}
        if not isinstance(outputs, torch.Tensor):
            result |= {name: value for name, value in _scalars_among(outputs).items() if name not in result}
        return result

    return step


def _other_entries_for(compute_loss: Callable[..., Any]) -> Callable[[Any], Result]:
    names = parameter_names(compute_loss)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(compute_loss).parameters.values())
    taken = {"self", "labels", "label", *names[:2]}

    def other_entries(batch: Any) -> Result:
        named = batches.named_parts(batch) or {}
        wanted = (key for key in named if isinstance(key, str) and key not in taken and (takes_any or key in names))
        return {key: named[key] for key in wanted}

    return other_entries


def _scalars_among(outputs: Any) -> Result:
    named = outputs._asdict() if hasattr(outputs, "_asdict") else batches.named_parts(outputs) or {}
    return {
        name: value
        for name, value in named.items()
        if isinstance(name, str) and (isinstance(value, numbers.Real) or (torch.is_tensor(value) and not value.ndim))
    }


def function_step(function: object, name: str, trainer: object) -> StepFunction:
    if not callable(function) or not takes_positional(function, 2):
        raise SettingError(f"{name} must be a function of (batch, trainer).")
    return lambda batch: results.from_step(function(batch, trainer), name)


def for_each_optimizer(step: StepFunction, count: int, context: StepContext, adapter: ModelAdapter) -> StepFunction:
    """For evaluation, where no optimizer steps between the calls."""

    def each_in_turn(batch: Any) -> Result:
        parts = []
        for index in range(count):
            context.optimizer_idx = index
            parts.append(step(batch))
        context.optimizer_idx = 0
        return results.merged(parts, adapter.merge_outputs)

    return step if count == 1 else each_in_turn
