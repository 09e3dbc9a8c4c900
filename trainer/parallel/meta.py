"""Giving memory and values to a model that was built under `torch.device("meta")`, a block at a time."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core import rng
from trainer.core.methods import takes_positional
from trainer.core.torch_internals import buffers_of, parameters_of, unsaved_buffer_names, version_of
from trainer.core.weights import local_part, plain_name
from trainer.errors import SettingError, listed
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")

Place = tuple[nn.Module, str]  # of a tensor, which sharding replaces with another object

_UNFILLED = 0xFF  # in each byte. As a float of any size, that is NaN.


def has_meta_tensors(model: nn.Module) -> bool:
    return any(each.is_meta for each in (*model.parameters(), *model.buffers()))


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    named = (*parameters_of(module).items(), *buffers_of(module).items())
    return ((name, each) for name, each in named if each is not None)


def _writes_to(part: nn.Module) -> Counter[Place]:
    """How often each tensor has been changed in place. torch counts that on the meta device too."""
    return Counter({(module, own): version_of(each) for module in part.modules() for own, each in _own_tensors(module)})


def _replace(tensor: Tensor, values: Tensor) -> None:
    """It stays the same object, so ties hold."""
    torch.utils.swap_tensors(
        tensor, nn.Parameter(values, tensor.requires_grad) if type(tensor) is nn.Parameter else values
    )


class MetaModel:
    """A block is initialised whole, with the same draws on every process, and then sharded before the next one.

    So the shards differ from each other, and the weights do not depend on the number of processes. With `from_file`,
    only what no file of weights has is initialised: buffers that are not saved, adapters and the `skipped` tensors.
    """

    def __init__(
        self, model: nn.Module, device: torch.device, seed: int, from_file: bool, skipped: Container[str]
    ) -> None:
        self._model = model
        self._device = device
        self._seed = seed
        self._done: set[nn.Module] = set()
        self._to_initialise: dict[str, Place] = {}
        self.to_load: set[str] = set()
        self._marked: set[int] = set()
        self._writes = _writes_to(model)  # those of the constructor that have not been made again
        self._initialisers = dict(_initialisers(model, None, _lora_settings(model)))
        for prefix, module in model.named_modules(remove_duplicate=False):
            for own, tensor in _own_tensors(module):
                name = plain_name(model, f"{prefix}.{own}".lstrip("."))
                if not tensor.is_meta:
                    tensor.data = tensor.data.to(device)
                elif not from_file or own in unsaved_buffer_names(module) or "lora_" in name or name in skipped:
                    self._to_initialise[name] = module, own
                    self._marked.add(id(tensor))
                else:
                    self.to_load.add(name)
        self._had_values = {
            id(each) for module in model.modules() for _, each in _own_tensors(module) if not each.is_meta
        }
        self._from_file = from_file

    def fill(self, part: nn.Module) -> None:
        """Children come first, so that a parent's own rule has the last word."""
        modules = [each for each in _children_first(part) if each not in self._done]
        self._done.update(modules)
        tensors = {id(each): each for module in modules for _, each in _own_tensors(module)}
        is_built = not any(id(each) in self._marked for each in tensors.values())  # it has its values, or will get them
        for tensor in (each for each in tensors.values() if each.is_meta):
            _replace(tensor, torch.empty_like(tensor, device=self._device))
            if id(tensor) in self._marked:
                _bytes_of(tensor).fill_(_UNFILLED)
        if is_built and part is not self._model:
            return
        kept = [(each, each.detach().clone()) for key, each in tensors.items() if key in self._had_values]
        self._writes.update(_writes_to(part))
        with torch.no_grad():
            for module in modules:
                is_needed = not self._from_file or self._has_marked(module)
                for initialise in self._initialisers[module] if is_needed else ():
                    initialise()
            for tensor, value in kept:
                tensor.copy_(value)
        self._writes.subtract(_writes_to(part))

    def _has_marked(self, module: nn.Module) -> bool:
        own = (each for _, each in _own_tensors(module))
        return hasattr(type(module), "reset_lora_parameters") or any(id(each) in self._marked for each in own)

    def fill_rest(self, processes: Processes, shard: int) -> None:
        """A rule of the whole model may draw into blocks that are sharded by now, so each shard has its own seed."""
        with rng.isolated(rng.derive_seed(self._seed, "initial weights", shard), self._device):
            self.fill(self._model)
        whole = (*self._model.parameters(), *self._model.buffers())
        processes.broadcast_tensors(each for each in whole if local_part(each) is each)

    def check(self, processes: Processes) -> None:
        tensors = (*self._model.named_parameters(), *self._model.named_buffers())
        named = {plain_name(self._model, name): each for name, each in tensors}
        own = [name for name, each in named.items() if name in self._to_initialise and _is_unfilled(each)]
        unfilled = {name for each in processes.gather(own) for name in each} | set(self._plain_attributes())
        if unfilled:
            raise SettingError(
                f"The model was built on the meta device, and nothing gave a value to {listed(unfilled)}. Make it a "
                "parameter or buffer that its module's reset_parameters fills, or create it with device='cpu'."
            )
        if unrepeated := [name for name, (module, own) in self._to_initialise.items() if self._writes[module, own] > 0]:
            log.warning(
                "The model's constructor set %s on the meta device, where it has no effect. Move that code into a "
                "reset_parameters method, and call it from the constructor.",
                listed(unrepeated),
            )

    def _plain_attributes(self) -> Iterator[str]:
        for prefix, module in self._model.named_modules():
            meta = (name for name, value in vars(module).items() if isinstance(value, Tensor) and value.is_meta)
            yield from (f"{prefix}.{name}".lstrip(".") for name in meta)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _is_unfilled(tensor: Tensor) -> bool:
    own = local_part(tensor.detach())
    if own.is_meta:
        return True
    return bool(own.isnan().any() if own.is_floating_point() else own.numel() and (_bytes_of(own) == _UNFILLED).all())


