"""A run folder at a URL."""

import signal
import uuid

import fsspec
import pytest

from tests.kit import Noisy, at_step, data, fit, make, net, outcome, same, send
from trainer import CheckpointError, Classifier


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
    assert {name for name in names if not name.startswith(("events.", "dashboards"))} == {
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
