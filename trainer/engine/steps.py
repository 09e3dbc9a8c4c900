"""How a batch becomes a loss: by `forward` and `compute_loss`, by a function, or by the model's own methods."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.context import RunContext
from trainer.core import batches
from trainer.core.methods import parameter_names, takes_positional
from trainer.core.state import StepContext
from trainer.engine import results
from trainer.engine.adapter import ModelAdapter
from trainer.engine.results import Result
from trainer.errors import SettingError

if TYPE_CHECKING:
    from trainer.base import BaseTrainer
    from trainer.engine.joint_update import JointStep

StepFunction = Callable[[Any], Result]


@dataclass
class Step:
    """The way in which the user has written the step, as two functions of a prepared batch."""

    train: StepFunction
    evaluate: StepFunction | None
    source: str  # for the start-up summary
    calls_forward: bool = False  # and `compute_loss`
    is_default: bool = False  # it calls those two, and no subclass computes the loss
    is_manual: bool = False  # it calls backward and steps the optimizers itself
    # Whether one loss serves all optimizers. With None it does unless the step reads `optimizer_idx`.
    shares_loss: bool | None = True
    has_own_evaluation: bool = False  # a function or an override
    evaluates_forward: bool = False  # by `forward` and `compute_loss` alone
    predict: Callable[[Any], Any] | None = None  # in place of `forward`
    joint: "JointStep | None" = None  # the same function, under a `JointTask`
    replaces: str | None = None  # the `source` of the job's own step, where overrides have taken its place
    compiled_training_step: "Callable[[BaseTrainer, Any], object] | None" = None  # of a subclass


def default_loss_refused(replaced: str) -> SettingError:
    return SettingError(
        f"An override of forward or compute_loss takes the place of the job's own step ({replaced}), whose loss the "
        "default compute_loss cannot give. To replace that step, write the loss in compute_loss, without super(). To "
        "keep it, look at its loss in a hook's after_loss, and predict with predict_step=."
    )


def other_entries_for(compute_loss: Callable[..., Any]) -> Callable[[Any], Result]:
    """Finds those of a batch's entries, beside its labels, that `compute_loss` takes."""
    names = parameter_names(compute_loss)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(compute_loss).parameters.values())
    taken = {"self", "labels", "label", *names[:2]}

    def other_entries(batch: Any) -> Result:
        named = batches.named_parts(batch) or {}
        wanted = (key for key in named if isinstance(key, str) and key not in taken and (takes_any or key in names))
        return {key: named[key] for key in wanted}

    return other_entries


def function_step(function: object, name: str, run: RunContext) -> StepFunction:
    if not callable(function) or not takes_positional(function, 2):
        raise SettingError(f"{name} must be a function of (batch, trainer).")
    return lambda batch: results.from_step(function(batch, run.trainer()), name)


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
