"""Every private name of torch that the trainer relies on. Each has a test, so that a new torch shows what broke."""

import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

# Tensors

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")  # it moves with each change in place


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def lerp_each(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(targets, ends, weight)


def norm_of_each(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors))


def saved_by(node: object, name: str) -> Any:
    """What a node of the autograd graph has kept of an argument for the backward pass, or None."""
    return getattr(node, f"_saved_{name}", None)


def is_reentrant_checkpoint(node: object) -> bool:
    """Whether a node of the autograd graph comes from `checkpoint(..., use_reentrant=True)`."""
    return type(node).__name__ == "CheckpointFunctionBackward"


# Modules

COMPILED_MODULE = "_orig_mod"  # the child under which `torch.compile` keeps the real module


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's live registry, as are the next two."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def entry_of(registry: Mapping[str, Tensor | None], name: str) -> Tensor | None:
    """A TorchScript module's registries have only `items`, `in` and brackets."""
    return registry[name] if name in registry else None  # noqa: SIM401


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def changes_loading(module: nn.Module) -> bool:
    """Whether it may rename or alter a state that it is given. FSDP's own hook does neither."""
    methods = ("load_state_dict", "_load_from_state_dict")
    hooks = (getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values())
    is_overridden = any(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)
    return is_overridden or any(".fsdp." not in str(getattr(each, "__module__", "")) for each in hooks)


def before_loading(module: nn.Module, hook: Callable[[nn.Module, dict[str, Any], str], None]) -> Callable[[], None]:
    """Adds a hook after the module's own, and returns what removes it. TorchScript bars only the public method."""
    handle = module._register_load_state_dict_pre_hook(lambda state, prefix, *_: hook(module, state, prefix))
    return handle.remove  # type: ignore[no-any-return]


def versions_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """The version numbers that a `state_dict` carries, by module."""
    return dict(getattr(state, "_metadata", None) or {})


def with_versions(versions: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with the modules' version numbers. Without them, a module takes it for the state of an old torch."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = versions
    return versioned  # type: ignore[no-any-return]


def compile_call(module: Any, compiler: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """What `Module.compile` does, with another compiler, and also for torch's own modules, which that passes over."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        return module._call_impl(*arguments, **keywords)

    call.__code__ = call.__code__.replace()  # compilations are counted per code object
    module._compiled_call_impl = compiler(call)


def allow_compilations(count: int) -> None:
    from torch._dynamo import config

    name = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"  # before torch 2.7
    setattr(config, name, max(count, getattr(config, name)))


# Optimizers


def mark_as_stepped(optimizer: Any) -> None:
    """Or a scheduler's first step warns that it comes before the optimizer's."""
    optimizer._opt_called = True


# Schedulers


def closed_form_rates(scheduler: LRScheduler) -> list[float] | None:
    """The current rates from the scheduler's settings alone, where it can tell them."""
    compute = getattr(scheduler, "_get_closed_form_lr", None)
    return compute() if compute else None


def set_last_rates(scheduler: LRScheduler, rates: Sequence[Any]) -> None:
    """Set what `get_last_lr` returns."""
    scheduler._last_lr = list(rates)


# Loaders

_queues_to_workers: "weakref.WeakKeyDictionary[object, object]" = weakref.WeakKeyDictionary()


def iterate(loader: Iterable[Any]) -> Iterator[Any]:
    """`iter(loader)`, for an iterator that may be left to the garbage collector, as all of a trainer is.

    The collector would close the queues to its workers before it has told them to end, and torch would then wait five
    seconds for each. So the queues are held from outside until the iterator is gone.
    """
    iterator = iter(loader)
    if (queues := getattr(iterator, "_index_queues", None)) is not None:
        _queues_to_workers[iterator] = queues
    return iterator


# Process groups. None is the default one.


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_begun(group: Any) -> int:
    """By this process. 0 where the backend does not count them."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def timeout_of(group: Any) -> timedelta:
    backends = _backends_of(group or torch.distributed.group.WORLD)
    return max((each.options._timeout for each in backends), default=torch.distributed.constants.default_pg_timeout)


def own_groups() -> list[Any]:
    """All that this process is in."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def raise_timeouts(least: timedelta) -> None:
    for group in own_groups():
        for backend in _backends_of(group):
            if backend.options._timeout < least:
                backend._set_default_timeout(least)


def _backends_of(group: Any) -> list[Any]:
    """Those that have a timeout to set, as gloo and NCCL do."""
    backends = (group._get_backend(device) for device in group._device_types)
    return [each for each in backends if hasattr(each, "_set_default_timeout")]


# Sharded checkpoints


def load_shards_alone(tensors: dict[str, Tensor], folder: str) -> None:
    """`dcp.load(..., no_dist=True)`, which torch 2.6 lacks."""
    from torch.distributed.checkpoint._storage_utils import _storage_setup
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    reader: Any = _storage_setup(None, folder, reader=True)
    _load_state_dict(tensors, reader, no_dist=True)


def shard_writer(folder: str) -> Any:
    """For tensors on the CPU. By default it would open a stream on the thread's current GPU, which is GPU 0."""
    from torch.distributed.checkpoint._storage_utils import _storage_setup

    writer: Any = _storage_setup(None, folder)
    writer.per_thread_copy_ahead = 0
    return writer


# What their index names, besides public classes

SHARD_INDEX_CLASSES = ("_MEM_FORMAT_ENCODING", "_StorageInfo")
LAYOUT_READER = ("torch.serialization", "_get_layout")


# CUDA's allocator


def record_allocations(most_events: int) -> None:
    torch.cuda.memory._record_memory_history(max_entries=most_events, stacks="python")


def stop_recording_allocations() -> None:
    torch.cuda.memory._record_memory_history(enabled=None)


def recorded_allocations() -> object:
    return torch.cuda.memory._snapshot()


def nodes_behind(loss: Tensor) -> set[Any]:
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen
