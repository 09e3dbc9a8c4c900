import contextlib
import os
import signal

import pytest
import torch

from tests.care.jobs import JOB, diverging, events, line, regression
from tests.kit import Gan, Noisy, data, files, fit, make, net, run, same, script
from trainer import DivergenceError, NonFiniteError, SettingError
from trainer.hooks import EMAHook, RollbackHook
from trainer.monitors.rollback import Rollback


def test_a_diverging_run_goes_back_and_ends_well(warnings_of):
    with contextlib.suppress(NonFiniteError):
        assert fit(line(), **diverging()).history[-1]["train"]["loss"] > 1e3
    hook = RollbackHook()
    trainer = fit(line(), **diverging(), hooks=[hook], save_n_checkpoints=1, save_step=10)
    (event,) = events(trainer, "rollback")
    assert event["to_step"] < event["step"] - 50 and (hook.rollbacks, trainer.learning_rates) == (1, [0.5])
    assert trainer.total_steps_done == 300 and trainer.history[-1]["train"]["loss"] < 0.05
    assert sum("rollback 1 of at most 3" in each for each in warnings_of()) == 1
    assert len(files(trainer)) <= 5 and len(trainer.history) == 6


def test_at_its_limit_it_stops_with_the_last_good_checkpoint_intact():
    trainer = make(line(), **diverging(), hooks=[RollbackHook(0.99, 2)], save_n_checkpoints=1, save_step=10)
    with pytest.raises(DivergenceError, match="after 2 rollback") as error:
        trainer.fit()
    good = torch.load(str(error.value).split("checkpoint is ")[1].split(". Continue")[0])
    assert (good["model"]["weight"] - 1).abs().max() < 0.2 and len(events(trainer, "rollback")) == 2


def test_a_healthy_run_is_the_same_even_where_the_data_changes(monkeypatch, warnings_of):
    job = {**regression(3200), "batch_size": 8, "lr": 0.02, "on_spike": "off"}
    job["train_dataset"].tensors[1][1600:] += 3 * torch.randn(1600, generator=torch.Generator().manual_seed(1))
    tested, window_taken = [], Rollback.window_taken
    monkeypatch.setattr(Rollback, "window_taken", lambda *a: (tested.append(a[0]._test is not None), window_taken(*a)))

    def train(*hooks):
        return fit(torch.nn.Sequential(torch.nn.Dropout(0.01), line()), **job, hooks=[EMAHook(0.9), *hooks])

    guarded, plain = train(RollbackHook()), train()
    assert any(tested) and events(guarded) == [] == warnings_of()
    same(guarded.model, plain.model)
    assert guarded.history == plain.history


def test_and_on_a_plateau():
    job = {**JOB, "train_dataset": Noisy(), "epochs": 60}
    same(fit(net(0.1, True), **job, hooks=[RollbackHook()]).model, fit(net(0.1, True), **job).model)


KILLED = """
    from tests.care.jobs import diverging, line
    from trainer.checkpoints.store import CheckpointStore
    from trainer.hooks import RollbackHook
    from trainer.monitors.rollback import Rollback

    def die_once(owner, name, when=lambda *_: True):
        method = getattr(owner, name)

        def dying(*arguments, **named):
            if when(*arguments) and not Path(name).exists():
                Path(name).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*arguments, **named)

        setattr(owner, name, dying)

    die_once(Rollback, "window_taken", lambda self, *_: len(self._test or ()) == 5)
    die_once(Rollback, "_train_on")
    die_once(CheckpointStore, "save", lambda *_: hook.rollbacks)
    die_once(Rollback, "window_done", lambda *_: hook.rollbacks)
    hook = RollbackHook()
    fit(line(), **diverging(), hooks=[hook], run_name="killed", auto_resume=True, save_step=2)
"""


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_run_that_is_killed_at_each_stage_of_a_rollback_ends_the_same():
    command = script(KILLED)
    assert [run(command, status=None).returncode for _ in range(5)] == [-signal.SIGKILL] * 4 + [os.EX_OK]
    killed = make(line(), **diverging(), hooks=[RollbackHook()], run_name="killed", auto_resume=True)
    unbroken = fit(line(), **diverging(), hooks=[RollbackHook()])
    same(killed.model, unbroken.model)
    assert events(killed, "rollback") == events(unbroken, "rollback") != []


def test_what_it_cannot_serve_is_refused():
    with pytest.raises(SettingError, match="one optimizer"):
        make(Gan(), train_dataset=data(), hooks=[RollbackHook()])
    with pytest.raises(SettingError, match="generator"):
        make(net(), **{**JOB, "train_dataset": iter(data())}, hooks=[RollbackHook()])
    with pytest.raises(SettingError, match="lr_factor"):
        RollbackHook(2)
