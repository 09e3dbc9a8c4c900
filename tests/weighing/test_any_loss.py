"""Whoever wrote the loss: accumulation, pieces, two processes and evaluation equal one large batch."""

import json
from pathlib import Path

import pytest
import torch

from tests.kit import fit, run, same, torchrun
from tests.padding import jobs
from tests.weighing import compare, losses, models
from trainer import Classifier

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


@pytest.mark.parametrize("experts", [2, 4, 5])
def test_an_auxiliary_loss_of_experts_is_averaged_and_does_not_add_up(experts, caplog):
    def trained(rows, **cut):
        settings = {"num_local_experts": experts, "output_router_logits": True, "router_aux_loss_coef": 1.0}
        trainer = jobs.job(jobs.built("mixtral", "causal", **settings), rows, batch_size=4, **cut)
        trainer.fit()
        return trainer.model

    rows = jobs.rows_for("causal", [9, 4, 7, 3])
    same(trained(rows * 3, grad_accum_steps=3), trained(rows), exact=False)
    assert "first forward" not in caplog.text


def test_a_models_own_weighted_loss_beside_a_task():
    class Weighted(torch.nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"logits": logits, "loss": torch.nn.functional.cross_entropy(logits, labels, losses.CLASS_WEIGHTS)}

    def trained(**cut):
        torch.manual_seed(0)
        given = {"task": Classifier(), "train_dataset": rows, "eval_dataset": rows, "shuffle": False}
        trainer = fit(Weighted(5, 3).double(), **given, **cut)
        return trainer.model.weight, trainer.history[0]["eval"]["loss"]

    rows = [{"x": each["x"][0], "labels": each["kind"]} for each in losses.rows()]
    same(trained(batch_size=3, grad_accum_steps=4, eval_batch_size=2), trained(batch_size=11), exact=False)
