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
