import os
import sys
from pathlib import Path

import pytest

from tests.logging.dashboard_stores import EACH
from trainer.config import TrainerConfig
from trainer.logging.dashboards import open_dashboards

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(clearml|pyparsing|aim).*")


@pytest.mark.parametrize("vendor", EACH)
def test_no_vendor_records_the_command_line_by_itself(vendor, store, tmp_path, monkeypatch):
    secret = "open-" + "sesame"
    monkeypatch.setattr(sys, "argv", ["train.py", "--login", secret])
    monkeypatch.setattr(sys, "orig_argv", ["python", *sys.argv])
    config = TrainerConfig(dashboard_logger=vendor, logger_uri=store)
    relay = open_dashboards(config, tmp_path / "run", None)
    relay.add_config(config)
    relay.add_scalar("loss", 1.0, 1)
    relay.finish()
    places = [tmp_path, store, os.environ["TRACKIO_DIR"], os.environ["CLEARML_CACHE_DIR"]]
    files = [path for place in places for path in Path(place).rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []
