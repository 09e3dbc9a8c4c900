"""The loop's interface: data and batches of every shape, the override points, and what bad input is told."""

import collections
import gc
import json
import logging
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.kit import (
    STILL,
    Crash,
    Gan,
    Recorder,
    Stepping,
    at_step,
    by_hand,
    chunks,
    crash,
    data,
    files,
    fit,
    loss_of,
    make,
    net,
    same,
    written_as,
)
from trainer import Classifier, Trainer, TrainerConfig
from trainer.hooks import BaseHook, LambdaHook

TASK = {"task": Classifier(), "train_dataset": data()}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(data(16))


def test_a_stream_without_a_length_is_passed_over_until_the_limit():
    trainer = fit(net(), task=Classifier(), train_dataset=Stream(), epochs=1000, max_updates=20)
    assert (trainer.state.updates_done, len(trainer.history)) == (20, 5)
    same(trainer.model, by_hand(net(), chunks(data(16), 4), epochs=5))


def test_an_endless_generator_ends_with_an_evaluation():
    def endless():
        while True:
            yield from chunks(data(), 4)

    trainer = fit(net(), task=Classifier(), train_loader=endless(), eval_dataset=data(), max_updates=9)
    assert trainer.history[0]["partial"]
    assert trainer.best["value"] == trainer.history[0]["eval"]["loss"] == trainer.evaluate()["loss"]


def test_a_generator_that_ran_dry_is_reported():
    with pytest.raises(ValueError, match="read only once"):
        fit(net(), task=Classifier(), train_loader=iter(chunks(data(), 4)), epochs=2)


@pytest.mark.slow
def test_a_hugging_face_dataset_with_lists_and_text():
    import datasets

    x, y = data().tensors
    table = datasets.Dataset.from_dict({"input": x.tolist(), "label": y.tolist(), "note": ["a"] * 22})
    for source in (table, table.to_iterable_dataset()):
        same(
            fit(net(), task=Classifier(), train_dataset=source, shuffle=False).model, by_hand(net(), chunks(data(), 4))
        )


Pair = collections.namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Sample:
    name: str
    inner: dict
    nothing: None = None


def test_batches_may_nest_and_hold_other_things():
    def step(batch, trainer):
        assert batch.nothing is None
        assert set(batch.name) == {"n"}
        return {"loss": loss_of(trainer.model, batch.inner["pair"])}

    samples = [Sample("n", {"pair": Pair(*each)}) for each in data()]
    trainer = fit(net(), train_step=step, train_dataset=samples, shuffle=False, grad_accum_steps=2)
    same(trainer.model, by_hand(net(), chunks(data(), 8)), exact=False)


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = net()

    def forward(self, x, labels=None):
        logits = self.inner(x)
        return {"logits": logits, "loss": None if labels is None else F.cross_entropy(logits, labels)}


def test_a_mapping_goes_to_the_keys_that_forward_accepts():
    class Rows(list):
        data_collator = staticmethod(lambda rows: {**torch.utils.data.default_collate(rows), "unused": object()})

    rows = Rows({"x": x, "labels": y} for x, y in data())
    trainer = fit(Keyed(), train_dataset=rows, shuffle=False, metrics=["accuracy"], eval_batch_size=5)
    same(trainer.model, by_hand(net(), chunks(data(), 4)))
    same(trainer.predict(rows), {"logits": trainer.model.inner(data().tensors[0])}, exact=False)


def test_a_model_may_bring_its_task_or_its_loss():
    with_task, with_loss = net(), net()
    with_task.task, with_loss.compute_loss = Classifier(), F.cross_entropy
    for model in (with_task, with_loss):
        same(fit(model, train_dataset=data(), shuffle=False).model, by_hand(net(), chunks(data(), 4)))


def test_predict_keeps_the_dataset_order():
    trainer = make(net(dropout=0.5), **TASK)
    expected = net()(data().tensors[0])
    same(trainer.predict(data()), expected, exact=False)
    same(trainer.predict(DataLoader(data(), batch_size=5, shuffle=True, drop_last=True)), expected, exact=False)


