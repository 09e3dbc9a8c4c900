"""Each private name of torch does what the trainer takes it to do."""

import copy
import importlib

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from trainer.core import torch_internals as internals


def test_the_version_moves_with_a_change_in_place():
    tensor = torch.ones(2)
    before = internals.version_of(tensor)
    assert internals.version_of(tensor.add_(1)) > before


def test_a_view_is_told_from_a_tensor_of_its_own():
    assert [internals.is_view(each) for each in (torch.ones(2), torch.ones(2)[0])] == [False, True]


def test_operations_on_lists_of_tensors():
    tensors = [torch.zeros(1), torch.zeros(4)]
    internals.copy_each(tensors, [torch.ones(1), torch.ones(4)])
    internals.lerp_each(tensors, [torch.full((1,), 5.0), torch.full((4,), 9.0)], 0.25)
    assert [each.item() for each in internals.norm_of_each(tensors)] == [2, 6]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_reentrant_checkpoint_is_recognised(reentrant):
    output = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    assert internals.is_reentrant_checkpoint(output.grad_fn) == reentrant


def test_a_compiled_module_keeps_the_real_one_as_a_child():
    module = nn.Linear(1, 1)
    assert internals.children_of(torch.compile(module, backend="eager")) == {internals.COMPILED_MODULE: module}


def test_the_registries_are_live():
    module = nn.Module()
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    internals.buffers_of(module)["cache"] = torch.ones(1)
    internals.parameters_of(module)["weight"] = nn.Parameter(torch.full((1,), 2.0))
    assert (module.cache.item(), module.weight.item(), internals.unsaved_buffer_names(module)) == (1, 2, {"cache"})


def test_a_state_with_versions_is_not_taken_for_an_old_one():
    norm = nn.BatchNorm1d(1)
    state = {name: value for name, value in norm.state_dict().items() if name != "num_batches_tracked"}
    norm.load_state_dict(state)  # an old state had no such counter
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(internals.with_versions(internals.versions_in(norm.state_dict()), state))


def test_a_schedulers_rates():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, 4)
    cosine.last_epoch = 2
    internals.set_last_rates(cosine, internals.closed_form_rates(cosine))
    assert cosine.get_last_lr() == pytest.approx([0.5])
    assert internals.closed_form_rates(lr_scheduler.LambdaLR(optimizer, lambda _: 1)) is None


def test_the_names_in_an_index_of_shards_exist():
    modules = [importlib.import_module(f"torch.distributed.checkpoint.{name}") for name in ("metadata", "filesystem")]
    assert all(any(hasattr(module, name) for module in modules) for name in internals.SHARD_INDEX_CLASSES)
    module, name = internals.LAYOUT_READER
    assert getattr(importlib.import_module(module), name)("torch.strided") is torch.strided


@pytest.mark.gpu
def test_allocations_are_recorded():
    internals.record_allocations(100)
    torch.ones(1, device="cuda")
    recorded = internals.recorded_allocations()
    internals.stop_recording_allocations()
    assert any(recorded["device_traces"])


def test_a_modules_call_is_replaced_and_a_copy_has_the_plain_one():
    module = nn.Identity()
    internals.compile_call(module, lambda call: lambda x: call(x) + 1)
    assert (module(1), copy.deepcopy(module)(1)) == (2, 1)


def test_the_limit_of_compilations_is_raised_and_never_lowered():
    with torch._dynamo.config.patch(cache_size_limit=8):
        for count in (70, 9):
            internals.allow_compilations(count)
        assert torch._dynamo.config.cache_size_limit == 70
