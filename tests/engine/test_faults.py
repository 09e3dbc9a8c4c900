"""Non-finite updates and running out of memory."""

import math
import sys

import pytest
import torch
from torch import nn

from tests.kit import (
    WAYS,
    Gan,
    Recorder,
    by_hand,
    chunks,
    data,
    files,
    fit,
    loss_of,
    make,
    net,
    run,
    same,
    script,
    written_as,
)
from trainer import Classifier, NonFiniteError
from trainer.hooks import EMAHook, LambdaHook


def poisoned(place=2):
    batches = chunks(data(24), 4)
    batches[place] = (batches[place][0] * math.nan, batches[place][1])
    return batches


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_nan_update_leaves_no_trace(way, accumulation, caplog):
    def trained(batches):
        schedule = {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}}
        settings = {"grad_accum_steps": accumulation, "scheduler_after_epoch": False, "hooks": [EMAHook(0.5)]}
        trainer = written_as(way, net(norm=True), train_loader=batches, **settings, **schedule)
        trainer.fit()
        return trainer

    batches = poisoned()
    trainer, clean = trained(batches), trained(batches[:2] + batches[2 + accumulation :])
    same(list(trainer.model.parameters()), list(clean.model.parameters()))
    same(trainer.get_hook(EMAHook).state_dict(), clean.get_hook(EMAHook).state_dict())
    assert (trainer.total_steps_done, trainer.learning_rates) == (6, clean.learning_rates)
    assert f"step {1 + accumulation}" in caplog.text
    means = trainer.history[0]["train"]
    assert means["skipped_updates"] == 1
    assert math.isfinite(means["loss"])
    assert all(each.isfinite().all() for each in trainer.model.buffers())
    if (way, accumulation) != ("optimize", 2):  # its window is its own affair, so its good batch counts
        same(trainer.model, clean.model)
        assert means["loss"] == clean.history[0]["train"]["loss"]


def test_an_infinite_loss_with_finite_gradients_is_skipped():
    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, batch) + (math.inf if trainer.total_steps_done else 0)}

    batches = chunks(data(8), 4)
    same(fit(net(), train_step=step, train_loader=batches).model, by_hand(net(), batches[:1]))


def test_the_other_policies():
    with pytest.raises(NonFiniteError, match="step 2"):
        fit(net(), task=Classifier(), train_loader=poisoned(), on_nonfinite="raise")
    assert fit(net(), task=Classifier(), train_loader=poisoned(), on_nonfinite="off").model[0].weight.isnan().all()


def test_many_in_a_row_stop_the_run_with_healthy_checkpoints():
    model = net()
    model[0].weight.register_hook(lambda gradient: gradient * (math.nan if trainer.total_steps_done >= 5 else 1))
    trainer = make(model, task=Classifier(), train_dataset=data(), epochs=99, save_step=1, save_n_checkpoints=3)
    with pytest.raises(NonFiniteError, match="20 updates in a row"):
        trainer.fit()
    newest = torch.load(trainer.output_path / f"checkpoint_{files(trainer)[-1]}.pth", weights_only=True)
    same(newest["model"], torch.load(trainer.output_path / "checkpoint_5.pth", weights_only=True)["model"])


def test_ruined_weights_are_never_saved():
    ruin = LambdaHook(after_update=lambda t: t.total_steps_done == 3 and t.model[0].weight.data.fill_(math.inf))
    trainer = make(net(), task=Classifier(), train_dataset=data(), save_step=1, save_n_checkpoints=1, hooks=[ruin])
    with pytest.raises(OSError, match="non-finite"):
        trainer.fit()
    assert files(trainer) == [2]


def test_the_scalers_back_off_is_no_alarm(caplog):
    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, batch) * 1000}

    trainer = fit(net(), train_step=step, train_dataset=data(88), mixed_precision=True, on_nonfinite="raise", lr=1e-5)
    assert 5 < trainer.history[0]["train"]["skipped_updates"] == 16 - math.log2(trainer.scaler.get_scale())
    assert "WARNING" not in caplog.text


