"""A signal is answered wherever the trainer waits."""

import time

import pytest
from torch.utils.data import DataLoader, IterableDataset

from tests.checkpoints.jobs import Counting, Shuffling
from tests.kit import Noisy, Stepping, data, files, fit, make, net, outcome, send
from trainer import Classifier


@pytest.fixture(autouse=True)
def _short_patience(monkeypatch):
    monkeypatch.setattr("trainer.core.signals._SECONDS_TO_WAIT_FOR_DATA", 0.2)


class Mount:
    """Dies at its nth use, and the job gets SIGTERM."""

    def __init__(self, uses=None):
        self.uses_left = uses

    def use(self):
        if self.uses_left is not None:
            self.uses_left -= 1
            if not self.uses_left:
                send()(None)
                time.sleep(30)
                raise AssertionError("the wait was not broken off")


class Files(Noisy):
    def __init__(self, mount):
        super().__init__()
        self.mount = mount

    def __getitem__(self, index):
        self.mount.use()
        return super().__getitem__(index)


def streamed(kind, mount):
    class Stream(kind, IterableDataset):
        def __iter__(self):
            for sample in super().__iter__():
                mount.use()
                yield sample

    return Stream()


class Speaking(Stepping):
    def __init__(self, loading, testing):
        super().__init__(net(0.2))
        self.loading, self.testing = loading, testing

    def get_data_loader(self, config, is_eval):
        self.loading.use()
        return DataLoader(Noisy(), 4)

    def test_run(self, trainer):
        self.testing.use()


def plain(**given):
    return {"model": net(0.2), "task": Classifier(), **given}


WAITS = {  # the job for a mount, the use at which that dies, and the step that is then saved
    "training data": (lambda mount: plain(train_dataset=Files(mount)), 11, 2),
    "evaluation data": (lambda mount: plain(train_dataset=Noisy(), eval_dataset=Files(mount)), 20, 6),
    "evaluation stream": (lambda mount: plain(train_dataset=Noisy(), eval_dataset=streamed(Shuffling, mount)), 3, 6),
    "stream": (lambda mount: plain(train_dataset=streamed(Shuffling, mount)), 33, 8),
    "stateful stream": (lambda mount: plain(train_dataset=streamed(Counting, mount)), 33, 8),
    "look ahead to save": (lambda mount: plain(train_dataset=streamed(Counting, mount), save_step=2), 9, 2),
    "look ahead to evaluate": (
        lambda mount: plain(train_dataset=streamed(Counting, mount), eval_dataset=data(), run_eval_steps=2),
        9,
        2,
    ),
    "building a loader": (lambda mount: {"model": Speaking(mount, Mount())}, 2, 6),
    "the model's test": (lambda mount: {"model": Speaking(Mount(), mount)}, 1, 6),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_broken_off_and_the_run_continues_exactly(wait):
    job, uses, step = WAITS[wait]
    broken = make(**job(Mount(uses)), epochs=2)
    with pytest.raises(SystemExit, match="143"):
        broken.fit()
    assert files(broken) == [step]
    continued = fit(**job(Mount()), epochs=2, continue_path=broken.output_path)
    assert outcome(continued) == outcome(fit(**job(Mount()), epochs=2))


def test_a_replay_is_broken_off_and_keeps_its_position():
    def job(uses=None, **more):
        return make(**plain(train_dataset=streamed(Shuffling, Mount(uses))), run_name="a", auto_resume=True, **more)

    unbroken = fit(**plain(train_dataset=Shuffling()))
    job(max_updates=4).fit()
    with pytest.raises(SystemExit, match="143"):
        job(uses=6).fit()
    continued = job()
    continued.fit()
    assert outcome(continued) == outcome(unbroken)
