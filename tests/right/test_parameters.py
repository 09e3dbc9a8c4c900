"""Which parameters are trained, and what follows them when they change."""

import math

import pytest
import torch
from torch import nn

from tests.kit import by_hand, chunks, data, fit, make, net, same
from trainer import Classifier
from trainer.hooks import EMAHook, LambdaHook

TASK = {"task": Classifier(), "train_dataset": data(), "shuffle": False}


class Assigning(nn.Sequential):
    def load_state_dict(self, state_dict, strict=True, assign=True):
        return super().load_state_dict(state_dict, strict, assign)


@pytest.mark.parametrize("load", ["continue_path", "restore_path", "restore_best", "find_lr", "load_checkpoint"])
def test_no_load_cuts_the_optimizer_off(load, warnings_of):
    trainer = fit(Assigning(*net(norm=True)), **TASK)
    if load.endswith("path"):
        trainer = make(Assigning(*net(norm=True)), **TASK, **{load: trainer.output_path})
    else:
        getattr(trainer, load)(*[trainer.last_checkpoint] * (load == "load_checkpoint"))
    trainer.config.epochs = trainer.epochs_done + 1
    trainer.fit()
    same(trainer.model, by_hand(net(norm=True), chunks(data(), 4), epochs=2))
    assert warnings_of() == []


class Centring(nn.Module):
    """Its buffer gets its first value from the first batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, x):
        mean = x.detach().mean(0)
        self.centre = mean if self.centre is None else self.centre.lerp(mean, 0.1)
        return x - self.centre


@pytest.mark.parametrize("layer", [nn.LazyBatchNorm1d, Centring])
@pytest.mark.parametrize("bad", [0, 1, 3])
def test_a_nan_leaves_no_trace_in_buffers_that_start_empty(layer, bad):
    def trained(batches):
        return fit(nn.Sequential(layer(), net()), task=Classifier(), train_loader=batches)

    batches = chunks(data(), 4)
    trainer = trained([*batches[:bad], (batches[0][0] * math.nan, batches[0][1]), *batches[bad:]])
    assert trainer.history[0]["train"]["skipped_updates"] == 1
    same(trainer.model, trained(batches).model)


def test_the_average_follows_a_new_head():
    def new_head(trainer):
        if trainer.state.epoch == 1:
            trainer.model[3] = nn.Linear(8, 5)
            trainer.optimizer.add_param_group({"params": list(trainer.model[3].parameters())})

    trainer = fit(net(), **TASK, eval_dataset=data(), epochs=2, hooks=[EMAHook(0.0), LambdaHook(before_epoch=new_head)])
    same(dict(trainer.get_hook(EMAHook).averaged_weights()), trainer.model.state_dict())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_with_buffers_trains_and_continues():
    def job(**more):
        model, criterion = torch.jit.script(net(norm=True)), torch.jit.script(nn.CrossEntropyLoss())
        return fit(nn.Sequential(model), criterion=criterion, train_dataset=data(), shuffle=False, **more)

    same(
        job(continue_path=job(max_updates=3).output_path).model, by_hand(net(norm=True), chunks(data(), 4)), exact=False
    )
