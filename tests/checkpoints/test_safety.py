"""No fault costs the run: failed writes, damaged files, kills, signals and second jobs."""

import errno
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.kit import Noisy, at_step, data, files, fit, make, net, outcome, run, same, script, send
from trainer import CheckpointError, Classifier
from trainer.hooks import BaseHook, LambdaHook

TASK = {"task": Classifier(), "train_dataset": data(40)}


def test_pruning_goes_by_step_and_touches_only_its_own_files():
    trainer = make(net(), **TASK, save_step=2, save_n_checkpoints=3)
    strangers = [trainer.output_path / name for name in ("checkpoint_1.pth", "checkpoint_500.pth", "speakers.pth")]
    for path in strangers:
        path.write_text("not ours")
    trainer.fit()
    assert files(trainer) == [1, 6, 8, 10, 500]
    assert all(path.read_text() == "not ours" for path in strangers)


@pytest.mark.parametrize(
    ("settings", "best", "periodic"),
    [
        ({}, [40], [50]),
        ({"save_all_best": True}, [20, 40], [50]),
        ({"save_all_best": True, "save_best_after": 25}, [40], [50]),
        ({"save_checkpoints": False, "save_step": 1}, [40], []),
        ({"target_mode": "max"}, [20], [50]),
    ],
)
def test_the_best_model_is_never_a_nan(settings, best, periodic):
    values, weights = iter([np.nan, 2.0, np.nan, 1.0, -np.inf]), {}

    def step(batch, trainer):
        weights[trainer.total_steps_done] = trainer.model[0].weight.clone()
        return {"loss": next(values)}

    trainer = fit(net(), **TASK, epochs=5, eval_dataset=data(2), eval_step=step, **settings)
    assert (files(trainer, "best_model_*"), files(trainer)) == (best, periodic)
    trainer.restore_best()
    same(trainer.model[0].weight.detach(), weights[best[-1]])


def test_best_path_sets_the_value_to_beat():
    job = {**TASK, "eval_dataset": data(40)}
    trainer = fit(net(), **job, best_path=fit(net(), **job, epochs=9).output_path)
    assert files(trainer, "best_model_*") == []
    with pytest.raises(CheckpointError, match="no best model"):
        trainer.restore_best()


def test_restore_path_takes_the_weights_that_fit_and_lists_the_rest(caplog):
    first, model = fit(net(), **TASK), net()
    model[3] = torch.nn.Linear(8, 5)
    trainer = make(model, **TASK, restore_path=first.last_checkpoint)
    same(model[0], first.model[0])
    assert (trainer.total_steps_done, trainer.history) == (0, [])
    assert "3.weight (shape [3, 8], now [5, 8])" in caplog.text
    with pytest.raises(CheckpointError, match="No tensor"):
        make(torch.nn.Linear(1, 1), **TASK, restore_path=first.output_path)


def test_a_background_save_is_a_true_snapshot(monkeypatch):
    released, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *args: released.wait(60) and save(*args))

    def release(trainer):
        assert files(trainer) == [], "nothing is visible yet"
        released.set()

    trainer = fit(net(), **TASK, optimizer="adam", save_step=5, hooks=[at_step(8, release)])
    saved = torch.load(trainer.output_path / "checkpoint_5.pth", weights_only=True)
    expected = fit(net(), **TASK, optimizer="adam", max_updates=5)
    same(saved["model"], expected.model.state_dict())
    same(saved["optimizer"][0]["state"], expected.optimizer.state_dict()["state"])


def failing_writes(monkeypatch, steps):
    save = torch.save

    def full_disk(state, file):
        if state["step"] in steps:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, file)

    monkeypatch.setattr(torch, "save", full_disk)


def test_one_failed_write_is_reported_and_training_goes_on(monkeypatch, caplog):
    failing_writes(monkeypatch, {4})
    assert files(fit(net(), **TASK, save_step=2, save_n_checkpoints=9)) == [2, 6, 8, 10]
    assert "No space left" in caplog.text


@pytest.mark.parametrize(("steps", "left"), [({10}, [8]), (range(4, 99), [2])])
def test_failures_that_matter_are_raised_and_cost_no_older_file(monkeypatch, steps, left):
    failing_writes(monkeypatch, steps)
    trainer = make(net(), **TASK, save_step=2, save_n_checkpoints=1)
    with pytest.raises(CheckpointError, match="No space left"):
        trainer.fit()
    assert files(trainer) == left
    assert not list(trainer.output_path.glob(".*"))


