"""The relay, against loggers of the kind that users write: some slow, some down, some broken."""

import sys
import threading
import time

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

from trainer.config import TrainerConfig
from trainer.logging import BaseDashboardLogger, dashboard_queue
from trainer.logging.async_dashboards import AsyncDashboards


class Scalars(BaseDashboardLogger):
    def __init__(self, fails=lambda call: False):
        self.seen, self.calls, self.fails = [], 0, fails
        self.gate = threading.Event()
        self.gate.set()

    def add_scalar(self, title, value, step):
        self.gate.wait()
        self.calls += 1
        if self.fails(self.calls):
            raise ConnectionError("https://me:secret@dashboard.invalid/ refused")
        self.seen.append((title, value, step))


class Everything(Scalars):
    def add_figure(self, title, figure, step):
        self.seen.append((title, figure.axes[0].get_title(), step))

    def add_audio(self, title, audio, step, sample_rate):
        self.seen.append((title, audio.tolist(), step, sample_rate))

    def add_config(self, config):
        self.seen.append(config)

    def model_weights(self, model, step):
        self.seen.append({name: each.tolist() for name, each in model.named_parameters()})

    def finish(self):
        self.seen.append("finish")


@pytest.fixture
def warned(caplog):
    return lambda: [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def send(relay, steps):
    for step in steps:
        relay.log({"train/a": step / 2, "train/b": step / 4}, step)
    return [record for step in steps for record in (("train/a", step / 2, step), ("train/b", step / 4, step))]


def test_names_are_routed_to_the_methods_that_a_logger_defines():
    class Stats(Scalars):
        def train_step_stats(self, step, stats):
            self.seen.append(("steps", step, stats))

        def add_scalars(self, scope_name, scalars, step):
            self.seen.append((scope_name, step, scalars))

        def eval_audios(self, step, audios, sample_rate):
            self.seen.append((step, list(audios), sample_rate))

    relay = AsyncDashboards([plain := Scalars(), stats := Stats()])
    logs = {"time/x": 1.0, "train/a/b": 2.0, "epoch/c": 3.0, "eval/d": 4.0}
    relay.log(logs, 7)
    relay.eval_audios(7, {"clip": np.zeros(4)}, 8000)
    relay.finish()
    assert plain.seen == [(name, value, 7) for name, value in logs.items()]
    assert stats.seen == [
        ("time/x", 1.0, 7),
        ("steps", 7, {"a/b": 2.0}),
        ("epoch", 7, {"c": 3.0}),
        ("eval", 7, {"d": 4.0}),
        (7, ["clip"], 8000),
    ]


def test_an_outage_gives_one_warning_and_loses_and_repeats_nothing(warned):
    relay = AsyncDashboards([flaky := Scalars(lambda call: 4 <= call <= 6), steady := Scalars()])
    expected = send(relay, range(10))
    relay.finish()
    assert flaky.seen == steady.seen == expected
    assert len(warned()) == 1
    assert "Scalars" in warned()[0] and "secret" not in warned()[0]


def test_a_second_outage_is_reported_too(warned):
    relay = AsyncDashboards([logger := Scalars(lambda call: call in (1, 2, 5))])
    send(relay, [1])
    until(lambda: len(logger.seen) == 2)
    relay.flush()
    send(relay, [2])
    relay.finish()
    assert (len(logger.seen), len(warned())) == (4, 2)


def test_finish_keeps_trying_while_records_get_through():
    relay = AsyncDashboards([flaky := Scalars(lambda call: call % 2)])
    expected = send(relay, range(5))
    relay.finish()
    assert flaky.seen == expected


def test_nothing_waits_for_a_dashboard_that_is_down(warned):
    relay = AsyncDashboards([dead := Scalars(lambda call: True), steady := Scalars()])
    started = time.monotonic()
    expected = send(relay, range(50))
    relay.flush(timeout=60)
    relay.flush(timeout=60)
    relay.finish(timeout=60)
    assert time.monotonic() - started < 10
    assert (steady.seen, len(warned())) == (expected, 1)
    dead.fails = lambda call: False
    expected = send(relay, [50])
    relay.finish()
    assert dead.seen == expected


def test_a_hung_dashboard_costs_one_wait_and_a_bounded_queue(warned, monkeypatch):
    monkeypatch.setattr(dashboard_queue, "MOST_RECORDS", 10)
    relay = AsyncDashboards([hung := Scalars()])
    hung.gate.clear()
    expected = send(relay, range(100))
    relay.flush(timeout=0.05)
    started = time.monotonic()
    relay.flush(timeout=60)
    relay.finish(timeout=0.05)
    assert time.monotonic() - started < 10
    hung.gate.set()
    until(lambda: hung.seen[-1:] == expected[-1:])
    assert len(hung.seen) <= 11 and hung.seen[-5:] == expected[-5:]
    assert len(warned()) == 1


def test_large_records_are_bounded_by_size_and_spare_the_numbers(monkeypatch):
    monkeypatch.setattr(dashboard_queue, "MOST_BYTES", 2000)
    relay = AsyncDashboards([logger := Everything()])
    logger.gate.clear()
    for step in range(20):
        relay.add_scalar("loss", 1.0, step)
        relay.add_audio("clip", np.zeros(100), step, 8000)
    logger.gate.set()
    relay.finish()
    assert [each[2] for each in logger.seen if each[0] == "clip"] == [18, 19]
    assert [each[2] for each in logger.seen if each[0] == "loss"] == list(range(20))


@pytest.mark.parametrize("error", [ValueError, PermissionError, FileNotFoundError, SystemExit])
def test_a_record_that_is_always_refused_blocks_no_other(error, warned):
    class Picky(Scalars):
        def add_text(self, title, text, step):
            raise error("no")

    relay = AsyncDashboards([logger := Picky()])
    relay.add_text("note", "text", 0)
    expected = []
    for step in range(4):
        expected += send(relay, [step])
        until(lambda: logger.seen == expected)  # noqa: B023
    relay.finish()
    assert len(warned()) == 1


def test_a_bad_value_is_left_out_with_one_warning(warned):
    relay = AsyncDashboards([logger := Scalars()])
    for step in (1, 2):
        relay.eval_stats(step, {"matrix": torch.ones(2, 2), "loss": torch.tensor(0.5, requires_grad=True), "x": None})
    relay.finish()
    assert logger.seen == [("eval/loss", 0.5, 1), ("eval/loss", 0.5, 2)]
    assert len(warned()) == 1 and "eval/matrix" in warned()[0]


def test_later_changes_by_the_caller_do_not_reach_the_dashboard():
    relay = AsyncDashboards([logger := Everything(), other := Scalars()])
    logger.gate.clear()
    other.gate.clear()
    value, audio = torch.tensor(1.0), torch.zeros(2)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    model[0].weight.data.fill_(3.0)
    model.cached = model(torch.ones(1))  # which makes deepcopy fail
    config = TrainerConfig(logger_uri="http://me:secret@host/x", optimizer_params={"eps": 1})
    figure, axes = plt.subplots()
    axes.set_title("then")

    relay.add_scalar("value", value, 1)
    relay.test_audios(1, {"clip": audio}, 8000)
    relay.train_figures(1, {"plot": figure})
    relay.model_weights(model, 1)
    relay.add_config(config)
    for tensor in (value, audio, model[0].weight.data):
        tensor += 1
    axes.set_title("now")
    config.optimizer_params["eps"] = 2
    logger.gate.set()
    other.gate.set()
    relay.finish()

    *records, sent, _ = logger.seen
    assert records[:3] == [("value", 1.0, 1), ("test/clip", [0, 0], 1, 8000), ("train/plot", "then", 1)]
    assert records[3] == {"0.weight": [[3.0]]}
    assert ("weights/0.weight/max", 3.0, 1) in other.seen
    assert (type(sent), sent.logger_uri, sent.optimizer_params) == (TrainerConfig, "http://host/x", {"eps": 1})
    assert "secret" in config.logger_uri
    assert not plt.fignum_exists(figure.number)


def test_threads_start_with_the_first_record_and_end_with_finish():
    before = set(threading.enumerate())
    relay = AsyncDashboards([logger := Everything()])
    relay.rewind(0)
    relay.flush()
    relay.finish()
    assert set(threading.enumerate()) <= before and logger.seen == []
    for step in (1, 2):
        relay.add_scalar("x", 1.0, step)
        relay.finish()
        until(lambda: set(threading.enumerate()) <= before)
    assert logger.seen == [("x", 1.0, 1), "finish", ("x", 1.0, 2), "finish"]


def test_flush_from_another_thread_covers_every_earlier_record():
    relay = AsyncDashboards([logger := Scalars()])
    sent, short = [], []

    def keep_flushing():
        for _ in range(200):
            count = len(sent)
            relay.flush(timeout=60)
            short.append(len(logger.seen) < count)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        (thread := threading.Thread(target=keep_flushing)).start()
        for step in range(1000):
            sent += send(relay, [step])
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    relay.finish()
    assert logger.seen == sent and short == [False] * 200


def test_a_relay_with_no_loggers_touches_nothing(warned):
    relay = AsyncDashboards([])
    relay.log({"train/x": object()}, 1)
    relay.eval_figures(1, {"plot": object()})
    relay.model_weights(None, 1)
    relay.finish()
    assert relay.public is relay.for_models is relay and warned() == []
