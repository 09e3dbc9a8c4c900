"""A device named "second", on torch's Python backend for custom devices. Import it in a process of its own.

Its tensors are plain ones whose storage lies in host memory, and its operations are the CPU's. It refuses to mix
devices, has a generator of its own, and notes in `events` where a GPU would make the host wait.
"""

import contextlib

import torch
from torch.utils import _pytree, backend_registration

events = []
_generator = torch.Generator()
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select"}
_ONLY_METADATA = {"set_", "is_set_to"}
_TAKE_HOST_INDICES = {"index", "_index_put_impl_"}


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class Module(backend_registration._DummyBackendModule):
    """What `torch.get_device_module` returns."""

    Stream = current_stream = Stream
    stream = contextlib.nullcontext
    manual_seed = manual_seed_all = _generator.manual_seed

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("second", Module())
DEVICE = torch.device("second", 0)


def _view_of(storage, like, blank):
    layout = like.storage_offset(), like.shape, like.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, blank, storage, *layout)


def _on_host(value):
    if isinstance(value, torch.Tensor) and value.device.type == "second":
        if not value.numel():
            return torch.empty(value.shape, dtype=value.dtype)
        return _view_of(value.untyped_storage().memory, value, torch.empty(0, dtype=value.dtype))
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _on_device(value, blank=None):
    if not isinstance(value, torch.Tensor):
        return value
    memory = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.memory = memory  # the storage does not own it
    return _view_of(storage, value, torch._C._acc.create_empty_tensor((0,), value.dtype) if blank is None else blank)


@contextlib.contextmanager
def _own_generator():
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.default_generator.set_state(_generator.get_state())
        yield
        _generator.set_state(torch.default_generator.get_state())


def _copy(source, target, non_blocking=False):
    if source.device != target.device:
        is_queued = non_blocking and (source if source.is_cpu else target).is_pinned()
        events.append("copy" if is_queued else "wait")
    _on_host(target).copy_(_on_host(source))
    return target


def _compute(operation, *arguments, **keywords):
    name = operation.__name__.partition(".")[0]
    if name == "_copy_from":
        return _copy(*arguments, **keywords)
    if operation.is_view or name in _ONLY_METADATA:
        return operation.redispatch(_CPU_KERNEL, *arguments, **keywords)
    given, structure = _pytree.tree_flatten((arguments, keywords))
    if any(isinstance(each, torch.Tensor) and each.is_cpu and (each.ndim or name == "cat") for each in given):
        if name not in _TAKE_HOST_INDICES:
            raise RuntimeError(f"{name} was given tensors on second:0 and on the CPU.")
        events.append("wait")
    if name in _READS:
        events.append("wait")
    twins = [_on_host(each) for each in given]
    arguments, keywords = _pytree.tree_unflatten(twins, structure)
    with _own_generator() if torch.Tag.nondeterministic_seeded in operation.tags else contextlib.nullcontext():
        result = operation(*arguments, **keywords)
    originals = {id(twin): each for twin, each in zip(twins, given, strict=True) if isinstance(twin, torch.Tensor)}
    for twin in twins:
        if id(twin) in originals and twin.shape != originals[id(twin)].shape:  # it was resized
            _on_device(twin, originals[id(twin)])
    return _pytree.tree_map(lambda each: originals[id(each)] if id(each) in originals else _on_device(each), result)


def _pin(tensor, device=None):
    twin = tensor.clone()
    twin.untyped_storage().is_locked = True
    return twin


_library = torch.library.Library("_", "IMPL")
_library.fallback(_compute, "PrivateUse1")
_library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # so all stays in float32
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # or `to` would make new parameters, unlike on CUDA
torch.Tensor.pin_memory = _pin
torch.Tensor.is_pinned = lambda tensor, device=None: hasattr(tensor.untyped_storage(), "is_locked")
torch.Tensor.record_stream = lambda tensor, stream: None
