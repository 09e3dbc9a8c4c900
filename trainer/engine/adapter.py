"""What the trainer asks of a model beside `forward`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from trainer.config import TrainerConfig
from trainer.core.one_or_many import OneOrMany
from trainer.core.weights import TensorNames
from trainer.engine.results import Result
from trainer.hooks.dispatcher import Dispatcher

if TYPE_CHECKING:
    from trainer.engine.steps import Step, StepFunction

NOT_GIVEN: Any = object()


class ModelAdapter(Protocol):
    """Calls the optional methods of a model, by whatever conventions the model was written to."""

    # While the trainer is built

    @property
    def trains_all_modules(self) -> bool:
        """Whether an epoch puts the whole model in train mode, whatever the user left in eval mode."""

    def has(self, name: str) -> bool: ...

    def ask(self, name: str, *args: Any) -> Any:
        """Call an optional method, such as `get_optimizer`. Returns `NOT_GIVEN` if the model has none."""

    def has_loaders(self) -> bool: ...

    def data_loader(self, config: TrainerConfig, samples: Any, is_eval: bool, verbose: bool) -> Any: ...

    def prepare_for_training(self) -> None:
        """Let the model set itself up, before the criterion and the optimizers are made."""

    def tensors_to_skip(self, config: TrainerConfig) -> TensorNames:
        """Those that `restore_path` is to leave as they are."""

    def optimizer_class(self, name: str) -> type: ...

    def shaped(self, items: OneOrMany) -> Any:
        """The form in which the model gets the optimizers."""

    def step(self, criteria: OneOrMany, optimizers: int) -> "Step | None":
        """None if the model does not say how it is trained."""

    def evaluation_step(self, criteria: OneOrMany, optimizers: int) -> "StepFunction | None": ...

    def add_listeners(self, hooks: Dispatcher, owners: Iterable[object]) -> None:
        """Send the loop's events to those methods of the `owners` that are named for one."""

    # In the loop

    @property
    def edits_losses(self) -> bool:
        """Whether `before_backward` is to be called."""

    @property
    def edits_gradients(self) -> bool:
        """Whether `before_clipping` does anything."""

    @property
    def format_on_cpu(self) -> Callable[[Any], Any] | None: ...

    @property
    def format_on_device(self) -> Callable[[Any], Any] | None: ...

    def before_backward(self, losses: Result, optimizers: OneOrMany) -> None:
        """Let the model see, and change, the unscaled losses."""

    def before_clipping(self) -> None:
        """Let the model see, and change, an update's unscaled gradients."""

    def merge_outputs(self, outputs: list[Any]) -> Any:
        """The outputs of several optimizers' steps, as the model's log methods get them."""

    def log_evaluation(self, batch: Any, outputs: Any, dashboard: object, step: int) -> None:
        """Let the model draw an evaluation's last batch."""
