"""A checkpoint that falls due at a run's last update."""

import pytest
import torch

from tests.kit import by_hand, chunks, data, files, fit, make, net, outcome, same
from trainer import Classifier

JOB = {"task": Classifier(), "train_dataset": data(24), "shuffle": False, "save_step": 3}  # six steps an epoch


ENDS = {
    "epochs": ({"epochs": 2}, 12),
    "whole epochs": ({"epochs": 9, "train_for": "1 epoch"}, 6),
    "within an epoch": ({"epochs": 9, "max_updates": 9}, 9),
    "at the end of an earlier epoch": ({"epochs": 9, "train_for": "24 samples"}, 6),
    "just evaluated": ({"max_updates": 3, "eval_dataset": data(), "evaluate_every": "3 updates"}, 3),
}


@pytest.mark.parametrize("end", ENDS)
def test_the_closing_one_replaces_it_and_continues_exactly(end):
    settings, steps = ENDS[end]
    trainer = fit(net(), **JOB | settings)
    same(trainer.model, by_hand(net(), (chunks(data(24), 4) * 2)[:steps]))
    assert torch.load(trainer.last_checkpoint)["state"]["history"] == trainer.history

    longer = JOB | settings | {"epochs": 3, "max_updates": 99, "train_for": "99 updates"}
    assert outcome(fit(net(), **longer, continue_path=str(trainer.output_path))) == outcome(fit(net(), **longer))


def schedule_that_runs_out(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: [1.0][at])}


def test_an_error_before_the_closing_checkpoint_saves_the_run():
    model = net()
    trainer = make(model, **JOB, **schedule_that_runs_out(model))
    with pytest.raises(IndexError):
        trainer.fit()
    assert files(trainer) == [3, 6]
