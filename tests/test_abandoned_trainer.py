"""A trainer that is dropped while its loader's workers live. Only the collector can free it."""

import gc
import multiprocessing
import threading

import pytest
from torch.utils.data import DataLoader

from tests.checkpoints.jobs import Counting, Shuffling
from tests.kit import Noisy, make, net, until
from trainer import Classifier


@pytest.mark.parametrize("dataset", [Noisy, Shuffling, Counting])
def test_its_workers_hear_that_they_may_end(dataset, monkeypatch):
    """torch would wait five seconds for each one that does not, and then terminate it."""
    processes, threads = set(multiprocessing.active_children()), set(threading.enumerate())
    loader = DataLoader(dataset(), 4, num_workers=1, persistent_workers=True)
    trainer = make(net(), task=Classifier(), train_loader=loader, max_updates=2)
    trainer.train_epoch()
    (worker,) = set(multiprocessing.active_children()) - processes
    terminated, terminate = [], worker.terminate
    monkeypatch.setattr(worker, "terminate", lambda: (terminated.append(worker), terminate()))

    until(lambda: not any(each.name.startswith("trainer-") for each in set(threading.enumerate()) - threads))
    del trainer
    gc.collect()
    assert (worker.exitcode, terminated) == (0, [])
