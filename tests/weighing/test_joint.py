"""A `JointTask` gives the gradient of the large batch, however that is cut."""

import pytest
import torch

from tests.kit import make, outcome, run, same, torchrun
from tests.weighing import joint
from tests.weighing.joint import PAIRS, Contrast, by_hand, encoder, trained
from trainer.hooks import LambdaHook


def test_a_lone_batch_is_a_plain_loops():
    same(trained(encoder(), batch_size=12).model, by_hand(12)[0])


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("size", "most_rows"), [(3, None), (12, 3), (6, 2)])
def test_under_accumulation_and_after_memory_has_run_out(size, most_rows, scaled):
    trainer = trained(
        encoder(most_rows=most_rows), batch_size=size, grad_accum_steps=12 // size, use_grad_scaler=scaled
    )
    expected, loss = by_hand(12)
    same(trainer.model, expected, exact=False)
    assert trainer.history[0]["train"]["loss"] == pytest.approx(loss)
    assert bool(trainer.history[0]["train"]["split_updates"]) == bool(most_rows)


def test_each_piece_is_run_again_with_its_own_dropout():
    def draw(trainer):
        torch.rand(5)

    model, masks = encoder(dropout=0.5), []
    model[2].register_forward_hook(lambda module, inputs, output: masks.append(output != 0))
    trained(model, batch_size=6, grad_accum_steps=2, max_updates=1, hooks=[LambdaHook(after_backward=draw)])
    same(masks[:4], masks[4:])
    assert not torch.equal(masks[0], masks[2])


def test_it_continues_exactly():
    job = {"batch_size": 3, "grad_accum_steps": 2, "epochs": 2, "auto_resume": True, "eval_dataset": PAIRS}
    trained(encoder(0.3), run_name="broken", max_updates=3, **job)
    continued, unbroken = (trained(encoder(0.3), run_name=name, **job) for name in ("broken", "unbroken"))
    assert outcome(continued) == outcome(unbroken)


def test_an_evaluation_takes_each_batch_whole():
    model = encoder()
    task = Contrast(model)
    loss = task.joint_loss(*task.encode(model, PAIRS.tensors)).item()
    assert make(model, task=task, eval_batch_size=22).evaluate(PAIRS)["loss"] == pytest.approx(loss)


def test_encode_must_give_rows():
    model = encoder()
    task = Contrast(model)
    task.encode = lambda model, batch: {"rows": model(batch[0])}
    with pytest.raises(TypeError, match="tuple of tensors"):
        make(model, task=task, train_dataset=PAIRS).fit()


@pytest.mark.slow
@pytest.mark.preloaded
def test_on_two_processes_a_borrowed_batch_is_no_negative():
    run([*torchrun(2), joint.__file__])
