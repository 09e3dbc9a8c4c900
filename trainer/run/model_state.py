"""The parts of a run's state that live in the model, its criteria, or tensors beside them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoints import format as checkpoint_format
from trainer.core.modes import taking_trained_state, trained_state
from trainer.core.parts import Stateful
from trainer.core.weights import load_plain_state, plain_parameters, plain_state
from trainer.errors import CheckpointError
from trainer.optim.optimization import Optimization


class Weights(Stateful):
    """The model's `state_dict`, without the names of wrappers. A state must fit it exactly."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return trained_state(self._model)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            with taking_trained_state(self._model):
                load_plain_state(self._model, state)
        except RuntimeError as error:
            raise CheckpointError(
                f"The checkpoint does not fit this model. Use restore_path to take the weights that do. {error}"
            ) from error


class CriterionWeights(Stateful):
    """The state of each criterion that is a module. A criterion may gain or lose keys between launches."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules  # the model, then the criteria
        self.loaded: Sequence[Mapping[str, Any]] = ()

    def state_dict(self) -> list[dict[str, Any]]:
        return [plain_state(each) for each in self._modules[1:]]

    def load_state_dict(self, state: Sequence[Mapping[str, Any]]) -> None:
        self.loaded = state
        for criterion, own in zip(self._modules[1:], state, strict=False):
            load_plain_state(criterion, own, strict=False)


class TrainableFlags(Stateful):
    """The parameters' `requires_grad`, as the script launched them and as they are now.

    A script may set them until `before_fit` is over, so saved ones wait for that. One that it has changed since its
    last launch wins.
    """

    KEYS = ("trainable", "requires_grad")

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = self._flags()
        self._at_launch: dict[str, bool] | None = None
        self._waiting: Mapping[str, Mapping[str, bool]] | None = None

    def _flags(self) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in plain_parameters(self._model).items()}

    def _set(self, flags: Mapping[str, bool]) -> None:
        for name, parameter in plain_parameters(self._model).items():
            parameter.requires_grad_(flags.get(name, parameter.requires_grad))

    def launch(self) -> None:
        if self._at_launch is None:
            self._at_launch = own = self._flags()
            if saved := self._waiting:
                self._set(
                    {name: flag for name, flag in saved["now"].items() if own.get(name) == saved["launch"].get(name)}
                )
            self._waiting = None

    def state_dict(self) -> dict[str, Any]:
        """`trainable` has those that changed since the trainer was built. It is all that an older checkpoint has."""
        now = self._flags()
        return {
            "trainable": {name: flag for name, flag in now.items() if flag != self._as_built.get(name)},
            "requires_grad": self._waiting if self._at_launch is None else {"launch": self._at_launch, "now": now},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (whole := state.get("requires_grad")) is None:
            self._set(state.get("trainable", {}))
        elif self._at_launch is None:
            self._waiting = whole
        else:
            self._set(whole["now"])

    def reset(self) -> None:
        self._set(self._at_launch or self._as_built)
        self._waiting = None


class OutsideParameters(Stateful):
    """What is optimized but belongs to no module, such as a learnt temperature."""

    def __init__(self, modules: Sequence[nn.Module], optimization: Optimization) -> None:
        self._modules = modules
        self._optimization = optimization

    def state_dict(self) -> list[Tensor]:
        owned = {id(each) for module in self._modules for each in module.parameters()}
        return [each for each in self._optimization.all_parameters() if id(each) not in owned]

    def load_state_dict(self, state: Sequence[Tensor]) -> None:
        for own, value in zip(self.state_dict(), state, strict=False):
            own.detach().copy_(value)


class AboutModel(Stateful):
    """The model's class and size and, of a `TrainerModel`, its arguments, `inference_state` and earlier history."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        return checkpoint_format.about_model(self._model)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        checkpoint_format.load_about_model(self._model, state, self._device)