class Shortage(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise torch.OutOfMemoryError("CUDA out of memory.")


def short_of_memory(model, too_much, in_backward=True):
    """Fails halfway through the backward pass, when the last layer already has its gradients."""

    def check(module, inputs, output):
        if too_much(len(output)):
            if not (in_backward and output.requires_grad):
                raise RuntimeError("MPS backend out of memory")
            return Shortage.apply(output)

    model[0].register_forward_hook(check)
    return model


@pytest.mark.parametrize("way", ["task", "function", "subclass", "model"])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_an_update_is_redone_in_pieces(way, accumulation, caplog):
    dataset, tried, seen, ends = data(16 * 12 - 3), [], Recorder(), []

    def job(**more):
        model = short_of_memory(net(), lambda size: tried.append(size) or (trainer.total_steps_done >= 7 and size > 4))
        hooks = [seen, LambdaHook(on_train_step_end=lambda trainer: ends.append(trainer.total_steps_done))]
        settings = {"batch_size": 16, "shuffle": False, "grad_accum_steps": accumulation, "hooks": hooks}
        return written_as(way, model, train_dataset=dataset, eval_dataset=data(), **settings, **more)

    trainer = job()
    trainer.fit()
    same(trainer.model, by_hand(net(), chunks(dataset, 16 * accumulation)), exact=False)
    assert (len(seen.batches), ends) == (12, list(range(1, 13)))
    assert trainer.history[0]["train"]["split_updates"] == (5, 3)[accumulation - 1]
    assert trainer.history[0]["eval"]["loss"] == pytest.approx(
        loss_of(by_hand(net(), chunks(dataset, 16 * accumulation)), data().tensors).item()
    )
    assert caplog.text.count("BatchNorm") == 1

    trainer = job(epochs=2, run_eval=False, continue_path=trainer.output_path)
    tried.clear()
    trainer.fit()
    assert max(tried) == 4, "the size is remembered"


def test_a_redo_starts_from_the_same_buffers_and_random_state():
    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, (batch[0] * torch.rand(()), batch[1]))}

    model = short_of_memory(net(dropout=0.5, norm=True), lambda size: size > 4)
    fit(model, train_step=step, train_loader=chunks(data(8), 8))
    same(
        model,
        fit(net(dropout=0.5, norm=True), train_step=step, train_loader=chunks(data(8), 4), grad_accum_steps=2).model,
    )


@pytest.mark.parametrize("way", ["task", "optimize"])
def test_skipping_counts_the_batch_and_goes_on(way):
    batches = [*chunks(data(8), 4), data(9).tensors, *chunks(data(8), 4)]
    trainer = written_as(way, short_of_memory(net(), lambda size: size > 4), train_loader=batches, on_oom="skip")
    trainer.fit()
    same(trainer.model, by_hand(net(), batches[:2] * 2))
    assert (trainer.total_steps_done, trainer.history[0]["train"]["skipped_updates"]) == (5, 1)


def test_what_cannot_be_redone_says_so():
    gan = Gan()
    short_of_memory(gan.critic, lambda size: True)
    with pytest.raises(RuntimeError, match=r'several optimizers.*on_oom="skip"'):
        fit(gan, train_dataset=data())
    with pytest.raises(RuntimeError, match="single sample"):
        fit(short_of_memory(net(), lambda size: True), task=Classifier(), train_dataset=data())
    with pytest.raises(RuntimeError, match=r"^CUDA out of memory\.\nIt was raised at step 0"):
        fit(short_of_memory(net(), lambda size: size > 2), task=Classifier(), train_dataset=data(), on_oom="raise")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.preloaded
def test_a_real_allocation_failure_is_survived():
    run(
        script("""
        import psutil, resource

        def step(batch, trainer):
            torch.empty(len(batch[0]), 1 << 28, dtype=torch.uint8)  # 256 MiB a sample
            return {"loss": loss_of(trainer.model, batch)}

        trainer = make(net(), train_step=step, train_loader=chunks(data(32), 16))
        limit = psutil.Process().memory_info().vms + (3 << 29)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        trainer.fit()
        assert trainer.history[0]["train"]["split_updates"] == 2
        same(trainer.model, by_hand(net(), chunks(data(32), 16)), exact=False)
        """)
    )


def test_sparse_gradients_pass_the_guard():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True))
    expected = nn.Sequential(nn.Embedding.from_pretrained(model[0].weight.detach().clone(), freeze=False, sparse=True))
    batches = [(torch.tensor([1, 1, 4]), torch.tensor([0, 1, 2]))]
    same(fit(model, task=Classifier(), train_loader=batches).model, by_hand(expected, batches))


@pytest.mark.parametrize("way", ["task", "optimize"])
def test_bad_samples_do_not_wear_down_the_scale(way):
    trainer = written_as(way, net(), train_loader=poisoned(), use_grad_scaler=True, epochs=3)
    trainer.fit()
    assert trainer.scaler.get_scale() == 2**16


def test_a_batch_that_was_changed_in_place_is_not_redone():
    model = short_of_memory(net(), lambda size: size > 2)
    model.register_forward_pre_hook(lambda module, inputs: inputs[0].mul_(2))
    with pytest.raises(RuntimeError, match="in place"):
        fit(model, task=Classifier(), train_dataset=data())
