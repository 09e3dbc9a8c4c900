"""Plain, Split and Count, for each way to write a step, against loops written by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.kit import STILL, WAYS, Gan, Recorder, by_hand, chunks, data, fit, loss_of, make, net, same, written_as
from trainer import Classifier, LanguageModel, Regressor, Trainer


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("clip", [0.0, 0.3])
def test_plain_equals_a_hand_written_loop_bit_for_bit(way, clip):
    model, seen = net(dropout=0.3, norm=True), Recorder()
    settings = {"optimizer": "AdamW", "lr": 0.01, "epochs": 3, "grad_clip": clip, "run_eval_steps": 4}
    trainer = written_as(way, model, train_dataset=data(), eval_dataset=data(7), hooks=[seen], **settings)
    trainer.fit()

    expected = net(dropout=0.3, norm=True)
    torch.manual_seed(trainer.config.training_seed)
    optimizer = torch.optim.AdamW(expected.parameters(), lr=0.01, fused=True)
    same(model, by_hand(expected, seen.batches, optimizer=optimizer, clip=clip))
    assert len(seen.batches) == trainer.total_steps_done == trainer.state.updates_done == 18
    assert not torch.equal(seen.batches[0][0], seen.batches[6][0]), "each epoch has its own order"


def test_a_given_optimizer_and_seeded_loader_are_used_as_they_are():
    def loader():
        return DataLoader(data(), batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(3))

    model, expected = net(), net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    settings = copy.deepcopy(optimizer.state_dict()["param_groups"])
    written_as("optimize", model, train_loader=loader(), optimizer=optimizer, epochs=2).fit()
    same(model, by_hand(expected, loader(), 2, torch.optim.Adam(expected.parameters(), lr=0.01)))
    assert optimizer.state_dict()["param_groups"] == settings
    assert not optimizer._optimizer_step_pre_hooks


def test_whole_batch_indexing_gives_what_collating_gives():
    loader, seen = DataLoader(Subset(Subset(data(), [5, -1, 3, 9, 0, 2]), [4, 1, 0, 3, 2]), batch_size=2), Recorder()
    fit(net(), task=Classifier(), train_loader=loader, hooks=[seen])
    same(seen.batches, list(loader))


@pytest.mark.parametrize("way", WAYS)
def test_accumulation_equals_the_large_batch(way):
    # A custom `optimize` divides by a fixed number, so only it needs full windows.
    dataset, model = data(24 if way == "optimize" else 22, dtype=torch.float64), net(dtype=torch.float64)
    written_as(way, model, train_dataset=dataset, shuffle=False, grad_accum_steps=3, epochs=2, grad_clip=0.5).fit()
    expected = by_hand(net(dtype=torch.float64), chunks(dataset, 12), epochs=2, clip=0.5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [1, 5, 64])
def test_means_equal_the_whole_set_value(way, size):
    model, train, held_out = net(), data(22), data(13, seed=2)
    settings = {"batch_size": size, "eval_batch_size": size, "lr": STILL}
    trainer = written_as(way, model, train_dataset=train, eval_dataset=held_out, **settings)
    trainer.fit()
    assert trainer.history[0]["train"]["loss"] == pytest.approx(loss_of(model, train.tensors).item())
    assert trainer.history[0]["eval"]["loss"] == pytest.approx(loss_of(model, held_out.tensors).item())
    assert trainer.state.samples_seen == 22


def test_token_weighted_accumulation_equals_one_merged_batch():
    torch.manual_seed(0)
    tokens = torch.randint(7, (9, 6))
    labels = tokens.masked_fill(torch.arange(6) >= torch.tensor([6, 2, 1, 1, 5, 3, 6, 2, 4])[:, None], -100)
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7)).double()
    expected = copy.deepcopy(model)
    settings = {"batch_size": 2, "grad_accum_steps": 5, "shuffle": False}  # the second batch has no target at all
    trainer = fit(model, task=LanguageModel(), train_dataset=TensorDataset(tokens, labels), **settings)

    loss = F.cross_entropy(expected(tokens)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    loss.backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    same(model, expected, exact=False)
    means = trainer.history[0]["train"]
    assert (means["loss"], means["perplexity"]) == pytest.approx((loss.item(), loss.exp().item()))
    assert means["skipped_updates"] == 0


def test_the_logged_loss_is_weighted_by_tokens():
    class ByTokens(Trainer):
        def batch_weight(self, batch):
            return batch["tokens"]

    def step(batch, trainer):
        return {"loss": trainer.model.weight.sum() * 0 + batch["mean"]}

    batches = [{"tokens": 10, "mean": 1.0}, {"tokens": 100, "mean": 3.0}]
    trainer = fit(nn.Linear(1, 1), cls=ByTokens, train_step=step, train_loader=batches, grad_accum_steps=2, plot_step=1)
    assert trainer.load_csv_logs()["train/loss"] == [pytest.approx(310 / 110)]


def test_a_lone_last_batch_is_a_full_update():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)

    def step(batch, trainer):
        return {"loss": (model.weight - model.weight.detach()).sum() + 7}

    trainer = fit(model, train_step=step, train_loader=[torch.ones(2)] * 5, grad_accum_steps=2, plot_step=1)
    assert model.weight.item() == pytest.approx(-0.3)
    assert trainer.load_csv_logs()["train/loss"] == [7, 7, 7]


def test_task_metrics_equal_the_whole_set_value():
    from torchmetrics.classification import MulticlassF1Score

    model, held_out = net(), data(23)
    x, y = held_out.tensors
    metrics = {"f1": MulticlassF1Score(3), "each": (MulticlassF1Score(3, average=None), "logits", "labels")}
    means = make(model, task=Classifier(), metrics=metrics, eval_batch_size=5).evaluate(held_out)
    assert means["accuracy"] == pytest.approx((model(x).argmax(1) == y).double().mean().item())
    assert means["f1"] == pytest.approx(MulticlassF1Score(3)(model(x), y).item())
    assert means["each"][2].item() == pytest.approx(MulticlassF1Score(3, average=None)(model(x), y)[2].item())

    line = nn.Linear(4, 1)
    means = make(line, task=Regressor(), eval_batch_size=5).evaluate(TensorDataset(x, x.sum(1)))
    assert means["rmse"] == pytest.approx(F.mse_loss(line(x)[:, 0], x.sum(1)).sqrt().item())
    means = make(line, task=Classifier(), eval_batch_size=22).evaluate(TensorDataset(x, y % 2))
    assert means["loss"] == pytest.approx(F.binary_cross_entropy_with_logits(line(x)[:, 0], y % 2 * 1.0).item())


def gan_by_hand(batches, accumulation, clip=0.0, scaler=None, spoil=lambda step, index, loss: loss):
    model = Gan()
    optimizers, parts = model.get_optimizer(), (model.critic, model.generator)
    schedules = [torch.optim.lr_scheduler.StepLR(each, 1, 0.9) for each in optimizers]
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for first in range(0, len(batches), accumulation):
        window = batches[first : first + accumulation]
        for place, batch in enumerate(window):
            for index, optimizer in enumerate(optimizers):
                with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                    loss = spoil(first + place, index, model.train_step(batch, None, index)[1]["loss"])
                share = len(batch[0]) / sum(len(each[0]) for each in window)
                scaler.scale(loss * share).backward(inputs=list(parts[index].parameters()))
                if place == len(window) - 1:
                    scaler.unscale_(optimizer)
                    if nn.utils.clip_grad_norm_(parts[index].parameters(), clip or 1e9).isfinite():
                        optimizer.step()
                        schedules[index].step()
                    optimizer.zero_grad()
        scaler.update()
    return model, [each.param_groups[0]["lr"] for each in optimizers]


GAN_SCHEDULE = {"lr_scheduler": "StepLR", "lr_scheduler_params": {"step_size": 1, "gamma": 0.9}}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_each_optimizer_sees_only_its_own_loss(accumulation):
    batches = chunks(data(18), 4)
    settings = {"grad_accum_steps": accumulation, "scheduler_after_epoch": False, **GAN_SCHEDULE}
    trainer = fit(Gan(), train_loader=batches, eval_loader=batches, **settings)
    expected, rates = gan_by_hand(batches, accumulation)
    same(trainer.model, expected)
    assert trainer.learning_rates == rates
    means = trainer.history[0]["eval"]
    assert means["loss"] == (means["loss_0"] + means["loss_1"]) / 2


def test_two_optimizers_share_one_scaler_and_survive_an_overflow():
    def spoil(step, index, loss):
        return loss * 1e6 if (step, index) == (3, 1) else loss / 64

    class Overflowing(Gan):
        def on_train_step_start(self, trainer):
            self.step = trainer.total_steps_done

        def train_step(self, batch, criterion, optimizer_idx):
            loss = super().train_step(batch, criterion, optimizer_idx)[1]["loss"]
            return {}, {"loss": spoil(self.step, optimizer_idx, loss.float())}

    batches, scaler = chunks(data(24), 4), torch.amp.GradScaler("cpu")
    settings = {"mixed_precision": True, "grad_accum_steps": 2, "grad_clip": 0.001, "on_nonfinite": "raise"}
    trainer = fit(Overflowing(), train_loader=batches, scheduler_after_epoch=False, **GAN_SCHEDULE, **settings)
    expected, rates = gan_by_hand(batches, 2, 0.001, scaler, lambda s, i, loss: spoil(s, i, loss.float()))
    same(trainer.model, expected)
    assert trainer.learning_rates == rates == pytest.approx([0.1 * 0.9**3, 0.1 * 0.9**2])
    assert trainer.scaler.get_scale() == scaler.get_scale() == 2**15


def test_two_optimizers_share_one_counter():
    seen = Recorder()
    trainer = fit(Gan(), train_dataset=data(), epochs=100, max_updates=10, hooks=[seen])
    assert (trainer.total_steps_done, len(seen.batches), len(seen.rates)) == (10, 10, 20)


def test_optimizers_that_share_parameters_keep_their_gradients_apart():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizers = [torch.optim.SGD(model.parameters(), lr=rate) for rate in (1, 100)]

    def step(batch, trainer):
        return {"loss": model.weight.sum() * (1, 3)[trainer.optimizer_idx]}

    fit(model, train_step=step, optimizer=optimizers, train_loader=[torch.ones(1)] * 2, grad_accum_steps=2)
    assert model.weight.item() == -301


@pytest.mark.parametrize("way", ["task", "function", "subclass", "model", "optimize"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_equals_autocast_by_hand(way, precision):
    model, expected, batches = net(), net(), chunks(data(), 4)
    written_as(way, model, train_loader=batches, mixed_precision=True, precision=precision, grad_clip=0.5).fit()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    for batch in batches:
        with torch.autocast("cpu", torch.float16 if precision == "fp16" else torch.bfloat16):
            loss = loss_of(expected, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    same(model, expected)
    assert not torch.equal(model[0].weight, by_hand(net(), batches, clip=0.5)[0].weight)
