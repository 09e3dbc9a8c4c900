"""The parts of a run's state that live in the model, its criteria, or tensors beside them."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoints import format as checkpoint_format
from trainer.config import TrainerConfig
from trainer.core import serialization, storage
from trainer.core.checksums import checksums_by_name, has_checksum
from trainer.core.modes import taking_trained_state, trained_state
from trainer.core.table import Stateful
from trainer.core.weights import load_plain_state, plain_name, plain_parameters, plain_state
from trainer.errors import CheckpointError
from trainer.export import adapters, pretrained
from trainer.hooks.loop import LoopHook
from trainer.optim.optimization import Optimization


class Weights(LoopHook, Stateful):
    """The model's `state_dict`, without the names of wrappers. A state must fit it exactly.

    Without `save_frozen`, a frozen parameter that still has its base value is stored as a checksum. The base is what
    the script built and `restore_path` filled in. Values decide, since a frozen teacher may be changed in place.
    One that is thawed later has its base value kept in memory, for going back to a file that has left it out.
    """

    KEYS = ("model", "frozen", "thawed")

    def __init__(self, model: nn.Module, config: TrainerConfig) -> None:
        self._model = model
        self._config = config
        self._base: dict[str, int] = {}
        self._base_path = ""
        self.is_idle = True  # until a parameter is left out
        self._left_out: dict[str, nn.Parameter] = {}  # of a file, and not thawed since
        self.thawed: dict[str, Tensor] = {}

    def note_base(self, path: str) -> None:
        self._base_path = path and storage.without_credentials(_lasting(path))
        if not self._config.save_frozen:
            self._base = _checksums_in(trained_state(self._model), _plain_parameters(self._model))

    def base_to_restore(self, saved: Mapping[str, Any], restore_path: str) -> str:
        """What must be read again before this checkpoint can be loaded, if anything."""
        frozen = saved.get("frozen")
        if not frozen or not (path := restore_path or frozen["restored_from"]):
            return ""
        return path if first_difference(self._model, frozen["checksums"]) else ""

    def state_dict(self) -> dict[str, Any]:
        state = trained_state(self._model)
        if self._config.save_frozen:
            return {"model": state}
        parameters = _plain_parameters(self._model)
        needed = {id(parameters.get(name)) for name in adapters.beyond_the_base(self._model)}  # under any tied name
        frozen = [name for name, each in parameters.items() if not (each.requires_grad or id(each) in needed)]
        sums = {k: v for k, v in _checksums_in(state, frozen).items() if v == self._base.get(k)}
        kept = {name: value for name, value in state.items() if name not in sums}
        self._note_left_out(sums)
        own: dict[str, Any] = {"frozen": {"checksums": sums, "restored_from": self._base_path}} if sums else {}
        thawed = sorted((self.thawed.keys() | self._left_out.keys()) - sums.keys())
        return {"model": kept} | own | ({"thawed": thawed} if thawed else {})

    def _note_left_out(self, names: Iterable[str]) -> None:
        parameters = _plain_parameters(self._model) if names else {}
        self._left_out |= {name: parameters[name] for name in names if name in parameters and name not in self.thawed}
        self.is_idle = not self._left_out

    def before_stepping(self, index: int) -> None:
        self._keep([name for name, each in self._left_out.items() if each.requires_grad])

    def _keep(self, names: Sequence[str]) -> None:
        state = trained_state(self._model) if names else {}
        for name in names:
            self._left_out.pop(name, None)
            if name in state and name not in self.thawed:
                self.thawed[name] = state[name].detach().to("cpu", copy=True)

    def state_to_inspect(self) -> dict[str, Any]:
        return {"model": trained_state(self._model)}

    def completed(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A file's weights, with the model's own for those that it has left out."""
        return completed(saved, self._model, self.thawed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weights = self.completed(state)
        self._keep(state.get("thawed", ()))
        self._note_left_out(state.get("frozen", {}).get("checksums", ()))
        self._base_path = self._base_path or state.get("frozen", {}).get("restored_from", "")
        try:
            with taking_trained_state(self._model):
                load_plain_state(self._model, weights)
        except RuntimeError as error:
            raise CheckpointError(
                f"The checkpoint does not fit this model. Use restore_path to take the weights that do. {error}"
            ) from error

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """The block may change a frozen parameter too."""
        whole = serialization.kept(trained_state(self._model))
        try:
            yield
        finally:
            self.load_state_dict({"model": whole()})


def completed(saved: Mapping[str, Any], model: nn.Module, thawed: Mapping[str, Tensor]) -> dict[str, Any]:
    sums = saved.get("frozen", {}).get("checksums", {})
    own = trained_state(model) | dict(thawed) if sums else {}
    if name := _first_difference(own, sums):
        raise CheckpointError(
            f"The checkpoint leaves out the frozen parameters (save_frozen=False), and this model's {name} is not "
            "the one that it was trained with. Build the model from the same base weights, in the same dtype."
        )
    return {name: own[name] for name in sums} | dict(saved["model"])


def _lasting(path: str) -> str:
    """The next launch may start in another folder."""
    return os.fspath(path) if "://" in os.fspath(path) else os.path.abspath(os.path.expanduser(path))


def _plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Those that have ordinary values, under each of their names."""
    named = model.named_parameters(remove_duplicate=False)
    return {plain_name(model, name): each for name, each in named if has_checksum(each)}


def _checksums_in(state: Mapping[str, Any], names: Iterable[str]) -> dict[str, int]:
    return checksums_by_name({name: state[name] for name in names if has_checksum(state.get(name))})


def first_difference(model: nn.Module, sums: Mapping[str, int]) -> str | None:
    return _first_difference(trained_state(model) if sums else {}, sums)


def _first_difference(state: Mapping[str, Any], sums: Mapping[str, int]) -> str | None:
    own = _checksums_in(state, sums)
    return next((name for name, value in sums.items() if own.get(name) != value), None)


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
        return checkpoint_format.about_model(self._model) | pretrained.describe(self._model)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        checkpoint_format.load_about_model(self._model, state, self._device)
