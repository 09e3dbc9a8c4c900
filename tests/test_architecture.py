"""The direction of imports, and what importing the package costs."""

import ast
import sys

import pytest

from tests.kit import ROOT, run

TOP = tuple(f"trainer.{name}" for name in ("trainer", "assembly", "launch", "measuring", "exporting", "tuning.methods"))
FRONTS = tuple(f"trainer.{name}" for name in ("io", "torch", "generic_utils", "trainer_utils", "callbacks", "utils"))


def imports():
    for path in (ROOT / "trainer").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, prefix + each.name) for each in node.names)


def within(name, packages):
    return any(name == each or name.startswith(f"{each}.") for each in packages)


@pytest.mark.parametrize(
    ("targets", "allowed"),
    [
        ((*TOP, "trainer.Trainer"), (*TOP, "trainer.__init__")),
        (FRONTS, FRONTS),
        (("trainer.cli",), ("trainer.cli",)),
        (("trainer.tuning",), ("trainer.tuning", *TOP)),
    ],
)
def test_who_may_import(targets, allowed):
    assert [pair for pair in imports() if within(pair[1], targets) and not within(pair[0], allowed)] == []


def test_the_engine_knows_no_logger_and_the_settings_know_no_engine():
    for importer, target in (("trainer.engine", "trainer.logging"), ("trainer.settings", "trainer.engine")):
        assert [pair for pair in imports() if within(pair[0], [importer]) and within(pair[1], [target])] == []


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    code = "import sys, torch; before = set(sys.modules); import trainer; print(*sys.modules.keys() - before)"
    loaded = run([sys.executable, "-c", code]).stdout.split()
    heavy = ["accelerate", "fsspec", "huggingface_hub", "matplotlib", "psutil", "safetensors", "soundfile", "yaml"]
    heavy += ["tensorboard", "torchmetrics", "transformers", "torch._dynamo", "torch.distributed.checkpoint"]
    assert [name for name in loaded if within(name, heavy)] == []
