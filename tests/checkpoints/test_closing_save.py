"""A checkpoint that falls due at a run's last update."""

import signal

import pytest
import torch
from torch.utils.data import IterableDataset

from tests.kit import OwnLoop, Stepping, by_hand, chunks, data, files, fit, make, net, outcome, run, same, script
from trainer import Classifier, Trainer
from trainer.hooks import LambdaHook

JOB = {"task": Classifier(), "train_dataset": data(24), "shuffle": False, "save_step": 3}  # six steps an epoch


def saves_of(model=None, hooks=(), **given):
    """The trainer, and the step of each checkpoint that it has written."""
    steps = []
    hook = LambdaHook(after_save=lambda t: steps.append(int(t.last_checkpoint.rpartition("_")[2].removesuffix(".pth"))))
    return fit(model or net(), **JOB | given, hooks=[hook, *hooks]), steps


ENDS = {
    "epochs": ({"epochs": 2}, [3, 6, 9, 12]),
    "whole epochs": ({"epochs": 9, "train_for": "1 epoch"}, [3, 6]),
    "within an epoch": ({"epochs": 9, "max_updates": 9}, [3, 6, 9]),
    "at the end of an earlier epoch": ({"epochs": 9, "train_for": "24 samples"}, [3, 6]),
    "just evaluated": ({"max_updates": 3, "eval_dataset": data(), "evaluate_every": "3 updates"}, [3]),
}


@pytest.mark.parametrize("end", ENDS)
def test_it_is_written_once_and_continues_exactly(end):
    settings, expected = ENDS[end]
    trainer, steps = saves_of(**settings)
    assert steps == expected
    same(trainer.model, by_hand(net(), (chunks(data(24), 4) * 2)[: expected[-1]]))
    assert torch.load(trainer.last_checkpoint)["state"]["history"] == trainer.history

    longer = JOB | settings | {"epochs": 3, "max_updates": 99, "train_for": "99 updates"}
    assert outcome(fit(net(), **longer, continue_path=str(trainer.output_path))) == outcome(fit(net(), **longer))


class WithATest(Stepping):
    def test_run(self, assets):
        return {}


class Closing(Trainer):
    def end_epoch(self):
        return super().end_epoch()


class Choosing(Trainer):
    def save_best_model(self):
        super().save_best_model()


WORK = {
    "an evaluation": lambda: {"eval_dataset": data()},
    "an evaluation within the epoch": lambda: {"eval_dataset": data(), "epochs": 9, "max_updates": 9},
    "a test": lambda: {"model": WithATest(net()), "task": None},
    "a hook": lambda: {"hooks": [LambdaHook(after_epoch=lambda trainer: None)]},
    "a callback": lambda: {"callbacks": {"on_train_epoch_end": lambda trainer: None}},
    "an override": lambda: {"cls": Closing},
    "an override of save_best_model": lambda: {"cls": Choosing},
    "a loop of the user's own": lambda: {"cls": OwnLoop},
}


@pytest.mark.parametrize("work", WORK)
def test_it_is_written_before_work_that_may_kill_the_job(work):
    trainer, steps = saves_of(**WORK[work]())
    assert steps[-2:] == [trainer.total_steps_done] * 2


def test_a_stream_ends_where_its_data_does_and_not_where_its_length_says():
    class Modest(IterableDataset):
        def __len__(self):
            return 12

        def __iter__(self):
            return zip(*data(36).tensors, strict=True)

    assert saves_of(train_dataset=Modest())[1] == [3, 6, 9]


def test_a_patch_of_the_class_counts_as_an_override(monkeypatch):
    usual = Trainer.end_epoch
    monkeypatch.setattr(Trainer, "end_epoch", lambda trainer: usual(trainer))
    assert saves_of()[1] == [3, 6, 6]


def schedule_that_runs_out(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: [1.0][at])}


def test_an_error_before_the_closing_checkpoint_saves_the_run():
    model = net()
    trainer = make(model, **JOB, **schedule_that_runs_out(model))
    with pytest.raises(IndexError):
        trainer.fit()
    assert files(trainer) == [3, 6]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "step"), [({}, 6), ({"epochs": 2, "max_updates": 9}, 9)], ids=["epochs", "updates"])
def test_a_kill_before_the_closing_checkpoint_goes_on_from_the_best_model(limit, step):
    text = f"""
        from trainer.core import storage

        def write(path, *rest, write=storage.write):
            if str(path).endswith("checkpoint_{step}.pth"):
                os.kill(os.getpid(), signal.SIGKILL)
            write(path, *rest)

        storage.write = write
        fit(net(), task=Classifier(), train_dataset=data(24), shuffle=False, save_step=3, run_name="job", **{limit})
    """
    run(script(text), status=-signal.SIGKILL)
    trainer = make(net(), **JOB, **limit, run_name="job", auto_resume=True)
    assert (files(trainer)[-1], trainer.total_steps_done) == (step - 3, step)
    trainer.fit()
    assert files(trainer)[-1] == step
    assert outcome(trainer) == outcome(fit(net(), **JOB, **limit))
