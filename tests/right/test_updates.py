"""Windows with some losses, bf16 weights, and updates that are not finite."""

import math

import pytest
import torch
from torch import nn

from tests.care.jobs import events
from tests.kit import WAYS, at_step, by_hand, chunks, data, fit, loss_of, make, net, outcome, same, written_as
from trainer import Classifier, NonFiniteError
from trainer.hooks import LambdaHook

BF16 = torch.bfloat16


@pytest.mark.parametrize("with_loss", [[0], [2], [0, 2], [1, 2]])
@pytest.mark.parametrize("is_watched", [False, True])
def test_an_optimizer_steps_on_the_batches_of_a_window_that_have_a_loss(with_loss, is_watched):
    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, batch) if trainer.total_steps_done in with_loss else None}

    batches, seen = chunks(data(10), 4), []
    joined = [torch.cat([batches[each][part] for each in with_loss]) for part in (0, 1)]
    hooks = [LambdaHook(before_update=lambda trainer: seen.append(trainer.model[3].bias.grad.clone()))] * is_watched
    trainer = fit(net(), train_step=step, train_loader=batches, grad_accum_steps=3, grad_clip=0.7, hooks=hooks)
    same(trainer.model, by_hand(net(), [joined], clip=0.7), exact=False)
    same(seen, [*torch.autograd.grad(loss_of(model := net(), joined), model[3].bias)] * is_watched, exact=False)


def with_masters(model, batches, rate):
    masters = [each.detach().float() for each in model.parameters()]
    optimizer = torch.optim.AdamW(masters, rate, fused=True)
    for batch in batches:
        gradients = torch.autograd.grad(loss_of(model, batch), model.parameters())
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.detach().copy_(master)
    return model


def moved(model):
    pairs = zip(model.parameters(), net(dtype=BF16).parameters(), strict=True)
    return torch.cat([(one != other).flatten() for one, other in pairs]).float().mean()


HALF = {"train_loader": chunks(data(dtype=BF16), 22) * 100, "optimizer": "adamw", "lr": 2e-5, "save_step": 40}


@pytest.mark.parametrize("way", WAYS)
def test_bf16_weights_keep_their_small_updates_also_after_a_resume(way):
    trainer = written_as(way, net(dtype=BF16), **HALF)
    trainer.fit()
    same(trainer.model, with_masters(net(dtype=BF16), HALF["train_loader"], 2e-5))
    expected = outcome(trainer)
    continued = written_as(way, net(dtype=BF16), **HALF, continue_path=str(trainer.output_path / "checkpoint_40.pth"))
    continued.fit()
    assert outcome(continued) == expected


def test_without_master_weights_the_run_is_the_plain_loop_that_rounds_them_away():
    plain = net(dtype=BF16)
    by_hand(plain, HALF["train_loader"], optimizer=torch.optim.AdamW(plain.parameters(), 2e-5, fused=True))
    first = fit(net(dtype=BF16), task=Classifier(), **HALF)
    same(fit(net(dtype=BF16), task=Classifier(), **HALF, master_weights=False).model, plain)
    assert moved(plain) < 0.1 < 0.8 < moved(first.model)
    turned_off = fit(
        net(dtype=BF16), task=Classifier(), **HALF, master_weights=False, epochs=2, continue_path=first.output_path
    )
    assert {each.dtype for own in turned_off.optimizer.state.values() for each in own.values() if each.ndim} == {BF16}


def test_frozen_weights_get_no_copy_and_a_value_that_is_set_by_hand_holds():
    model = net(dtype=BF16)
    model[0].requires_grad_(False)
    hook = at_step(50, lambda trainer: model[3].bias.detach().fill_(2.0))
    trainer = fit(model, task=Classifier(), **HALF, hooks=[hook])
    assert set(trainer.optimizer.state) == set(model[3].parameters())
    assert model[3].bias.tolist() == [2.0] * 3


@pytest.mark.parametrize("on_oom", ["split", "raise"])
def test_an_error_for_lack_of_memory_names_master_weights_and_leaves_the_optimizer_whole(on_oom):
    def run_out(*_):
        raise torch.OutOfMemoryError("out of memory")

    model = net(dtype=BF16)
    trainer = make(model, task=Classifier(), **HALF, on_oom=on_oom)
    trainer.optimizer.register_step_post_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError, match="master_weights=False"):
        trainer.fit()
    assert all(
        one is other for one, other in zip(trainer.optimizer.param_groups[0]["params"], model.parameters(), strict=True)
    )


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"precision": "bf16"}, BF16),
        ({"precision": "bf16", "mixed_precision": False}, torch.float32),
        ({}, torch.float32),
    ],
)
def test_bf16_alone_turns_mixed_precision_on(settings, dtype, warnings_of):
    trainer = make(net(), **settings)
    assert (trainer.predict(data()).dtype, warnings_of()) == (dtype, [])
    assert trainer.config.mixed_precision is (dtype is BF16)


def test_so_it_does_on_continuing():
    run = fit(net(), task=Classifier(), train_dataset=data()).output_path
    assert make(net(), continue_path=run, precision="bf16").predict(data()).dtype is BF16


@pytest.mark.parametrize("way", ["task", "optimize"])
def test_an_update_that_overflows_a_buffer_is_skipped(way):
    batches = chunks(data(), 4)
    outlier = (batches[0][0].index_fill(0, torch.tensor([1]), 1e25), batches[0][1])
    model = net(norm=True)
    loss_of(model, outlier).backward()
    assert model[1].running_var.isinf().any() and all(each.grad.isfinite().all() for each in model.parameters())
    trainer = written_as(way, net(norm=True), train_loader=[*batches[:3], outlier, *batches[3:]])
    trainer.fit()
    same(trainer.model, by_hand(net(norm=True), batches))
    assert [(each["step"], "buffer" in each["detail"]) for each in events(trainer)] == [(3, True)]


class Observing(nn.Module):
    """Its buffers hold infinities by design."""

    def __init__(self):
        super().__init__()
        self.register_buffer("lowest", torch.full((3,), math.inf))
        self.register_buffer("mask", torch.zeros(3))

    def forward(self, x):
        self.lowest[0] = min(self.lowest[0], x.detach().min())
        self.mask.fill_(-math.inf)
        return x


def test_infinities_by_design_skip_nothing():
    assert fit(nn.Sequential(Observing(), net()), task=Classifier(), train_dataset=data()).state.updates_done == 6


def poisoned(every):
    good = chunks(data(), 4)[0]
    return [(good[0] * math.nan, good[1]) if place % every == 1 else good for place in range(200)]


def test_a_large_share_of_non_finite_updates_stops_the_run_at_the_same_step_after_a_resume():
    job = {"task": Classifier(), "train_loader": poisoned(3)}
    stopped = fit(net(), **job, max_updates=20)
    for trainer in (make(net(), **job), make(net(), **job, max_updates=999, continue_path=stopped.output_path)):
        with pytest.raises(NonFiniteError, match="20 of the last 80"):
            trainer.fit()
        assert trainer.total_steps_done == 59
    assert fit(net(), task=Classifier(), train_loader=poisoned(5)).state.updates_done == 160


def test_a_scalers_back_off_and_steps_without_a_loss_do_not_count():
    def step(batch, trainer):
        return {"loss": None if trainer.total_steps_done % 2 else 1e30 * loss_of(trainer.model, batch)}

    trainer = make(net(), train_step=step, train_dataset=data(400), use_grad_scaler=True, lr=1e-32)
    trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": 2.0**60})
    trainer.fit()
    assert len(events(trainer)) > 20 and trainer.state.updates_done
