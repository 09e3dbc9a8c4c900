import time
from fractions import Fraction

import pytest
import torch

from tests.kit import Recorder, at_step, by_hand, chunks, data, files, fit, make, net, outcome, same
from tests.language.parts import batches_of, collate, llama, texts, trained_by_hand
from trainer import Classifier, LanguageModel, SettingError, Trainer, TrainerConfig
from trainer.core.duration import parse_duration
from trainer.hooks import LambdaHook
from trainer.schedulers import WarmupConstant, WarmupStableDecay

JOB = {"task": Classifier(), "train_dataset": data(), "shuffle": False, "epochs": 1000}
TEXT = {"task": LanguageModel(), "train_dataset": texts(), "data_collator": collate, "shuffle": False, "epochs": 1000}


def evaluated_at(**given):
    steps = []
    hook = LambdaHook(after_valid=lambda trainer: steps.append(trainer.total_steps_done))
    return fit(net(), **{**JOB, "eval_dataset": data(8), "hooks": [hook], **given}), steps


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("2B tokens", 2 * 10**9, "tokens"),
        ("1.5 M tokens", 1_500_000, "tokens"),
        ("1e6 tokens", 10**6, "tokens"),
        ("50k samples", 50_000, "samples"),
        (" 1,000 Updates ", 1000, "updates"),
        ("1 epoch", 1, "epochs"),
        ("0.1 epochs", Fraction(1, 10), "epochs"),
        ("30 min", 1800, "seconds"),
        ("11h", 39_600, "seconds"),
        ("0.5 s", 0.5, "seconds"),
    ],
)
def test_what_people_type(text, amount, unit):
    assert parse_duration(text) == (amount, unit)


@pytest.mark.parametrize("text", ["500", "500 steps", "0 updates", "-1 h", "2.5 updates", "30 m", "5 ms", "", 500])
def test_what_is_no_duration_is_refused_by_name(text):
    with pytest.raises(SettingError, match="train_for"):
        make(net(), **JOB, train_for=text)


def test_a_flag_needs_no_quotes(monkeypatch):
    monkeypatch.setattr(
        "sys.argv", ["train.py", "--config.train_for", "2k", "samples", "--config.evaluate_every", "9h", "x"]
    )
    config = make(net(), **JOB).config
    assert (config.train_for, config.evaluate_every) == ("2k samples", "9h")
    assert TrainerConfig.load({"train_for": "3 epochs"}).train_for == "3 epochs"


