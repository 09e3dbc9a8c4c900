"""Where state lands, and when the host waits. `test_second_device.py` runs these; `make test-gpu` runs them on CUDA."""

import copy
import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from tests.kit import (
    WAYS,
    Crash,
    Gan,
    Noisy,
    Stepping,
    at_step,
    by_hand,
    chunks,
    crash,
    data,
    files,
    fit,
    make,
    net,
    outcome,
    same,
    send,
    until,
    written_as,
)
from tests.padding import jobs as padded
from trainer import Classifier, SettingError
from trainer.hooks import BaseHook, EMAHook, LambdaHook
from trainer.optim.optimization import Optimization

if os.environ.get("TEST_DEVICE") == "cuda":
    DEVICE, events = torch.device("cuda", 0), []
else:
    from tests.device.second_device import DEVICE, events

on_second_device = pytest.mark.skipif(DEVICE.type == "cuda", reason="only the second device counts, and equals the CPU")
JOB = {"device": str(DEVICE), "task": Classifier(), "shuffle": False}
FAMILIES = {"causal": "gpt2", "classes": "bert", "seq2seq": "t5"}
ON_CPU = {**JOB, "device": "cpu"}


def on_host(model):
    return [each.cpu() for each in model.state_dict().values()]


class Loud(Dataset):
    def __init__(self):
        self.plain, self.scale = data(32), 1.0

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        events.extend(["load"] * (index % 4 == 0))
        x, y = self.plain[index]
        return x * self.scale, y


class Counted(Loud):
    """Its samples depend on how many were loaded before."""

    count = 0

    def __getitem__(self, index):
        self.count += 1
        x, y = super().__getitem__(index)
        return x + self.count / 100, y

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Stream(IterableDataset):
    def __init__(self, samples=None):
        self.samples = samples or Loud()

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class Placed(Stream):
    place = 0

    def __iter__(self):
        while self.place < len(self.samples):
            self.place += 1
            yield self.samples[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class ManualGan(Gan):
    def optimize(self, batch, trainer):
        losses = {}
        for index, optimizer in enumerate(trainer.optimizer):
            optimizer.zero_grad()
            losses[f"loss_{index}"] = self.train_step(batch, None, index)[1]["loss"]
            self.scaled_backward(losses[f"loss_{index}"], trainer)
            optimizer.step()
        return {}, losses


def test_the_device_is_a_device():
    with pytest.raises(RuntimeError):
        torch.ones(2, device=DEVICE) + torch.ones(2)


def test_plain():
    batches = [[each.to(DEVICE) for each in batch] for batch in chunks(data(), 4)]
    same(fit(net(), **JOB, train_dataset=list(data())).model, by_hand(net().to(DEVICE), batches))


# Waiting


def usual_update(build):
    """The events from one update's start to the next one's."""
    events.clear()
    build(hooks=[LambdaHook(before_step=lambda trainer: events.append("|"), after_step=lambda trainer: None)]).fit()
    return re.sub("copy ", "", " ".join(events)).split("|")[4].split()


@on_second_device
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("guard", "expected"), [("skip", ["wait", "load"]), ("off", ["load"])])
def test_every_way_waits_once(way, guard, expected):
    job = {"device": str(DEVICE), "shuffle": False, "on_nonfinite": guard, "grad_clip": 1.0, "train_dataset": Loud()}
    its_own = ["wait"] * (way == "subclass")  # it returns `loss.item()`
    assert usual_update(lambda **more: written_as(way, net(norm=True), **job, **more)) == its_own + expected


@on_second_device
@pytest.mark.parametrize("kind", [Gan, ManualGan])
def test_two_optimizers_wait_once_each(kind):
    job = {"device": str(DEVICE), "shuffle": False, "train_dataset": Loud()}
    assert usual_update(lambda **more: make(kind(), **job, **more)) == ["wait", "wait", "load"]


def masked_mean(batch, trainer):
    errors = (trainer.model(batch[0]) - 1).square().sum(1)
    counts = batch[1] > 0
    return {"loss": (errors * counts).sum() / counts.sum()}


@on_second_device
def test_reading_a_divisor_on_the_device_adds_no_wait():
    job = {"shuffle": False, "train_step": masked_mean, "train_dataset": Loud()}
    cut = {"device": str(DEVICE), "batch_size": 2, "grad_accum_steps": 2}
    events.clear()
    model = fit(net(), **job, **cut, hooks=[LambdaHook(after_update=lambda trainer: events.append("|"))]).model
    assert " ".join(events).split("|")[4].split().count("wait") == 1
    same(on_host(model), fit(net(), **job, device="cpu").model, exact=False)


