"""Going on from a checkpoint in a new folder."""

import os

import pytest

from tests.kit import Noisy, at_step, data, files, fit, make, net, outcome, same
from trainer import Classifier, Trainer

JOB = {"task": Classifier(), "eval_dataset": data(), "epochs": 3, "save_step": 4, "plot_step": 1, "save_all_best": True}


def job(**more):
    return fit(net(0.2), **{**JOB, "train_dataset": Noisy(), **more})


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize("start", ["checkpoint_8.pth", "best_model_6.pth", "best_model.pth", ""])
def test_a_branch_equals_the_run_and_leaves_it_untouched(start, warnings_of):
    original = job()
    before = contents(original.output_path)
    branch = job(continue_path=original.output_path / start, branch=True, epochs=4, save_n_checkpoints=1)
    assert branch.output_path != original.output_path
    assert contents(original.output_path) == before
    assert outcome(branch) == outcome(job(epochs=4))
    assert (files(branch), warnings_of()) == ([24], [])


def test_a_branch_that_does_not_improve_has_the_best_model_up_to_its_start():
    original = job()
    branch = job(continue_path=original.output_path / "checkpoint_8.pth", branch=True, lr=99.0)
    branch.restore_best()
    same(branch.model, make(net(0.2), restore_path=original.output_path / "best_model_6.pth").model)


def test_a_best_model_that_the_original_has_dropped_is_told(warnings_of):
    original = job(save_all_best=False)
    job(continue_path=original.output_path / "checkpoint_8.pth", branch=True, save_all_best=False)
    assert ["no best_model.pth" in each for each in warnings_of()] == [True]


def test_a_live_run_can_be_branched():
    def branch(trainer):
        branches.append(job(continue_path=trainer.save_checkpoint(), branch=True))

    branches = []
    assert outcome(job(hooks=[at_step(7, branch)])) == outcome(branches[0])


def test_the_same_command_continues_its_branch():
    command = {"continue_path": job(run_name="a").output_path / "checkpoint_4.pth", "branch": True, "run_name": "a"}
    first = job(**command, auto_resume=True, hooks=[at_step(9, Trainer.request_stop)])
    other = job(**command, auto_resume=True, lr=0.01)
    second = make(net(0.2), **JOB, train_dataset=Noisy(), **command, auto_resume=True)
    assert (second.output_path, second.total_steps_done) == (first.output_path, 9)
    assert other.output_path != first.output_path


@pytest.mark.parametrize(("word", "branches"), [("--branch", True), ("--branch=true", True), ("--branch=false", False)])
def test_the_flag_is_a_switch(word, branches, monkeypatch):
    original = job(epochs=1)
    monkeypatch.setattr("sys.argv", ["x", "--continue_path", str(original.output_path), word])
    assert (job().output_path != original.output_path) == branches


def test_without_a_run_to_branch_from_it_is_told(warnings_of):
    make(net(), branch=True)
    assert warnings_of() == ["branch has no effect without continue_path."]


def test_folders_that_cannot_be_written_are_named_with_the_remedy(monkeypatch):
    def deny(path, *_):
        raise PermissionError(13, "Permission denied", os.fspath(path))

    original = job(epochs=1)
    monkeypatch.setattr("os.mkdir", deny)  # file modes do not bind root
    monkeypatch.setattr("os.open", deny)
    with pytest.raises(PermissionError, match="Set output_path"):
        make(net())
    with pytest.raises(PermissionError, match="Use --branch"):
        make(net(), continue_path=original.output_path)


def test_auto_resume_goes_on_with_the_original_and_not_with_its_branch_or_a_trial():
    job = {"task": Classifier(), "train_dataset": data(), "run_name": "named"}
    original = fit(net(), **job, auto_resume=True)
    fit(net(), **job, continue_path=original.output_path, branch=True, epochs=2)
    fit(net(), **job, auto_resume=True, overfit_batch=True, epochs=2)
    assert (original.total_steps_done, make(net(), **job, auto_resume=True).output_path) == (6, original.output_path)