def test_every_override_point_is_used():
    calls = collections.Counter()
    names = ["prepare_input_batch", "forward", "compute_loss", "training_step", "optimization_step", "evaluation_step"]
    names += ["batch_weight", "create_train_dataloader", "create_eval_dataloader", "inner_training_loop", "log"]

    def counting(name):
        def method(self, *args, **kwargs):
            calls[name] += 1
            return getattr(Trainer, name)(self, *args, **kwargs)

        return method

    cls = type("Counting", (Trainer,), {name: counting(name) for name in [*names, "print_info"]})
    trainer = make(net(), cls=cls, **TASK, eval_dataset=data(20), grad_accum_steps=2, shuffle=False)
    trainer.train()
    assert [calls[name] for name in [*names, "print_info"]] == [8, 8, 8, 6, 3, 2, 8, 1, 1, 1, 2, 1]
    same(trainer.model, by_hand(net(), chunks(data(), 8)), exact=False)


def test_class_attributes_pick_the_optimizer_and_schedule():
    class Own(Trainer):
        default_optimizer, default_lr_scheduler = "rmsprop", "WarmupLinear"

    trainer = Own(None, TrainerConfig(), model=net(), **TASK)
    assert [type(each).__name__ for each in (*trainer.optimizer, *trainer.scheduler)] == ["RMSprop", "WarmupLinear"]
    assert trainer.optimizer.param_groups is trainer.optimizer[0].param_groups


def test_a_replaced_optimization_step_gets_unscaled_gradients_and_keeps_its_schedule():
    class Bare(Trainer):
        def optimization_step(self):
            self.optimizer.step()

    settings = {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}, "scheduler_after_epoch": False}
    trainer = fit(net(), cls=Bare, **TASK, use_grad_scaler=True, **settings)
    same(trainer.model, fit(net(), **TASK, **settings).model)


def test_an_inner_loop_written_from_scratch():
    class Own(Trainer):
        def inner_training_loop(self, epoch_num):
            for batch in self.train_loader:
                result = self.training_step(self.prepare_input_batch(batch))
                self.optimization_step()
            return {"loss": result["loss"]}

    trainer = fit(net(), cls=Own, **TASK, shuffle=False, epochs=2, use_grad_scaler=True)
    same(trainer.model, by_hand(net(), chunks(data(), 4), epochs=2))
    assert trainer.total_steps_done == 12
    assert isinstance(trainer.history[1]["train"]["loss"], float)


def test_the_loop_does_the_backward_pass_that_an_override_leaves_out():
    class Own(Trainer):
        def training_step(self, input_batch):
            return {"loss": loss_of(self.model, input_batch)}

    trainer = fit(net(), cls=Own, train_dataset=data(), shuffle=False, grad_accum_steps=2)
    same(trainer.model, by_hand(net(), chunks(data(), 8)), exact=False)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("returned", [lambda loss: loss, lambda loss: loss.item(), lambda loss: None])
def test_a_backward_pass_behind_the_trainers_back_is_refused(accumulation, returned):
    def step(batch, trainer):
        loss = loss_of(trainer.model, batch)
        loss.backward(retain_graph=True)
        return {"loss": returned(loss)}

    with pytest.raises(RuntimeError, match=r"trainer\.backward"):
        fit(net(), train_step=step, train_dataset=data(), grad_accum_steps=accumulation)


def test_evaluation_leaves_modes_and_random_state_and_keeps_no_outputs():
    model, alive, most = net(dropout=0.5, norm=True), [], []
    model[1].eval()

    def step(batch, trainer):
        assert not any(each.training for each in model.modules())
        np.random.rand()
        logits = torch.randn(len(batch[0]), 3)
        most.append(sum(each() is not None for each in alive))
        alive.append(weakref.ref(logits))
        return {"logits": logits}

    trainer = make(model, **TASK, eval_step=step, eval_batch_size=1)
    modes, states = [each.training for each in model.modules()], (torch.get_rng_state(), np.random.get_state()[2])
    assert trainer.evaluate(data(200)) == trainer.evaluate(data(200))
    assert [each.training for each in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), states[0])
    assert np.random.get_state()[2] == states[1]
    assert max(most) <= 1
    assert (trainer.history, trainer.best) == ([], None)


def test_a_scalar_that_changes_later_is_averaged_as_it_was():
    counter = torch.zeros(())

    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, batch), "count": counter.add_(1), "plain": 2, "text": "x"}

    means = fit(net(), train_step=step, train_dataset=data(12)).history[0]["train"]
    assert (means["count"], means["plain"], "text" in means) == (2, 2, False)


