"""What the scripts around Coqui's trainer read, call, override and assign."""

import argparse
import contextlib
import math
import resource
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.kit import Gan, Stepping, at_step, by_hand, chunks, data, files, fit, loss_of, make, net, outcome, same
from trainer import Classifier, SettingError, Trainer, distribute
from trainer.generic_utils import KeepAverage
from trainer.hooks import LambdaHook
from trainer.logging.console_logger import tcolors

BATCHES = chunks(data(), 4)
JOB = {"train_loader": BATCHES, "eval_dataset": data(7), "eval_batch_size": 4}


def model():
    return Stepping(net())


def subclass(**methods):
    return type("Own", (Trainer,), methods)


def eval_loss(trainer):
    return pytest.approx(loss_of(trainer.model, data(7).tensors).item())


# What scripts read


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_means_are_live_and_cover_every_sample(accumulation):
    def after_step(trainer):
        own = losses[trainer.training]
        own += [trainer.result["loss"].item()] * len(trainer.batch[1])
        shown = trainer.keep_avg_train if trainer.training else trainer.keep_avg_eval
        assert shown["avg_loss"] == shown.avg_values["avg_loss"] == pytest.approx(sum(own) / len(own))

    def after_epoch(trainer):
        assert trainer.keep_avg_train.avg_values == {"avg_loss": trainer.history[-1]["train"]["loss"]}
        assert trainer.keep_avg_eval["avg_loss"] == eval_loss(trainer)
        counts.append([len(each) for each in losses.values()])
        losses.update({True: [], False: []})

    losses, counts = {True: [], False: []}, []
    hook = LambdaHook(after_step=after_step, after_epoch=after_epoch)
    trainer = make(model(), **JOB, epochs=2, grad_accum_steps=accumulation, hooks=[hook])
    assert trainer.keep_avg_train is trainer.keep_avg_eval is None
    trainer.fit()
    assert counts == [[22, 7]] * 2
    continued = make(model(), **JOB, epochs=2, continue_path=trainer.output_path)
    for each in (trainer, continued):
        assert each.keep_avg_train["avg_loss"] == trainer.history[1]["train"]["loss"]
        assert each.keep_avg_eval["avg_loss"] == trainer.history[1]["eval"]["loss"]


def test_the_other_names(monkeypatch):
    trainer = make(model(), **JOB, use_grad_scaler=True)
    assert trainer.best_loss == {"train_loss": math.inf, "eval_loss": math.inf}
    trainer.fit()
    assert trainer.best_loss == {f"{kind}_loss": trainer.history[0][kind]["loss"] for kind in ("train", "eval")}
    assert fit(model(), train_loader=BATCHES).best_loss["eval_loss"] is None
    assert (trainer.use_amp_scaler, trainer.use_cuda, trainer.num_gpus) == (True, False, 0)
    assert tcolors.BOLD + tcolors.ENDC == "\x1b[1m\x1b[0m"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert distribute.get_gpus(argparse.Namespace(gpus="0, 1 ")) == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert distribute.get_gpus(argparse.Namespace()) == ["3"]


