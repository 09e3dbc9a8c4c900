"""Jobs that are refused before their first update, each beside a look-alike that is in order."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.kit import Gan, Stepping, by_hand, chunks, data, files, fit, loss_of, make, net, same, written_as
from trainer import Classifier, DataError, NonFiniteError, SettingError
from trainer.hooks import BaseHook, LambdaHook

TASK = {"task": Classifier(), "train_dataset": data(), "shuffle": False}


def refused(trainer, words, error=SettingError):
    start = copy.deepcopy(list(trainer.model.parameters()))
    with pytest.raises(error, match=words):
        trainer.fit()
    same(list(trainer.model.parameters()), start)


@pytest.mark.parametrize("way", ["task", "function", "subclass", "model", "optimize", "own loop"])
def test_a_job_that_trains_nothing(way):
    model = net()
    trainer = written_as(way, model, train_dataset=data())
    model[3] = nn.Linear(8, 3)
    refused(trainer, r"3\.weight")
    refused(
        written_as(way, net(), train_dataset=data(), optimizer=torch.optim.SGD(net().parameters(), 0.1)), "not in the"
    )
    refused(written_as(way, net(), train_dataset=data(), lr=0.0), "stays 0")


def test_an_optimizer_whose_parameters_were_all_frozen_for_an_adapter():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.requires_grad_(False).append(nn.Linear(3, 3))
    refused(make(model, **TASK, optimizer=optimizer), "no parameter that gets a gradient")


def test_a_linear_probe_and_a_tensor_outside_the_model_are_in_order(warnings_of, caplog):
    model, scale = net(), nn.Parameter(torch.ones(()))
    step = {"train_step": lambda batch, trainer: {"loss": scale * loss_of(trainer.model, batch)}}
    fit(model, **step, train_dataset=data(), optimizer=torch.optim.SGD([*model[3].parameters(), scale], 0.1))
    assert (model[0].weight.equal(net()[0].weight), model[3].weight.equal(net()[3].weight)) == (True, False)
    assert ("No optimizer has 0.bias, 0.weight" in caplog.text, warnings_of()) == (True, [])


def test_steps_without_a_loss_decide_nothing():
    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, batch) if trainer.total_steps_done >= 8 else None}

    model = net()
    trainer = make(model, train_step=step, train_dataset=data(), eval_dataset=data(), epochs=2)
    model[3] = nn.Linear(8, 3)
    refused(trainer, r"3\.weight")
    assert trainer.total_steps_done == 8


def set_rate(rate_at):
    return LambdaHook(before_step=lambda t: t.optimizer.param_groups[0].update(lr=rate_at(t)))


@pytest.mark.parametrize(
    "warm_up",
    [
        {"lr_scheduler": "WarmupConstant", "lr_scheduler_params": {"warmup_steps": 3}},
        {"lr": 0.0, "hooks": [set_rate(lambda trainer: 0.01 * trainer.total_steps_done)]},
        {"hooks": [set_rate(lambda trainer: 0.1 * trainer.epochs_done)]},
        {"lr_scheduler": lambda each: torch.optim.lr_scheduler.LambdaLR(each, float), "scheduler_after_epoch": True},
    ],
)
def test_a_warm_up_from_zero_is_in_order(warm_up):
    assert not fit(net(), **TASK, **warm_up, epochs=2).model[0].weight.equal(net()[0].weight)


@pytest.mark.parametrize("after_epoch", [True, False])
def test_a_schedule_that_holds_the_rate_at_zero(after_epoch):
    schedule = {"lr_scheduler": lambda each: torch.optim.lr_scheduler.LambdaLR(each, lambda step: 0)}
    refused(make(net(), **TASK, **schedule, scheduler_after_epoch=after_epoch), "stays 0")


def test_data_without_any_label_stops_the_run_by_the_end_of_its_first_epoch():
    inputs, labels = data().tensors
    unlabelled = TensorDataset(inputs, torch.full_like(labels, -100))
    trainer = make(net(), task=Classifier(), train_dataset=unlabelled, epochs=5)
    refused(trainer, "has a label", DataError)
    assert trainer.total_steps_done == 6
    endless = iter(lambda: chunks(unlabelled, 4)[0], None)
    refused(make(net(), task=Classifier(), train_loader=endless, max_updates=5), "has a label", DataError)
    refused(written_as("function", net(), train_dataset=unlabelled, epochs=2), "nothing was trained", NonFiniteError)
    mostly = TensorDataset(inputs, labels.index_fill(0, torch.arange(21), -100))
    assert fit(net(), task=Classifier(), train_dataset=mostly).state.updates_done == 1


class OwnUpdate(Stepping):
    rate = 0.1

    def optimize(self, batch, trainer):
        outputs, losses = self.train_step(batch, None)
        for each, gradient in zip(
            self.parameters(), torch.autograd.grad(losses["loss"], self.parameters()), strict=True
        ):
            each.detach().sub_(gradient, alpha=self.rate)
        return outputs, losses


def test_an_optimize_that_steps_no_optimizer_must_train_by_its_own_means():
    same(fit(OwnUpdate(net()), train_dataset=data(), shuffle=False).model, by_hand(net(), chunks(data(), 4)))
    with pytest.raises(SettingError, match=r"has not called step\(\)"):
        fit(OwnUpdate(net()), train_dataset=data(), max_updates=9)
    idle = OwnUpdate(net())
    idle.rate = 0
    refused(make(idle, train_dataset=data()), r"has not called step\(\)")


def reporting(name):
    return {"train_step": lambda batch, trainer: dict.fromkeys(["loss", name], loss_of(trainer.model, batch))}


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "min") for name in ("dice_loss", "loss_1", "lossG", "WER", "top5-error", "val_mae")),
        *((name, "max") for name in ("top1_acc", "macroF1", "Accuracy")),
        *((name, None) for name in ("dice", "score", "berry", "glossary", "power", "neg_loss", "f1_error")),
    ],
)
def test_only_a_whole_word_tells_a_targets_direction(name, mode):
    job = {**reporting(name), "train_dataset": data(), "target_loss": name}
    assert make(net(), **job, target_mode="max").target.mode == "max"
    if mode is None:
        with pytest.raises(SettingError, match="target_mode"):
            make(net(), **job)
    else:
        assert make(net(), **job).target.mode == mode


def test_a_metrics_own_statement_comes_before_its_name():
    from torchmetrics.classification import MulticlassAccuracy

    assert make(net(), **TASK, metrics={"error": MulticlassAccuracy(3)}, target_loss="error").target.mode == "max"


@pytest.mark.parametrize("limit", [{}, {"run_eval_steps": 2}, {"max_updates": 3}])
def test_an_evaluation_without_the_default_target_is_an_error_with_the_run_saved(limit):
    job = {**TASK, "eval_dataset": data(), "eval_step": lambda batch, trainer: {"logits": trainer.model(batch[0])}}
    trainer = make(net(), **job, **limit)
    with pytest.raises(SettingError, match=r"only accuracy.*target_loss"):
        trainer.fit()
    assert files(trainer) == [trainer.total_steps_done]
    assert (
        fit(net(), **job, **limit, target_loss="accuracy", continue_path=trainer.output_path).best["name"] == "accuracy"
    )


class Tagger(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens)


class Padded(nn.Linear):
    def forward(self, x, lengths=None):
        return super().forward(x)


def test_a_tuple_in_which_something_else_would_be_taken_for_the_labels():
    tokens, (inputs, labels) = torch.randint(9, (8, 5)), data().tensors
    with_mask = TensorDataset(tokens, (tokens > 1).long(), tokens % 3)
    refused(make(Tagger(9, 3), task=Classifier(), train_dataset=with_mask), "taken for the labels")
    with_lengths = TensorDataset(inputs, labels.flip(0), labels)
    refused(make(Padded(4, 3), criterion=nn.CrossEntropyLoss(), train_dataset=with_lengths), "taken for the labels")
    stated = type("Third", (Classifier,), {"labels": lambda self, batch: batch[2]})()
    assert fit(Tagger(9, 3), task=stated, train_dataset=with_mask).state.updates_done == 2
    with_index = TensorDataset(inputs, labels, torch.arange(22))
    same(fit(net(), **TASK | {"train_dataset": with_index}).model, by_hand(net(), chunks(data(), 4)))


@pytest.mark.parametrize(
    "given",
    [
        {"train_dataset": data(21)},
        {"train_dataset": data(21), "grad_accum_steps": 2},
        {"train_loader": DataLoader(data(21), batch_sampler=[[0, 1], [2], [3, 4]])},
        {"train_loader": chunks(data(21), 4)},
    ],
)
def test_a_batch_of_one_that_batch_norm_will_reject(given):
    trainer = make(net(norm=True), task=Classifier(), **given)
    refused(trainer, "drop_last")
    same(trainer.model, net(norm=True))
    assert not trainer.model[1]._forward_pre_hooks


def test_a_batch_of_one_is_in_order_where_batch_norm_takes_it():
    job = {"task": Classifier(), "train_dataset": data(21)}
    over_frames = nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(4, 3))
    frozen = LambdaHook(on_train_epoch_start=lambda trainer: trainer.model[1].eval())
    assert fit(over_frames, **job).state.updates_done == 6
    assert fit(net(norm=True), **job, hooks=[frozen]).state.updates_done == 6
    assert fit(net(norm=True), **job, drop_last=True).state.updates_done == 5
    assert fit(net(norm=True), **job, max_updates=3).state.updates_done == 3


def having(base, *names):
    return type("Ported", (base,), dict.fromkeys(names, lambda self, *args: None))


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        (lambda: {"model": having(Stepping, "configure_optimizers")(net())}, "get_optimizer"),
        (lambda: {"model": having(Stepping, "validation_step")(net()), "eval_dataset": data()}, "eval_step"),
        (lambda: {"model": having(Stepping, "on_train_batch_end")(net())}, "on_train_step_end"),
        (lambda: {"model": having(nn.Linear, "training_step")(4, 3), "task": Classifier()}, "train_step"),
        (lambda: {"model": Stepping(net()), "cls": having(type(make(net())), "create_optimizer")}, "get_optimizer"),
        (lambda: {"model": Stepping(net()), "hooks": [having(BaseHook, "on_step_end")()]}, "after_update"),
    ],
)
def test_another_trainers_method(given, ours):
    refused(make(**given(), train_dataset=data()), f"Here it is {ours}")


def test_such_a_method_is_in_order_if_the_job_has_ours_or_does_not_need_it():
    model = having(nn.Linear, "configure_optimizers", "validation_step")(4, 3)
    assert math.isfinite(make(model, task=Classifier()).evaluate(data())["loss"])
    fit(model, **TASK, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    assert fit(having(Gan, "configure_optimizers", "training_step")(), train_dataset=data()).state.updates_done == 6


@pytest.mark.parametrize("as_pair", [False, True])
def test_a_further_loss_of_the_model_that_a_task_would_leave_out(as_pair):
    class Regularised(nn.Linear):
        def forward(self, x):
            outputs = {"logits": super().forward(x), "loss": self.weight.square().mean()}
            return tuple(outputs.values()) if as_pair else outputs

    refused(make(Regularised(4, 3), **TASK), "Subclass the task")


def test_an_optimizer_that_finds_its_own_rate_is_in_order():
    from transformers.optimization import Adafactor, AdafactorSchedule

    model = net()
    fit(
        model, **TASK, optimizer=(optimizer := Adafactor(model.parameters())), lr_scheduler=AdafactorSchedule(optimizer)
    )
    assert not torch.equal(model[0].weight, net()[0].weight)


def test_an_index_after_the_labels_is_in_order_beside_an_optional_state():
    class Recurrent(nn.Linear):
        def forward(self, x, hidden=None):
            return super().forward(x)

    job = TASK | {"train_dataset": TensorDataset(*data().tensors, torch.arange(22))}
    same(fit(copy.deepcopy(model := Recurrent(4, 3)), **job).model, by_hand(model, chunks(data(), 4)), exact=False)
