import random

import numpy as np
import pytest
import torch

from trainer.core import rng


def draw():
    return random.gauss(), random.random(), np.random.normal(), np.random.rand(), torch.rand(()).item()


# Every other normal deviate is a spare one, whose use moves no twister.
MOVES = [
    lambda: None,
    draw,
    random.gauss,
    random.random,
    lambda: random.getrandbits(32 * 624),
    np.random.normal,
    lambda: np.random.rand(624),
    lambda: rng.seed_all(5),
]


@pytest.mark.parametrize("move", MOVES)
def test_a_snapshot_leads_back_to_where_it_was_taken(move):
    for _ in range(4):
        rng.RngSnapshot(rng.CPU)
        move()
        snapshot = rng.RngSnapshot(rng.CPU)
        expected = [draw(), draw()]
        snapshot.restore()
        assert [draw(), draw()] == expected
        snapshot.restore()


def test_a_snapshot_has_the_spare_deviate_that_a_loaded_state_brought_back():
    rng.seed_all(0)
    np.random.normal()
    saved = rng.capture()
    spare = np.random.normal()
    rng.RngSnapshot(rng.CPU)
    rng.restore(saved)
    snapshot = rng.RngSnapshot(rng.CPU)
    np.random.normal()
    snapshot.restore()
    assert np.random.normal() == spare
