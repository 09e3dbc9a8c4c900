"""Whoever wrote the loss: accumulation, pieces, two processes and evaluation equal one large batch."""

import json
from pathlib import Path

import pytest
import torch

from tests.kit import run, torchrun
from tests.weighing import compare, losses, models

CUTS = {
    "in threes": {"batch_size": 3, "grad_accum_steps": 4},
    "in twos": {"batch_size": 2, "grad_accum_steps": 6},
    "one by one": {"batch_size": 1, "grad_accum_steps": 11},
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", losses.LOSSES)
def test_a_loss_written_by_hand(name, cut, warnings_of):
    assert compare.gaps(compare.of_loss(name), **CUTS[cut]) == pytest.approx((0, 0), abs=1e-5)
    assert warnings_of() == []


@pytest.mark.parametrize("name", losses.LOSSES)
def test_the_same_after_memory_has_run_out(name):
    model, *rest = compare.of_loss(name)
    refused = []

    def step(batch, trainer):
        if len(batch["x"]) > 4:
            refused.append(len(batch["x"]))
            raise torch.OutOfMemoryError("planted")
        return {"loss": losses.LOSSES[name](trainer.model, batch)}

    gaps = compare.gaps((model, *rest[:2], {"train_step": step}), batch_size=11, eval_batch_size=11)
    assert refused and gaps == pytest.approx((0, 0), abs=1e-5)


@pytest.mark.parametrize("name", models.KINDS)
def test_a_model_of_transformers_without_a_task(name, warnings_of):
    assert compare.gaps(compare.of_model(name), **CUTS["in twos"]) == pytest.approx((0, 0), abs=2e-3)
    assert warnings_of() == []


@pytest.mark.slow
def test_all_of_them_on_two_processes():
    run([*torchrun(2), compare.__file__, "found.json"])
    found = json.loads(Path("found.json").read_text())
    assert len(found) > 2 * (20 + 20)
    assert [name for name, is_right in found.items() if not is_right] == []
