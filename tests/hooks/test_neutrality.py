"""An override that only calls `super()` changes nothing, and neither does a hook that only reads."""

import functools

import pytest
import torch
from torch import nn

from tests.kit import Gan, Noisy, fit, make, net, outcome, same
from trainer import Classifier, Trainer, TrainerModel
from trainer.context import STEP_METHODS
from trainer.errors import SettingError
from trainer.hooks import LambdaHook
from trainer.hooks.base import CALLBACKS, EVENTS

METHODS = [
    *STEP_METHODS,
    *("fit", "train_epoch", "inner_training_loop", "end_epoch", "log", "print_info"),
    *("create_train_dataloader", "create_eval_dataloader"),
    *("save_checkpoint", "save_best_model", "eval_epoch", "test_run", "format_batch"),
    *("get_criterion", "get_optimizer", "get_scheduler"),
]


def two_optimizers(model):
    groups = [[each for each in model.parameters() if (each.ndim > 1) == wanted] for wanted in (True, False)]
    return [torch.optim.Adam(groups[0], lr=0.05), torch.optim.SGD(groups[1], lr=0.1, momentum=0.5)]


def short_of_memory(model):
    def refuse(module, inputs):
        if module.training and len(inputs[0]) > 4:
            raise torch.OutOfMemoryError("planted")

    model[-1].register_forward_pre_hook(refuse)
    return model


def normed_gan():
    gan = Gan()
    gan.critic.insert(1, nn.BatchNorm1d(5))
    return gan


def classifier(**given):
    return {"model": net(dropout=0.2, norm=True), "optimizer": two_optimizers, **given}


JOBS = {
    "task": lambda: classifier(task=Classifier()),
    "class weights": lambda: classifier(criterion=nn.CrossEntropyLoss(torch.tensor([1.0, 3.0, 0.5]), ignore_index=2)),
    "summed": lambda: classifier(criterion=nn.CrossEntropyLoss(reduction="sum"), metrics=["accuracy"]),
    "fp16": lambda: classifier(task=Classifier(), mixed_precision=True, precision="fp16"),
    "pieces": lambda: classifier(task=Classifier(), model=short_of_memory(net(dropout=0.2, norm=True)), batch_size=8),
    "one optimizer": lambda: {"model": net(dropout=0.2, norm=True), "task": Classifier()},
    "gan": lambda: {"model": normed_gan()},
}


def run(job, **more):
    settings = {"epochs": 2, "grad_accum_steps": 2, "grad_clip": 1.0, "save_step": 4, "run_eval_steps": 4}
    settings |= {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}, "plot_step": 2}
    trainer = make(**JOBS[job](), train_dataset=Noisy(24), eval_dataset=Noisy(7), **settings, **more)
    trainer.fit()
    return trainer


@functools.cache
def untouched(job):
    trainer = run(job)
    assert job != "pieces" or trainer.history[0]["train"]["split_updates"]
    return outcome(trainer)


def calling_super(names, calls):
    def override(name):
        @functools.wraps(getattr(Trainer, name))
        def method(self, *args, **kwargs):
            calls.add(name)
            return getattr(super(cls, self), name)(*args, **kwargs)

        return method

    cls = type("Watching", (Trainer,), {name: override(name) for name in names})
    return cls


def methods_of(job):
    """An override of `forward` or `compute_loss` is the way to replace a model's own step."""
    return [name for name in METHODS if job != "gan" or name not in ("forward", "compute_loss")]


@pytest.mark.parametrize("job", JOBS)
def test_an_override_that_only_calls_super(job):
    for name in methods_of(job):
        assert outcome(run(job, cls=calling_super([name], set()))) == untouched(job), name


def test_all_of_them_at_once():
    calls = set()
    for job in JOBS:
        assert outcome(run(job, cls=calling_super(methods_of(job), calls))) == untouched(job), job
    assert calls == set(METHODS)


class Stepping(TrainerModel):
    def __init__(self, penalty):
        super().__init__()
        self.inner = net(dropout=0.2, norm=True)
        self.penalty = penalty

    def forward(self, inputs):
        return self.inner(inputs)

    def get_criterion(self):
        return nn.CrossEntropyLoss()

    def train_step(self, batch, criterion):
        loss = criterion(self(batch[0]), batch[1])
        return {}, {"loss": loss + self.penalty * self.inner[0].weight.square().sum()}


class Optimizing(Stepping):
    def optimize(self, batch, trainer):
        raise AssertionError("An override takes its place.")


def with_own_step(kind, penalty, cls):
    job = {"train_dataset": Noisy(24), "cls": cls}
    if kind != "function":
        return make({"train_step": Stepping, "optimize": Optimizing}[kind](penalty), **job)
    model = Stepping(penalty)
    return make(model, train_step=lambda batch, _: model.train_step(batch, nn.CrossEntropyLoss())[1], **job)


