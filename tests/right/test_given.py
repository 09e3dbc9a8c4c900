"""What the user gave is used: a criterion, a rate, a clip, a hook, a stream, and their own random numbers."""

import copy
import itertools
import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.kit import Noisy, Stepping, at_step, by_hand, chunks, data, fit, loss_of, make, net, outcome, same
from trainer import Classifier, SettingError, Trainer
from trainer.hooks import EarlyStoppingHook, EMAHook, LambdaHook, MemoryProfilerHook

TASK = {"task": Classifier(), "train_dataset": data(), "shuffle": False}
BATCHES = chunks(data(), 4)
WEIGHT = torch.tensor([1.0, 2.0, 20.0])
pytestmark = pytest.mark.filterwarnings("ignore:.*worker processes")


class WithOwnLoss(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"logits": logits, "loss": F.cross_entropy(logits, labels)}


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(WEIGHT),
        lambda logits, labels: F.cross_entropy(logits, labels, WEIGHT),
        lambda outputs, labels: F.cross_entropy(outputs["logits"], labels, WEIGHT),
    ],
)
def test_a_criterion_wins_over_the_models_own_loss(criterion, warnings_of):
    model, (inputs, labels) = WithOwnLoss(4, 3), data().tensors
    plain = copy.deepcopy(model)
    F.cross_entropy(plain(inputs, labels)["logits"], labels, WEIGHT).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    same(fit(model, criterion=criterion, train_loader=[{"x": inputs, "labels": labels}]).model, plain)
    assert warnings_of() == []


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.eye(3))

    def forward(self, embeddings, labels):
        return F.cross_entropy(embeddings @ self.centres, labels)


