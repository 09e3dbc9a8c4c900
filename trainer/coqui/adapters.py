"""How a model's own methods are called: as Coqui's trainer 0.4 does, or as 0.3 did. Chosen once per model."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from trainer.config import TrainerConfig
from trainer.context import RunContext
from trainer.coqui.steps import ModelSteps
from trainer.core.methods import own_method, parameter_names, takes_positional
from trainer.core.one_or_many import OneOrMany
from trainer.core.weights import TensorNames
from trainer.engine.adapter import NOT_GIVEN
from trainer.engine.results import Result
from trainer.engine.steps import Step, StepFunction
from trainer.hooks.base import CALLBACKS
from trainer.hooks.dispatcher import Dispatcher, Listener
from trainer.model import TrainerModel
from trainer.optim import factories

_LOG_ARGUMENTS = {"train_log": 4, "eval_log": 4, "test_log": 3}  # 0.3 passed the assets too
_TELLING_METHODS = ("get_data_loader", "get_train_data_loader", "test_run", *_LOG_ARGUMENTS)


def optimizer_class(name: str) -> type:
    """Coqui TTS means its own RAdam, which differs from torch's."""
    if name.lower() == "radam" and "TTS" in sys.modules:
        own: type = importlib.import_module("TTS.utils.radam").RAdam
        return own
    return factories.optimizer_class(name)


class Coqui04Adapter:
    """The `ModelAdapter` for models written to Coqui's trainer 0.4, and for plain modules, which lack the methods."""

    def __init__(self, model: nn.Module, run: RunContext, assets: dict[str, Any]) -> None:
        self.model: Any = model
        self._run = run
        self._processes = run.processes
        self._assets = assets

    @property
    def trainer(self) -> Any:
        """For the model's methods that take it."""
        return self._run.trainer()

    @functools.cached_property
    def format_on_cpu(self) -> Callable[[Any], Any] | None:
        return own_method(self.model, "format_batch")

    @functools.cached_property
    def format_on_device(self) -> Callable[[Any], Any] | None:
        own = own_method(self.model, "format_batch_on_device")
        if not isinstance(self.model, TrainerModel):
            return own
        return (lambda batch: own(_contiguous(batch))) if own else _contiguous

    @functools.cached_property
    def edits_losses(self) -> bool:
        return self.has("before_backward_pass")

    @functools.cached_property
    def edits_gradients(self) -> bool:
        return self.has("before_gradient_clipping")

    @property
    def trains_all_modules(self) -> bool:
        """Coqui's trainer puts the whole model in train mode, whatever its constructor left in eval mode."""
        return isinstance(self.model, TrainerModel)

    def has(self, name: str) -> bool:
        return own_method(self.model, name) is not None

    def before_backward(self, losses: Result, optimizers: OneOrMany) -> None:
        self.model.before_backward_pass(losses, self.shaped(optimizers))

    def before_clipping(self) -> None:
        if self.edits_gradients:
            self.model.before_gradient_clipping()

    def log_evaluation(self, batch: Any, outputs: Any, dashboard: object, step: int) -> None:
        self.log("eval_log", batch, outputs, logger=dashboard, step=step)

    def test(self) -> Callable[[object, int], None] | None:
        outputs = self._run_test()
        if outputs is NOT_GIVEN:
            return None
        return lambda dashboard, step: self.log("test_log", outputs, logger=dashboard, step=step)

    def ask(self, name: str, *args: Any) -> Any:
        """Call an optional method. NotImplementedError, from any depth, means that the model has none."""
        method = own_method(self.model, name)
        try:
            return NOT_GIVEN if method is None else method(*args)
        except NotImplementedError:
            return NOT_GIVEN

    def prepare_for_training(self) -> None:
        """Before the criterion and the optimizers are made."""

    def tensors_to_skip(self, config: TrainerConfig) -> TensorNames:
        """Those that `restore_path` is to leave as they are."""
        return TensorNames(config.restore_skip, getattr(config, "reinit_layers", None) or ())

    def optimizer_class(self, name: str) -> type:
        return optimizer_class(name)

    def step(self, criteria: OneOrMany, optimizers: int) -> Step | None:
        return ModelSteps(self, criteria, optimizers, self._run.step).step()

    def evaluation_step(self, criteria: OneOrMany, optimizers: int) -> StepFunction | None:
        return ModelSteps(self, criteria, optimizers, self._run.step).evaluation()

    def add_listeners(self, hooks: Dispatcher, owners: Iterable[object]) -> None:
        for owner in {id(each): each for each in owners}.values():
            for name in CALLBACKS:
                if method := own_method(owner, name):
                    hooks.listen(name, Listener(method, f"{type(owner).__name__}.{name}"))

    def has_loaders(self) -> bool:
        return self.has("get_data_loader")

    def data_loader(self, config: TrainerConfig, samples: Any, is_eval: bool, verbose: bool) -> Any:
        values = {"config": config, "is_eval": is_eval, "samples": samples, "verbose": verbose}
        return _call_with(self.model.get_data_loader, values)

    def shaped(self, items: OneOrMany) -> Any:
        """The form in which the model gets the optimizers."""
        return items

    def criterion(self, criteria: OneOrMany, optimizer_idx: int | None) -> Any:
        if len(criteria) > 1 and optimizer_idx is None:
            return criteria.as_given()
        return criteria[min(optimizer_idx or 0, len(criteria) - 1)] if criteria else None

    def merge_outputs(self, outputs: list[Any]) -> Any:
        """The outputs of several optimizers, as the log methods get them."""
        merged: dict[str, Any] = {}
        for index, each in enumerate(outputs):
            named = each if isinstance(each, dict) else {} if each is None else {"outputs": each}
            merged.update({f"{key}_{index}": value for key, value in named.items()})
        return merged if any(each is not None for each in outputs) else None

    def log(self, name: str, *args: Any, logger: object, step: int) -> None:
        self.ask(name, *args, logger, step)

    def can_test(self) -> bool:
        return self.has("test_run")

    def _run_test(self) -> Any:
        return self.ask("test_run", self.trainer)


