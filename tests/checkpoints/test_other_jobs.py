"""A run is never taken for another job's, and two jobs never write to one."""

import copy
import errno
import fcntl
import json
import os
import shutil
import sys
import threading
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.kit import Crash, at_step, crash, data, files, fit, make, net, outcome, run, same, script
from trainer import CheckpointError, Classifier, SettingError, Trainer, TrainerArgs, TrainerConfig
from trainer.checkpoints.format import numbered_files
from trainer.core import storage
from trainer.hooks import EarlyStoppingHook, LambdaHook

TASK = {"task": Classifier(), "train_dataset": data()}
NAMED = {**TASK, "run_name": "job", "auto_resume": True, "plot_step": 1}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def sgd(rate):
    return lambda model: torch.optim.SGD(model.parameters(), rate)


OTHER_JOBS = {
    "lr": ({}, {"lr": 0.2}),
    "batch_size": ({}, {"batch_size": 8}),
    "grad_accum_steps": ({}, {"grad_accum_steps": 2}),
    "training_seed": ({}, {"training_seed": 1}),
    "optimizer_params.momentum": ({"optimizer_params": {"momentum": 0.5}}, {"optimizer_params": {"momentum": 0.9}}),
    "its lr": ({"optimizer": sgd(0.1)}, {"optimizer": sgd(0.2)}),
    "training data": ({}, {"train_dataset": data(seed=2)}),
    "task": ({}, {"task": Classifier(label_smoothing=0.1)}),
    "model": ({}, {"model": net(0.5)}),
    "loader's batch_size": tuple({"train_dataset": None, "train_loader": DataLoader(data(), size)} for size in (4, 8)),
    "epochs": ({"epochs": 3}, {"epochs": 2}),
    "max_updates": ({"max_updates": 4}, {"max_updates": 3}),
}


@pytest.mark.parametrize("name", OTHER_JOBS)
def test_fit_refuses_another_job_on_a_finished_run_and_writes_nothing(name):
    first, second = ({"model": net()} | copy.deepcopy(each) for each in OTHER_JOBS[name])
    finished = fit(**NAMED | first)
    before = contents(finished.output_path)
    with pytest.raises(SettingError, match=f"{name}.*run_name"):
        fit(**NAMED | second)
    assert contents(finished.output_path) == before
    assert make(**NAMED | second).evaluate(data())["accuracy"] == finished.evaluate(data())["accuracy"]
    assert outcome(fit(**NAMED | first, print_step=7, save_step=3)) == outcome(finished)
    longer = fit(**NAMED | second | {"epochs": 4, "max_updates": None})
    assert (longer.output_path, longer.epochs_done) == (finished.output_path, 4)


def test_so_it_does_after_early_stopping():
    job = {**NAMED, "eval_dataset": data(seed=2), "epochs": 50}
    assert fit(net(), **job, hooks=[EarlyStoppingHook(1)]).epochs_done < 50
    with pytest.raises(SettingError, match="run_name"):
        fit(net(), **job, lr=0.01, hooks=[EarlyStoppingHook(1)])
    fit(net(), **job | {"epochs": 60}, hooks=[EarlyStoppingHook(1)])


def test_a_field_of_the_users_counts_unless_it_is_a_secret_or_a_path_that_has_moved():
    @dataclass
    class Config(TrainerConfig):
        dropout: float = 0.1
        root: str = ""
        hf_token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def launch(dropout, root):
        Path(root).mkdir(parents=True, exist_ok=True)
        config = Config(run_name="job", epochs=1, dashboard_logger="none", dropout=dropout, root=root)
        Trainer(TrainerArgs(auto_resume=True), config, model=net(dropout), **TASK).fit()

    launch(0.1, "here/data")
    launch(0.1, "there/data")
    for name, values in {"dropout": (0.5, "here/data"), "root": (0.1, "here/other")}.items():
        with pytest.raises(SettingError, match=name):
            launch(*values)


@pytest.mark.parametrize("way", ["config", "flag"])
def test_a_file_from_outside_the_given_output_path_goes_on_there(way, monkeypatch):
    job = {**TASK, "save_step": 2, "save_n_checkpoints": 1}
    theirs = fit(net(), **job, output_path="theirs")
    before = contents("theirs")
    job |= {"epochs": 3, "continue_path": theirs.last_checkpoint} | ({"output_path": "mine"} if way == "config" else {})
    monkeypatch.setattr(sys, "argv", ["train.py", *["--config.output_path=mine"] * (way == "flag")])
    with pytest.raises(Crash):
        fit(net(), **job, hooks=[at_step(10, crash, "after_step")])
    again = make(net(), **job)
    assert (again.total_steps_done, [again.output_path]) == (10, list(Path("mine").resolve().iterdir()))
    again.fit()
    same(again.model, fit(net(), **TASK, epochs=3).model)
    assert contents("theirs") == before


def test_a_folder_goes_on_in_place_and_so_does_a_file_unless_another_output_path_is_given():
    first = fit(net(), **TASK, output_path="theirs")
    for start, given in [
        (first.output_path, "mine"),
        (first.last_checkpoint, "theirs"),
        (first.last_checkpoint, "output"),
    ]:
        assert make(net(), **TASK, continue_path=start, output_path=given).output_path == first.output_path


