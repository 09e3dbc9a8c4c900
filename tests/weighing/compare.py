"""A job that is cut, beside one large batch. Run as a script on two processes, it prints those that are wrong."""

import copy
import json
import sys

import torch
from torch.nn.utils import parameters_to_vector
from torch.utils.data import default_collate

from tests.kit import make
from tests.weighing import losses

UPDATES = 2  # the second is run in the way that the first has found


def of_loss(name):
    loss = losses.LOSSES[name]
    return (
        losses.model(),
        losses.rows(),
        loss,
        {"train_step": lambda batch, trainer: {"loss": loss(trainer.model, batch)}},
    )


def of_model(name):
    from tests.weighing import models

    return *models.build(name), lambda model, batch: model(**batch).loss, {}


def weights_of(model):
    return parameters_to_vector(getattr(each, "full_tensor", each.detach)() for each in model.parameters()).detach()


def gaps(job, **settings):
    """The relative errors of the weights' change, and of the evaluation's loss."""
    model, rows, loss_of, given = job
    plain, whole, start = copy.deepcopy(model), default_collate(rows), weights_of(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
    for _ in range(UPDATES):
        loss_of(plain, whole).backward()
        optimizer.step()
        optimizer.zero_grad()
    settings = {"shuffle": False, "eval_batch_size": 3, "save_checkpoints": False, "save_best_after": 99, **settings}
    trainer = make(model, **given, train_dataset=rows, eval_dataset=rows, epochs=UPDATES, lr=0.01, **settings)
    trainer.fit()
    assert trainer.state.updates_done == UPDATES
    wanted, made = weights_of(plain) - start, weights_of(model) - start
    loss = float(loss_of(plain.eval(), whole).detach())
    return float((made - wanted).norm() / wanted.norm()), abs(trainer.history[-1]["eval"]["loss"] / loss - 1)


def main(file):
    from tests.weighing import models

    jobs = [(of_loss, name, 1e-5) for name in losses.LOSSES] + [(of_model, name, 2e-3) for name in models.KINDS]
    cuts = [{"batch_size": 6}, {"batch_size": 4, "grad_accum_steps": 2}]
    found = {}
    for make_job, name, tolerance in jobs:
        sharded = [{**cuts[1], "sharding": "fsdp"}] if name in ("LlamaForCausalLM", "BertForPreTraining") else []
        for cut in cuts + sharded:
            found[f"{name}, {cut}"] = max(gaps(make_job(name), **cut)) < tolerance
    with open(file, "w") as out:
        json.dump(found, out)


if __name__ == "__main__":
    main(sys.argv.pop())