def test_overfit_batch_and_small_run():
    seen = Recorder()
    fit(net(), **TASK, overfit_batch=True, epochs=2, hooks=[seen])
    same(seen.batches, seen.batches[:1] * 12)
    seen = Recorder()
    trainer = fit(net(), **TASK, eval_dataset=data(), small_run=6, epochs=2, hooks=[seen], lr=STILL)
    assert {x for batch in seen.batches for x in batch[0][:, 0].tolist()} == set(data().tensors[0][:6, 0].tolist())
    assert trainer.history[0]["eval"]["loss"] == pytest.approx(loss_of(net(), data()[:6]).item())


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [6, 12]),
        ({"run_eval": False}, []),
        ({"start_with_eval": True}, [0, 6, 12]),
        ({"run_eval_steps": 3}, [3, 6, 9, 12]),
        ({"run_eval_steps": 3, "grad_accum_steps": 2}, [4, 6, 10, 12]),
        ({"skip_train_epoch": True}, [0]),
        ({"drop_last": True}, [5, 10]),
    ],
)
def test_when_evaluations_happen(settings, steps):
    seen = []
    hook = LambdaHook(after_valid=lambda trainer: seen.append(trainer.total_steps_done))
    fit(net(), **TASK, eval_dataset=data(), epochs=2, hooks=[hook], **settings)
    assert seen == steps


def test_an_error_in_user_code_reaches_the_caller_and_the_log():
    events, root = [], (list(logging.root.handlers), logging.root.level)
    hooks = [at_step(0, crash, "before_step"), LambdaHook(after_error=lambda _: events.append(1) or 1 / 0)]
    trainer = make(net(), **TASK, hooks=hooks)
    with pytest.raises(Crash):
        trainer.fit()
    assert events == [1]
    assert "Crash" in (trainer.output_path / "trainer_0_log.txt").read_text()
    assert (logging.root.handlers, logging.root.level) == root


@pytest.mark.parametrize(
    "broken", [{"eval_step": lambda batch, trainer: 1 / 0}, {"target_loss": "los", "target_mode": "min"}]
)
def test_a_broken_evaluation_saves_the_epoch_first(broken):
    job = {"train_dataset": data(), "eval_dataset": data(), "epochs": 2}
    trainer = written_as("function", net(), **job, **broken)
    with pytest.raises((ZeroDivisionError, ValueError), match=r"division|Did you mean 'loss'"):
        trainer.fit()
    assert files(trainer) == [6]
    mended, unbroken = (
        written_as("function", net(), **job, continue_path=trainer.output_path),
        written_as("function", net(), **job),
    )
    mended.fit()
    unbroken.fit()
    assert mended.history == unbroken.history


