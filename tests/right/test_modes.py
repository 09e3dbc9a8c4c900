"""Train and eval mode, of modules and of optimizers."""

import pytest
import torch
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree
from torch import nn

from tests.kit import Stepping, by_hand, chunks, data, fit, loss_of, make, net, same
from trainer import Classifier, LanguageModel
from trainer.cli import main as cli
from trainer.hooks import LambdaHook

TASK = {"task": Classifier(), "train_dataset": data(), "shuffle": False, "epochs": 2}


class Folding(nn.Linear):
    """Adds its adapter to the weight outside train mode, as loralib's layers do."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 3)
        self.down, self.up, self.folded = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(3, 2)), False
        self.weight.requires_grad_(False)

    def train(self, mode=True):
        if self.folded == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) if self.folded else super().forward(x) + x @ (self.up @ self.down).T


@pytest.mark.parametrize("starts_in_eval", [False, True])
def test_an_adapter_is_folded_in_for_each_evaluation_and_out_again(starts_in_eval):
    job, expected = {**TASK, "eval_dataset": data(), "run_eval_steps": 2}, by_hand(Folding(), chunks(data(), 4), 2)
    first = fit(nn.Sequential(Folding()), **job, max_updates=3)
    first.model.train(not starts_in_eval)
    first.save_checkpoint()
    trainer = fit(nn.Sequential(Folding()).train(not starts_in_eval), **job, continue_path=first.output_path)
    same(trainer.model, expected, exact=not starts_in_eval)
    assert trainer.history[1]["eval"]["loss"] == pytest.approx(loss_of(expected, data().tensors).item(), rel=1e-5)


def modes_seen(wrap=lambda model: model, hooks=(), **more):
    """Those of a frozen teacher, and of a pretrained backbone that came in eval mode."""
    model, seen = nn.Sequential(net(0.5).requires_grad_(False).eval(), nn.Linear(3, 4), net(0.5).eval()), []
    note = LambdaHook(after_update=lambda _: seen.append((model[0][2].training, model[2][2].training)))
    fit(wrap(model), train_dataset=data(4), eval_dataset=data(), epochs=2, hooks=[note, *hooks], **more)
    return seen


def test_a_frozen_teacher_stays_in_eval_mode_and_a_backbone_does_not():
    assert modes_seen(task=Classifier()) == [(False, True)] * 2


def test_a_part_that_is_thawed_goes_into_train_mode():
    thaw = LambdaHook(before_epoch=lambda trainer: trainer.model[0].requires_grad_(trainer.state.epoch == 1))
    assert modes_seen(task=Classifier(), hooks=[thaw]) == [(False, True), (True, True)]


def test_a_trainer_model_is_all_in_train_mode():
    assert modes_seen(Stepping) == [(True, True)] * 2


def test_a_schedule_free_optimizer_is_measured_and_shipped_in_eval_mode(warnings_of):
    def job(**more):
        model = net()
        optimizer = AdamWScheduleFree(model.parameters(), lr=0.1)
        return fit(model, **TASK, optimizer=optimizer, eval_dataset=data(), run_eval_steps=4, **more)

    expected = net()
    optimizer = AdamWScheduleFree(expected.parameters(), lr=0.1)
    optimizer.train()
    by_hand(expected, chunks(data(), 4), 2, optimizer)
    trainer = job(continue_path=job(max_updates=3).output_path)
    same(trainer.model, expected)
    optimizer.eval()
    assert trainer.history[1]["eval"]["loss"] == pytest.approx(loss_of(expected, data().tensors).item())
    trainer.save("live")
    cli(["export", trainer.last_checkpoint, "stored"])
    trainer.optimizer.eval()
    trainer.save("after eval")
    trainer.save("again")
    for folder in ("live", "stored", "after eval", "again"):
        same(load_file(f"{folder}/model.safetensors"), expected.state_dict())
    trainer.optimizer.train()
    trainer.restore_best()
    assert (trainer.evaluate()["loss"], warnings_of()) == (trainer.best["value"], [])


def test_a_trial_puts_the_optimizer_in_train_mode_and_back():
    model = net()
    trainer = make(model, **TASK, optimizer=AdamWScheduleFree(model.parameters(), lr=0.1))
    assert trainer.find_lr(num_updates=10).lrs
    same(model, net())


def test_what_a_hook_does_to_weights_in_an_evaluation_stays_under_an_override_of_train():
    class Overriding(nn.Linear):
        def train(self, mode=True):
            return super().train(mode)

    hook = LambdaHook(after_valid=lambda trainer: trainer.model.bias.zero_())
    assert not fit(Overriding(4, 3), **TASK, eval_dataset=data(), hooks=[hook]).model.bias.any()


@pytest.mark.slow
def test_the_frozen_base_of_a_prompt_goes_into_train_mode():
    from peft import PromptTuningConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2)).eval()
    model = get_peft_model(base, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    trainer = fit(model, task=LanguageModel(), train_loader=[{"input_ids": torch.arange(6).view(2, 3)}])
    assert (base.training, trainer.state.updates_done) == (True, 1)
