"""How a model's own methods are called: as Coqui's trainer 0.4 does, or as 0.3 did. Chosen once per model."""

import contextlib
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from trainer.core.one_or_many import OneOrMany
from trainer.model import TrainerModel
from trainer.parallel.processes import Processes

NOT_GIVEN: Any = object()
_LOG_ARGUMENTS = {"train_log": 4, "eval_log": 4, "test_log": 3}  # 0.3 passed the assets too
_TELLING_METHODS = ("get_data_loader", "get_train_data_loader", "test_run", *_LOG_ARGUMENTS)


def own_method(owner: Any, name: str) -> Any:
    """The method, if the owner has one other than `TrainerModel`'s placeholder."""
    method = getattr(owner, name, None)
    inherited = getattr(method, "__func__", None) is getattr(TrainerModel, name, NOT_GIVEN)
    return method if callable(method) and not isinstance(method, nn.Module) and not inherited else None


def parameter_names(function: Callable[..., Any] | None) -> list[str]:
    parameters = inspect.signature(function).parameters.values() if function else ()
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def takes_positional(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


class Coqui04Adapter:
    def __init__(self, model: nn.Module, assets: dict[str, Any], processes: Processes) -> None:
        self.model = model
        self._assets = assets
        self._processes = processes

    def ask(self, name: str, *args: Any) -> Any:
        """Call an optional method. NotImplementedError, from any depth, means that the model has none."""
        method = own_method(self.model, name)
        try:
            return NOT_GIVEN if method is None else method(*args)
        except NotImplementedError:
            return NOT_GIVEN

    def import_libraries(self) -> None:
        """Call before seeding. librosa imports `rich.style` as it loads its first clip, and that draws a number.

        In a continued run, the generator would be shifted at another step.
        """
        with contextlib.suppress(ImportError):
            importlib.import_module("rich.style")

    def prepare_for_training(self) -> None:
        """Before the criterion and the optimizers are made."""

    def has_loaders(self) -> bool:
        return own_method(self.model, "get_data_loader") is not None

    def data_loader(self, config: Any, samples: Any, is_eval: bool, verbose: bool) -> Any:
        values = {"config": config, "is_eval": is_eval, "samples": samples, "verbose": verbose}
        return _call_with(own_method(self.model, "get_data_loader"), values)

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

    def log(self, name: str, *args: Any, logger: Any, step: int) -> None:
        self.ask(name, *args, logger, step)

    def can_test(self) -> bool:
        return own_method(self.model, "test_run") is not None

    def test(self, trainer: Any) -> Any:
        return self.ask("test_run", trainer)


class Coqui03Adapter(Coqui04Adapter):
    """Models written for coqui-tts-trainer 0.3: they get assets, and lists or dicts just as they made them."""

    def prepare_for_training(self) -> None:
        self.ask("init_for_training")

    def has_loaders(self) -> bool:
        return super().has_loaders() or own_method(self.model, "get_train_data_loader") is not None

    def data_loader(self, config: Any, samples: Any, is_eval: bool, verbose: bool) -> Any:
        count, rank = self._processes.world_size, self._processes.rank
        if special := own_method(self.model, "get_eval_data_loader" if is_eval else "get_train_data_loader"):
            given = [config, self._assets, samples, verbose, count, rank]
            return special(*(given if takes_positional(special, len(given)) else given[:-1]))
        values = {"config": config, "assets": self._assets, "is_eval": is_eval, "samples": samples}
        values |= {"verbose": verbose, "num_gpus": count, "rank": rank}
        return _call_with(own_method(self.model, "get_data_loader"), values)

    def shaped(self, items: OneOrMany) -> Any:
        return items.as_given()

    def criterion(self, criteria: OneOrMany, optimizer_idx: int | None) -> Any:
        return criteria.as_given()

    def merge_outputs(self, outputs: list[Any]) -> Any:
        return outputs

    def log(self, name: str, *args: Any, logger: Any, step: int) -> None:
        self.ask(name, *args, logger, self._assets, step)

    def can_test(self) -> bool:
        return super().can_test() or own_method(self.model, "test") is not None

    def test(self, trainer: Any) -> Any:
        outputs = self.ask("test_run", self._assets)
        if outputs is not NOT_GIVEN or own_method(self.model, "test") is None:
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


def adapter_for(model: nn.Module, assets: dict[str, Any] | None, processes: Processes) -> Coqui04Adapter:
    style = Coqui03Adapter if _is_of_03(model, bool(assets)) else Coqui04Adapter
    return style(model, {} if assets is None else assets, processes)
