"""The direct call of Adam's kernel equals the optimizer's own step, and leaves every unusual case to it."""

import functools

import pytest
import torch
from torch.optim import Adam, AdamW

from tests.kit import by_hand, chunks, data, fit, loss_of, net, same
from trainer import Classifier
from trainer.optim import fused_adam

pytestmark = pytest.mark.skipif(torch.__version__ >= "2.14", reason="a later torch takes its own step")

OPTIONS = {
    "defaults": {},
    "decay": {"weight_decay": 0.3, "betas": (0.5, 0.9), "eps": 1e-3},
    "maximize": {"maximize": True},
}
UNUSUAL = {
    "not fused": {"fused": None},
    "amsgrad": {"amsgrad": True},
    "a tensor as the rate": {"lr": torch.tensor(0.1)},
}


def trained(kind, options, step, dtype=torch.float32):
    """Two groups, a falling rate, and a bias that gets its first gradient late and then none."""
    model = net(dtype=dtype)
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "weight_decay": 0.1}]
    optimizer, answers = kind(groups, **{"lr": 0.1, "fused": True, **options}), []
    for index, batch in enumerate(chunks(data(dtype=dtype), 4)):
        model[3].bias.requires_grad_(index in (2, 3))
        loss_of(model, batch).backward()
        answers.append(step(optimizer))
        if not answers[-1]:
            optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] * 0.9
    return [model.state_dict(), optimizer.state_dict()["state"]], answers


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_weights_and_state_equal_those_of_the_optimizers_own_step(kind, options, dtype):
    actual, answers = trained(kind, OPTIONS[options], fused_adam.step, dtype)
    same(actual, trained(kind, OPTIONS[options], lambda _: False, dtype)[0])
    assert answers == [False, True, False, True, True, True]  # the optimizer makes a parameter's first state


@pytest.mark.parametrize("options", UNUSUAL)
def test_unusual_options_are_left_to_the_optimizer(options):
    assert not any(trained(Adam, UNUSUAL[options], fused_adam.step)[1])


@pytest.mark.parametrize("name", ["grad_scale", "found_inf"])
def test_what_a_gradient_scaler_left_on_the_optimizer_is_obeyed(name):
    def scaled(step):
        def scaled_step(optimizer):
            if len(optimizer.state) == 4:  # each parameter has had a step
                setattr(optimizer, name, torch.tensor({"grad_scale": 64.0, "found_inf": 1.0}[name]))
            return step(optimizer)

        return trained(Adam, {}, scaled_step)[0]

    expected, unscaled = scaled(lambda _: False), trained(Adam, {}, lambda _: False)[0]
    assert not torch.equal(expected[0]["0.weight"], unscaled[0]["0.weight"])
    same(scaled(fused_adam.step), expected)


def test_a_subclass_is_left_alone():
    assert not any(trained(type("Own", (Adam,), {}), {}, fused_adam.step)[1])


def test_a_step_that_was_replaced_on_the_class_is_called(monkeypatch):
    original, calls = Adam.step, []

    @functools.wraps(original)
    def step(self):
        calls.append(original(self))

    step.hooked = False  # as before the first optimizer is built, so that torch labels it
    monkeypatch.setattr(Adam, "step", step)
    fit(net(), task=Classifier(), train_dataset=data(), optimizer="adam")
    assert len(calls) == 6


def test_a_run_takes_the_direct_call_and_equals_the_plain_loop(monkeypatch):
    direct, answers = fused_adam.step, []
    monkeypatch.setattr(fused_adam, "step", lambda optimizer: answers.append(direct(optimizer)) or answers[-1])
    trainer, model = fit(net(), task=Classifier(), train_dataset=data(), optimizer="adamw", shuffle=False), net()
    same(trainer.model, by_hand(model, chunks(data(), 4), optimizer=AdamW(model.parameters(), lr=0.1, fused=True)))
    assert answers == [False] + [True] * 5