@pytest.mark.parametrize("names", [["forward"], ["compute_loss"], ["forward", "compute_loss"]])
@pytest.mark.parametrize("kind", ["function", "train_step", "optimize"])
def test_one_that_would_put_the_default_loss_in_place_of_the_jobs_own_step_is_refused(kind, names):
    trainer = with_own_step(kind, 0.1, calling_super(names, set()))
    with pytest.raises(SettingError, match=f"takes the place of the job's own step .*{kind}"):
        trainer.fit()
    same(trainer.model, Stepping(0.1))


@pytest.mark.parametrize("kind", ["function", "train_step", "optimize"])
def test_one_with_a_loss_of_its_own_takes_that_steps_place(kind):
    class Penalising(Trainer):
        def compute_loss(self, model_outputs, labels, **kwargs):
            return self.criterion(model_outputs, labels) + 0.3 * self.model.inner[0].weight.square().sum()

    overriding, expected = with_own_step(kind, 0.1, Penalising), with_own_step("train_step", 0.3, Trainer)
    overriding.fit()
    expected.fit()
    same(overriding.model, expected.model)


def test_it_may_then_use_the_default_loss_in_evaluations_and_later_updates():
    class WarmingUp(Trainer):
        def compute_loss(self, model_outputs, labels, **kwargs):
            if self.training and self.state.updates_done < 2:
                return self.criterion(model_outputs, labels)
            return super().compute_loss(model_outputs, labels)

    job = {"train_dataset": Noisy(24), "eval_dataset": Noisy(7), "start_with_eval": True}
    overriding = fit(Stepping(0.1), cls=WarmingUp, **job)
    assert overriding.state.updates_done > 2
    same(overriding.model, fit(Stepping(0.0), **job).model)


@pytest.mark.parametrize("name", ["forward", "compute_loss"])
def test_a_model_that_has_only_an_eval_step_keeps_it(name):
    class Evaluating(nn.Sequential):
        def eval_step(self, batch, criterion):
            return {}, {"loss": self(batch[0]).abs().mean()}

    def trained(cls):
        return fit(Evaluating(*net()), task=Classifier(), train_dataset=Noisy(24), eval_dataset=Noisy(7), cls=cls)

    assert outcome(trained(calling_super([name], set()))) == outcome(trained(Trainer))


def read_everything(trainer):
    names = [name for name in dir(Trainer) if not (name.startswith("_") or callable(getattr(Trainer, name)))]
    return [getattr(trainer, name) for name in names], trainer.describe_hooks()


@pytest.mark.parametrize("job", JOBS)
def test_a_hook_that_only_reads(job):
    for event in (*EVENTS, *CALLBACKS):
        assert outcome(run(job, hooks=[LambdaHook(**{event: read_everything})])) == untouched(job), event


def test_a_hook_that_reads_the_optimizers_index_beside_an_override():
    hooks = [LambdaHook(**dict.fromkeys(EVENTS, read_everything))]
    assert outcome(run("task", cls=calling_super(STEP_METHODS, set()), hooks=hooks)) == untouched("task")


def test_an_override_that_reads_the_optimizers_index_gets_a_pass_for_each():
    class Telling(Trainer):
        def compute_loss(self, model_outputs, labels, **kwargs):
            return super().compute_loss(model_outputs, labels) * (1.0, 0.0)[self.optimizer_idx]

    trainer, before = run("task", cls=Telling), net(norm=True)
    assert trainer.model[1].num_batches_tracked == 2 * trainer.total_steps_done
    same(trainer.model[0].bias, before[0].bias)
    assert not torch.equal(trainer.model[0].weight, before[0].weight)


def test_the_index_may_be_read_after_the_backward_pass():
    class Early(Trainer):
        def training_step(self, input_batch):
            self.served = self.optimizer_idx
            return super().training_step(input_batch)

    class Late(Trainer):
        def training_step(self, input_batch):
            result = super().training_step(input_batch)
            self.served = self.optimizer_idx
            return result

    assert outcome(run("task", cls=Late)) == outcome(run("task", cls=Early)) != untouched("task")


def test_a_term_that_is_added_after_the_backward_pass_is_refused():
    class TooLate(Trainer):
        def training_step(self, input_batch):
            result = super().training_step(input_batch)
            return {"loss": result["loss"] + self.model[0].weight.square().sum()}

    with pytest.raises(RuntimeError, match="Add it in compute_loss"):
        run("task", cls=TooLate)


def test_a_subclass_may_use_the_names_that_the_manual_does_not_list():
    names = "save evaluate test step run loop hooks state data session target model optimizer config log call update"
    names = [f"_{name}" for name in names.split()] + ["target", "step", "data", "hooks", "session", "metrics"]

    class Naming(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            for name in names:
                setattr(self, name, None)

    assert outcome(run("task", cls=Naming)) == untouched("task")