def test_the_limit_of_open_files_is_raised_and_never_lowered():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        for soft in (1024, before[1]):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, before[1]))
            make(model())
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == max(soft, min(4096, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


# What scripts call


def feed(trainer, batches=BATCHES):
    return [trainer.train_step(batch, len(batches), step, 0.0) for step, batch in enumerate(batches)]


@pytest.mark.parametrize("accumulation", [1, 4])
def test_train_step_equals_a_plain_loop(accumulation, warnings_of):
    steps = []
    schedule = {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}, "scheduler_after_epoch": False}
    callbacks = {"on_train_step_end": lambda trainer: steps.append(trainer.total_steps_done)}
    trainer = make(model(), **schedule, grad_accum_steps=accumulation, save_step=4, callbacks=callbacks)
    outputs, losses = feed(trainer)[0]
    expected = net()
    for place, batch in enumerate(chunks(data(), 4 * accumulation)):
        by_hand(expected, [batch], optimizer=torch.optim.SGD(expected.parameters(), 0.1 * 0.5**place))
    same(trainer.model, expected, exact=accumulation == 1)
    assert (list(outputs), losses) == (["logits"], {"current_lr": 0.1, "loss": loss_of(net(), BATCHES[0]).item()})
    assert (steps, files(trainer), warnings_of()) == ([1, 2, 3, 4, 5, 6], [4], [])


def test_train_step_with_two_optimizers_and_accumulation():
    trainer = make(Gan(), grad_accum_steps=4)
    assert {"loss_0", "loss_1", "current_lr_1"} <= feed(trainer)[0][1].keys()
    same(trainer.model, fit(Gan(), train_loader=BATCHES, grad_accum_steps=4).model, exact=False)


def test_a_save_between_two_batches_of_an_update_waits_for_its_end():
    trainer = make(model(), grad_accum_steps=2)
    trainer.train_step(BATCHES[0], 6, 0, 0.0)
    assert (trainer.total_steps_done, trainer.save_checkpoint()) == (1, None)
    trainer.train_step(BATCHES[1], 6, 1, 0.0)
    assert files(trainer) == [2]


def test_batches_that_complete_no_update_are_dropped_with_a_warning(warnings_of):
    trainer = make(model(), train_loader=BATCHES, grad_accum_steps=2)
    trainer.train_step(BATCHES[3], 6, 0, 0.0)
    trainer.fit()
    same(trainer.model, by_hand(net(), chunks(data(), 8)), exact=False)
    assert ["completed no update" in each for each in warnings_of()] == [True]


@pytest.mark.parametrize("more", [{}, {"max_updates": 8}, {"grad_accum_steps": 2, "run_eval_steps": 4}])
def test_a_train_epoch_made_of_train_steps_is_the_same_run(more):
    job = {**JOB, "epochs": 2, "lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}, **more}
    own, usual = fit(model(), cls=subclass(train_epoch=feed), **job), fit(model(), **job)
    same(own.model, usual.model, exact=False)
    assert (own.state.updates_done, own.best["step"]) == (usual.state.updates_done, usual.best["step"])
    assert [each["train"] for each in own.history] == [pytest.approx(each["train"]) for each in usual.history]


def test_a_train_epoch_that_trains_nothing_is_an_error():
    with pytest.raises(RuntimeError, match="must call super"):
        fit(model(), cls=subclass(train_epoch=lambda self: None), **JOB)


def test_evaluating_testing_and_saving_by_hand():
    class Speaking(Stepping):
        def test_run(self, trainer):
            tests.append(self.training)

    tests, trainer = [], make(Speaking(net()), **JOB, test_delay_epochs=9)
    with pytest.raises(ValueError, match="eval_epoch first"):
        trainer.save_best_model()
    feed(trainer)
    trainer.eval_epoch()
    trainer.test_run()
    trainer.save_best_model()
    assert trainer.keep_avg_eval["avg_loss"] == trainer.best_loss["eval_loss"] == eval_loss(trainer)
    assert (tests, trainer.model.training, files(trainer, "best_model_*")) == ([False], True, [6])


@pytest.mark.parametrize(("accumulation", "saved"), [(1, 3), (2, 4)])
def test_a_callback_evaluates_and_saves_the_best_without_changing_the_run(accumulation, saved):
    job = {**JOB, "grad_accum_steps": accumulation, "save_all_best": True}
    trainer = fit(Stepping(net(0.2)), **job, hooks=[at_step(3, lambda t: (t.eval_epoch(), t.save_best_model()))])
    assert files(trainer, "best_model_*")[0] == saved
    continued = fit(Stepping(net(0.2)), **job, continue_path=trainer.output_path / f"best_model_{saved}.pth")
    same(continued.model, trainer.model)
    same(trainer.model, fit(Stepping(net(0.2)), **job).model)


# What scripts override


@pytest.fixture(params=["subclass", "instance", "class"])
def patched(request, monkeypatch):
    """Makes a trainer whose method is `function(trainer, the usual method, *arguments)`."""

    def build(name, function, **given):
        usual = getattr(Trainer, name)

        def method(self, *arguments):
            return function(self, usual.__get__(self), *arguments)

        if request.param == "class":
            monkeypatch.setattr(Trainer, name, method)
        trainer = make(model(), cls=subclass(**{name: method} if request.param == "subclass" else {}), **JOB, **given)
        if request.param == "instance":
            setattr(trainer, name, method.__get__(trainer))
        trainer.fit()
        return trainer

    return build


@pytest.mark.parametrize(
    ("name", "calls"),
    [("save_checkpoint", 3), ("save_best_model", 2), ("eval_epoch", 2), ("test_run", 2), ("format_batch", 16)],
)
def test_an_override_that_calls_the_usual_method_changes_nothing(name, calls, patched, warnings_of):
    seen, job = [], {"epochs": 2, "save_step": 5}
    expected = outcome(fit(model(), **JOB, **job))
    trainer = patched(name, lambda trainer, usual, *batch: (seen.append(1), usual(*batch))[1], **job)
    assert (outcome(trainer), len(seen), files(trainer), warnings_of()) == (expected, calls, [5, 10, 12], [])


@pytest.mark.parametrize(("name", "left"), [("save_checkpoint", "best"), ("save_best_model", "chec")])
def test_saving_can_be_switched_off(name, left, patched):
    trainer = patched(name, lambda *_: None, save_step=2)
    assert {path.name[:4] for path in trainer.output_path.glob("*.pth")} == {left}


def test_an_override_finds_the_file_complete(patched):
    found = []
    patched("save_checkpoint", lambda trainer, usual: found.append(torch.load(usual())["step"]), save_step=4)
    assert found == [4, 6]


def test_a_batch_is_what_format_batch_makes_of_it(patched):
    trainer = patched("format_batch", lambda trainer, usual, batch: usual((batch[0] * 2, batch[1])))
    same(trainer.model, by_hand(net(), [(x * 2, y) for x, y in BATCHES]))


def test_what_an_eval_epoch_leaves_in_the_means_picks_the_best(patched):
    def with_errors(trainer, usual):
        usual()
        trainer.keep_avg_eval.update_values({"avg_errors": [5.0, 1.0, 3.0][trainer.epochs_done]})

    trainer = patched("eval_epoch", with_errors, epochs=3, target_loss="errors")
    assert (trainer.best["step"], trainer.load_csv_logs()["eval/errors"]) == (12, [5, 1, 3])
    assert trainer.keep_avg_eval.avg_values == {"avg_loss": eval_loss(trainer), "avg_errors": 3}


def test_an_eval_epoch_from_scratch_needs_no_data_and_leaves_training_alone():
    def eval_epoch(self):
        self.model.eval()
        self.keep_avg_eval = KeepAverage()
        self.keep_avg_eval.update_value("avg_loss", torch.rand(()) * 0 + self.total_steps_done)

    job = {"train_loader": BATCHES, "run_eval_steps": 2}
    trainer = fit(Stepping(net(0.2)), cls=subclass(eval_epoch=eval_epoch), **job)
    assert (trainer.best["value"], trainer.history[0]["eval"]) == (2, {"loss": 6})
    same(trainer.model, fit(Stepping(net(0.2)), **job).model)


def test_a_skipped_evaluation_scores_nothing(patched):
    trainer = patched("eval_epoch", lambda trainer, usual: None if trainer.epochs_done else usual(), epochs=2)
    assert (trainer.best["step"], trainer.history[1]["eval"]) == (6, {})


def test_the_getters_make_the_parts():
    class Own(Trainer):
        def get_criterion(self):
            return [nn.CrossEntropyLoss(label_smoothing=0.5)]

        def get_optimizer(self):
            return [torch.optim.SGD(self.model.parameters(), lr=super().get_optimizer()[0].defaults["lr"] * 2)]

        @staticmethod
        def get_scheduler(model, config, optimizer):  # as in 0.3
            return torch.optim.lr_scheduler.ExponentialLR(optimizer[0], 0.5)

    expected = net()
    for rate, (x, y) in [(rate, batch) for rate in (0.2, 0.1) for batch in BATCHES]:
        F.cross_entropy(expected(x), y, label_smoothing=0.5).backward()
        torch.optim.SGD(expected.parameters(), rate).step()
        expected.zero_grad()
    same(fit(net(), cls=Own, train_loader=BATCHES, epochs=2).model, expected)


@pytest.mark.parametrize("name", ["train_step", "eval_step", "optimize", "_compute_loss"])
def test_an_override_that_would_decide_the_numbers_is_refused(name):
    patched = make(model(), train_loader=BATCHES)
    setattr(patched, name, lambda: None)
    for trainer in (make(model(), train_loader=BATCHES, cls=subclass(**{name: lambda self: None})), patched):
        with pytest.raises(SettingError, match=f"never calls its {name}"):
            trainer.fit()
        assert trainer.total_steps_done == 0


@pytest.mark.parametrize("name", ["restore_model", "get_lr"])
def test_any_other_override_is_warned_of(name, warnings_of):
    make(model(), cls=subclass(**{name: lambda self: None}))
    setattr(make(model()), name, lambda: None)
    assert [f"never calls its {name}" in each for each in warnings_of()] == [True, True]


def test_a_subclass_keeps_the_names_that_it_had_first(warnings_of):
    class Own(Trainer):
        def __init__(self, *args, **kwargs):
            self.best_loss = 7
            super().__init__(*args, **kwargs)
            self.criterion, self.target = nn.CrossEntropyLoss(), net()

        def get_optimizer(self):
            return self.optimizer[0]

        def _compute_loss(self, batch):
            return self.criterion(self.model(batch[0]), batch[1])

        def training_step(self, batch):
            return {"loss": self._compute_loss(batch)}

    trainer = fit(net(), cls=Own, train_loader=BATCHES)
    same(trainer.model, by_hand(net(), BATCHES))
    assert (trainer.best_loss, warnings_of()) == (7, [])


@pytest.mark.parametrize("name", ["save_checkpoint", "eval_epoch", "format_batch", "get_optimizer"])
def test_a_method_of_coquis_that_the_trainer_cannot_call_is_refused(name):
    with pytest.raises(SettingError, match=f"{name} .* rename it"):
        make(net(), cls=subclass(**{name: lambda self, one, other: None}), task=Classifier(), **JOB)


def test_a_model_gets_the_tensors_of_its_batch_contiguous():
    class Transposing(Stepping):
        def format_batch(self, batch):
            return {0: batch[0].T.contiguous().T, 1: batch[1]}

        def forward(self, x):
            return self.inner(x.view(-1).view(-1, 4))

        def train_step(self, batch, criterion):
            return {}, {"loss": loss_of(self, batch)}

    same(fit(Transposing(net()), train_loader=BATCHES).model.inner, by_hand(net(), BATCHES))


def test_a_save_best_model_may_revise_the_means(patched):
    def worse_each_epoch(trainer, usual):
        trainer.keep_avg_eval.avg_values["avg_loss"] = 5.0 + trainer.epochs_done
        usual()

    trainer = patched("save_best_model", worse_each_epoch, epochs=3, lr=0.001)
    assert (trainer.best["value"], files(trainer, "best_model_*")) == (5.0, [6])


def test_one_method_in_place_of_another():
    trainer = make(model(), **JOB, epochs=2)
    trainer.save_best_model = trainer.save_checkpoint
    trainer.fit()
    assert (files(trainer), files(trainer, "best_model_*")) == ([6, 12], [])


def test_a_callback_skips_an_epoch():
    skip = LambdaHook(before_epoch=lambda trainer: setattr(trainer, "skip_train_epoch", trainer.epochs_done == 1))
    trainer = fit(model(), **JOB, epochs=3, hooks=[skip])
    same(trainer.model, by_hand(net(), BATCHES, epochs=2))
    assert len(trainer.history) == 3


# What scripts assign


def test_new_means_cover_the_steps_from_then_on():
    losses, shown = [], []

    def after_step(trainer):
        losses.append(trainer.result["loss"].item())
        shown.append(trainer.keep_avg_train["avg_loss"])
        if len(losses) == 2:
            trainer.keep_avg_train = KeepAverage()

    trainer = fit(model(), train_loader=BATCHES[:4], callbacks={"on_train_step_end": after_step}, epochs=2)
    assert shown[3:5] == pytest.approx([sum(losses[2:4]) / 2, losses[4]])
    assert trainer.history[0]["train"]["loss"] == pytest.approx(sum(losses[:4]) / 4)


def test_a_script_counts_the_epochs_itself():
    trainer = make(model(), **JOB)
    while trainer.epochs_done < 4:
        trainer.keep_avg_train = KeepAverage()
        loss = trainer.train_epoch()["loss"]
        assert trainer.keep_avg_train["avg_loss"] == loss
        trainer.epochs_done += 1
    same(trainer.model, by_hand(net(), BATCHES, epochs=4))


def test_skip_train_epoch():
    on_instance = make(model(), **JOB)
    on_instance.skip_train_epoch = True
    on_instance.fit()
    for trainer in (on_instance, fit(model(), cls=subclass(skip_train_epoch=True), **JOB)):
        assert (trainer.total_steps_done, trainer.keep_avg_eval["avg_loss"]) == (0, eval_loss(trainer))


@pytest.mark.parametrize("how", ["attribute", "list", "item", "getter"])
def test_an_assigned_criterion_is_used_and_weighs_the_batches(how):
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))
    job = {"train_loader": BATCHES, "grad_accum_steps": 2}
    trainer = make(net(), criterion=nn.NLLLoss(), **job)
    if how == "item":
        trainer.criterion[0] = criterion
    elif how == "getter":
        trainer.get_criterion = lambda: criterion
    else:
        trainer.criterion = [criterion] if how == "list" else criterion
    trainer.fit()
    same(trainer.model, fit(net(), criterion=criterion, **job).model)


