"""Each dashboard, through its real client library, read back from its own store."""

import json
import math
import random
import signal
import subprocess
import sys

import pytest
import torch

from tests.logging.dashboard_stores import EACH, TONE, VENDORS, assert_media, read, red_figure, warnings_in
from trainer.config import TrainerConfig
from trainer.logging.dashboards import open_dashboards
from trainer.logging.images import picture_of

ODD_NAMES = ["acc@1", "acc#1", "f1(macro) 100%", "a//b/../c/", "<b>größe</b>", "step", "x" * 300]

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(clearml|pyparsing|aim).*")


@pytest.mark.parametrize("vendor", EACH)
def test_every_kind_of_record_arrives_and_a_continued_run_is_the_same_run(vendor, store, tmp_path, caplog):
    folder = tmp_path / "run"
    config = TrainerConfig(dashboard_logger=vendor, logger_uri=store, run_name="../<i>odd</i> name")
    config.output_path = "s3://me:secret@bucket/runs?token=secret"
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text("a")
    model = torch.nn.Linear(2, 1)
    model.weight.data = torch.tensor([[1.0, 3.0]])

    relay = open_dashboards(config, folder, None)
    relay.rewind(0)
    relay.add_config(config)
    for step in (1, 2, 3):
        relay.log({"train/loss": step / 4}, step)
    relay.eval_stats(1, {name: 10.5 + index for index, name in enumerate(ODD_NAMES)})
    relay.log({"eval/broken": math.nan, "unscoped": 7.5}, 1)
    relay.model_weights(model, 1)
    relay.add_text("note", "hello <script>", 1)
    relay.eval_figures(1, {"a/../plot?": red_figure()})
    relay.test_audios(1, {"a/../clip?": torch.tensor(TONE)[None]}, 8000)
    relay.add_picture("samples", picture_of(torch.eye(3)[0, :, None, None].expand(3, 32, 64)), 1)
    relay.add_artifact(tmp_path / "notes", "folder of notes", "notes")
    relay.add_artifact(tmp_path / "notes" / "a.txt", "single", "file", ["latest", "step-1"])
    relay.finish(timeout=120)
    ids = (folder / "dashboards.json").read_text() if vendor != "tensorboard" else None

    config.lr = 0.25
    relay = open_dashboards(config, folder, None)
    relay.rewind(2)
    relay.add_config(config)
    for step in (3, 4):
        relay.log({"train/loss": step / 4}, step)
    relay.finish(timeout=120)
    relay.log({"train/loss": 1.25}, 5)
    relay.finish(timeout=120)

    assert warnings_in(caplog) == []
    assert ids is None or (folder / "dashboards.json").read_text() == ids
    stored = read(vendor, folder, store)
    steps = [1, 2, 3, 3, 4, 5] if vendor in ("wandb", "clearml") else [1, 2, 3, 4, 5]
    assert stored.scalars["train/loss"] == [(step, step / 4) for step in steps]
    assert stored.scalars["unscoped"] == [(1, 7.5)]
    assert stored.scalars["weights/weight/mean"] == [(1, 2.0)]
    assert math.isnan(stored.scalars["eval/broken"][0][1])
    for index in range(len(ODD_NAMES)):
        assert [(1, 10.5 + index)] in stored.scalars.values()
    assert_media(stored, 1, pictures=1)
    assert any(("hello &lt;script&gt;" if vendor == "wandb" else "hello <script>") in text for text in stored.texts)
    assert float(stored.config["lr"]) == 0.25
    assert stored.config["output_path"] == "s3://bucket/runs"
    if vendor != "tensorboard":
        assert any("single" in name for name in stored.artifacts)
        assert any("of_notes" in name.replace(" ", "_") for name in stored.artifacts)


@pytest.mark.slow
@pytest.mark.parametrize("vendor", VENDORS[1:])
def test_two_runs_of_one_name_stay_apart(vendor, store, tmp_path):
    config = TrainerConfig(dashboard_logger=vendor, logger_uri=store, run_name="same")
    for value in (1.5, 2.5):
        relay = open_dashboards(config, tmp_path / str(value), None)
        relay.add_config(config)
        relay.log({"train/loss": value}, 1)
        relay.finish(timeout=120)
    for value in (1.5, 2.5):
        assert read(vendor, tmp_path / str(value), store).scalars["train/loss"] == [(1, value)]


