"""The check on other ways to write a job, and on two processes."""

import pytest

from tests.kit import script
from tests.probes.scripts import check

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]

JOBS = {
    "optimize in an own loop": "Optimizing(net(0.1, True)), cls=OwnLoop, train_dataset=data(), epochs=9",
    "a short GAN": "Gan(), train_dataset=data(12), epochs=2",
}


@pytest.mark.parametrize("name", JOBS)
def test_another_way_gives_no_finding(name):
    script(f"fit({JOBS[name]}, grad_accum_steps=2)\nraise KeyError")
    assert check("train.py")["resume"]["holds"]


def test_two_sharded_processes():
    script(
        """
        from trainer.hooks import EMAHook

        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 3))
        job = {"train_dataset": Noisy(99), "eval_dataset": data(), "grad_accum_steps": 2, "hooks": [EMAHook(0.9)]}
        written_as("subclass", model, **job, sharding="fsdp").fit()
        """
    )
    assert all(each["holds"] for each in check("--nproc", 2, "--updates", 4, "train.py").values())