def test_an_assigned_criterion_with_state_continues():
    class Fading(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, logits, labels):
            self.scale = self.scale * 0.9
            return F.cross_entropy(logits, labels) * self.scale

    def job(**more):
        trainer = make(net(), train_loader=BATCHES, **more)
        trainer.criterion = Fading()
        trainer.fit()
        return trainer

    same(job(continue_path=job(max_updates=3).output_path).model, job().model)


def test_assigned_datasets_are_used(warnings_of):
    trainer = make(net(), task=Classifier(), train_dataset=data(4, seed=9), shuffle=False)
    trainer.train_dataset, trainer.eval_dataset = data(), data(7)
    trainer.fit()
    same(trainer.model, by_hand(net(), BATCHES))
    assert (trainer.history[0]["eval"]["loss"], warnings_of()) == (eval_loss(trainer), [])
    make(net(), train_loader=BATCHES).train_dataset = data()
    assert ["no effect beside its train_loader" in each for each in warnings_of()] == [True]


@pytest.mark.parametrize(
    "name", ["model", "optimizer", "scheduler", "dashboard_logger", "get_optimizer", "get_scheduler"]
)
def test_a_part_that_cannot_be_replaced_is_refused_with_the_remedy(name):
    trainer = make(model())
    with pytest.raises(AttributeError, match=f"{name}.*(constructor|Build the trainer)"):
        setattr(trainer, name, net())
    if name in ("optimizer", "scheduler"):
        with pytest.raises(TypeError, match="constructor"):
            getattr(trainer, name)[0] = None
    trainer.model = trainer.model.cpu()