class Coqui03Adapter(Coqui04Adapter):
    """Models written for coqui-tts-trainer 0.3: they get assets, and lists or dicts just as they made them."""

    def prepare_for_training(self) -> None:
        self.ask("init_for_training")

    def has_loaders(self) -> bool:
        return super().has_loaders() or self.has("get_train_data_loader")

    def data_loader(self, config: TrainerConfig, samples: Any, is_eval: bool, verbose: bool) -> Any:
        count, rank = self._processes.world_size, self._processes.rank
        if special := own_method(self.model, "get_eval_data_loader" if is_eval else "get_train_data_loader"):
            given = [config, self._assets, samples, verbose, count, rank]
            return special(*(given if takes_positional(special, len(given)) else given[:-1]))
        values = {"config": config, "assets": self._assets, "is_eval": is_eval, "samples": samples}
        values |= {"verbose": verbose, "num_gpus": count, "rank": rank}
        return _call_with(self.model.get_data_loader, values)

    def shaped(self, items: OneOrMany) -> Any:
        return items.as_given()

    def criterion(self, criteria: OneOrMany, optimizer_idx: int | None) -> Any:
        return criteria.as_given()

    def merge_outputs(self, outputs: list[Any]) -> Any:
        return outputs

    def log(self, name: str, *args: Any, logger: object, step: int) -> None:
        self.ask(name, *args, logger, self._assets, step)

    def can_test(self) -> bool:
        return super().can_test() or self.has("test")

    def _run_test(self) -> Any:
        trainer = self.trainer
        outputs = self.ask("test_run", self._assets)
        if outputs is not NOT_GIVEN or not self.has("test"):
            return outputs
        samples = trainer.test_samples or trainer.eval_samples
        if special := own_method(self.model, "get_test_data_loader"):
            given = [trainer.config, self._assets, samples, False, self._processes.world_size, self._processes.rank]
            loader = special(*given[: len(parameter_names(special))])
        else:
            loader = (
                trainer.get_eval_dataloader(samples, verbose=False) if trainer.test_samples else trainer.eval_loader
            )
        return self.ask("test", self._assets, loader, None)


def _call_with(method: Callable[..., Any], values: dict[str, Any]) -> Any:
    parameters = inspect.signature(method).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return method(**{name: value for name, value in values.items() if takes_any or name in parameters})


def _is_of_03(model: nn.Module, has_assets: bool) -> bool:
    """Several methods have one signature in both styles and get different things, so the others have to tell."""
    own = {name: method for name in _TELLING_METHODS if (method := own_method(model, name))}
    names = {name for method in own.values() for name in parameter_names(method)}
    log_counts = [takes_positional(own[name], count) for name, count in _LOG_ARGUMENTS.items() if name in own]
    if names & {"assets", "num_gpus", "rank"} or not all(log_counts) or "get_train_data_loader" in own:
        return True
    # Only 0.3 took `training_assets` and called `init_for_training`, but a ported model may have kept either.
    is_of_04 = log_counts or "trainer" in names or "get_data_loader" in own
    return not is_of_04 and (has_assets or own_method(model, "init_for_training") is not None)


def adapter_for(model: nn.Module, run: RunContext, assets: dict[str, Any]) -> Coqui04Adapter:
    style = Coqui03Adapter if _is_of_03(model, bool(assets)) else Coqui04Adapter
    return style(model, run, assets)


def _contiguous(batch: Any) -> Any:
    """Coqui's trainer does this to a batch's own entries, and its models call `view` on them."""
    if type(batch) is dict:
        return dict(zip(batch, _contiguous(list(batch.values())), strict=True))
    if type(batch) in (list, tuple):
        is_strided = [torch.is_tensor(each) and each.layout is torch.strided for each in batch]
        return type(batch)(
            each.contiguous() if strided else each for each, strided in zip(batch, is_strided, strict=True)
        )
    return batch