@pytest.mark.parametrize("kind", ["causal", "classes", "seq2seq"])
def test_rows_are_dealt_and_trimmed_with_no_further_pass(kind):
    pytest.importorskip("transformers")
    model, rows = padded.built(FAMILIES[kind], kind), padded.rows_for(kind) * 2
    start, expected = padded.weights_of(model), padded.padded_loop(model, rows, 16)
    seen = padded.count_positions(model)
    padded.job(model, rows, device=str(DEVICE), batch_size=4, grad_accum_steps=4).fit()
    assert padded.gap(model, expected, start) < 1e-3
    given = [padded.collate(rows[first : first + 4])["input_ids"].numel() for first in range(0, 16, 4)]
    assert seen[-4:] == seen[-8:-4] and sum(seen[-4:]) < 0.6 * sum(given) and max(seen) <= max(given)


# Reading the device late

FUSED = {"optimizer": "adamw", "optimizer_params": {"fused": True}, "lr": 0.01}


class Faulty(Loud):
    """With random augmentation, a spike and a NaN once the guard knows the usual norm."""

    def __len__(self):
        return 4 * 90

    def __getitem__(self, index):
        x, y = super().__getitem__(index % 32)
        return (x + torch.randn(4) / 10) * {4 * 70: 1e4, 4 * 80: math.nan}.get(index, 1), y


def forwards_and_waits(**more):
    """The events between the fifth forward pass and the sixth."""
    model = net()
    model.register_forward_pre_hook(lambda *_: events.append("|"))
    trainer = make(model, **JOB, **{"train_dataset": Loud(), **FUSED, **more})
    events.clear()
    trainer.fit()
    return " ".join(events).split("|")[5].split()


@on_second_device
@pytest.mark.parametrize("more", [{}, {"grad_clip": 1.0}, {"hooks": [EMAHook(0.5)]}, {"train_for": "99 samples"}])
def test_the_next_batch_is_loaded_and_sent_before_the_one_wait(more):
    assert forwards_and_waits(**more) == ["load", "copy", "copy", "wait"]


@on_second_device
@pytest.mark.parametrize(
    "more",
    [
        {"hooks": [LambdaHook(after_update=id)]},
        {"optimizer_params": {"fused": False}},
        {"save_step": 5},
        {"checkpoint_every": "20 samples"},
        {"on_nonfinite": "raise"},
    ],
)
def test_whatever_needs_the_verdict_gets_it_before_the_load(more):
    assert forwards_and_waits(**more)[0] == "wait"


@pytest.mark.parametrize(
    "more",
    [{}, {"grad_clip": 0.5}, {"on_spike": "skip"}, {"grad_accum_steps": 2}, {"max_updates": 85}, {"run_eval_steps": 7}],
)
def test_either_order_gives_the_same_run_also_with_a_spike_and_a_nan(more, monkeypatch):
    def job(hooks):
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3), nn.Identity())
        torch.manual_seed(0)
        for each in model.parameters():
            nn.init.normal_(each, std=0.3)
        given = {"train_dataset": Faulty(), "eval_dataset": data(), "lr_scheduler": "WarmupLinear", **FUSED, **more}
        trainer = fit(model, **JOB, **given, hooks=[EMAHook(0.5), *hooks])
        records = [json.loads(line) for line in (trainer.output_path / "events.jsonl").read_text().splitlines()]
        return outcome_on_host(trainer), [{**each, "time": None} for each in records]

    queued, real = [], Optimization.step_unless
    monkeypatch.setattr(Optimization, "step_unless", lambda *arguments: queued.append(real(*arguments)))
    first = job([LambdaHook(after_update=id)])
    assert not queued
    assert job([]) == first and len(queued) > 30
    assert [each["kind"] for each in first[1]] == ["spike"] * ("grad_accum_steps" not in more) + ["nonfinite"]


def test_a_dataset_that_asks_for_the_counters_gets_them_up_to_date():
    class Asking(Loud):
        def __getitem__(self, index):
            seen.append(trainer.state.updates_done)
            return super().__getitem__(index)

    seen, trainer = [], make(net(), **JOB, **FUSED, train_dataset=Asking())
    seen.clear()
    trainer.fit()
    assert seen[-24::4] == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("fault", ["error", "signal", "stall"])
def test_a_fault_in_that_load_loses_no_update(fault):
    class Failing(Noisy):
        def __getitem__(self, index):
            if index == 17 and trainer._parts.late_read.pending:
                faults[fault](trainer)
            return super().__getitem__(index)

    def stall(trainer):
        until(lambda: files(trainer))
        raise Crash

    faults = {"error": crash, "signal": send(), "stall": stall}
    trainer = make(net(0.2), **JOB, **FUSED, train_dataset=Failing(32), stall_minutes=0.02 * (fault == "stall"))
    with pytest.raises(SystemExit if fault == "signal" else Crash):
        trainer.fit()
    assert files(trainer) == [5 if fault == "signal" else 4]
    continued = fit(net(0.2), **JOB, **FUSED, train_dataset=Noisy(32), continue_path=trainer.output_path)
    same(continued.model, fit(net(0.2), **JOB, **FUSED, train_dataset=Noisy(32)).model)


# The device changes nothing


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_resume_with_dropout_and_mixed_precision(precision):
    def job(**more):
        settings = {"epochs": 2, "mixed_precision": True, "precision": precision, "grad_clip": 1.0}
        given = {"train_dataset": Noisy(), "eval_dataset": data(), "hooks": [EMAHook(0.5)]}
        return fit(net(0.2), **JOB, **FUSED, **given, **settings, **more)

    continued, unbroken = job(continue_path=job(max_updates=3).output_path), job()
    same(continued.model, unbroken.model)
    assert continued.history == unbroken.history


@pytest.mark.parametrize("workers", [0, 1])
def test_it_may_be_the_default_device(workers):
    def job(model, dataset, **more):
        given = {"train_dataset": dataset, "eval_dataset": dataset, "num_loader_workers": workers, "epochs": 2}
        return fit(model, **JOB | {"shuffle": True}, **given, **more)

    parts, expected = [(net(0.2), list(data())) for _ in range(2)], job(net(0.2), list(data())).model
    with torch.device(DEVICE):
        model = job(*parts[0], continue_path=job(*parts[1], max_updates=3).output_path).model
    same(model, expected)


@pytest.mark.parametrize("kind", [Noisy, Counted, Placed, lambda: Stream(Noisy())])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_resume_from_every_step(kind, accumulation):
    def job(**more):
        settings = {"epochs": 2, "save_step": 1, "save_n_checkpoints": 0, "grad_accum_steps": accumulation}
        return fit(net(0.2), **JOB, **settings, train_dataset=kind(), hooks=[EMAHook(0.5)], **more)

    unbroken = job()
    for step in files(unbroken)[1:9:2]:
        continued = job(continue_path=unbroken.output_path / f"checkpoint_{step}.pth", branch=True)
        same(continued.model, unbroken.model)
        assert continued.history == unbroken.history


def rescale(trainer):
    getattr(trainer.train_dataset, "samples", trainer.train_dataset).scale += 0.5


def draw(trainer):
    trainer.model[0].bias.data += torch.randn(8).to(trainer.device) / 10


@on_second_device
@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        (Noisy, LambdaHook()),
        (Noisy, LambdaHook(after_update=draw)),
        (Noisy, at_step(3, draw)),
        (Loud, LambdaHook(after_update=draw)),
        (Loud, at_step(3, rescale)),
        (Loud, at_step(3, lambda trainer: setattr(trainer, "grad_accum_steps", 2))),
        (Counted, at_step(3, rescale)),
        (Counted, at_step(3, lambda trainer: trainer.train_dataset.load_state_dict({"count": 0}))),
        (Stream, LambdaHook(after_step=rescale)),
        (Stream, at_step(3, rescale)),
    ],
)
def test_what_hooks_change_and_draw_comes_out_as_on_the_cpu(kind, hook, warnings_of):
    on_cpu, on_device = (fit(net(), **job, train_dataset=kind(), hooks=[hook], epochs=2) for job in (ON_CPU, JOB))
    same(on_host(on_device.model), on_cpu.model, exact=False)
    assert warnings_of() == []


@on_second_device
def test_a_stream_that_uses_the_model_sees_its_latest_weights():
    def job(device):
        model = net()

        def batches():
            for x, _ in chunks(data(), 4):
                yield x, (model[-1].bias.detach().cpu() * 1e4).long().remainder(3)[[0, 1, 2, 0]][: len(x)]

        return fit(model, **{**JOB, "device": device}, train_loader=batches()).model

    same(on_host(job(str(DEVICE))), job("cpu"), exact=False)


@pytest.mark.parametrize("kind", [lambda samples: samples, Stream, Placed])
def test_an_error_in_loading_loses_no_update(kind):
    class Failing(Loud):
        def __getitem__(self, index):
            if index == 17:
                raise Crash
            return super().__getitem__(index)

    trainer = make(net(), **JOB, train_dataset=kind(Failing()))
    with pytest.raises(Crash):
        trainer.fit()
    assert files(trainer) == [4]
    continued = fit(net(), **JOB, train_dataset=kind(Loud()), continue_path=trainer.output_path)
    same(continued.model, fit(net(), **JOB, train_dataset=kind(Loud())).model)


def test_a_skipped_update_loses_no_batch():
    batches = chunks(data(24), 4)
    spoilt = copy.deepcopy(batches)
    spoilt[3][0][0, 0] = math.nan
    trainer = fit(net(), **JOB, train_loader=iter(spoilt))
    assert trainer.history[0]["train"]["skipped_updates"] == 1
    same(on_host(trainer.model), by_hand(net(), batches[:3] + batches[4:]), exact=False)