def test_a_criterions_own_parameters_are_trained_and_continued():
    plain = nn.ModuleList([net(), Centres()])
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.5)
    for inputs, labels in BATCHES:
        plain[1](plain[0](inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    job = {"train_loader": BATCHES, "optimizer_params": {"momentum": 0.5}}
    stopped = fit(net(), criterion=Centres(), **job, max_updates=3)
    trainer = fit(net(), criterion=Centres(), **job, max_updates=9, continue_path=stopped.output_path)
    same(nn.ModuleList([trainer.model, trainer.criterion[0]]), plain)


def test_a_network_inside_a_criterion_is_never_trained_unasked():
    model, criterion = net(), Centres()
    criterion.features = nn.Linear(3, 3)
    with pytest.raises(SettingError, match=r"features\.weight"):
        make(model, criterion=criterion, train_loader=BATCHES)
    fit(model, criterion=criterion, train_loader=BATCHES, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    criterion.features.requires_grad_(False)
    assert fit(model, criterion=criterion, train_loader=BATCHES).state.updates_done == 6


def two_groups(model, rate):
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 4 * rate}]
    return torch.optim.SGD(groups, rate)


def with_own_optimizer(source, rate=0.001, **more):
    model = net()
    job = {"train_loader": BATCHES, "epochs": 2, "lr": 0.001, **more}
    halving = {"lr_scheduler": lambda each: torch.optim.lr_scheduler.ExponentialLR(each, 0.5)}
    if source == "model":
        own = type("Own", (Stepping,), {"get_optimizer": lambda self: two_groups(self.inner, rate)})
        return fit(own(model), **halving, **job)
    if source == "function":
        return fit(model, task=Classifier(), optimizer=lambda model: two_groups(model, rate), **halving, **job)
    optimizer = two_groups(model, rate)
    return fit(model, task=Classifier(), optimizer=optimizer, lr_scheduler=halving["lr_scheduler"](optimizer), **job)


@pytest.mark.parametrize("source", ["object", "function", "model"])
@pytest.mark.parametrize(("built", "flag"), [(0.001, 0.125), (0.5, 0.001)])
def test_the_rate_flag_reaches_any_optimizer_and_stays_with_the_run(source, built, flag, monkeypatch):
    expected = with_own_optimizer(source, flag).model
    monkeypatch.setattr("sys.argv", ["x", "--config.lr", str(flag)])
    same(with_own_optimizer(source, built).model, expected)
    run = with_own_optimizer(source, built, max_updates=3).output_path
    monkeypatch.setattr("sys.argv", ["x"])
    with_own_optimizer(source, built, max_updates=8, continue_path=run)
    same(with_own_optimizer(source, built, max_updates=99, continue_path=run).model, expected)


def test_a_rate_that_is_derived_from_the_flag_is_left_alone(monkeypatch):
    monkeypatch.setattr("sys.argv", ["x", "--config.lr", "0.5"])
    own = type("Own", (Trainer,), {"get_optimizer": lambda self: two_groups(self.model, self.config.lr / 8)})
    assert [each["lr"] for each in make(net(), cls=own, **TASK).optimizer.param_groups] == [0.0625, 0.25]


def test_so_is_one_that_the_script_has_read_and_scaled(monkeypatch):
    monkeypatch.setattr("sys.argv", ["x", "--config.lr", "0.5"])
    model = net()
    assert make(model, **TASK, lr=0.5, optimizer=two_groups(model, 0.5 / 8)).learning_rates == [0.0625]


def test_a_rate_that_a_hook_sets_in_the_config_reaches_the_scripts_optimizer():
    hook = LambdaHook(after_epoch=lambda trainer: setattr(trainer.config, "lr", 0.5))
    model = net()
    trainer = fit(model, **TASK, optimizer=two_groups(model, 0.25), epochs=2, hooks=[hook])
    assert [each["lr"] for each in trainer.optimizer.param_groups] == [0.5, 2.0]


def step_by_hand(trainer):
    for each in trainer.model.parameters():
        each.detach().sub_(each.grad, alpha=0.1)


@pytest.mark.parametrize("step", [lambda trainer: trainer.optimizer.step(), step_by_hand, Trainer.optimization_step])
def test_grad_clip_holds_under_an_override_of_optimization_step(step):
    own = type("Own", (Trainer,), {"optimization_step": lambda self: step(self)})
    same(fit(net(), cls=own, **TASK, grad_clip=0.1).model, by_hand(net(), BATCHES, clip=0.1))


def test_gradients_that_such_an_override_raises_are_clipped_again():
    class Raising(Trainer):
        def optimization_step(self):
            for each in self.model.parameters():
                each.grad *= 100
            super().optimization_step()

    same(fit(net(), cls=Raising, **TASK, grad_clip=0.1).model, by_hand(net(), BATCHES, clip=0.1), exact=False)


@pytest.mark.parametrize("built_first", [False, True])
def test_a_built_in_hook_starts_afresh_in_each_trainer_and_the_earlier_ones_keep_theirs(built_first):
    def hooks():
        return [EMAHook(0.9, buffers=True), EarlyStoppingHook(1), MemoryProfilerHook(freq=3)]

    def fold(seed, hooks, run=True):
        job = {"train_dataset": data(seed=seed), "eval_dataset": data(seed=9), "epochs": 3, "hooks": hooks}
        return (fit if run else make)(net(norm=True), task=Classifier(), **job)

    shared = hooks()
    trainers = [fold(seed, shared, run=not built_first) for seed in (1, 2, 3)]
    for each in trainers if built_first else ():
        each.fit()
    for seed, trainer in zip((1, 2, 3), trainers, strict=True):
        alone = fold(seed, hooks())
        assert (trainer.history, trainer.evaluate()) == (alone.history, alone.evaluate())
        assert len(trainer.get_hook(MemoryProfilerHook).records) == len(alone.get_hook(MemoryProfilerHook).records)
    assert trainers[-1].get_hook(EMAHook) is shared[0]


@pytest.mark.parametrize(
    "rename",
    [
        lambda layer: prune.identity(layer, "weight"),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Identity()),
    ],
)
@pytest.mark.parametrize("step", [2, 6, 12])
def test_an_average_follows_a_parameter_that_is_renamed(rename, step):
    job = {**TASK, "eval_dataset": data(), "epochs": 2}
    renamed = fit(net(), **job, hooks=[EMAHook(0.9), at_step(step, lambda trainer: rename(trainer.model[0]))])
    assert "0.weight" not in renamed.model.state_dict()
    assert renamed.history == fit(net(), **job, hooks=[EMAHook(0.9)]).history