@pytest.mark.parametrize(
    ("duration", "updates"),
    [("8 updates", 8), ("27 samples", 8), ("44 samples", 12), ("2 epochs", 12), ("1.5 epochs", 9)],
)
def test_the_run_and_its_schedule_end_at_the_first_boundary_past_the_duration(duration, updates, warnings_of):
    recorder = Recorder()
    trainer = fit(net(), **JOB, train_for=duration, lr_scheduler="WarmupLinear", hooks=[recorder])
    assert recorder.rates == pytest.approx([0.1 * (1 - each / updates) for each in range(updates)])
    assert files(trainer) == [updates]
    same(fit(net(), **JOB, train_for=duration).model, by_hand(net(), (chunks(data(), 4) * 2)[:updates]))
    assert warnings_of() == []


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_budget_in_tokens_equals_a_hand_written_loop(accumulation):
    batches, seen = [], 0
    for batch in batches_of(texts(), 4) * 3:
        if seen < 200:
            batches.append(batch)
            seen += int(batch["attention_mask"].sum())
    settings = {"batch_size": 4 // accumulation, "grad_accum_steps": accumulation, "plot_step": 1}
    trainer = fit(llama(), **TEXT, train_for="200 tokens", **settings)
    same(trainer.model, trained_by_hand(llama(), batches), exact=False)
    logs = trainer.load_csv_logs()
    assert trainer.state.tokens_seen == logs["train/tokens_seen"][-1] == seen
    assert logs["train/tokens_per_second"][-1] > 0


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_schedule_takes_its_length_from_tokens(is_stream):
    rows = [[2] * 5] * 400
    job = {**TEXT, "train_dataset": iter(rows) if is_stream else rows, "hooks": [recorder := Recorder()]}
    fit(llama(), **job, train_for="390 tokens", lr_scheduler="WarmupLinear", lr_scheduler_params={"warmup_steps": 0.2})
    assert recorder.rates == pytest.approx([0.1 * min(each / 4, (20 - each) / 16) for each in range(20)])


@pytest.mark.parametrize("step", [1, 6, 7])
def test_durations_continue_exactly(step, warnings_of):
    job = {**TEXT, "eval_dataset": texts(5), "train_for": "250 tokens", "evaluate_every": "70 tokens"}
    job |= {"lr_scheduler": "WarmupCosine", "lr_scheduler_params": {"warmup_steps": 0.25}}
    stopped = fit(llama(), **job, hooks=[at_step(step, Trainer.request_stop)])
    continued, unbroken = fit(llama(), **job, continue_path=str(stopped.output_path)), fit(llama(), **job)
    assert outcome(continued) == outcome(unbroken)
    assert unbroken.learning_rates[0] < 0.005 and warnings_of() == []


def test_tokens_on_data_without_any_are_refused_before_the_first_update():
    trainer = make(net(), **JOB, checkpoint_every="1k tokens")
    with pytest.raises(SettingError, match=r"checkpoint_every is in tokens.*count_tokens"):
        trainer.fit()
    same(trainer.model, net())


def test_a_task_model_or_trainer_may_count_tokens():
    class Counting(Trainer):
        def count_tokens(self, batch):
            return 3 * len(batch[0])

    assert fit(net(), **JOB, cls=Counting, train_for="25 tokens").state.tokens_seen == 36
    model = net()
    model.count_tokens = lambda batch: torch.tensor(5)
    assert fit(model, **JOB, train_for="11 tokens").state.tokens_seen == 15


def test_tokens_are_those_that_a_hook_leaves():
    def shorten(trainer):
        trainer.batch = {name: each[:, :2] for name, each in trainer.batch.items()}

    assert fit(llama(), **TEXT, max_updates=3, hooks=[LambdaHook(before_step=shorten)]).state.tokens_seen == 24


def test_evaluations_and_checkpoints_come_beside_the_older_settings():
    settings = {"evaluate_every": "10 samples", "checkpoint_every": "5 updates", "save_step": 8}
    trainer, steps = evaluated_at(epochs=2, **settings)
    assert steps == [3, 5, 6, 8, 11, 12]
    assert files(trainer) == [5, 8, 10, 12]


@pytest.mark.parametrize(
    ("every", "expected"), [("2 epochs", [12, 24]), ("1.5 epochs", [9, 18]), ("6 updates", [6, 12, 18, 24])]
)
def test_without_run_eval_only_the_duration_evaluates(every, expected, warnings_of):
    trainer, steps = evaluated_at(epochs=4, run_eval=False, evaluate_every=every, checkpoint_every="3 epochs")
    assert steps == expected and trainer.best["step"] in expected
    assert files(trainer) == [18, 24] and warnings_of() == []


def test_time_adds_up_over_launches_and_leaves_out_evaluation(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def pass_time(trainer):
        now[0] += 60 if trainer.training else 3600

    job = {**JOB, "eval_dataset": data(4), "train_for": "10 min", "checkpoint_every": "3 min"}
    clock = LambdaHook(after_loss=pass_time)
    stopped = fit(net(), **job, hooks=[clock, at_step(7, Trainer.request_stop)])
    now[0] += 10**6
    assert files(fit(net(), **job, hooks=[clock], continue_path=str(stopped.output_path))) == [3, 6, 7, 9, 10]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"evaluate_every": "1 h"}, "without evaluation data"),
        ({"evaluate_every": "2 epochs", "eval_dataset": data(4)}, "run_eval=False"),
        ({"checkpoint_every": "1 h", "save_checkpoints": False}, "no effect"),
    ],
)
def test_a_duration_without_effect_is_warned_of(settings, words, warnings_of):
    fit(net(), **{**JOB, "epochs": 1, **settings})
    assert [words in each for each in warnings_of()] == [True]


def rates_of(make_schedule, count):
    optimizer = torch.optim.SGD(net().parameters(), lr=1.0)
    schedule, rates = make_schedule(optimizer), []
    for _ in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return rates


def test_the_two_schedules_with_a_stable_phase():
    assert rates_of(lambda each: WarmupConstant(each, warmup_steps=2), 5) == [0, 0.5, 1, 1, 1]
    expected = [0, 0.5, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    assert rates_of(lambda each: WarmupStableDecay(each, 8, warmup_steps=2, decay_steps=4), 10) == expected
    assert rates_of(lambda each: WarmupStableDecay(each, 8, warmup_steps=0.25, decay_steps=0.5), 10) == expected


@pytest.mark.parametrize("trunk", ["WarmupStableDecay", "WarmupConstant"])
def test_a_branch_from_the_stable_phase_equals_a_run_planned_that_short(trunk):
    decaying = {"lr_scheduler": "WarmupStableDecay", "lr_scheduler_params": {"warmup_steps": 2, "decay_steps": 4}}
    settings = (
        decaying
        if trunk == "WarmupStableDecay"
        else {"lr_scheduler": trunk, "lr_scheduler_params": {"warmup_steps": 2}}
    )
    original = fit(net(), **JOB, **settings, train_for="20 updates", checkpoint_every="5 updates").output_path
    before = {path: path.read_bytes() for path in original.iterdir()}
    start = {"continue_path": str(original / "checkpoint_5.pth"), "branch": True}
    branch = fit(net(), **JOB, **decaying, train_for="10 updates", **start)
    same(branch.model, fit(net(), **JOB, **decaying, train_for="10 updates").model)
    assert {path: path.read_bytes() for path in original.iterdir()} == before
