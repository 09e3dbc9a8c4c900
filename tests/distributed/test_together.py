"""Processes that make different calls, drift apart or stall."""

import sys
from pathlib import Path

import pytest
from torch.utils.data import Subset

from tests.distributed.harness import Launch, checks_in
from tests.kit import data, fit, net, run, script
from trainer import Classifier

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]

CHECKS_FILE = Path(__file__).with_name("together.py")
LAUNCH = [sys.executable, "-m", "trainer.distribute", "--script", "train.py", "--nproc", 2]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return Launch(CHECKS_FILE, 2, tmp_path_factory.mktemp("together"))


@pytest.mark.parametrize("name", checks_in(CHECKS_FILE))
def test_two_processes(launched, name):
    launched.assert_passed(name)


def test_a_call_after_the_others_have_ended():
    script("""
        trainer = fit(net(), task=Classifier(), train_dataset=data())
        if trainer.is_main:
            trainer.predict(data())
        """)
    assert "Every process must call predict, and process 1 has ended" in run(LAUNCH, status=1).stderr


def test_shares_that_the_script_deals_out_are_no_change_on_another_number_of_processes():
    job = {"task": Classifier(), "run_name": "a", "auto_resume": True}
    whole = dict.fromkeys(["train_dataset", "eval_dataset"], Subset(data(32), range(32)))
    fit(net(), **job, **whole)
    script("""
        share = torch.utils.data.Subset(data(32), range(int(os.environ["RANK"]), 32, 2))
        fit(net(), task=Classifier(), run_name="a", auto_resume=True, train_dataset=share, eval_dataset=share, epochs=2)
        """)
    run(LAUNCH)
    assert fit(net(), **job, **whole, epochs=3).total_steps_done == 20
