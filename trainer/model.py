"""`TrainerModel`: a module that says how it is trained, and carries the history of that."""

import abc
import copy
import inspect
import os
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from trainer.checkpoints import format as checkpoint_format
from trainer.core import torch_internals
from trainer.core.methods import with_placeholders
from trainer.core.model_record import ModelRecord
from trainer.core.serialization import is_plain_data
from trainer.core.weights import load_plain_state, plain_state
from trainer.errors import CheckpointError

__all__ = ["TrainerModel"]


class _Default:
    """A computed attribute that gives way to anything that a subclass stores under its name."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type) -> Any:
        if model is None:
            return self
        try:
            return nn.Module.__getattr__(model, self._name)  # a parameter, buffer or submodule
        except AttributeError:
            return self._compute(model)


def _whole_history(model: Any) -> list[dict[str, Any]]:
    record: ModelRecord = model._training_record
    return record.earlier_history + record.history


@with_placeholders
class TrainerModel(nn.Module, abc.ABC):
    """Define the methods that you need. One that you leave out is skipped, or replaced by the trainer's default.

    A method that has a `trainer` argument is given the `Trainer` that runs the model.

    Attributes:
        history: A dict for each epoch, over all runs that have trained this model.
        current_epoch: The whole epochs in that history.
        device: That of the first parameter or buffer.
        inference_state: A dict of what inference needs besides the weights, such as class names. It is saved.
    """

    history: Any = _Default(_whole_history)
    current_epoch: Any = _Default(lambda model: sum(not entry.get("partial") for entry in _whole_history(model)))
    device: Any = _Default(lambda model: next(iter([*model.parameters(), *model.buffers()]), torch.empty(0)).device)
    inference_state: Any = _Default(lambda model: model._training_record.inference_state)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        vars(model)["_training_record"] = _record_arguments(cls, args, kwargs)
        return model

    def __setattr__(self, name: str, value: Any) -> None:
        # Several Coqui TTS models copy each field of their config onto themselves. Two of ours are names that they
        # already use: a `device` property without a setter, and torch's `compile` method.
        own = getattr(type(self), name, None) if name == "device" else None
        is_read_only = isinstance(own, property) and own.fset is None and isinstance(value, str | None)
        if not (is_read_only or (name == "compile" and isinstance(value, bool))):
            super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        self._make_room(name, torch_internals.buffers_of(self))
        super().register_buffer(name, tensor, persistent)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._make_room(name, torch_internals.parameters_of(self))
        super().register_parameter(name, param)

    def _make_room(self, name: str, registry: dict[str, Any]) -> None:
        if isinstance(getattr(type(self), name, None), _Default):
            registry.setdefault(name, None)  # torch refuses a name that already has a value

    # Data

    def get_data_loader(self, config: Any, *, is_eval: bool = False, samples: Any = None, verbose: bool = True) -> Any:
        """A loader for the trainer's `train_samples` or `eval_samples`.

        Args:
            config: The run's config.
            is_eval: Which of the two it is for.
            samples: Those that the trainer was given.
            verbose: Whether the model should describe the data.
        """
        raise NotImplementedError

    def format_batch(self, batch: Any) -> Any:
        """Shape the raw `batch`, on the CPU."""
        return batch

    def format_batch_on_device(self, batch: Any) -> Any:
        """Finish the `batch` on the device, outside autocast."""
        return batch

    # Steps

    def train_step(self, batch: Any, criterion: Any, optimizer_idx: int | None = None) -> tuple[Any, Any]:
        """Return `(outputs, losses)`, with `losses["loss"]` to minimise. `(None, None)` skips the update.

        Args:
            batch: Formatted, and on the device.
            criterion: What `get_criterion` or the trainer's argument gave.
            optimizer_idx: Given only with several optimizers. The step is called for each in turn.
        """
        raise NotImplementedError

    def eval_step(self, batch: Any, criterion: Any, optimizer_idx: int | None = None) -> tuple[Any, Any]:
        """As `train_step`, with its `batch`, `criterion` and `optimizer_idx`. That is used in its absence."""
        return self.train_step(batch, criterion, *(() if optimizer_idx is None else (optimizer_idx,)))

    def optimize(self, batch: Any, trainer: Any) -> tuple[Any, Any]:
        """The whole cycle for one `batch`: forward, `scaled_backward`, `step` and `zero_grad`."""
        raise NotImplementedError

    def scaled_backward(self, loss: torch.Tensor, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Backward for `optimize`. It leaves unscaled gradients in `.grad`, averaged over the processes.

        Args:
            loss: Divide it yourself if you accumulate.
            trainer: The one that `optimize` was given.
            *args: For Coqui's order of arguments, in which the trainer comes later.
            **kwargs: The same.
        """
        # Coqui's README writes (loss, None, trainer).
        next(each for each in (trainer, *args, *kwargs.values()) if hasattr(each, "grad_accum_steps")).backward(loss)

    def before_backward_pass(self, loss_dict: dict[str, Any], optimizer: Any) -> None:
        """Sees the live, unscaled losses in `loss_dict`, and the trainer's `optimizer`."""

    def before_gradient_clipping(self) -> None:
        """Sees the unscaled gradients of an update."""

    # What the trainer would otherwise build from the config

    def get_criterion(self) -> Any:
        """A loss object, or a list or dict of them. The steps are given it."""
        raise NotImplementedError

    def get_optimizer(self) -> Any:
        """An optimizer, or a list or dict of them."""
        raise NotImplementedError

    def get_lr(self) -> Any:
        """The rate for an optimizer that is built by name, in place of `config.lr`."""
        raise NotImplementedError

    def get_scheduler(self, optimizer: Any) -> Any:
        """A scheduler for `optimizer`, which is what `get_optimizer` gave, or one for each."""
        raise NotImplementedError

    # Figures and audio for dashboards

    def train_log(self, batch: Any, outputs: Any, logger: Any, steps: int) -> None:
        """Called every `log_model_step` steps.

        Args:
            batch: The step's formatted batch.
            outputs: What the step returned beside its losses.
            logger: The dashboards, with `train_figures` and `train_audios`.
            steps: The steps done.
        """

    def eval_log(self, batch: Any, outputs: Any, logger: Any, steps: int) -> None:
        """Called with each evaluation's last `batch`. `outputs`, `logger` and `steps` are as for `train_log`."""

    def test_run(self, trainer: Any) -> Any:
        """Called after each epoch, in eval mode. The result goes to `test_log`."""

    def test_log(self, outputs: Any, logger: Any, steps: int) -> None:
        """Called with the `outputs` of `test_run`. `logger` and `steps` are as for `train_log`."""

    # Events

    def on_init_start(self, trainer: Any) -> None:
        """The optimizers exist; no weights have been restored yet."""

    def on_init_end(self, trainer: Any) -> None:
        """Weights have been restored."""

    def on_epoch_start(self, trainer: Any) -> None:
        """Before the loader is built."""

    def on_train_epoch_start(self, trainer: Any) -> None:
        """After `model.train()`."""

    def on_train_step_start(self, trainer: Any) -> None:
        """Before the batch is formatted."""

    def on_train_step_end(self, trainer: Any) -> None:
        """After the batch, and any update that it completes."""

    def on_train_epoch_end(self, trainer: Any) -> None:
        """Before the evaluation."""

    def on_epoch_end(self, trainer: Any) -> None:
        """After the evaluation, the test run and the best model."""

    def on_keyboard_interrupt(self, trainer: Any) -> None:
        """A signal has stopped the run."""

    # One file

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, best weights, optimizer, schedule, history and provenance into the file `path`."""
        record = vars(self)["_training_record"]
        training_state = record.training_state(self) if record.training_state else {}
        if training_state is not None:  # None on all processes but the main one
            own = {"model": plain_state(self), "about_model": checkpoint_format.about_model(self)}
            checkpoint_format.write(path, {**training_state, **own})

    @classmethod
    def resume(cls, path: str | os.PathLike[str], device: Any = None, **other_arguments: Any) -> Self:
        """Rebuild a model, with its history.

        Args:
            path: A file from `save`, a checkpoint or a run folder.
            device: Where to put it. The default is the CPU.
            **other_arguments: Supply or replace the constructor's recorded arguments.
        """
        saved = checkpoint_format.read(checkpoint_format.locate(path))
        about = saved.get("about_model", {})
        if device is not None and "device" in (*about.get("arguments", ()), *about.get("unrecorded", ())):
            other_arguments["device"] = device
        if missing := [name for name in about.get("unrecorded", ()) if name not in other_arguments]:
            raise CheckpointError(
                f"The argument {missing[0]!r} of {cls.__name__} was not plain data, so {path} does not hold it. "
                f"Pass it: {cls.__name__}.resume(path, {missing[0]}=...)."
            )
        positional, keywords = _call_form(cls, {**about.get("arguments", {}), **other_arguments})
        model = cls(*positional, **keywords)
        load_plain_state(model, saved["model"])
        record = vars(model)["_training_record"]
        checkpoint_format.load_about_model(model, about, torch.device("cpu" if device is None else device))
        record.history = saved.get("state", {}).get("history", [])
        rest = {key: value for key, value in saved.items() if key != "model"}
        record.training_state = lambda model: rest
        return model if device is None else model.to(device)

    def __repr__(self) -> str:
        history = _whole_history(self)
        if not history:
            return f"{super().__repr__()}\nNot trained yet."
        parts = [
            f"{kind} {name} {value:.4g}"
            for kind in ("train", "eval")
            for name, value in history[-1][kind].items()
            if isinstance(value, float)
        ]
        epochs = sum(not entry.get("partial") for entry in history)
        return f"{super().__repr__()}\nTrained for {epochs} epoch{'s' * (epochs != 1)}. Last: {', '.join(parts)}."


def _record_arguments(cls: type[nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelRecord:
    try:
        signature = inspect.signature(cls.__init__)
        bound = signature.bind(None, *args, **kwargs)
    except TypeError:  # the constructor is about to say so; or this is a copy, which brings its own record
        return ModelRecord()
    given = set(bound.arguments)
    bound.apply_defaults()  # a default may change in a later version of the class
    record = ModelRecord()
    for name, value in list(bound.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        for key, item in value.items() if kind is inspect.Parameter.VAR_KEYWORD else [(name, value)]:
            if kind is inspect.Parameter.VAR_POSITIONAL and not item:
                continue
            if is_plain_data(item):
                record.arguments[key] = copy.deepcopy(item)
            elif name in given:
                record.unrecorded.append(key)
    return record


def _call_form(cls: type[nn.Module], arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    has_star = any(each.kind is each.VAR_POSITIONAL and each.name in arguments for each in parameters)
    positional = []
    for each in parameters:
        if each.kind is each.VAR_POSITIONAL:
            positional += arguments.pop(each.name, ())
        elif each.kind is each.POSITIONAL_ONLY or (has_star and each.kind is each.POSITIONAL_OR_KEYWORD):
            positional.append(arguments.pop(each.name, each.default))
    return positional, arguments
