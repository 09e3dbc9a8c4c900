"""Keeps every library offline and quiet. Child processes inherit these settings."""

import atexit
import gc
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

_tests = Path(__file__).parent
_callers_path = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
_scratch = Path(tempfile.mkdtemp(prefix="trainer-tests-"))
atexit.register(shutil.rmtree, _scratch, ignore_errors=True)
(_scratch / "clearml.conf").write_text("sdk { development { report_use_subprocess: false } }\n")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each child process would compile the package anew
os.environ.update(
    AWS_ACCESS_KEY_ID="test",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_SECRET_ACCESS_KEY="test",
    CLEARML_AGENT_HOST_IP="127.0.0.1",
    CLEARML_CACHE_DIR=str(_scratch / "clearml"),
    CLEARML_CONFIG_FILE=str(_scratch / "clearml.conf"),
    CLEARML_OFFLINE_MODE="1",
    DO_NOT_TRACK="true",
    GLOO_SOCKET_IFNAME="lo",
    HF_HOME=str(_scratch / "hf"),
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_AGENT_HINT="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    MPLBACKEND="Agg",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join([str(_tests.parent), str(_tests / "startup"), *_callers_path]),
    TRACKIO_DIR=str(_scratch / "trackio"),
    TRAINER_TELEMETRY="0",
    WANDB_CACHE_DIR=str(_scratch / "wandb"),
    WANDB_CONFIG_DIR=str(_scratch / "wandb"),
    WANDB_DATA_DIR=str(_scratch / "wandb"),
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    XDG_CACHE_HOME=str(_scratch / "cache"),
)

import pytest  # noqa: E402

from tests.preloaded import interpreter  # noqa: E402


def pytest_runtest_setup(item):
    import torch  # not at the top, where pytest's main process would import it before it starts the workers

    mark = item.get_closest_marker("preloaded")  # here and not in a fixture, so that it holds for a module's fixtures
    sys.executable = interpreter.executable(*mark.args) if mark else interpreter.PYTHON
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def _imports_frozen():
    """The trainer collects garbage when memory runs out, which takes a second among this many libraries."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with an empty command line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """On a machine with a GPU, the other tests still compare with loops on the CPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("ACCELERATE_USE_CPU", "1")


@pytest.fixture
def warnings_of(caplog):
    """A function that gives the trainer's warnings so far."""
    return lambda: [
        each.getMessage() for each in caplog.records if each.name == "trainer" and each.levelno > logging.INFO
    ]
