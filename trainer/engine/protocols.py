"""What the engine is handed of the user's code: the trainer's override points, and the model's own methods."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from trainer.core.one_or_many import OneOrMany

Result = dict[str, Any]  # `loss`, other scalars, and whatever the metrics and log methods need
StepFunction = Callable[[Any], Result]


@dataclass
class Overrides:
    """The trainer's override points, bound. `replaced` names those that a subclass has its own version of."""

    prepare_input_batch: Callable[[Any], Any]
    training_step: Callable[[Any], object]
    evaluation_step: Callable[[Any], object]
    optimization_step: Callable[[], object]
    forward: Callable[[Any], Any]
    backward: Callable[[torch.Tensor], object]
    compute_loss: Callable[..., Any]
    batch_weight: Callable[[Any], float]
    split_batch: Callable[[Any, int], list[Any]]
    count_tokens: Callable[[Any], int | None]
    replaced: set[str]


@dataclass
class Step:
    """The way in which the user has written the step, as two functions of a prepared batch."""

    train: StepFunction
    evaluate: StepFunction | None
    source: str  # for the start-up summary
    owns_update: bool = False  # it calls backward and steps the optimizers itself
    calls_forward: bool = False


class ModelAdapter(Protocol):
    """Calls the optional methods of a model, by whatever conventions the model was written to."""

    @property
    def edits_losses(self) -> bool:
        """Whether `before_backward` is to be called."""

    @property
    def edits_gradients(self) -> bool:
        """Whether `before_clipping` does anything."""

    def prepare_batch(self, batch: Any, device: torch.device) -> Any:
        """The raw batch, formatted and on the device."""

    def before_backward(self, losses: Result, optimizers: OneOrMany) -> None:
        """Let the model see, and change, the unscaled losses."""

    def before_clipping(self) -> None:
        """Let the model see, and change, an update's unscaled gradients."""

    def merge_outputs(self, outputs: list[Any]) -> Any:
        """The outputs of several optimizers' steps, as the model's log methods get them."""

    def log_evaluation(self, batch: Any, outputs: Any, dashboard: object, step: int) -> None:
        """Let the model draw an evaluation's last batch."""

    def can_test(self) -> bool: ...

    def test(self) -> Callable[[object, int], None] | None:
        """Run the model's own test. Returns a function that shows the result on a dashboard, at a step."""
