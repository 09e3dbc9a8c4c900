"""A model carries its history."""

import copy
import os
import shutil

import pytest
import torch
from torch import nn

from tests.kit import Noisy, data, fit, make, net, run, same
from trainer import CheckpointError, Classifier, TrainerModel


class Net(TrainerModel):
    def __init__(self, dropout, *sizes, activation=None, note="default", **more):
        super().__init__()
        self.inner, self.given = net(dropout), (dropout, sizes, activation, note, more)
        self.task = Classifier()

    def forward(self, x):
        return self.inner(x)


def test_one_file_rebuilds_the_model_and_trains_on_exactly():
    job = {"train_dataset": Noisy(), "eval_dataset": data(9, seed=5), "optimizer": "adam", "lr_scheduler": "NoamLR"}
    model = Net(0.2, 3, 4, shape=(1, 2))
    model.inference_state["labels"] = ["a", "b", "c"]
    first = fit(model, **job, epochs=2)
    model.save("run.pth")
    shutil.rmtree(first.output_path)

    Net.resume("run.pth").save("run.pth")
    again = Net.resume("run.pth", device="cpu")
    same(again, model)
    assert (again.given, again.inference_state) == (model.given, {"labels": ["a", "b", "c"]})
    assert (again.history, again.current_epoch, again.device) == (first.history, 2, torch.device("cpu"))
    assert "Trained for 2 epochs" in repr(again).splitlines()[-1]

    continued, unbroken = fit(again, **job, epochs=4, continue_path="run.pth"), fit(Net(0.2), **job, epochs=4)
    same(again, unbroken.model)
    assert again.history == unbroken.history
    continued.restore_best()
    unbroken.restore_best()
    same(again, unbroken.model)


def test_an_argument_that_is_not_plain_data_must_be_given_again():
    Net(0.1, activation=torch.relu).save("untrained.pth")
    with pytest.raises(CheckpointError, match="activation="):
        Net.resume("untrained.pth")
    assert Net.resume("untrained.pth", activation=len, note="new").given == (0.1, (), len, "new", {})
    with pytest.raises(CheckpointError, match="restore_path"):
        make(Net(0.1), train_dataset=data(), continue_path="untrained.pth")


def test_the_device_reaches_a_constructor_that_takes_one():
    Net(0.1, device=torch.device("cuda:7")).save("far.pth")
    assert Net.resume("far.pth").given[-1] == {"device": torch.device("cuda:7")}
    assert Net.resume("far.pth", device="cpu").given[-1] == {"device": "cpu"}


def test_a_second_run_extends_the_history_and_copies_leave_the_trainer_behind():
    model = Net(0.0)
    fit(model, train_dataset=data())
    trainer = fit(model, train_dataset=data(), epochs=2)
    assert (model.current_epoch, len(trainer.history)) == (3, 2)
    assert copy.deepcopy(model).history == Net.resume(trainer.output_path).history == model.history


def test_a_subclass_may_use_the_names_for_its_own_things():
    class Own(Net):
        def __init__(self):
            super().__init__(0.0)
            self.register_buffer("history", torch.ones(2))
            self.inference_state, self.device = nn.Linear(1, 1), "mine"

        current_epoch = property(lambda self: "later")

    model = fit(Own(), train_dataset=data()).model
    assert (model.history.tolist(), model.device, model.current_epoch) == ([1, 1], "mine", "later")
    assert isinstance(model.inference_state, nn.Linear)


def test_provenance_is_stored_once_while_it_is_unchanged(monkeypatch):
    monkeypatch.delattr("__main__.__file__", raising=False)
    git = ["git", "-c", "user.name=x", "-c", "user.email=x@example.org"]
    open("code.py", "w").close()
    for words in (["init"], ["add", "code.py"], ["commit", "-m", "Start"]):
        run([*git, *words])
    first = fit(Net(0.0), train_dataset=data(), epochs=2)
    fit(Net(0.0), train_dataset=data(), epochs=3, continue_path=first.output_path)
    os.remove("code.py")
    last = fit(Net(0.0), train_dataset=data(), epochs=5, continue_path=first.output_path)
    records = torch.load(last.last_checkpoint, weights_only=True)["provenance"]
    assert [(each["epoch"], each["git_dirty"]) for each in records] == [(0, False), (3, True)]
    assert records[0]["git_commit"] == run(["git", "rev-parse", "HEAD"]).stdout.strip()
    assert (records[0]["versions"]["torch"], records[0]["command_line"]) == (torch.__version__, ["train.py"])