# Where state lands


class Totals(BaseHook):
    """It has tensors on both sides, and some that only training makes."""

    def __init__(self):
        self.state = {"seen": [], "host": torch.zeros(2)}

    def after_step(self, trainer):
        self.state["seen"].append(trainer.result["logits"].detach().sum(0))
        self.state["total"] = torch.stack(self.state["seen"]).sum(0)
        self.state["host"] = self.state["host"] + torch.ones(2)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class TotalsFromFit(Totals):
    def before_fit(self, trainer):
        self.state = {"seen": [torch.zeros(3, device=trainer.device)], "host": torch.zeros(2)}


@pytest.mark.parametrize("kind", [Totals, TotalsFromFit])
@pytest.mark.parametrize("start_with_eval", [False, True])
def test_a_hooks_tensors_come_back_where_they_were(kind, start_with_eval):
    def job(**more):
        given = {"train_dataset": data(), "eval_dataset": data(), "start_with_eval": start_with_eval, "epochs": 2}
        return fit(net(), **JOB, **given, hooks=[kind()], **more)

    continued = job(continue_path=job(max_updates=3).output_path)
    same(continued.get_hook(kind).state, job().get_hook(kind).state)


def test_a_hook_goes_from_the_cpu_to_the_device_and_through_a_range_test():
    class Summing(BaseHook):
        def __init__(self, device):
            self.total = torch.zeros(3, device=device)

        def after_step(self, trainer):
            self.total = self.total + trainer.result["logits"].detach().sum(0)

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    first = fit(net(), **ON_CPU, train_dataset=data(), hooks=[Summing("cpu")], max_updates=2)
    trainer = make(net(), **JOB, train_dataset=data(), hooks=[Summing(DEVICE)], continue_path=first.output_path)
    trainer.find_lr(num_updates=10)
    trainer.fit()
    unbroken = fit(net(), **ON_CPU, train_dataset=data(), hooks=[Summing("cpu")], max_updates=2 + 4)
    assert trainer.total_steps_done == 6
    same(trainer.get_hook(Summing).total.cpu(), unbroken.get_hook(Summing).total, exact=False)


class Centred(Stepping):
    def __init__(self):
        super().__init__(net())

    def train_step(self, batch, criterion):
        mean = self.inference_state.setdefault("mean", batch[0].mean(0))
        self.inference_state.setdefault("table", torch.arange(3))
        return super().train_step([batch[0] - mean, batch[1]], criterion)


def test_inference_state_comes_back_where_it_was():
    job = {"device": str(DEVICE), "train_dataset": data()}
    first, unbroken = fit(Centred(), **job, max_updates=2), fit(Centred(), **job)
    first.model.save("model.pth")
    continued = fit(Centred(), **job, continue_path=first.output_path)
    same(continued.model, unbroken.model)
    for model in (continued.model, Centred.resume("model.pth", DEVICE), fit(Centred.resume("model.pth"), **job).model):
        same(model.inference_state, unbroken.model.inference_state)
    assert Centred.resume("model.pth").inference_state["mean"].is_cpu


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam, torch.optim.RMSprop])
def test_an_optimizer_that_has_state_follows_the_model(kind):
    def start():
        model = net()
        optimizer = kind(model.parameters(), lr=0.01)
        return by_hand(model, chunks(data(), 8), optimizer=optimizer), optimizer

    (model, optimizer), (expected, its_optimizer) = start(), start()
    fit(model, **JOB, train_dataset=data(), optimizer=optimizer)
    same(on_host(model), by_hand(expected, chunks(data(), 4), optimizer=its_optimizer), exact=False)


def test_a_run_needs_no_pinned_memory(monkeypatch):
    refusals = []

    def refuse(tensor):
        refusals.append(tensor)
        raise RuntimeError("CUDA error: out of memory")

    expected = outcome_on_host(fit(net(), **JOB, train_dataset=data()))
    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    trainer = fit(net(), **JOB, train_dataset=data())
    assert refusals and outcome_on_host(trainer) == expected
    assert Path(trainer.last_checkpoint).exists()


def outcome_on_host(trainer):
    trainer.model.cpu()
    return outcome(trainer)


def test_bf16_weights_with_fp16_precision_are_refused():
    with pytest.raises(SettingError, match="precision='bf16'"):
        make(net(dtype=torch.bfloat16), **JOB, train_dataset=data(), mixed_precision=True)


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    packed = nn.utils.rnn.pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    moved = make(net(), **JOB).prepare_input_batch({"text": packed})["text"]
    assert [each.device.type for each in moved] == [DEVICE.type, "cpu", DEVICE.type, DEVICE.type]
