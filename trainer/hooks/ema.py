"""An exponential moving average of the weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trainer.core import torch_internals
from trainer.core.weights import laid_out_like, local_part, plain_parameters
from trainer.errors import SettingError
from trainer.hooks.base import BaseHook


class EMAHook(BaseHook):
    """After each update, `average = decay * average + (1 - decay) * weight`, starting from the first weights.

    Evaluation, the best model and export use the average. Training goes on from the raw weights. Buffers, such as
    BatchNorm's statistics, are not averaged.
    """

    ord = -10
    same_on_all_processes = True

    def __init__(self, decay: float = 0.9999) -> None:
        if not isinstance(decay, int | float) or not 0 <= decay <= 1:
            raise SettingError(f"decay must be a number from 0 to 1, not {decay!r}.")
        self.decay = decay
        self._averages: dict[str, torch.Tensor] = {}
        self._waiting: dict[str, torch.nn.Parameter] | None = None  # frozen so far, so equal to their average
        self._tracked: dict[str, torch.nn.Parameter] = {}
        self._bound_at: tuple[int, ...] = ()

    def before_update(self, trainer: Any) -> None:
        # The model may have got other parameters by the next epoch, or along with a new group in an optimizer.
        moment = (trainer.state.epoch, *(len(each.param_groups) for each in trainer.optimizer))
        if self._waiting is None or moment != self._bound_at:
            self._bound_at = moment
            self._waiting, self._tracked = plain_parameters(trainer.model), {}
            shapes = {name: each.shape for name, each in self._waiting.items() if not is_lazy(each)}
            self._averages = {name: each for name, each in self._averages.items() if each.shape == shapes.get(name)}
        for name in [name for name, each in self._waiting.items() if each.requires_grad or name in self._averages]:
            if is_lazy(self._waiting[name]):
                continue
            self._tracked[name] = parameter = self._waiting.pop(name)
            start = laid_out_like(parameter, self._averages.get(name, parameter.detach()))
            # In half precision, steps this small would be rounded away.
            self._averages[name] = start.to(torch.promote_types(start.dtype, torch.float32), copy=True)

    def after_update(self, trainer: Any) -> None:
        if self._tracked:
            averages = [local_part(self._averages[name]) for name in self._tracked]
            weights = [local_part(each.detach()) for each in self._tracked.values()]
            weights = [weight.to(average.dtype) for weight, average in zip(weights, averages, strict=True)]
            torch_internals.lerp_each(averages, weights, 1 - self.decay)

    def averaged_weights(self) -> Mapping[str, torch.Tensor]:
        return self._averages

    def state_dict(self) -> dict[str, Any]:
        return {"averages": dict(self._averages)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages, self._waiting, self._tracked = dict(state["averages"]), None, {}
