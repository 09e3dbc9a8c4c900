"""Choosing dashboards, TensorBoard's particulars, and the forms that media take."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from tests.logging.dashboard_stores import VENDORS, read
from trainer.config import TrainerConfig
from trainer.errors import SettingError
from trainer.logging import BaseDashboardLogger, DummyLogger, TensorboardLogger, logger_factory, media
from trainer.logging.dashboards import check_dashboards, open_dashboards


def test_names_are_parsed_leniently_and_checked_strictly():
    assert check_dashboards(" TensorBoard, wandb,tensorboard,") == ["tensorboard", "wandb"]
    assert check_dashboards("None") == check_dashboards("") == []
    with pytest.raises(SettingError, match="Did you mean 'mlflow'"):
        check_dashboards("tensorboard,mlfow")


@pytest.mark.parametrize("vendor", VENDORS[1:])
def test_a_missing_package_names_its_extra(vendor, monkeypatch):
    monkeypatch.setitem(sys.modules, vendor, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{vendor}\]"'):
        check_dashboards(vendor)


@pytest.mark.slow
def test_nothing_is_imported_started_or_written_before_the_first_record(tmp_path):
    script = f"""
import sys, threading
from trainer.config import TrainerConfig
from trainer.logging.dashboards import open_dashboards
relay = open_dashboards(TrainerConfig(dashboard_logger={",".join(VENDORS)!r}), "run", None)
relay.rewind(0), relay.flush(), relay.finish()
print(sys.modules.keys() & {{"matplotlib", "soundfile", *{VENDORS}}}, threading.active_count())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set() 1"
    assert list(tmp_path.iterdir()) == []


def test_what_users_and_models_are_handed(tmp_path):
    config, mine = TrainerConfig(), BaseDashboardLogger()
    alone = open_dashboards(config, tmp_path, None)
    assert isinstance(alone.public, TensorboardLogger) and alone.for_models is alone.public
    for given in (mine, [mine]):
        relay = open_dashboards(config, tmp_path, given)
        assert relay.public is mine and relay.for_models is relay
    for given in ("tensorboard,mlflow", "mlflow", [mine, "tensorboard"], "none"):
        relay = open_dashboards(config, tmp_path, given)
        assert relay.public is relay.for_models is relay
    with pytest.raises(SettingError, match="BaseDashboardLogger objects"):
        open_dashboards(config, tmp_path, TensorboardLogger)
    assert isinstance(logger_factory(config, tmp_path), TensorboardLogger)
    assert isinstance(logger_factory(TrainerConfig(dashboard_logger="none"), tmp_path), DummyLogger)


@pytest.mark.parametrize(("content", "run_id"), [('{"mlflow": "abc"}', "abc"), ('{"mlf', None), ("[]", None)])
def test_run_ids_are_read_from_the_folder(content, run_id, tmp_path):
    (tmp_path / "dashboards.json").write_text(content)
    assert open_dashboards(TrainerConfig(), tmp_path, "mlflow").loggers[0].run_id == run_id


def test_tensorboard_purges_replayed_steps_for_both_of_its_python_readers(tmp_path):
    for launch in range(12):  # enough for a counter in the file names to gain a digit
        relay = open_dashboards(TrainerConfig(), tmp_path, None)
        relay.rewind(launch)
        relay.log({"train/loss": float(launch)}, launch + 1)
        relay.log({"train/loss": -1.0}, launch + 2)
        relay.finish()
    expected = [(launch + 1, launch) for launch in range(12)] + [(13, -1)]
    assert read("tensorboard", tmp_path).scalars["train/loss"] == expected
    events = plugin_event_accumulator.EventAccumulator(str(tmp_path), tensor_size_guidance={"scalars": 0}).Reload()
    assert [each.step for each in events.Tensors("train/loss")] == [step for step, _ in expected]


def test_what_a_model_writes_directly_survives_the_restart_marker(tmp_path):
    relay = open_dashboards(TrainerConfig(), tmp_path, None)
    relay.add_config(TrainerConfig())
    relay.rewind(0)
    relay.for_models.writer.add_histogram("direct", torch.arange(4.0), 5)
    model = torch.nn.Linear(3, 2)
    model.bias.data.fill_(torch.nan)
    relay.model_weights(model, 5)
    relay.finish()
    events = event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert events.Tags()["histograms"] == ["direct", "weights/weight"]
    assert sum(events.Histograms("weights/weight")[0].histogram_value.bucket) == 6


def test_tensorboard_outlives_a_folder_that_cannot_be_written(tmp_path, caplog):
    (tmp_path / "run").write_text("a file is in the way")
    logger = TensorboardLogger(tmp_path / "run", "model")
    logger.add_scalar("x", 1.0, 1)
    logger.add_scalar("x", 2.0, 2)
    (tmp_path / "run").unlink()
    logger.add_scalar("x", 3.0, 3)
    logger.finish()
    assert read("tensorboard", tmp_path / "run").scalars["x"] == [(3, 3.0)]
    assert caplog.text.count("could not write") == 1


def test_audio_of_any_usual_layout_becomes_frames_by_channels():
    stereo = np.linspace(-1, 1, 40, dtype=np.float32).reshape(20, 2)
    for layout in (stereo, stereo.T, torch.tensor(stereo.T)[None]):
        np.testing.assert_array_equal(media.samples(layout), stereo)
    assert media.samples(np.array([-32768, 16384], np.int16)).tolist() == [[-1], [0.5]]
    assert media.samples(torch.tensor([torch.nan, 3.0], dtype=torch.bfloat16)).tolist() == [[0], [1]]
    with pytest.raises(ValueError, match="one clip"):
        media.samples(np.zeros((16, 100)))


def test_an_artifact_at_a_url_is_fetched_whole(tmp_path):
    from trainer.core import storage

    url = f"memory://{tmp_path.name}/notes"
    storage.write_bytes(f"{url}/deep/a.txt", b"a")
    with media.on_disk(url) as path:
        assert (path.name, (path / "deep" / "a.txt").read_bytes()) == ("notes", b"a")
    assert not path.exists()
