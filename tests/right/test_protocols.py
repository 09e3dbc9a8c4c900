"""Optimizers, schedules and state that follow another protocol."""

import io
import math
import threading

import pytest
import torch
from torch import nn

from tests.kit import Optimizing, Recorder, Stepping, by_hand, chunks, data, fit, loss_of, make, net, same
from trainer import CheckpointError, Classifier, SettingError

TASK = {"task": Classifier(), "train_dataset": data(), "shuffle": False}
HALVING = {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}}


def sam(model):
    from pytorch_optimizer import SAM

    return SAM(model.parameters(), torch.optim.SGD, lr=0.1)


def test_an_optimizer_that_needs_a_closure_is_refused_with_the_remedy(tmp_path):
    model = net()
    for optimizer in ("LBFGS", sam(model)):
        with pytest.raises(SettingError, match=r"TrainerModel\.optimize"):
            make(model, **TASK, optimizer=optimizer)
    assert not list(tmp_path.iterdir())


def test_a_schedule_that_needs_an_argument_is_refused():
    class ByEpoch:
        def step(self, epoch):
            pass

    with pytest.raises(SettingError, match="needs 'epoch'"):
        make(net(), **TASK, lr_scheduler=ByEpoch())


class Sharp(Stepping):
    def optimize(self, batch, trainer):
        for move in (trainer.optimizer.first_step, trainer.optimizer.second_step):
            self.scaled_backward(loss := loss_of(self, batch), trainer)
            move(zero_grad=True)
        return {}, {"loss": loss}


@pytest.mark.filterwarnings("error:Detected call of")
def test_updates_through_a_wrapped_optimizer_are_counted(warnings_of):
    model, expected = Sharp(net()), net()
    job = {"train_dataset": data(), "shuffle": False, "max_updates": 4, "scheduler_after_epoch": False, **HALVING}
    trainer, optimizer = fit(model, optimizer=sam(model), **job), sam(expected)
    for batch in chunks(data(), 4)[:4]:
        for move in (optimizer.first_step, optimizer.second_step):
            loss_of(expected, batch).backward()
            move(zero_grad=True)
        optimizer.param_groups[0]["lr"] /= 2
    same(model, expected)
    assert (trainer.total_steps_done, trainer.learning_rates, warnings_of()) == (4, [0.1 / 16], [])


def test_a_wrapper_that_steps_its_inner_optimizer_counts_once():
    from pytorch_optimizer import Lookahead

    model, seen = Optimizing(net()), Recorder()
    trainer = fit(
        model, optimizer=Lookahead(torch.optim.SGD(model.parameters(), lr=0.1)), train_dataset=data(), hooks=[seen]
    )
    assert trainer.state.updates_done == len(seen.rates) == 6


def extra_state(value):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return value

        def set_extra_state(self, state):
            self.loaded = state

    return Scaled(4, 3)


def test_extra_state_in_a_buffer_of_bytes_comes_back():
    first = fit(extra_state(io.BytesIO(b"scales")), **TASK)
    assert make(extra_state(None), **TASK, continue_path=first.output_path).model.loaded.getvalue() == b"scales"


def test_state_that_cannot_be_saved_fails_before_training():
    trainer = make(extra_state(threading.Lock()), **TASK)
    with pytest.raises(CheckpointError, match=r"model\._extra_state is a lock"):
        trainer.fit()
    assert trainer.total_steps_done == 0


def test_optimizer_state_that_cannot_be_saved_fails_at_the_first_update():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda *_: optimizer.state[model[0].weight].update(cache=object()))
    trainer = make(model, **TASK, optimizer=optimizer)
    with pytest.raises(CheckpointError, match="cache is a object"):
        trainer.fit()
    assert trainer.total_steps_done == 1


def two_optimizers(model):
    flat = [each for each in model.parameters() if each.ndim < 2]
    return [torch.optim.SGD([model[0].weight, model[-1].weight], lr=0.1), torch.optim.AdamW(flat, lr=0.05, eps=1e-2)]


@pytest.mark.parametrize("how", [{"task": Classifier()}, {"criterion": nn.CrossEntropyLoss()}])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_several_optimizers_on_one_loss_share_a_pass(how, accumulation, warnings_of):
    batches, expected = chunks(data(24), 4), net(norm=True)
    optimizers = two_optimizers(expected)
    for place, batch in enumerate(batches, 1):
        (loss_of(expected, batch) / accumulation).backward()
        for each in optimizers if place % accumulation == 0 else ():
            each.step()
            each.zero_grad()
    model, poisoned = net(norm=True), [(batches[0][0] * math.nan, batches[0][1])] * accumulation
    job = {"train_loader": poisoned + batches, "grad_accum_steps": accumulation, "optimizer": two_optimizers(model)}
    means = fit(model, **how, **job).history[0]["train"]
    same(model, expected)
    assert (means["loss_0"], means["loss_1"], means["skipped_updates"]) == (means["loss"], means["loss"], 1)
    assert all("non-finite" in each for each in warnings_of())


def test_find_lr_does_not_step_the_runs_schedule():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule, steps = torch.optim.lr_scheduler.StepLR(optimizer, 99), []
    schedule.get_lr = lambda: steps.append(1) or [0.1]
    trainer = make(model, **TASK, optimizer=optimizer, lr_scheduler=schedule, scheduler_after_epoch=False)
    assert (len(trainer.find_lr(num_updates=10).lrs) > 5, steps) == (True, [])
    trainer.fit()
    assert len(steps) == 6
    same(model, by_hand(net(), chunks(data(), 4)))


def test_profile_fit_leaves_no_hook_behind():
    trainer = make(net(), **TASK, epochs=2)
    before = trainer.describe_hooks()
    trainer.profile_fit(torch.profiler.profile(), epochs=1)
    assert trainer.describe_hooks() == before
