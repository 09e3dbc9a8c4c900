import io
import time
from pathlib import Path

import pytest
import torch

from tests.kit import Stepping, by_hand, chunks, data, fit, loss_of, make, net, same
from trainer import Classifier
from trainer.hooks import BaseHook, EarlyStoppingHook, EMAHook, LambdaHook, ProgressBarHook
from trainer.hooks.base import EVENTS
from trainer.logging import BaseDashboardLogger

TASK = {"task": Classifier(), "train_dataset": data(8)}


def test_the_order_of_events():
    seen = []
    hook = LambdaHook(**{name: lambda t, name=name: seen.append(name + "*" * (not t.training)) for name in EVENTS})
    fit(net(), **TASK, eval_dataset=data(2), grad_accum_steps=2, hooks=[hook])
    expected = """
        before_fit before_epoch
        before_step after_loss after_backward after_step
        before_step after_loss after_backward before_update after_update after_step
        before_valid* before_step* after_loss* after_step* after_valid*
        after_epoch after_save after_fit"""
    assert seen == expected.split()


def test_low_ord_runs_first_and_callbacks_take_either_name():
    seen = []

    class Model(Stepping):
        def on_epoch_start(self, trainer):
            seen.append("model")

    hooks = [LambdaHook(ord=order, before_epoch=lambda _, order=order: seen.append(order)) for order in (5, -5)]
    callbacks = {"on_epoch_start": lambda _: seen.append("coqui"), "before_epoch": [lambda _: seen.append("ours")]}
    trainer = fit(Model(net()), train_dataset=data(), hooks=hooks, callbacks=callbacks)
    assert seen == [-5, "model", "coqui", "ours", 5]
    assert "before_epoch: LambdaHook (ord -5), Model.on_epoch_start (ord 0)" in trainer.describe_hooks()
    assert (trainer.get_hook(LambdaHook), trainer.get_hook(EMAHook, None)) == (hooks[0], None)
    with pytest.raises(KeyError, match="EMAHook"):
        trainer.get_hook(EMAHook)


def test_hooks_can_change_the_loss_and_see_true_gradients():
    class Doubling(BaseHook):
        def after_loss(self, trainer):
            trainer.result["loss"] = trainer.result["loss"] * 2

        def before_update(self, trainer):
            self.gradient = trainer.model[0].weight.grad.clone()

    hook, expected = Doubling(), net()
    fit(net(), **TASK, grad_accum_steps=2, use_grad_scaler=True, grad_clip=1e-3, hooks=[hook])
    (2 * loss_of(expected, data(8).tensors)).backward()
    same(hook.gradient, expected[0].weight.grad, exact=False)


def test_ema_serves_evaluation_and_the_best_model_but_not_training():
    settings = {"train_dataset": data(24), "eval_dataset": data(), "shuffle": False, "grad_accum_steps": 2}
    trainer = fit(net(), task=Classifier(), **settings, epochs=2, hooks=[EMAHook(0.7)])
    raw, average = net(), net()
    for batch in chunks(data(24), 8) * 2:
        by_hand(raw, [batch])
        for mean, weight in zip(average.parameters(), raw.parameters(), strict=True):
            mean.data = 0.7 * mean.data + 0.3 * weight.data
    same(trainer.model, raw, exact=False)
    assert trainer.history[-1]["eval"]["loss"] == pytest.approx(loss_of(average, data().tensors).item())
    best = torch.load(trainer.output_path / "best_model.pth", weights_only=True)
    same(best["model"], average.state_dict(), exact=False)
    same(best["training_model"], raw.state_dict(), exact=False)


def test_restore_best_measures_as_the_best_did():
    held_out = data(22, seed=9)
    trainer = fit(net(), **TASK, eval_dataset=held_out, epochs=12, lr=1.0, hooks=[EMAHook(0.5)])
    assert trainer.evaluate()["loss"] > trainer.best["value"]
    trainer.restore_best()
    assert trainer.evaluate()["loss"] == trainer.best["value"]


@pytest.mark.parametrize(("min_delta", "epochs"), [(0, 6), (0.2, 4)])
def test_early_stopping_counts_only_the_runs_own_evaluations(min_delta, epochs):
    values = [5, 4, 4.5, 3.9, float("nan"), 3.9, 0, 0]
    hooks = [EarlyStoppingHook(2, min_delta), LambdaHook(after_epoch=lambda trainer: trainer.evaluate())]
    job = {"eval_dataset": data(2), "eval_step": lambda batch, trainer: {"loss": values[trainer.epochs_done]}}
    assert len(fit(net(), **TASK, **job, epochs=8, hooks=hooks).history) == epochs


def test_a_metric_brings_its_own_direction():
    from torchmetrics.classification import MulticlassF1Score

    for name in ("accuracy", "f1"):
        trainer = make(net(), **TASK, metrics={"f1": MulticlassF1Score(3)}, target_loss=name)
        assert trainer.target.mode == "max"


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_gets_a_bar_and_no_step_lines(monkeypatch, progress):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdout", screen := Terminal())
    pause = LambdaHook(after_step=lambda _: time.sleep(0.11))  # tqdm draws ten times a second
    hooks = [ProgressBarHook(freq=1), pause] if progress else []
    fit(net(), **TASK, print_step=1, progress=progress, hooks=hooks)
    assert all((part in screen.getvalue()) == progress for part in ("\r", "1/2 [00:00<", "loss=", "lr=0.1", "step/s"))
    assert "  step 1" not in screen.getvalue()


@pytest.mark.parametrize(("log_model_step", "sent"), [(None, []), (3, ["checkpoint_4.pth", "checkpoint_6.pth"])])
def test_checkpoints_go_to_dashboards_only_if_asked(log_model_step, sent):
    names = []

    class Artifacts(BaseDashboardLogger):
        def add_artifact(self, file_or_dir, name, artifact_type, aliases=None):
            names.append(Path(file_or_dir).name)

    trainer = make(net(), **TASK, epochs=4, save_step=2, log_model_step=log_model_step, dashboard_logger=Artifacts())
    trainer.fit()
    assert names == sent