class Numbers(IterableDataset):
    def __init__(self, way):
        self.way = way

    def __iter__(self):
        numbers, worker = list(range(24)), get_worker_info()
        if self.way == "shuffled":
            random.shuffle(numbers)
        elif self.way == "by the worker's seed":
            random.Random(worker.seed).shuffle(numbers)
        elif self.way == "shared out":
            numbers = numbers[worker.id :: worker.num_workers]
        return (torch.full((4,), float(each)) for each in numbers)


@pytest.mark.parametrize("way", ["in order", "shuffled", "by the worker's seed", "shared out"])
def test_a_stream_gives_each_sample_once_under_workers(way, warnings_of):
    seen, workers = {True: [], False: []}, set()

    def step(batch, trainer):
        seen[trainer.training] += batch[0][:, 0].tolist()
        workers.add(batch[1])
        return {"loss": trainer.model(batch[0]).mean()}

    loader = DataLoader(
        Numbers(way), 4, num_workers=2, collate_fn=lambda rows: (torch.stack(rows), get_worker_info().num_workers)
    )
    job = {"train_step": step, "train_loader": loader, "eval_loader": loader}
    stopped = fit(net(), **job, max_updates=2, run_eval=False)
    fit(net(), **job, max_updates=99, run_eval=True, continue_path=stopped.output_path)
    assert sorted(seen[True]) == sorted(seen[False]) == list(range(24))
    assert (workers, loader.num_workers, warnings_of()) == ({2 if way == "shared out" else 1}, 2, [])


class AlwaysDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, training=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_predict_draws_from_the_callers_generators(workers):
    def draws(model, samples):
        trainer = make(model, **TASK, num_eval_loader_workers=workers)
        torch.manual_seed(0)
        first, second = trainer.predict(samples), trainer.predict(samples)
        torch.manual_seed(0)
        return first, second, trainer.predict(samples)

    first, second, again = draws(nn.Sequential(AlwaysDropout(), net()), data())
    assert (first.equal(second), first.equal(again)) == (False, True)
    first, second, _ = draws(net(), Noisy())
    assert not first.equal(second)


def test_predictions_in_a_hook_differ_and_leave_the_run_alone():
    def job(*hooks, **more):
        return fit(nn.Sequential(AlwaysDropout(), net()), **TASK, hooks=hooks, save_step=2, **more)

    made = []
    hook = at_step(3, lambda trainer: made.extend(trainer.predict(data()) for _ in range(2)))
    trainer = job(hook)
    assert outcome(trainer) == outcome(job())
    job(hook, continue_path=str(trainer.output_path / "checkpoint_2.pth"))
    assert [one.equal(other) for one, other in itertools.combinations(made, 2)] == [
        False,
        True,
        False,
        False,
        True,
        False,
    ]


def test_a_line_and_a_record_each_have_the_mean_since_the_one_before():
    def step(batch, trainer):
        return {"loss": trainer.total_steps_done + 0 * loss_of(trainer.model, batch)}

    job = {"train_step": step, "train_dataset": data(48), "print_step": 3, "plot_step": 4}
    stopped = fit(net(), **job, max_updates=5)
    trainer = fit(net(), **job, max_updates=99, continue_path=stopped.output_path)
    lines = re.findall(r"step (\d+)\b.*?loss ([\d.]+)", (trainer.output_path / "trainer_0_log.txt").read_text())
    assert {int(step): float(loss) for step, loss in lines} == {3: 1, 6: 4, 9: 7, 12: 10}
    assert [each for each in trainer.load_csv_logs()["train/loss"] if each is not None] == [1.5, 5.5, 9.5]
