"""What a release stored still continues, and the loop does what it is on record as doing.

The `format_1` folders, here and in `tests/checkpoints`, were written by commit e3231ca, and `old_defaults` by 0dc2b43.
They are never made anew.
`trace_*.json` is rewritten, with `jobs.py trace`, only by a change that means to alter what it records.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.kit import ROOT, Noisy, data, fit, make, net, run, same, torchrun
from trainer import Classifier

pytestmark = pytest.mark.preloaded

HERE = Path(__file__).parent
RELEASE = "e3231ca"

needs_the_same_draws = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="another torch may draw other numbers from the same seed"
)


def run_jobs(processes, command, folder, code=ROOT):
    """Run `jobs.py` in `folder` on the `trainer` package in `code`, and return what it wrote."""
    launcher = torchrun(processes) if processes > 1 else [sys.executable]
    Path(folder).mkdir(exist_ok=True)
    paths = os.pathsep.join([str(code), os.environ["PYTHONPATH"]])
    environment = {**os.environ, "PYTHONPATH": paths, "ACCELERATE_USE_CPU": "1"}
    run([*launcher, HERE / "jobs.py", command, "results.json"], cwd=folder, env=environment)
    return None if command == "stop" else json.loads(Path(folder, "results.json").read_text())


def assert_close(actual, expected):
    """Not bit for bit: the record was made on another processor."""
    for name, record in expected.items():
        assert actual[name]["weights"] == pytest.approx(record["weights"], rel=1e-4, abs=1e-5), name
        assert actual[name]["losses"] == pytest.approx(record["losses"], rel=1e-4), name


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "two processes"])
def processes(request):
    return request.param


@pytest.fixture(scope="module")
def traced(processes, tmp_path_factory):
    recorded = json.loads((HERE / f"trace_{processes}.json").read_text())
    return run_jobs(processes, "trace", tmp_path_factory.mktemp("trace")), recorded


@pytest.mark.slow
def test_events_keys_and_collectives_are_as_recorded(traced):
    actual, recorded = traced
    assert list(actual) == list(recorded)
    for name, record in recorded.items():
        assert actual[name]["events"].split() == record["events"].split(), name
        assert actual[name]["keys"].split() == record["keys"].split(), name
        assert actual[name]["counts"] == record["counts"], name
        assert actual[name]["collectives"] == record["collectives"], name


@pytest.mark.slow
@needs_the_same_draws
def test_weights_are_as_recorded(traced):
    assert_close(*traced)


@pytest.fixture(scope="module")
def continued(processes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.copytree(HERE / "format_1", folder / "output")
    return run_jobs(processes, "finish", folder), json.loads((HERE / f"format_1/unbroken_{processes}.json").read_text())


@pytest.mark.slow
def test_stored_runs_continue_to_their_end(continued):
    actual, unbroken = continued
    assert {name: (each["from"], each["counts"]) for name, each in actual.items()} == {
        name: (7, each["counts"]) for name, each in unbroken.items()
    }


@pytest.mark.slow
@needs_the_same_draws
def test_stored_runs_end_as_unbroken_ones_did(continued):
    assert_close(*continued)


def unpack(commit):
    """Into the folder `release`."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", "--format=zip", commit, "trainer"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has commit {commit}")
    with zipfile.ZipFile(io.BytesIO(archive.stdout)) as files:
        files.extractall("release")


def run_old_defaults(last_step, folder, code=ROOT):
    Path(folder).mkdir(exist_ok=True)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(code), os.environ["PYTHONPATH"]])}
    run([sys.executable, HERE / "old_defaults.py", last_step, "results.json"], cwd=folder, env=environment)
    return json.loads(Path(folder, "results.json").read_text())


@pytest.mark.slow
@needs_the_same_draws
def test_stored_runs_keep_the_defaults_that_they_began_with():
    shutil.copytree(HERE / "old_defaults", "stored/output")
    actual = run_old_defaults(0, "stored")
    for name, record in json.loads((HERE / "old_defaults/unbroken.json").read_text()).items():
        assert actual[name]["weights"] == pytest.approx(record["weights"], rel=1e-4, abs=1e-5), name
        assert (actual[name]["from"], actual[name]["to"]) == (7, record["to"]), name


@pytest.mark.slow
def test_they_do_so_bit_for_bit_and_over_several_launches(tmp_path):
    unpack("0dc2b43")
    unbroken = run_old_defaults(0, "unbroken", tmp_path / "release")
    run_old_defaults(7, "stopped", tmp_path / "release")
    run_old_defaults(10, "stopped")
    assert run_old_defaults(0, "stopped") == {name: {**each, "from": 10} for name, each in unbroken.items()}


@pytest.mark.slow
def test_a_run_that_the_release_stopped_continues_bit_for_bit(processes, tmp_path):
    unpack(RELEASE)
    unbroken = run_jobs(processes, "finish", "unbroken", tmp_path / "release")
    run_jobs(processes, "stop", "stopped", tmp_path / "release")
    assert run_jobs(processes, "finish", "stopped") == {name: {**each, "from": 7} for name, each in unbroken.items()}


def adam_job():
    job = {"task": Classifier(), "train_dataset": Noisy(), "eval_dataset": data(7), "optimizer": "adam", "lr": 0.01}
    return job | {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}, "epochs": 3}


@pytest.fixture
def adam_run():
    """The folder holds step 7 of this very job."""
    shutil.copytree(ROOT / "tests/checkpoints/format_1", "run")
    trainer = make(net(0.2, norm=True), **adam_job(), continue_path="run")
    assert trainer.total_steps_done == 7
    trainer.fit()
    return trainer


def test_a_stored_adam_run_continues_to_its_end(adam_run):
    assert (adam_run.total_steps_done, adam_run.state.samples_seen, adam_run.learning_rates) == (18, 66, [0.00125])


@needs_the_same_draws
def test_a_stored_adam_run_ends_as_an_unbroken_one(adam_run):
    unbroken = fit(net(0.2, norm=True), **adam_job())
    same(adam_run.model[3:], unbroken.model[3:], exact=False)  # the first bias gets only rounding noise
    assert [entry["train"]["loss"] for entry in adam_run.history] == pytest.approx(
        [entry["train"]["loss"] for entry in unbroken.history], rel=1e-4
    )
