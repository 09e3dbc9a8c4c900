"""Rules of the source that import-linter cannot hold, and what importing the package costs."""

import ast
import dataclasses
import sys

import pytest

from tests.kit import ROOT, run
from trainer import Trainer
from trainer.base import BaseTrainer
from trainer.core.state import STORED_KEYS, RunState

COUNTERS = {
    "epoch",
    "batch_idx",
    "steps_done",
    "steps_before_epoch",
    "updates_done",
    "samples_seen",
    "tokens_seen",
    "evaluations_done",
}


def nodes(kind):
    for path in (ROOT / "trainer").rglob("*.py"):
        name = path.relative_to(ROOT / "trainer").as_posix()
        yield from ((name, node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind))


def within(name, packages):
    return any(name == each or name.startswith(f"{each}.") for each in packages)


def test_only_the_run_state_writes_its_counters():
    writers = {name for name, node in nodes(ast.Attribute) if node.attr in COUNTERS and isinstance(node.ctx, ast.Store)}
    assert writers == {"core/state.py", "torch.py"}  # there, `epoch` is a sampler's


def test_the_run_state_stores_each_of_its_fields():
    assert sorted(STORED_KEYS) == sorted(each.name for each in dataclasses.fields(RunState))


def test_every_class_has_a_docstring():
    assert [(name, node.name) for name, node in nodes(ast.ClassDef) if not ast.get_docstring(node)] == []


def test_private_names_of_torch_are_in_one_file():
    private = [(name, node) for name, node in nodes(ast.Attribute) if node.attr[0] == "_" and node.attr[1] != "_"]
    assert {name for name, node in private if ast.unparse(node).startswith("torch.")} == {"core/torch_internals.py"}


def test_the_trainer_is_the_base_with_one_front():
    assert Trainer.__bases__ == (BaseTrainer,)


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    code = "import sys, torch; before = set(sys.modules); from trainer import *; print(*sys.modules.keys() - before)"
    loaded = run([sys.executable, "-c", code]).stdout.split()
    heavy = ["accelerate", "fsspec", "huggingface_hub", "matplotlib", "psutil", "safetensors", "soundfile", "yaml"]
    heavy += ["tensorboard", "torchmetrics", "transformers", "torch._dynamo", "torch.distributed.checkpoint"]
    assert [name for name in loaded if within(name, heavy)] == []
