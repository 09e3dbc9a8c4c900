"""The tensors that drift apart between processes, because no gradient exchange keeps them equal."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, equal, nn

from trainer.core.buffers import saved_buffers
from trainer.core.table import Stateful
from trainer.core.weights import plain_parameters
from trainer.optim.optimization import Optimization
from trainer.parallel.strategy import Strategy


class RankLocalTensors(Stateful):
    """Buffers, and parameters that none of our optimizers has. A process saves those that differ from rank 0's."""

    def __init__(self, modules: list[nn.Module], optimization: Optimization, strategy: Strategy) -> None:
        self._modules = modules
        self._optimization = optimization
        self._strategy = strategy

    def _named(self) -> dict[str, Tensor]:
        optimized = {id(each) for each in self._optimization.all_parameters()}
        parameters = {} if self._strategy.splits_weights else plain_parameters(self._modules[0])
        others = {name: each for name, each in parameters.items() if each.requires_grad and id(each) not in optimized}
        return saved_buffers(self._modules) | others

    def tensors(self) -> list[Tensor]:
        return list(self._named().values())

    def take_from_main(self) -> None:
        self._strategy.processes.broadcast_tensors(self.tensors())

    def state_dict(self) -> dict[str, Tensor]:
        return self._named()

    def condense(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = self._named()
        return {name: tensor for name, tensor in state.items() if not (name in own and equal(tensor, own[name].cpu()))}

    def load_state_dict(self, state: Mapping[str | int, Tensor]) -> None:
        """An older checkpoint has them by their place."""
        named = self._named()
        own: dict[Any, Tensor] = {**named, **dict(enumerate(named.values()))}
        for key, value in state.items():
            if key in own:
                own[key].data = value.to(own[key].device)