class Misspelt(BaseHook):
    def after_epoc(self, trainer):
        pass


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"train_dataset": TensorDataset(torch.ones(0))}, "train_dataset is empty"),
        ({"eval_dataset": []}, "eval_dataset is empty"),
        ({"train_dataset": "data.csv"}, "must be a dataset"),
        ({"train_loader": [1]}, "train_dataset and train_loader conflict"),
        ({"criterion": F.cross_entropy}, "task and criterion conflict"),
        ({"task": Classifier}, "Task object"),
        ({"optimizer": "adamm"}, "Did you mean 'Adam'"),
        ({"optimizer_params": {"momentun": 1}}, "Did you mean 'momentum'"),
        ({"lr_scheduler": "WarmupCosin"}, "Did you mean 'WarmupCosine'"),
        ({"lr_scheduler": "StepLR"}, "step_size"),
        ({"lr_scheduler": torch.optim.lr_scheduler.StepLR(torch.optim.SGD(net().parameters()), 1)}, "does not use"),
        ({"lr_scheduler": "WarmupCosine", "train_dataset": Stream()}, "Set max_updates"),
        ({"callbacks": {"on_epoch_ends": print}}, "Did you mean 'on_epoch_end'"),
        ({"hooks": [Misspelt()]}, "Did you mean 'after_epoch'"),
        ({"hooks": [Misspelt]}, "instance"),
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"metrics": {"f1": len}}, "update, compute and reset"),
        ({"target_loss": "acuracy", "eval_dataset": data()}, "Did you mean 'accuracy'"),
        ({"dashboard_logger": "tensorbord"}, "Did you mean 'tensorboard'"),
        ({"batch_size": 0}, "batch_size must be .* at least 1"),
        ({"epochs": 2.5}, "epochs must be int"),
        ({"lr": "0.1"}, "lr must be float"),
        ({"lr": float("nan")}, "lr must be"),
        ({"lr": [0.1, 0.2]}, "get_optimizer"),
        ({"grad_clip": [1.0, 2.0]}, "2 values, for 1"),
        ({"precision": "fp61"}, "Did you mean 'fp16'"),
        ({"grad_accum_steps": True}, "must be int"),
        ({"device": "gpu"}, "Unknown device"),
        ({"gpu": 99}, "GPU 99 does not exist"),
        ({"auto_resume": True}, "run_name"),
        ({"continue_path": "nowhere"}, "does not exist"),
    ],
)
def test_bad_input_fails_at_construction(given, message, tmp_path):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        make(net(), **{**TASK, **given})
    assert not list(tmp_path.iterdir()), "no empty run folder is left"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda b, t: {"los": loss_of(t.model, b)}, r"no 'loss', only \['los'\]"),
        (lambda b, t: None, "no 'loss'"),
        (lambda b, t: {"loss": t.model(b[0])}, r"scalar, but has the shape \[4, 3\]"),
        (lambda b, t: {"loss": loss_of(t.model, b).item()}, "must be a tensor"),
        (lambda b, t: {"loss": loss_of(t.model, b).detach()}, "does not require a gradient"),
        (None, "There is no loss"),
    ],
)
def test_a_bad_loss_fails_at_the_first_step(step, message):
    trainer = make(net(), train_step=step, train_dataset=data())
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.fit()
    assert trainer.total_steps_done == 0


def test_a_model_step_without_the_index_is_refused_for_two_optimizers():
    model = Stepping(net())
    with pytest.raises(ValueError, match="optimizer_idx"):
        make(model, train_dataset=data(), optimizer=Gan().get_optimizer())


def test_output_to_a_file_is_plain_lines(capsys):
    trainer = fit(net(), task=Classifier(), train_dataset=data(1000), batch_size=1, print_step=100, eval_dataset=data())
    out = "".join(capsys.readouterr())
    assert "\r" not in out
    assert "\x1b" not in out
    assert out.count("  step ") == 10
    assert f"saved in {trainer.output_path / 'best_model.pth'}" in out
    assert "67 parameters" in out
    assert (trainer.output_path / "trainer_0_log.txt").read_text().count("  step ") == 10


def test_the_records_hold_true_values_once_per_step():
    trainer = fit(net(), **TASK, eval_dataset=data(), shuffle=False, plot_step=1, grad_clip=0.01)
    rows = [json.loads(line) for line in (trainer.output_path / "metrics.jsonl").read_text().splitlines()]
    reference = net()
    loss = loss_of(reference, data()[:4])
    loss.backward()
    assert [row["step"] for row in rows] == trainer.load_csv_logs()["step"] == [1, 2, 3, 4, 5, 6]
    assert (rows[0]["train/loss"], rows[0]["train/lr"]) == (loss.item(), 0.1)
    assert rows[0]["train/grad_norm"] == nn.utils.clip_grad_norm_(reference.parameters(), 1).item()
    assert rows[0]["train/samples_per_second"] > 0
    assert rows[5]["eval/loss"] == trainer.history[0]["eval"]["loss"]


def test_text_stays_text_in_the_csv():
    trainer, odd = make(net(), **TASK), {"=1+1": 1.5, 'a,"b"\nc': "@cmd"}
    trainer.log(odd, 0)
    assert "'=1+1" in (trainer.output_path / "training_logs.csv").read_text()
    assert {name: trainer.load_csv_logs()[name][0] for name in odd} == odd


def test_runs_started_at_once_get_their_own_folders():
    assert len({make(net(), **TASK, run_name="a/b").output_path for _ in range(4)}) == 4