def test_a_branch_is_whole_or_absent_wherever_its_job_dies(monkeypatch):
    job = {**TASK, "run_name": "job", "eval_dataset": data(), "epochs": 3, "save_step": 8, "save_all_best": True}
    start = fit(net(), **job).output_path / "checkpoint_16.pth"
    job |= {"continue_path": start, "branch": True, "auto_resume": True, "lr": 0.01}
    expected, replace, deaths = outcome(fit(net(), **job, output_path="unbroken")), os.replace, 0
    while True:
        left = iter(range(deaths))
        with monkeypatch.context() as patch:
            patch.setattr(
                os, "replace", lambda *paths, left=left: crash(None) if next(left, None) is None else replace(*paths)
            )
            try:
                make(net(), **job, output_path=str(deaths))
                break
            except Crash:
                pass
        (folder,) = Path(str(deaths)).iterdir()
        try:
            assert make(net(), **TASK, continue_path=folder).total_steps_done == 16
        except CheckpointError as error:
            assert "killed while it copied" in str(error) or not numbered_files(folder)
        assert outcome(fit(net(), **job, output_path=str(deaths))) == expected
        assert len(list(Path(str(deaths)).glob("*/launch.json"))) == 1
        deaths += 1
    assert deaths > 5


def test_a_branch_is_found_after_the_project_has_moved_and_the_original_is_gone(monkeypatch, tmp_path):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    start = os.path.relpath(fit(net(), **TASK).last_checkpoint)
    job = {**NAMED, "continue_path": start, "branch": True, "epochs": 3}
    fit(net(), **job, hooks=[at_step(9, Trainer.request_stop, "after_step")])
    monkeypatch.chdir(tmp_path)
    os.rename("project", "moved")
    monkeypatch.chdir("moved")
    shutil.rmtree(Path(start).parent)
    assert make(net(), **job).total_steps_done == 9


def test_a_file_system_without_locks_is_warned_of(monkeypatch, warnings_of):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert files(fit(net(), **TASK)) == [6]
    assert any("has no locks" in each for each in warnings_of())


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_forked_worker_neither_drops_the_lock_nor_keeps_it_for_a_dead_job():
    command = script("""
        def fork_and_die(trainer):
            if os.fork() == 0:
                os._exit(0)
            os.wait()
            run(script("make(net(), run_name='job', auto_resume=True)", "second.py"), status=1)
            if (child := os.fork()) == 0:
                os.closerange(1, 3)
                time.sleep(100)
            Path("child").write_text(str(child))
            os.kill(os.getpid(), signal.SIGKILL)

        job = {"task": Classifier(), "train_dataset": data(), "run_name": "job", "save_step": 1}
        fit(net(), **job, hooks=[at_step(3, fork_and_die)])
    """)
    run(command, status=-9)
    try:
        assert len(list(fit(net(), **NAMED).output_path.parent.iterdir())) == 1
    finally:
        os.kill(int(Path("child").read_text()), 9)


@pytest.fixture
def remote():
    return {**NAMED, "output_path": f"memory://{uuid.uuid4().hex}", "epochs": 2, "save_step": 2}


def beat_from_elsewhere(folder):
    note = {"state": "running", "host": "another machine", "pid": 1, "beat": 0.2, "time": time.time()}
    storage.write_bytes(f"{folder}/status.json", json.dumps(note).encode())


def test_a_remote_run_with_a_live_job_is_refused(remote):
    def start_another(trainer):
        with pytest.raises(CheckpointError, match="Another job is running"):
            make(net(), **remote)
        tries.append(trainer.total_steps_done)

    tries = []
    folder = fit(net(), **remote, hooks=[at_step(5, start_another)]).output_path
    assert tries == [5]
    beat_from_elsewhere(folder)
    (beats := threading.Timer(0.3, beat_from_elsewhere, [folder])).start()
    with pytest.raises(CheckpointError, match="Another job is running"):
        make(net(), **remote)
    beats.join()


def test_the_heartbeat_of_a_job_that_was_killed_elsewhere_is_waited_out(remote, caplog):
    beat_from_elsewhere(fit(net(), **remote | {"epochs": 1}).output_path)
    assert outcome(fit(net(), **remote)) == outcome(fit(net(), **TASK, epochs=2, plot_step=1))
    assert "Waiting up to" in caplog.text


def test_a_job_whose_run_was_taken_over_stops_and_writes_nothing_more(remote):
    def take_over(trainer):
        trainer._parts.checkpointer.store.writer.wait()
        storage.write_bytes(f"{trainer.output_path}/.owner", b"another")
        before.update(stored())

    def stored():
        return {
            name: storage.read_bytes(f"{trainer.output_path}/{name}") for name in storage.names(trainer.output_path)
        }

    before = {}
    trainer = make(net(), **remote, hooks=[LambdaHook(before_epoch=lambda t: t.epochs_done and take_over(t))])
    with pytest.raises(CheckpointError, match="taken over"):
        trainer.fit()
    assert stored() == before
