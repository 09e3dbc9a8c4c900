"""State comes back whole, to where it belongs, or the run says that it will not."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

from tests.kit import Optimizing, Recorder, data, files, fit, make, net, same
from trainer import CheckpointError, Classifier
from trainer.hooks import LambdaHook

TASK = {"task": Classifier(), "train_dataset": data()}


class Branches(nn.ModuleDict):
    def __init__(self, order, width):
        super().__init__()
        for name in order:
            torch.manual_seed(ord(name))
            hidden = width if name == "b" else 8
            self[name] = nn.Sequential(nn.Linear(4, hidden), nn.Linear(hidden, 3))

    def forward(self, x):
        return self["a"](x) + self["b"](x)


@pytest.mark.parametrize("width", [8, 64])
def test_moments_and_pending_gradients_follow_their_parameters_into_another_order(width):
    def job(order, **more):
        settings = {"train_dataset": data(), "optimizer": "adam", "lr": 0.01, "grad_accum_steps": 2}
        return fit(Optimizing(Branches(order, width)), **settings, **more)

    first = job("ab", hooks=[LambdaHook(after_step=lambda t: t.total_steps_done == 3 and t.request_stop())])
    same(job("ba", continue_path=first.output_path).model.state_dict(), job("ab").model.state_dict())


def test_other_parameters_in_a_group_are_refused():
    def job(name, **more):
        model = Branches("ab", 8)
        return fit(model, **TASK, optimizer=torch.optim.Adam(model[name].parameters()), **more)

    with pytest.raises(CheckpointError, match=r"had a\.0\.weight now has b\.0\.weight"):
        job("b", continue_path=job("a").output_path)


def test_a_checkpoint_without_names_is_checked_by_shape():
    path = fit(Branches("ab", 64), **TASK, optimizer="adam").last_checkpoint
    saved = torch.load(path, weights_only=True)
    del saved["optimization"]["parameters"]
    torch.save(saved, path)
    with pytest.raises(CheckpointError, match="would get exp_avg"):
        make(Branches("ba", 64), **TASK, optimizer="adam", continue_path=path)


class MasterWeights(torch.optim.Optimizer):
    """Keeps a copy in full precision of weights that are in half."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data.copy_(
                self.state[each].setdefault("master", each.data.float()).sub_(each.grad.float(), alpha=0.01)
            )


def test_optimizer_state_keeps_its_precision():
    def job(**more):
        model, samples = net(dtype=torch.bfloat16), data(dtype=torch.bfloat16)
        trainer = fit(
            model, task=Classifier(), train_dataset=samples, optimizer=MasterWeights(model.parameters()), **more
        )
        return trainer.output_path, trainer.optimizer.state_dict()["state"]

    same(job(continue_path=job(max_updates=3)[0])[1], job()[1])


class WarmThen(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, other=None):
        self.later, self.other = [lr_scheduler.MultiStepLR(optimizer, [4], 0.1)], other
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch >= 2:
            self.later[0].step()
        return self.later[0].get_last_lr()


def test_a_schedule_inside_a_schedule_goes_on(warnings_of):
    seen = Recorder()
    job = {
        **TASK,
        "lr_scheduler": lambda optimizer: WarmThen(optimizer),
        "scheduler_after_epoch": False,
        "hooks": [seen],
    }
    fit(net(), **job, continue_path=fit(net(), **job, max_updates=4).output_path)
    assert (seen.rates, warnings_of()) == (pytest.approx([0.1] * 5 + [0.01]), [])


def test_what_a_checkpoint_cannot_hold_of_a_schedule_is_named_at_the_start(warnings_of):
    make(net(), **TASK, lr_scheduler=lambda optimizer: WarmThen(optimizer, iter([1])))
    assert ["cannot hold other of the schedule" in each for each in warnings_of()] == [True]


def test_an_added_group_that_no_launch_can_make_again_is_told_at_the_first_save(warnings_of):
    trainer = make(net(), **TASK, save_step=2)
    trainer.optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    trainer.fit()
    assert ["in no module" in each for each in warnings_of()] == [True]


@pytest.mark.parametrize("where", ["before the constructor", "on_init_end", "before fit", "before_fit"])
def test_a_thawed_layer_stays_thawed_and_a_newly_frozen_one_is_frozen(where):
    def job(frozen=(0,), **more):
        def freeze(moment):
            for place in frozen if moment == where else ():
                model[place].requires_grad_(False)

        model = net()
        freeze("before the constructor")
        hook = LambdaHook(
            on_init_end=lambda _: freeze("on_init_end"),
            before_fit=lambda _: freeze("before_fit"),
            after_update=lambda trainer: trainer.total_steps_done == 2 and model[0].requires_grad_(True),
        )
        trainer = make(model, **TASK, hooks=[hook], **more)
        freeze("before fit")
        trainer.fit()
        return trainer

    same(job(continue_path=job(max_updates=4).output_path).model, job().model)
    changed = job(frozen=(0, 3), continue_path=job(max_updates=4).output_path).model
    assert (changed[0].weight.requires_grad, changed[3].weight.requires_grad) == (True, False)


class ByEpoch(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.full((4,), float(self.epoch)), 0


def test_set_epoch_reaches_persistent_workers():
    seen, loader = Recorder(), DataLoader(ByEpoch(), 4, num_workers=1, persistent_workers=True)
    fit(net(), task=Classifier(), train_loader=loader, epochs=3, hooks=[seen])
    assert [batch[0][0, 0].item() for batch in seen.batches] == [0, 1, 2]


def test_an_overflow_in_the_optimizer_is_told_and_costs_no_good_checkpoint(warnings_of):
    spike = LambdaHook(before_update=lambda t: t.total_steps_done == 2 and t.model[0].weight.grad.fill_(1e30))
    trainer = fit(net(), **TASK, optimizer="adam", save_step=1, save_n_checkpoints=1, hooks=[spike])
    assert trainer.optimizer.state[trainer.model[0].weight]["exp_avg_sq"].isinf().all()
    assert (files(trainer), ["At step 3" in each for each in warnings_of()]) == ([2, 6], [True])


@pytest.mark.slow
def test_an_exported_adapter_starts_a_new_run():
    from peft import LoraConfig, get_peft_model

    def adapted():
        return get_peft_model(net(), LoraConfig(r=2, target_modules=["0"], modules_to_save=["3"]))

    first = fit(adapted(), **TASK)
    first.save("export")
    same(make(adapted(), restore_path="export").predict(data()), first.predict(data()))


class Halving:
    """A schedule with no `state_dict`."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / 2**self.count


class ByPhase(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.phases = {"only": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)}
        super().__init__(optimizer)

    def step(self):
        self.phases["only"].step()


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("kind", [Halving, ByPhase])
def test_a_schedule_of_ones_own_continues(kind):
    def job(**more):
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        given = {"optimizer": optimizer, "lr_scheduler": kind(optimizer), "scheduler_after_epoch": False}
        return fit(model, task=Classifier(), train_dataset=data(), **given, **more)

    same(job(continue_path=job(max_updates=3).output_path).model, job().model)
