from pathlib import Path

import pytest
import torch

from tests.kit import Noisy, Recorder, Stepping, chunks, data, files, fit, make, net, outcome, same
from trainer import Classifier, Regressor
from trainer.hooks import EMAHook


def test_the_largest_batch_size_gives_a_fresh_run_at_that_size():
    def job(**more):
        schedule = {"lr_scheduler": "WarmupCosine", "lr_scheduler_params": {"warmup_steps": 0.3}}
        settings = {"train_dataset": Noisy(50), "optimizer": "adam", "epochs": 2, "hooks": [EMAHook(0.5), Recorder()]}
        return make(net(0.2, norm=True), task=Classifier(), **settings, **schedule, **more)

    def limit(module, inputs):
        tried.append(len(inputs[0]))
        if len(inputs[0]) > (12 if trainer.optimizer.state else 25):  # the optimizer's state takes memory too
            raise torch.OutOfMemoryError("out of memory")

    fresh, tried = job(batch_size=12), []
    fresh.fit()
    trainer = job()
    trainer.model.register_forward_pre_hook(limit)
    trainer.fit_with_largest_batch_size()
    assert (tried[:5], trainer.config.batch_size) == ([50, 25, 25, 12, 12], 12)
    assert outcome(trainer) == outcome(fresh)
    assert len(trainer.get_hook(Recorder).batches) == 10
    assert job(continue_path=trainer.output_path).config.batch_size == 12


def test_a_loader_that_cannot_be_rebuilt_is_refused():
    with pytest.raises(ValueError, match="cannot rebuild"):
        make(net(), task=Classifier(), train_loader=chunks(data(), 4)).fit_with_largest_batch_size()


@pytest.mark.parametrize(
    "source", [lambda: {"train_dataset": Noisy()}, lambda: {"train_loader": iter(chunks(data(), 4))}]
)
def test_find_lr_leaves_the_run_untouched(source):
    job = {"task": Classifier(), "optimizer": "adam", "lr": 0.01, "lr_scheduler": "NoamLR", "use_grad_scaler": True}
    expected = outcome(fit(net(0.2, norm=True), **job, **source()))
    trainer = make(net(0.2, norm=True), **job, **source())
    trainer.find_lr().plot("curve.png")
    trainer.fit()
    assert outcome(trainer) == expected
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")


def test_find_lr_suggests_a_stable_rate_for_a_known_bowl():
    model = torch.nn.Linear(1, 1, bias=False)  # SGD on 50 w^2 diverges from a rate of 0.02 on
    step = {"train_step": lambda batch, trainer: {"loss": 50 * model.weight.square().sum()}}
    result = make(model, **step, train_loader=[torch.ones(1)]).find_lr()
    assert 0.002 <= result.suggestion <= 0.02
    assert len(result.lrs) == len(result.losses) < 100


@pytest.mark.parametrize("trained", [False, True])
def test_find_lr_is_not_misled_by_noisy_batches(trained):
    for seed in range(8):
        torch.manual_seed(seed)
        inputs, model = torch.randn(256, 4), torch.nn.Linear(4, 1)
        if trained:
            model.load_state_dict({"weight": torch.ones(1, 4), "bias": torch.zeros(1)})
        samples = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True) + torch.randn(256, 1))
        result = make(model, task=Regressor(), train_dataset=samples, batch_size=2).find_lr()
        assert 0.001 < result.suggestion < 0.25  # SGD on these batches diverges from about 0.3 on


class Counting(Stepping):
    """Keeps state outside its `state_dict`, and saves by itself."""

    def __init__(self):
        super().__init__(net())
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.total, self.losses = torch.zeros(()), []

    def train_step(self, batch, criterion):
        outputs, losses = super().train_step(batch, criterion)
        self.first = getattr(self, "first", float(batch[0].sum()))
        self.seen += 1
        self.total += 1
        self.losses.append(losses["loss"].item())
        return outputs, {"loss": losses["loss"] / (self.seen + self.total + len(self.losses))}

    def on_train_step_start(self, trainer):
        if trainer.total_steps_done == 20:
            trainer.save_checkpoint()
            trainer.request_stop()


