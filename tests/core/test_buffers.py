"""Undoing an update's changes to buffers that are too large to copy each time."""

import pytest
import torch
from torch import nn

from trainer.core.buffers import BufferSnapshot

WRITES = {
    "in place": lambda module: module.table.add_(1),
    "through data": lambda module: module.table.data.add_(1),
    "replaced": lambda module: setattr(module, "table", module.table + 1),
    "data replaced": lambda module: setattr(module.table, "data", module.table + 1),
}


@pytest.fixture
def module():
    module = nn.Module()
    module.register_buffer("table", torch.zeros(1 << 17))
    return module


def run(module, write, written, undone):
    snapshot = BufferSnapshot([module])
    for update in range(12):
        snapshot.take()
        if update in written:
            write(module)
        if update in undone:
            snapshot.restore()
    return module.table.unique().tolist()


@pytest.mark.parametrize("undone", [[0], [0, 1, 5], [7, 8]])
@pytest.mark.parametrize("write", WRITES)
def test_one_that_changes_in_every_update(module, write, undone, warnings_of):
    assert (run(module, WRITES[write], range(12), undone), warnings_of()) == ([12 - len(undone)], [])


@pytest.mark.parametrize("write", [name for name in WRITES if name != "through data"])
def test_one_that_changes_now_and_then(module, write):
    assert run(module, WRITES[write], [3, 6, 10], [5, 6]) == [2]


def test_a_rare_hidden_write_is_told_and_leaves_no_nan(module, warnings_of):
    assert run(module, lambda module: module.table.data.fill_(torch.nan), [6], [6]) == [0]
    assert [".data" in each for each in warnings_of()] == [True]


def test_a_constant_one_is_not_touched_in_most_updates(module):
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            passes.extend([function] * (function.__name__ in ("clone", "equal", "copy_", "_foreach_copy_")))
            return function(*args, **(kwargs or {}))

    passes = []
    with Counting():
        run(module, None, [], [])
    assert [each.__name__ for each in passes] == ["clone", "equal"]