def _children_first(module: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys([*(each for child in module.children() for each in _children_first(child)), module]))


def _lora_settings(model: nn.Module) -> dict[str, Any]:
    """The other adapters of PEFT are initialised in their constructors, or from the base's values."""
    configs = getattr(model, "peft_config", {})
    settings = {name: getattr(config, "init_lora_weights", None) for name, config in configs.items()}
    for name, config in configs.items():
        if config.peft_type != "LORA" or config.use_dora or settings[name] not in (True, False, "gaussian"):
            raise SettingError(
                "Of PEFT's adapters, only plain LoRA can be put on a model that was built on the meta device. For "
                "DoRA, PiSSA, IA3 and the others, build the base with from_pretrained."
            )
    return settings


def _initialisers(
    module: Any, rule: Callable[[nn.Module], object] | None, lora: dict[str, Any]
) -> Iterator[tuple[nn.Module, list[Callable[[], object]]]]:
    """For each module: its own method, then the `_init_weights` of the nearest model around it."""
    is_of_peft = type(module).__module__.startswith("peft.")
    has_rule = hasattr(type(module), "_init_weights") and takes_positional(module._init_weights, 1)
    rule = module._init_weights if has_rule else rule
    names = ("reset_parameters", "_reset_parameters", *(() if has_rule else ("init_weights",)))
    methods = (getattr(module, name) for name in names if hasattr(type(module), name))
    own = [each for each in methods if takes_positional(each, 0)]
    if hasattr(type(module), "reset_lora_parameters"):
        own = [functools.partial(module.reset_lora_parameters, name, how) for name, how in lora.items()]
    yield module, [*own, *([functools.partial(rule, module)] if rule and not is_of_peft else [])]
    for child in module.children():
        yield from _initialisers(child, rule, lora)