def test_a_trial_leaves_nothing_in_the_model_or_the_folder():
    expected, trainer = fit(Counting(), train_dataset=data()), make(Counting(), train_dataset=data())
    assert len(trainer.find_lr().lrs) > 20
    assert not hasattr(trainer.model, "first")
    trainer.fit()
    assert (outcome(trainer), files(trainer)) == (outcome(expected), [6])


def test_a_trial_that_cannot_run_says_what_to_do():
    job = {"task": Classifier(), "train_dataset": data()}
    with pytest.raises(ValueError, match="one batch first"):
        make(torch.nn.LazyLinear(3), **job).find_lr()
    trainer = make(net(), **job, epochs=2, continue_path=f"{fit(net(), **job).output_path}/best_model.pth")
    with pytest.raises(ValueError, match="end_epoch"):
        trainer.find_lr()
    trainer.train_epoch()
    trainer.end_epoch()
    assert trainer.find_lr().lrs


def test_profiling_part_of_a_run_leaves_the_same_run():
    job = {"task": Classifier(), "train_dataset": Noisy(), "epochs": 4, "lr_scheduler": "WarmupCosine"}
    expected = outcome(fit(net(0.2), **job))
    for steps in (6, 12):
        trainer = make(net(0.2), **job, run_name="long", auto_resume=True)
        trainer.profile_fit(torch.profiler.profile(), epochs=1)
        assert trainer.total_steps_done == steps
    assert outcome(fit(net(0.2), **job, run_name="long", auto_resume=True)) == expected


def test_profile_fit_steps_the_profiler_and_gives_traces():
    profiler = torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1),
        on_trace_ready=torch.profiler.tensorboard_trace_handler("traces"),
    )
    trainer = make(net(), task=Classifier(), train_dataset=data(), epochs=9)
    assert trainer.profile_fit(profiler, epochs=2, small_run=8) is profiler
    assert profiler.step_num == trainer.total_steps_done == 4
    assert "aten::addmm" in next(Path("traces").iterdir()).read_text()
    trainer.fit()
    assert (profiler.step_num, trainer.total_steps_done) == (4, 4 + 7 * 6)


def test_slow_data_is_pointed_out(monkeypatch, caplog):
    now = [0.0]

    class Slow(Noisy):
        def __getitem__(self, index):
            now[0] += 1
            return super().__getitem__(index)

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    fit(net(), task=Classifier(), train_dataset=Slow())
    assert "waiting for data 100%" in caplog.text
    assert "num_loader_workers" in caplog.text


def conv():
    torch.manual_seed(0)
    layers = [torch.nn.Unflatten(1, (1, 2, 2)), torch.nn.Conv2d(1, 3, 1), torch.nn.Conv2d(3, 3, 2), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("option", ["channels_last", pytest.param("compile", marks=pytest.mark.slow)])
def test_speed_options_keep_resume_and_checkpoint_keys(option, monkeypatch):
    graphs = []
    compile_for_real = torch.compile
    monkeypatch.setattr(  # the tracing is real; only the code generation, which takes a minute, is left out
        torch,
        "compile",
        lambda *a, **k: compile_for_real(*a, **k, backend=lambda graph, _: graphs.append(graph) or graph),
    )

    job = {"train_dataset": data(), "optimizer": "adam", "lr": 0.01, "epochs": 2}
    unbroken, plain = fit(Stepping(conv()), **job, **{option: True}), fit(Stepping(conv()), **job)
    if option == "compile":
        assert len(graphs) == 2, "one for each batch shape"
        assert "cross_entropy" in graphs[0].code
    else:
        assert unbroken.model.inner[2].weight.is_contiguous(memory_format=torch.channels_last)
    same(unbroken.model, plain.model, exact=False)
    for on_at_first in (True, False):
        first = fit(Stepping(conv()), **job, **{option: on_at_first}, max_updates=8)
        assert list(torch.load(first.last_checkpoint, weights_only=True)["model"]) == list(plain.model.state_dict())
        continued = fit(Stepping(conv()), **job, **{option: True}, continue_path=first.output_path)
        same(continued.model, unbroken.model, exact=on_at_first)
