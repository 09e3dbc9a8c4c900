import copy

import pytest
import torch

from tests.kit import at_step, by_hand, chunks, data, fit, loss_of, make, net, outcome, same
from trainer import Classifier, Trainer
from trainer.hooks import EMAHook

JOB = {"task": Classifier(), "train_dataset": data(), "shuffle": False}
DECAYING = {"optimizer_params": {"weight_decay": 0.5}, "weight_decay_on": "matrices"}


def test_only_matrices_decay(warnings_of):
    expected = net(norm=True)
    groups = [[each for each in expected.parameters() if (each.ndim > 1) == wanted] for wanted in (True, False)]
    optimizer = torch.optim.SGD([{"params": groups[0], "weight_decay": 0.5}, {"params": groups[1]}], lr=0.1)
    stopped = fit(net(norm=True), **JOB, **DECAYING, max_updates=2)
    continued = fit(net(norm=True), **JOB, **DECAYING, continue_path=str(stopped.output_path))
    same(continued.model, by_hand(expected, chunks(data(), 4), optimizer=optimizer))
    assert warnings_of() == []


@pytest.mark.parametrize("optimizer", ["sgd", lambda model: torch.optim.AdamW(model.parameters())])
def test_the_setting_is_warned_of_where_it_has_no_effect(optimizer, warnings_of):
    make(net(), **JOB, weight_decay_on="matrices", optimizer=optimizer)
    assert ["weight_decay_on has no effect" in each for each in warnings_of()] == [True]


def test_an_optimizer_as_a_function_of_the_model():
    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=0.01)

    stopped, expected = fit(net(), **JOB, optimizer=adam, max_updates=2), net()
    continued = fit(net(), **JOB, optimizer=adam, continue_path=str(stopped.output_path))
    same(continued.model, by_hand(expected, chunks(data(), 4), optimizer=adam(expected)))
    with pytest.raises(TypeError) as error:
        make(net(), **JOB, optimizer=lambda parameters: torch.optim.Adam(5))
    assert "called with the model" in error.value.__notes__[0]


def test_an_average_with_warm_up_and_buffers_equals_a_hand_written_one():
    model = net(norm=True)
    average = copy.deepcopy(model)
    for number, batch in enumerate(chunks(data(), 4) * 2, 1):
        by_hand(model, [batch])
        for kept, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            kept.copy_(kept.lerp(value, 1 - min(0.45, (1 + number) / (10 + number))) if value.ndim else value)

    def train(*hooks, **given):
        hooks = [EMAHook(0.45, warmup=True, buffers=True), *hooks]
        return fit(net(norm=True), **JOB, epochs=2, eval_dataset=data(8), hooks=hooks, **given)

    trainer = train(continue_path=str(train(at_step(3, Trainer.request_stop)).output_path))
    assert outcome(trainer) == outcome(train())
    same(trainer.model, model)
    assert trainer.evaluate()["loss"] == pytest.approx(loss_of(average.eval(), data(8)[:]).item())
    trainer.save("export")
    same(make(net(norm=True), **JOB, restore_path="export").model, average, exact=False)
