"""An exponential moving average of the weights."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from trainer.core import torch_internals
from trainer.core.buffers import saved_buffers
from trainer.core.weights import kind_of, laid_out_like, local_part, plain_parameters, plain_tensors
from trainer.errors import SettingError
from trainer.hooks.base import BaseHook

if TYPE_CHECKING:
    from trainer.base import BaseTrainer


class EMAHook(BaseHook):
    """After each update, `average = decay * average + (1 - decay) * weight`, starting from the first weights.

    Evaluation, the best model and export use the average. Training goes on from the raw weights.

    Args:
        decay: The share of the average that an update keeps.
        warmup: Keep at most `(1 + n) / (10 + n)` at update number `n`, so that the first weights fade quickly.
        buffers: Also average the saved floating-point buffers, such as BatchNorm's statistics.
        module: Average only this part of the model, such as a GAN's generator.
    """

    ord = -10
    same_on_all_processes = True
    _model: torch.nn.Module | None = None

    def __init__(
        self, decay: float = 0.9999, warmup: bool = False, buffers: bool = False, module: torch.nn.Module | None = None
    ) -> None:
        if not isinstance(decay, int | float) or not 0 <= decay <= 1:
            raise SettingError(f"decay must be a number from 0 to 1, not {decay!r}.")
        self.decay = decay
        self.warmup = warmup
        self.buffers = buffers
        self.module = module
        if buffers:  # an epoch's start is the last moment at which no step has changed them
            vars(self)["before_epoch"] = self._buffers_of
        self._take({})

    def _start_afresh(self, trainer: "BaseTrainer") -> None:
        if self.module is not None and not any(each is self.module for each in trainer.model.modules()):
            raise SettingError(f"The module of an EMAHook must be part of the model, unlike {self.module!r:.80}.")
        averages = self._averages if self._model is None else {}  # those that the script has loaded into a new hook
        self._model = trainer.model
        self._take(averages)

    def _take(self, averages: Mapping[str, torch.Tensor]) -> None:
        self._averages = dict(averages)
        self._parameters = {} if self._model is None else plain_parameters(self._model)  # under the averages' names
        self._waiting: dict[str, torch.nn.Parameter] | None = None  # frozen so far, so equal to their average
        self._tracked: dict[str, torch.nn.Parameter] = {}
        self._bound_at: tuple[int, ...] = ()

    def _follow_new_names(self) -> None:
        """Pruning or a parametrization keeps a parameter, under another name."""
        now = {} if self._model is None else plain_parameters(self._model)
        names = {id(each): name for name, each in now.items()}
        renamed = {old: new for old, each in self._parameters.items() if (new := names.get(id(each), old)) != old}
        self._parameters = now
        if renamed:
            self._averages, self._tracked = (_renamed(each, renamed) for each in (self._averages, self._tracked))
            self._waiting = self._waiting and _renamed(self._waiting, renamed)

    def before_update(self, trainer: "BaseTrainer") -> None:
        # The model may have got other parameters by the next epoch, or along with a new group in an optimizer.
        moment = (trainer.state.epoch, *(len(each.param_groups) for each in trainer.optimizer))
        if self._waiting is None or moment != self._bound_at:
            self._bound_at = moment
            self._follow_new_names()
            self._waiting, self._tracked = self._within_module(plain_parameters(trainer.model)), {}
            shapes = {name: each.shape for name, each in plain_tensors(trainer.model).items() if not is_lazy(each)}
            self._averages = {name: each for name, each in self._averages.items() if each.shape == shapes.get(name)}
        for name in [name for name, each in self._waiting.items() if each.requires_grad or name in self._averages]:
            if is_lazy(self._waiting[name]):
                continue
            self._tracked[name] = parameter = self._waiting.pop(name)
            start = laid_out_like(parameter, self._averages.get(name, parameter.detach()))
            # In half precision, steps this small would be rounded away.
            self._averages[name] = start.to(torch.promote_types(start.dtype, torch.float32), copy=True)

    def _within_module(self, tensors: dict[str, Any]) -> dict[str, Any]:
        if self.module is None:
            return tensors
        own = {id(each) for each in (*self.module.parameters(), *self.module.buffers())}
        return {name: each for name, each in tensors.items() if id(each) in own}

    def _buffers_of(self, trainer: "BaseTrainer") -> dict[str, torch.Tensor]:
        """Looked up each time, since a module may replace one. A new one starts its average."""
        named = {name.partition(":")[2]: each for name, each in saved_buffers([trainer.model]).items()}
        floating = {name: each for name, each in self._within_module(named).items() if each.is_floating_point()}
        for name, each in floating.items():
            start = self._averages.get(name)
            if start is None or (start.shape, start.device) != (each.shape, each.device):
                start = each if start is None or start.shape != each.shape else start
                self._averages[name] = start.to(each.device, torch.promote_types(each.dtype, torch.float32), copy=True)
        return floating

    def after_update(self, trainer: "BaseTrainer") -> None:
        count = trainer.state.updates_done
        share = 1 - (min(self.decay, (1 + count) / (10 + count)) if self.warmup else self.decay)
        if self._tracked:
            averages = [local_part(self._averages[name]) for name in self._tracked]
            weights = [local_part(each.detach()) for each in self._tracked.values()]
            if list(map(kind_of, averages)) == list(map(kind_of, weights)):
                torch_internals.lerp_each(averages, weights, share)
            else:  # one at a time, or there would be a float32 copy of the whole model
                for average, weight in zip(averages, weights, strict=True):
                    average.lerp_(weight.to(average.dtype), share)
        for name, each in self._buffers_of(trainer).items() if self.buffers else ():
            average = self._averages[name]
            value = each.detach().to(average.dtype)
            average.copy_(average.lerp(value, share).where(average != value, value))  # a mask's infinity stays

    def averaged_weights(self) -> Mapping[str, torch.Tensor]:
        self._follow_new_names()
        return self._averages

    def state_dict(self) -> dict[str, Any]:
        self._follow_new_names()
        return {"averages": dict(self._averages)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._take(state["averages"])


def _renamed(values: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in values.items()}