@pytest.mark.parametrize("damage", ["cut", "flip", "empty"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(damage, caplog):
    job = {**TASK, "save_step": 4, "run_name": "a", "auto_resume": True, "save_best_after": 99}
    first = fit(net(), **job)
    expected, path = outcome(first), Path(first.last_checkpoint)
    content = bytearray(path.read_bytes())
    content[content.index(first.model[0].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes({"cut": content[:999], "flip": content, "empty": b""}[damage])
    second = make(net(), **job)
    assert second.total_steps_done == 8
    assert "checkpoint_10.pth is not a readable checkpoint" in caplog.text
    second.fit()
    assert outcome(second) == expected


def test_opening_a_checkpoint_runs_no_code():
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"model": Planted()}, "bad.pth")
    for flag in ("continue_path", "restore_path"):
        with pytest.raises(CheckpointError, match=r"bad\.pth"):
            make(net(), **TASK, **{flag: "bad.pth"})
    assert not Path("ran").exists()


class Keeps(BaseHook):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def test_awkward_state_loads_with_weights_only():
    import collections

    state = [Path("a"), np.arange(3), {1}, collections.deque([1], 2), b"x", np.random.RandomState(0).get_state()]
    first, second = fit(net(), **TASK, hooks=[Keeps(state)], output_path=Path("runs")), Keeps()
    for path in first.output_path.glob("*.pth"):
        assert torch.load(path, weights_only=True)["format_version"] == 1
    make(net(), **TASK, hooks=[second], continue_path=first.output_path)
    assert repr(second.state) == repr(state)
    trainer = make(net(), **TASK, hooks=[Keeps(threading.Lock())])
    with pytest.raises(CheckpointError, match=r"hooks\.Keeps\.state"):
        trainer.fit()
    assert trainer.total_steps_done == 0


@pytest.mark.parametrize("event", ["after_backward", "after_valid"])
def test_a_save_from_a_hook_can_be_continued(event):
    job = {**TASK, "grad_accum_steps": 4, "eval_dataset": data(), "epochs": 2}
    saved = []
    hooks = [at_step(10 if event == "after_valid" else 5, lambda t: t.save_checkpoint(), event)]
    first = fit(net(), **job, hooks=[*hooks, LambdaHook(after_save=lambda t: saved.append(t.last_checkpoint))])
    expected = outcome(first)
    assert [Path(path).name for path in saved] == [
        f"checkpoint_{10 if event == 'after_valid' else 8}.pth",
        "checkpoint_20.pth",
    ]
    assert outcome(fit(net(), **job, continue_path=saved[0])) == expected


def test_saving_by_the_clock(monkeypatch):
    now = [0]
    monkeypatch.setattr("trainer.checkpoints.store.monotonic", lambda: now[0])
    tick = LambdaHook(after_step=lambda trainer: now.append(now.pop() + 450))
    assert files(fit(net(), **TASK, hooks=[tick])) == [4, 8, 10]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_finishes_the_update_and_saves(number):
    before, events = signal.getsignal(number), []
    hooks = [at_step(3, send(number)), LambdaHook(after_cancel=events.append, after_fit=events.clear)]
    trainer = make(net(), **TASK, grad_accum_steps=2, hooks=hooks)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as stop:
        trainer.fit()
    assert number == signal.SIGINT or stop.value.code == 128 + number
    assert (files(trainer), events, signal.getsignal(number)) == ([4], [trainer], before)


def test_a_signal_is_noticed_in_a_long_evaluation():
    seen = []

    def count(trainer):
        if not trainer.training and not seen.append(1) and len(seen) == 3:
            send()(trainer)

    job = {**TASK, "eval_dataset": data(50), "eval_batch_size": 1}
    trainer = make(net(), **job, hooks=[LambdaHook(after_step=count)])
    with pytest.raises(SystemExit):
        trainer.fit()
    assert len(seen) == 3
    assert outcome(fit(net(), **job, continue_path=trainer.output_path)) == outcome(fit(net(), **job))


@pytest.mark.parametrize(("presses", "save"), [(2, True), (1, False)])
def test_ctrl_c_without_a_checkpoint(presses, save):
    hook = at_step(2, lambda trainer: [send(signal.SIGINT)(trainer) for _ in range(presses)], "after_backward")
    trainer = make(net(), **TASK, hooks=[hook], save_on_interrupt=save)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    assert (files(trainer), trainer.total_steps_done) == ([], 4 - presses)


JOB = {"run_name": "a", "auto_resume": True, "epochs": 2, "save_step": 4, "plot_step": 1, "num_loader_workers": 1}


def job_script(setup="", hooks=""):
    return script(f"{setup}\nfit(net(0.2), task=Classifier(), train_dataset=Noisy(), hooks=[{hooks}], **{JOB})")


def assert_continues_like_an_unbroken_run(from_step):
    job = {**JOB, "task": Classifier(), "train_dataset": Noisy()}
    continued = make(net(0.2), **job)
    assert continued.total_steps_done == from_step
    continued.fit()
    assert outcome(continued) == outcome(fit(net(0.2), **{**job, "run_name": "b"}))
    assert not list(continued.output_path.glob(".*"))


@pytest.mark.slow
def test_sigkill_in_mid_save():
    setup = """
save = torch.save
def dying(state, file):
    if state["step"] == 8:
        file.write(b"half"), file.flush(), os.kill(os.getpid(), signal.SIGKILL)
    save(state, file)
torch.save = dying
"""
    # No pipes: the orphaned worker would hold them open, and it must still be alive when the run is continued.
    assert subprocess.call(job_script(setup), stdout=subprocess.DEVNULL) == -signal.SIGKILL
    assert len(list(Path("output").glob("*/.checkpoint_8.pth*"))) == 1
    assert_continues_like_an_unbroken_run(6)


@pytest.mark.slow
def test_sigterm_to_the_whole_job_while_a_second_job_is_refused():
    wait = "at_step(3, lambda t: (Path('ready').touch(), input()))"
    with subprocess.Popen(job_script(hooks=wait), stdin=subprocess.PIPE, start_new_session=True) as process:
        while not Path("ready").exists() and process.poll() is None:
            time.sleep(0.05)
        try:
            with pytest.raises(CheckpointError, match="Another job"):
                make(net(0.2), **TASK, **JOB)
            os.killpg(process.pid, signal.SIGTERM)
            time.sleep(0.5)  # long enough for a worker to die, if it were to
        finally:
            process.communicate(b"\n")
    assert process.returncode == 143
    assert_continues_like_an_unbroken_run(3)


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_file_size_limit():
    limit = "at_step(5, lambda t: (t.save_checkpoint(), resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))))"
    assert "File too large" in run(job_script("import resource", limit), status=1).stderr
    assert_continues_like_an_unbroken_run(5)
