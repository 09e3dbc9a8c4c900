import random

import numpy as np
import pytest
import torch

from trainer.core import rng


def draw():
    return random.gauss(), random.random(), np.random.rand(), torch.rand(()).item()


@pytest.mark.parametrize(
    "move", [lambda: None, draw, random.gauss, lambda: random.getrandbits(32 * 624), lambda: rng.seed_all(5)]
)
def test_a_mark_leads_back_to_where_it_was_taken(move):
    for _ in range(3):  # `gauss` moves only its spare value at every other call
        rng.RngSnapshot(rng.CPU)
        move()
        mark = rng.RngSnapshot(rng.CPU)
        expected = [draw(), draw()]
        mark.restore()
        assert [draw(), draw()] == expected
        mark.restore()
