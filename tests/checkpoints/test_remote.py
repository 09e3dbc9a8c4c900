"""A run folder at a URL."""

import signal
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.care.jobs import line, once, regression
from tests.kit import Noisy, at_step, data, fit, make, net, outcome, same, send
from trainer import CheckpointError, Classifier
from trainer.hooks import LambdaHook, RollbackHook


@pytest.fixture(scope="module")
def s3():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    fsspec.config.conf["s3"] = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
    fsspec.filesystem("s3").mkdir("bucket")
    yield "s3://bucket"
    server.stop()
    del fsspec.config.conf["s3"]


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.slow)])
def url(request):
    return f"{request.getfixturevalue('s3') if request.param == 's3' else 'memory:/'}/{uuid.uuid4().hex} [x]"


def test_saving_pruning_finding_and_continuing(url):
    job = {"task": Classifier(), "train_dataset": Noisy(), "eval_dataset": data(), "epochs": 2, "plot_step": 1}
    job |= {"save_step": 2, "save_n_checkpoints": 2, "run_name": "a", "auto_resume": True}
    remote = {"output_path": url, "dashboard_logger": "tensorboard"}
    with pytest.raises(KeyboardInterrupt):
        fit(net(0.2), **job, **remote, hooks=[at_step(9, send(signal.SIGINT))])
    continued, local = fit(net(0.2), **job, **remote), fit(net(0.2), **job)
    assert outcome(continued) == outcome(local)
    assert continued.load_csv_logs(continued.output_path)["step"] == list(range(1, 13))

    filesystem, path = fsspec.core.url_to_fs(continued.output_path)
    filesystem.invalidate_cache()
    names = {name.rpartition("/")[2] for name in filesystem.ls(path, detail=False)}
    assert {name for name in names if not name.startswith(("events.", "dashboards", ".owner"))} == {
        path.name for path in local.output_path.iterdir()
    }
    assert {name for name in names if name.startswith("checkpoint")} == {"checkpoint_10.pth", "checkpoint_12.pth"}
    assert any(name.startswith("events.") for name in names)
    same(make(net(0.2), **{**job, "run_name": "b"}, restore_path=continued.output_path).model, local.model)


@pytest.mark.slow
def test_a_mistyped_bucket_is_not_created(s3):
    with pytest.raises((CheckpointError, FileNotFoundError)):
        make(net(), task=Classifier(), train_dataset=data(), output_path="s3://bucked/runs")
    assert fsspec.filesystem("s3").ls("", refresh=True) == ["bucket"]


class Outage:
    """While it `is_on`, each call to the store fails with an error of the store's own kind."""

    def __init__(self, monkeypatch):
        self.is_on = False
        self.refused = 0
        for name in ("info", "ls", "_open", "put_file", "rm_file", "makedirs"):
            monkeypatch.setattr(MemoryFileSystem, name, self._guarded(getattr(MemoryFileSystem, name)))

    def _guarded(self, method):
        def call(*args, **kwargs):
            if self.is_on:
                self.refused += 1
                raise RuntimeError("Could not connect to the endpoint URL")
            return method(*args, **kwargs)

        return call

    def between(self, first, last=None):
        def turn(trainer):
            trainer.save_checkpoint()  # waits for the writer
            self.is_on = not self.is_on

        return [at_step(first, turn), at_step(last, turn)]


LONG = {"task": Classifier(), "eval_dataset": data(), "epochs": 3, "save_step": 1, "save_n_checkpoints": 2}
LONG |= {"plot_step": 1, "run_name": "a", "auto_resume": True}


@pytest.fixture
def outage(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Outage(monkeypatch)


def stored(trainer):
    filesystem, path = fsspec.core.url_to_fs(str(trainer.output_path))
    return sorted(Path(name).name for name in filesystem.glob(f"{path}/*.pth"))


def waiting():
    return sorted(path.name for path in Path("cache").rglob("*.pth"))


def test_a_run_outlasts_an_outage(outage, warnings_of):
    seen = []
    hooks = [*outage.between(2, 16), at_step(15, lambda trainer: seen.append((trainer.save_checkpoint(), waiting())))]
    trainer = fit(net(0.2), **LONG, train_dataset=Noisy(), output_path=f"memory://{uuid.uuid4().hex}", hooks=hooks)
    local = fit(net(0.2), **LONG, train_dataset=Noisy())
    assert outage.refused
    assert "cache" in seen[0][0]
    assert seen[0][1] == ["best_model.pth", "best_model_12.pth", "checkpoint_14.pth", "checkpoint_15.pth"]
    assert (stored(trainer), waiting(), outcome(trainer)) == (stored(local), [], outcome(local))
    assert sum("are kept in" in each for each in warnings_of()) == 1


def test_what_an_outage_left_behind_is_sent_by_the_next_launch(outage):
    job = {**LONG, "train_dataset": Noisy(), "output_path": f"memory://{uuid.uuid4().hex}"}
    with pytest.raises(CheckpointError, match=r"last checkpoints are in .*cache"):
        fit(net(0.2), **job, hooks=outage.between(2), max_updates=14)
    with pytest.raises(RuntimeError, match="endpoint"):  # and no new run is started
        make(net(0.2), **job)
    outage.is_on = False
    continued = make(net(0.2), **job)
    assert (continued.total_steps_done, waiting()) == (14, [])
    continued.fit()
    assert outcome(continued) == outcome(fit(net(0.2), **LONG, train_dataset=Noisy()))


def test_a_branch_sees_the_files_that_wait_to_be_sent_and_leaves_them(outage):
    job = {**LONG, "train_dataset": Noisy()}
    original = make(
        net(0.2), **job, output_path=f"memory://{uuid.uuid4().hex}", hooks=outage.between(2), max_updates=14
    )
    with pytest.raises(CheckpointError, match="does not answer"):
        original.fit()
    outage.is_on = False
    before = stored(original), waiting()
    for start in (original.output_path, f"{original.output_path}/checkpoint_14.pth"):
        branch = make(net(0.2), **job, continue_path=start, branch=True)
        assert branch.total_steps_done == 14
        branch.fit()
        assert outcome(branch) == outcome(fit(net(0.2), **job | {"auto_resume": False}))
    assert (stored(original), waiting()) == before


def test_a_rollback_waits_for_the_store(outage):
    def train(*hooks, **more):
        rollback = RollbackHook()
        spoil = LambdaHook(
            after_update=lambda t: rollback.rollbacks or t.total_steps_done < 120 or t.model.bias.data.fill_(9)
        )
        trainer = fit(line(), **regression(800), lr=0.02, hooks=[rollback, spoil, *hooks], **more)
        assert rollback.rollbacks == 1
        return trainer.model

    turns = [once(step, lambda trainer: setattr(outage, "is_on", not outage.is_on)) for step in (110, 170)]
    same(train(*turns, output_path=f"memory://{uuid.uuid4().hex}"), train())
    assert outage.refused
