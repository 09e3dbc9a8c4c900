"""What turns non-finite is told, and costs no good checkpoint. What is infinite by design is saved as it is."""

import math

import pytest
import torch
from torch import nn

from tests.kit import at_step, data, files, fit, make, net
from trainer import Classifier

JOB = {"task": Classifier(), "shuffle": False, "save_step": 1, "save_n_checkpoints": 1}


def overflowing():
    """Outside any update, where the guard cannot skip it."""
    return [at_step(4, lambda trainer: trainer.model[1].running_var.fill_(math.inf))]


def test_an_overflowed_buffer_is_named_and_the_last_good_checkpoint_stays(warnings_of):
    trainer = fit(net(norm=True), **JOB, train_dataset=data(), hooks=overflowing())
    assert trainer.model[1].running_var.isinf().any()
    assert ["model.1.running_var" in each for each in warnings_of()] == [True]
    fit(net(norm=True), **JOB, train_dataset=data(), continue_path=trainer.output_path, epochs=2)
    assert (len(warnings_of()), files(trainer)[0]) == (2, 3)


def test_a_run_that_saves_nothing_is_told_too(warnings_of):
    fit(net(norm=True), **JOB, train_dataset=data(), hooks=overflowing(), save_checkpoints=False, save_best_after=99)
    assert ["running_var" in each for each in warnings_of()] == [True]


def masked():
    model = net()
    model.register_buffer("lowest_seen", torch.tensor(math.inf))
    model.register_buffer("mask", torch.zeros(3))
    model.gate = nn.Identity()
    model.gate.bias = nn.Parameter(torch.tensor([0.0, -math.inf]))
    return model


def test_masks_and_initial_infinities_are_saved_in_silence(warnings_of):
    hook = at_step(2, lambda trainer: trainer.model.mask.fill_(-math.inf))
    first = fit(masked(), **JOB, train_dataset=data(), hooks=[hook])
    second = fit(masked(), **JOB, train_dataset=data(), continue_path=first.output_path, epochs=2)
    assert second.model.mask.isneginf().all()
    assert (files(second), warnings_of()) == ([12], [])


def test_a_nan_is_not_excused_by_an_infinity():
    hook = at_step(2, lambda trainer: trainer.model.gate.bias.data.fill_(math.nan))
    trainer = make(masked(), **JOB, train_dataset=data(), hooks=[hook])
    with pytest.raises(OSError, match=r"gate\.bias holds non-finite"):
        trainer.fit()
    assert files(trainer) == [1]
