"""The tensors that drift apart between processes, because no gradient exchange keeps them equal."""

from collections.abc import Mapping

from torch import Tensor, equal, nn

from trainer.core.buffers import saved_buffers
from trainer.core.parts import Stateful
from trainer.optim.optimization import Optimization
from trainer.parallel.strategy import Strategy


class UnsharedTensors(Stateful):
    """Buffers, and parameters that none of our optimizers has. A process saves those that differ from rank 0's."""

    def __init__(self, modules: list[nn.Module], optimization: Optimization, strategy: Strategy) -> None:
        self._modules = modules
        self._optimization = optimization
        self._strategy = strategy

    def tensors(self) -> list[Tensor]:
        optimized = {id(each) for each in self._optimization.all_parameters()}
        parameters = () if self._strategy.splits_weights else self._modules[0].parameters()
        others = [each for each in parameters if each.requires_grad and id(each) not in optimized]
        return [*saved_buffers(self._modules), *others]

    def take_from_main(self) -> None:
        self._strategy.processes.broadcast_tensors(self.tensors())

    def state_dict(self) -> dict[int, Tensor]:
        return dict(enumerate(self.tensors()))

    def condense(self, state: Mapping[int, Tensor]) -> dict[int, Tensor]:
        own = self.tensors()
        return {place: tensor for place, tensor in state.items() if not equal(tensor, own[place].cpu())}

    def load_state_dict(self, state: Mapping[int, Tensor]) -> None:
        tensors = self.tensors()
        for place, value in state.items():
            tensors[place].data = value.to(tensors[place].device)