FRESH_PROCESS = """
import pickle, random, signal, sys
from pathlib import Path
import numpy as np, torch
from matplotlib.figure import Figure
from trainer.config import TrainerConfig
from trainer.logging.dashboards import open_dashboards

def state():
    generators = random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()
    return *generators, sys.excepthook, sys.exit, sys.stdout, signal.getsignal(2), signal.getsignal(15)

config = TrainerConfig(logger_uri=sys.argv[2])
before = state()
relays = []
# One at a time: the guard around a later vendor's import would undo an earlier one's draws.
for vendor in sys.argv[1].split(","):
    relay = open_dashboards(config, Path("run"), vendor)
    relays.append(relay)
    relay.add_config(config)
    relay.log({"train/loss": 0.5}, 1)
    relay.add_text("note", "text", 1)
    relay.eval_figures(1, {"plot": Figure(figsize=(1, 1))})
    relay.eval_audios(1, {"clip": np.zeros(80)}, 8000)
    relay.add_artifact(__file__, "script", "code")
    relay.flush(timeout=120)
    changed = [index for index, (old, new) in enumerate(zip(before, state())) if old != new]
    assert not changed, (vendor, changed)
for relay in relays:
    relay.log({"train/loss": 0.25}, 2)
"""


@pytest.mark.slow
def test_vendors_leave_the_process_alone_and_are_finished_at_exit(store, tmp_path):
    """In a new process, since importing a vendor is part of it. The script never calls `finish`."""
    (tmp_path / "script.py").write_text(FRESH_PROCESS)
    command = [sys.executable, "script.py", ",".join(VENDORS), store]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "Dashboard" not in result.stderr
    for vendor in VENDORS:
        assert read(vendor, tmp_path / "run", store).scalars["train/loss"] == [(1, 0.5), (2, 0.25)], vendor


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_killed_run_is_continued_on_every_dashboard(store, tmp_path, caplog):
    (tmp_path / "script.py").write_text(FRESH_PROCESS + "import os; os.kill(os.getpid(), signal.SIGKILL)")
    result = subprocess.run([sys.executable, "script.py", ",".join(VENDORS), store], timeout=300)
    assert result.returncode == -signal.SIGKILL
    ids = (tmp_path / "run" / "dashboards.json").read_text()
    relay = open_dashboards(TrainerConfig(logger_uri=store), tmp_path / "run", ",".join(VENDORS))
    relay.rewind(1)
    relay.add_config(TrainerConfig())
    relay.log({"train/loss": 0.25}, 2)
    relay.finish(timeout=120)
    assert warnings_in(caplog) == []
    assert json.loads((tmp_path / "run" / "dashboards.json").read_text()) == json.loads(ids)
    for vendor in VENDORS:
        points = set(read(vendor, tmp_path / "run", store).scalars["train/loss"])
        if vendor == "wandb":  # offline, it loses the block of its file that it was filling
            points.add((1, 0.5))
        assert points == {(1, 0.5), (2, 0.25)}, vendor


@pytest.mark.slow
@pytest.mark.parametrize("vendor", VENDORS)
def test_a_logger_works_alone(vendor, store, tmp_path):
    from trainer.logging import logger_factory

    config = TrainerConfig(dashboard_logger=vendor, logger_uri=store)
    before = signal.getsignal(signal.SIGTERM), sys.excepthook, random.getstate()
    logger = logger_factory(config, tmp_path / "run")
    logger.add_config(config)
    logger.train_epoch_stats(3, {"loss": torch.tensor(0.5)})
    logger.train_figures(3, {"plot": red_figure()})
    logger.train_audios(3, {"clip": TONE, "missing": None}, 8000)
    assert (signal.getsignal(signal.SIGTERM), sys.excepthook, random.getstate()) == before
    logger.flush()
    logger.finish()
    stored = read(vendor, tmp_path / "run", store)
    assert stored.scalars["epoch/loss"] == [(3, 0.5)]
    assert_media(stored, 1)


@pytest.mark.slow
def test_mlflow_tags_a_changed_setting_and_replaces_a_deleted_run(store, tmp_path):
    def launch(lr):
        config = TrainerConfig(dashboard_logger="mlflow", logger_uri=store, lr=lr)
        relay = open_dashboards(config, tmp_path / "run", None)
        relay.add_config(config)
        relay.finish(timeout=120)
        return client.get_run(json.loads((tmp_path / "run" / "dashboards.json").read_text())["mlflow"])

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{store}/mlflow.db")
    launch(0.5)
    run = launch(0.25)
    assert (run.data.params["lr"], run.data.tags["changed.lr"], run.info.status) == ("0.5", "0.25", "FINISHED")
    client.delete_run(run.info.run_id)
    assert launch(0.25).data.params["lr"] == "0.25"
