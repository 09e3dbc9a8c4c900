"""Runs move both ways. The folders here are laid out by hand as Coqui's trainer leaves them."""

import json
from pathlib import Path

import pytest
import torch

from tests.coqui.models import Adversarial, Voice, adversarial_by_hand, batches, by_hand, fitted, job, same, settings
from trainer import CheckpointError, io

RUN = Path("runs/run-March-04-2025_09+15AM-0000000")
SCHEDULE = {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}, "scheduler_after_epoch": False}


def coqui_file(name, model, step, epoch, loss, optimizer, scheduler=None, config=None):
    RUN.mkdir(parents=True, exist_ok=True)
    config = (config or settings(epochs=2)).to_dict()
    for ours_alone in ("max_updates", "on_oom", "device", "compile", "sharding"):
        del config[ours_alone]
    (RUN / "config.json").write_text(json.dumps({**config, "github_branch": "main", "restore_path": ""}))
    state = {"config": config, "model": model.state_dict(), "optimizer": optimizer, "scheduler": scheduler}
    state |= {"scaler": None, "step": step, "epoch": epoch, "date": "March 04, 2025", "model_loss": loss}
    for each in [name, *["best_model.pth"] * name.startswith("best")]:
        torch.save(state, RUN / each)


@pytest.mark.parametrize("shape", [lambda s: [s], lambda s: s, lambda s: {"main": s}], ids=["0.4", "0.3", "0.3 dict"])
def test_the_next_epoch_follows_a_best_model_with_optimizer_and_schedule(shape):
    expected = Voice()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    by_hand(expected, batches(), optimizer, schedule.step)
    config = settings(epochs=2, optimizer_params={"momentum": 0.9}, **SCHEDULE)
    states = shape(optimizer.state_dict()), shape(schedule.state_dict())
    coqui_file("best_model_3.pth", expected, 3, 0, {"train_loss": 9.0, "eval_loss": 8.0}, *states, config)
    trainer = fitted(Voice(), settings(), {"continue_path": str(RUN)})
    same(trainer.model, by_hand(expected, batches(), optimizer, schedule.step))
    assert (trainer.total_steps_done, trainer.best["step"], trainer.output_path) == (6, 6, RUN.resolve())
    assert (RUN / "best_model_3.pth").exists()
    log = "".join(path.read_text() for path in RUN.glob("*log*") if path.suffix != ".csv")
    assert "no data position, random state or history" in log and "epoch 2" in log


@pytest.mark.parametrize("loss", [1e-6, {"train_loss": 1e-6, "eval_loss": None}, {"train_loss": 5, "eval_loss": 1e-6}])
def test_a_checkpoint_repeats_its_epoch_and_a_better_best_model_stays(loss):
    optimizer = [torch.optim.SGD(Voice().parameters(), lr=0.1).state_dict()]
    coqui_file("best_model_3.pth", Voice(), 3, 0, loss, optimizer)
    coqui_file("checkpoint_4.pth", by_hand(Voice(), batches()), 4, 1, {"train_loss": 7, "eval_loss": 7}, optimizer)
    best = (RUN / "best_model.pth").read_bytes()
    trainer = fitted(Voice(), settings(), {"continue_path": str(RUN)})
    same(trainer.model, by_hand(Voice(), batches() * 2))
    assert trainer.total_steps_done == 7 and (RUN / "best_model.pth").read_bytes() == best
    trainer.restore_best()
    same(trainer.model, Voice())


def test_several_optimizers_continue():
    model = Adversarial()
    coqui_file("best_model_3.pth", model, 3, 0, 9.0, [each.state_dict() for each in model.get_optimizer()], [])
    trainer = fitted(Adversarial(), settings(), {"continue_path": str(RUN)})
    same(trainer.model, adversarial_by_hand(model, [[batch] for batch in batches()]))


def test_released_weights_can_be_restored_but_not_continued():
    model = by_hand(Voice(), batches())
    coqui_file("checkpoint_3.pth", model, 3, 0, None, None)
    with pytest.raises(CheckpointError, match="Use restore_path"):
        job(Voice(), args={"continue_path": str(RUN)})
    same(job(Voice(), args={"restore_path": str(RUN / "checkpoint_3.pth")}).model, model)


def test_our_files_hold_what_tts_reads():
    trainer = fitted(Voice(), settings(**SCHEDULE))
    run = trainer.output_path
    assert io.get_last_checkpoint(run) == (str(run / "checkpoint_3.pth"), str(run / "best_model_3.pth"))
    assert json.loads((run / "config.json").read_text()) == trainer.config.to_dict()
    for name in ("checkpoint_3.pth", "best_model_3.pth", "best_model.pth"):
        saved = torch.load(run / name, weights_only=True)
        assert {"scaler", "epoch", "date"} <= saved.keys() and not {"r", "model_disc"} & saved.keys()
        assert saved["config"] == trainer.config.to_dict() and saved["step"] == 3
        assert saved["model_loss"] == {f"{kind}_loss": trainer.history[0][kind]["loss"] for kind in ("train", "eval")}
        assert [len(saved[key]) for key in ("optimizer", "scheduler")] == [1, 1]
        torch.testing.assert_close(saved["model"], dict(trainer.model.state_dict()))