@pytest.mark.parametrize("name", ["best_loss", "lr_scheduler", "use_amp_scaler", "task"])
def test_an_assignment_without_effect_is_warned_of(name, warnings_of):
    setattr(make(model()), name, lambda: None)
    assert [name in each for each in warnings_of()] == [True]


@pytest.mark.parametrize("name", ["compute_loss", "training_step", "optimization_step"])
def test_an_override_point_of_the_step_cannot_be_assigned(name):
    with pytest.raises(AttributeError, match=f"{name}.*subclass"):
        setattr(make(model()), name, lambda: None)


# Settings, and the end


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"save_n_checkpoints": 0}, 6),
        ({"save_n_checkpoints": None}, 6),
        ({"save_step": 2.0, "print_step": 1e3}, 3),
        ({"save_step": math.inf}, 1),
        ({"precision": "fp32", "save_best_after": -1, "grad_clip": -1}, 5),
        ({"precision": None, "run_name": None, "project_name": 3, "distributed_url": None}, 5),
        ({"batch_size": None, "eval_batch_size": 0, "run_eval": 0, "print_eval": 1}, 5),
    ],
)
def test_values_that_coqui_accepts(settings, kept, warnings_of):
    job = {"train_loader": BATCHES, "save_step": 1, **settings}
    trainer = fit(model(), **job)
    same(trainer.model, by_hand(net(), BATCHES))
    assert (len(files(trainer)), warnings_of()) == (kept, [])
    assert make(model(), **job, continue_path=trainer.output_path).config == trainer.config
    with contextlib.chdir(trainer.output_path):
        assert type(trainer.config).load(Path("config.json")) == trainer.config


def test_a_dataset_still_needs_a_batch_size():
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        make(model(), train_dataset=data(), batch_size=None)


@pytest.mark.parametrize(("limit", "value"), [("epochs", 1), ("max_updates", 3)])
def test_a_finished_run_says_how_to_train_on(limit, value, capsys):
    trainer = fit(model(), **JOB, **{limit: value})
    assert "Done" in capsys.readouterr().out
    trainer.fit()
    said = capsys.readouterr().out
    assert ("Done" in said, "already finished" in said, f"raise {limit}" in said) == (False, True, True)
