"""Whole runs: trained, interrupted, continued, and read back from each dashboard."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.logging.dashboard_stores import EACH, TONE, assert_media, read, red_figure, warnings_in
from trainer import Trainer, TrainerArgs, TrainerConfig
from trainer.hooks import LambdaHook
from trainer.logging import BaseDashboardLogger

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(clearml|pyparsing|aim).*")


def build(dashboard, uri=None, continue_path="", **more):
    """Three epochs of four steps, whose loss depends on all three global generators."""

    def step(batch, trainer):
        noise = random.random() + np.random.rand() + torch.rand(())
        return {"loss": (trainer.model(batch[0]) - batch[1] - noise).square().mean()}

    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(16, 3), torch.randn(16, 1))
    config = TrainerConfig(
        epochs=3, batch_size=4, plot_step=1, dashboard_logger=dashboard, logger_uri=uri, model_param_stats=True
    )
    return Trainer(
        TrainerArgs(continue_path=continue_path),
        config,
        model=torch.nn.Linear(3, 1),
        train_dataset=data,
        eval_dataset=data,
        train_step=step,
        **more,
    )


def at_steps(actions):
    def after_step(trainer):
        if trainer.training and trainer.total_steps_done in actions:
            actions.pop(trainer.total_steps_done)(trainer)

    return [LambdaHook(after_step=after_step)]


def log_media(trainer):
    trainer.dashboard_logger.train_figures(trainer.total_steps_done, {"plot": red_figure()})
    trainer.dashboard_logger.train_audios(trainer.total_steps_done, {"clip": TONE}, 8000)


def assert_same_run(trainer, stored):
    """Against an unbroken run, whose records a logger of the simplest kind has kept."""

    class Keeper(BaseDashboardLogger):
        def add_scalar(self, title, value, step):
            expected.setdefault(title, []).append((step, value))

    expected = {}
    reference = build("none", dashboard_logger=Keeper())
    reference.fit()
    torch.testing.assert_close(trainer.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0)
    for name, count in {"train/loss": 12, "epoch/loss": 3, "eval/loss": 3, "weights/weight/std": 3}.items():
        assert len(expected[name]) == count
        np.testing.assert_allclose(stored.scalars[name], expected[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("vendor", EACH)
def test_an_interrupted_and_continued_run_is_one_run_on_the_dashboard(vendor, store, caplog):
    def interrupt(trainer):
        signal.raise_signal(signal.SIGINT)

    first = build(vendor, store, hooks=at_steps({2: log_media, 6: interrupt}))
    with contextlib.suppress(KeyboardInterrupt, SystemExit):
        first.fit()
    assert 6 <= first.total_steps_done < 8
    second = build(vendor, store, str(first.output_path), hooks=at_steps({10: log_media}))
    second.fit()

    assert [text for text in warnings_in(caplog) if "ashboard" in text] == []
    stored = read(vendor, Path(second.output_path), store)
    assert_same_run(second, stored)
    assert_media(stored, 2)
    assert int(stored.config["epochs"]) == 3


class MlflowServer:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self.folder, self.process = f"http://127.0.0.1:{self.port}", folder, None
        self.starts = 0

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--workers", "1", "--backend-store-uri", "sqlite:///server.db", "--artifacts-destination", "files"]
        self.process = subprocess.Popen(command, cwd=self.folder, start_new_session=True)
        until(lambda: self.process.poll() is not None or self.answers())
        assert self.process.poll() is None
        self.starts += 1

    def answers(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"{self.url}/health", timeout=5):
            return True
        return False

    def stop(self):
        if self.process is not None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None
            until(lambda: not self.answers())


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_an_mlflow_server_that_starts_late_and_is_restarted_in_mid_run_gets_every_record(tmp_path, caplog):
    def outages():
        return [text for text in warnings_in(caplog) if "MLFlowLogger" in text]

    def start(trainer):
        until(lambda: len(outages()) > server.starts)
        server.start()

    def stop(trainer):
        trainer.dashboard_logger.finish(timeout=120)  # ends the pause between tries, and waits for the backlog
        log_media(trainer)
        trainer.dashboard_logger.flush(timeout=120)
        server.stop()

    server = MlflowServer(tmp_path)
    try:
        trainer = build("mlflow", server.url, hooks=at_steps({2: start, 4: stop, 6: log_media, 9: start}))
        trainer.fit()
        stored = read("mlflow", Path(trainer.output_path), server.url)
    finally:
        server.stop()
    assert len(outages()) == 2
    assert_same_run(trainer, stored)
    assert_media(stored, 2)