@pytest.mark.parametrize(("guard", "clip", "reads"), [("skip", 0.0, 1), ("skip", 1.0, 1), ("off", 1.0, 0)])
def test_reads_from_the_device_per_update(guard, clip, reads):
    count, counts = [0], []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_read = function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "numpy", "cpu")
            are_raw_labels = is_read and args[0].dtype is torch.int64 and args[0].ndim == 1  # which are on the host
            count[0] += is_read and not are_raw_labels
            return function(*args, **(kwargs or {}))

    hook = LambdaHook(after_update=lambda trainer: counts.append(count[0]))
    job = {"train_dataset": data(80), "on_nonfinite": guard, "grad_clip": clip, "grad_accum_steps": 2, "hooks": [hook]}
    with Counting():
        fit(net(), task=Classifier(), **job)
    assert set(np.diff(counts)) == {reads}


@pytest.mark.slow
def test_memory_and_checkpoints_stay_level_over_20000_steps():
    objects, sizes = [], []

    def measure(trainer):
        gc.collect()
        objects.append(len(gc.get_objects()))
        sizes.append(len(open(trainer.save_checkpoint(), "rb").read()))  # noqa: SIM115

    settings = {"batch_size": 1, "epochs": 10, "print_step": 1000, "hooks": [LambdaHook(after_epoch=measure)]}
    fit(net(), task=Classifier(), train_dataset=data(2000), **settings)
    assert objects[-1] - objects[2] < 200
    assert sizes[-1] - sizes[5] < 4 * 300


def test_labels_per_token_whose_count_equals_the_number_of_classes():
    model, tokens = nn.Embedding(9, 5), torch.arange(10).view(2, 5) % 9
    loss = make(model, task=Classifier()).evaluate(TensorDataset(tokens, tokens % 3))["loss"]
    assert loss == pytest.approx(F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() % 3).item())


def test_hooks_may_replace_the_batch_freeze_a_norm_and_evaluate():
    def replace(trainer):
        trainer.batch = [trainer.batch[0] * 2, trainer.batch[1]]

    hook = LambdaHook(before_step=replace, before_epoch=lambda t: t.model[1].eval(), after_valid=lambda t: t.evaluate())
    trainer, expected = fit(net(norm=True), **TASK, eval_dataset=data(), shuffle=False, hooks=[hook]), net(norm=True)
    expected[1].eval()
    same(trainer.model, by_hand(expected, [(x * 2, y) for x, y in chunks(data(), 4)]))


def test_changes_to_a_live_trainer_are_followed():
    subset = torch.utils.data.Subset(data(), range(4))
    trainer = make(
        net(),
        task=Classifier(),
        train_dataset=subset,
        shuffle=False,
        lr=5.0,
        lr_scheduler="ConstantLR",
        lr_scheduler_params={"factor": 1.0},
    )
    trainer.config.lr = 0.1
    trainer.fit()
    subset.indices, trainer.config.epochs = range(4, 8), 2
    trainer.fit()
    trainer.train_dataset, trainer.config.epochs = data(4, seed=7), 3
    trainer.fit()
    same(trainer.model, by_hand(net(), [*chunks(data(), 4)[:2], data(4, seed=7).tensors]))


def test_a_step_that_steps_the_optimizer_is_refused():
    def step(batch, trainer):
        trainer.backward(loss_of(trainer.model, batch))
        trainer.optimizer.step()

    with pytest.raises(RuntimeError, match="optimization_step"):
        fit(net(), train_step=step, train_dataset=data())


def test_fit_after_a_caught_error_takes_the_window_again():
    failures = [Crash()]

    def fail_once(trainer):
        if failures:
            raise failures.pop()

    trainer = make(net(0.5, norm=True), **TASK, grad_accum_steps=2, hooks=[at_step(3, fail_once, "after_backward")])
    with pytest.raises(Crash):
        trainer.fit()
    trainer.fit()
    same(trainer.model, fit(net(0.5, norm=True), **TASK, grad_accum_steps=2).model)
    assert trainer.total_steps_done == 6


def test_a_lazy_model_with_a_list_of_outputs():
    class Heads(nn.LazyLinear):
        cls_to_become = None

        def forward(self, x):
            return [super().forward(x), x]

    trainer = fit(Heads(3), **TASK, eval_batch_size=20)
    same(trainer.predict(data())[1], data().tensors[0])
