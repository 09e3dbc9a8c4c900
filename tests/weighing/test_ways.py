"""Stating a weight, what reading it costs, and how it goes with the rest of the trainer."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate

from tests.kit import fit, make, outcome, run, same, torchrun
from tests.weighing import compare, losses
from tests.weighing.losses import errors, kind, masked, tags
from trainer import Mean, Trainer, TrainerModel

CUT = {"batch_size": 3, "grad_accum_steps": 4}
DATA = {"train_dataset": losses.rows(), "eval_dataset": losses.rows(), "shuffle": False, "eval_batch_size": 3}
WHOLE = default_collate(losses.rows())


def hidden(model, batch):
    """A masked mean whose divisor no reading can find."""
    return (errors(model, batch) * (batch["mask"] / batch["mask"].sum())).sum()


def job(loss, **given):
    return losses.model(), losses.rows(), loss, given


def as_step(loss):
    return lambda batch, trainer: {"loss": loss(trainer.model, batch)}


class Stating(Trainer):
    def batch_weight(self, batch):
        return float(batch["mask"].sum())


class Propagating(Trainer):
    def training_step(self, batch):
        loss = Mean(hidden(self.model, batch), batch["mask"].sum())
        self.backward(loss)
        return {"loss": loss.value.item()}

    def evaluation_step(self, batch):
        return Mean(hidden(self.model, batch), int(batch["mask"].sum()))


def test_a_mean_and_a_batch_weight_state_it_outright():
    assert min(compare.gaps(job(hidden, train_step=as_step(hidden)), **CUT)) > 0.1
    with_mean = as_step(lambda model, batch: Mean(hidden(model, batch), batch["mask"].sum()))
    for given in ({"train_step": with_mean}, {"train_step": as_step(hidden), "cls": Stating}, {"cls": Propagating}):
        assert compare.gaps(job(hidden, **given), **CUT) == pytest.approx((0, 0), abs=1e-6)


def test_they_win_over_the_loss():
    by_samples = as_step(lambda model, batch: Mean(masked(model, batch), len(batch["x"])))
    trainer = fit(losses.model(), train_step=by_samples, **DATA, **CUT)
    expected = losses.model()
    pieces = [default_collate(losses.rows()[first : first + 3]) for first in range(0, 11, 3)]
    sum(masked(expected, each) * len(each["x"]) / 11 for each in pieces).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    same(trainer.model, expected, exact=False)


def test_a_count_must_be_a_number():
    with pytest.raises(ValueError, match="number of items"):
        Mean(torch.ones(()), -1)


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda ctx, loss: loss.clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


def test_an_opaque_loss_goes_by_its_labels_and_the_summary_says_so(caplog):
    rows = [{**row, "labels": row["tags"]} for row in losses.rows()]
    step = as_step(lambda model, batch: Opaque.apply(tags(model, batch)))
    assert compare.gaps((losses.model(), rows, tags, {"train_step": step}), **CUT) == pytest.approx((0, 0), abs=1e-6)
    assert caplog.text.count("Weight:    the labels") == 1
    fit(losses.model(), train_step=step, **DATA, **CUT)
    assert caplog.text.count("Weight:    the samples") == 1


def test_other_scalars_follow_their_own_divisors():
    def scalars(model, batch):
        is_right = model(batch["x"]).argmax(-1) == batch["tags"]
        return {
            "loss": kind(model, batch),
            "tags": tags(model, batch),
            "error": masked(model, batch).item(),
            "accuracy": is_right[batch["tags"] >= 0].double().mean(),
            "stated": Mean(float(batch["y"][batch["mask"] > 0].mean()), batch["mask"].sum()),
        }

    trainer = fit(losses.model(), train_step=lambda batch, trainer: scalars(trainer.model, batch), **DATA, **CUT)
    for means, model, names in (
        (trainer.history[0]["train"], losses.model(), ["loss", "tags", "stated"]),
        (trainer.history[0]["eval"], trainer.model, ["loss", "tags", "error", "accuracy", "stated"]),
    ):
        with torch.no_grad():
            wanted = {name: float(getattr(each, "value", each)) for name, each in scalars(model, WHOLE).items()}
        assert {name: means[name] for name in names} == pytest.approx({name: wanted[name] for name in names})


@pytest.mark.parametrize(("name", "passes"), [("masked", 1), ("divisors in one ratio", 1), ("tokens and sentences", 2)])
def test_only_terms_with_different_divisors_cost_a_first_pass(name, passes, caplog):
    calls = []

    def step(batch, trainer):
        calls.append(trainer.state.updates_done)
        return {"loss": losses.LOSSES[name](trainer.model, batch)}

    fit(losses.model(), train_step=step, train_dataset=losses.rows(), epochs=3, **CUT)
    assert [calls.count(update) for update in range(3)] == [4 * passes] * 3
    assert ("first forward pass" in caplog.text) == (passes == 2)


@pytest.mark.parametrize("name", losses.LOSSES)
def test_a_lone_batch_is_a_plain_loops_bit_for_bit(name):
    expected = losses.model()
    losses.LOSSES[name](expected, WHOLE).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    same(fit(losses.model(), train_step=as_step(losses.LOSSES[name]), train_loader=[WHOLE]).model, expected)


@pytest.mark.parametrize("name", ["masked", "tokens and sentences"])
def test_it_continues_exactly_with_dropout_and_batch_norm(name):
    def run(run_name, **more):
        model = losses.model()
        model[1] = nn.Sequential(nn.Dropout(0.3), nn.Flatten(0, -2), nn.BatchNorm1d(8).double())
        model.forward = lambda x: nn.Sequential.forward(model, x).reshape(*x.shape[:-1], 3)
        given = {"batch_size": 3, "grad_accum_steps": 2, "epochs": 3, "auto_resume": True, **DATA, **more}
        return fit(model, train_step=as_step(losses.LOSSES[name]), run_name=run_name, **given)

    run("broken", max_updates=3)
    assert outcome(run("broken")) == outcome(run("unbroken"))


@pytest.mark.parametrize("name", ["masked", "tokens and sentences", "a sum with a penalty"])
@pytest.mark.parametrize("way", ["scaler", "fp16", "two optimizers"])
def test_it_holds_with(way, name):
    model, rows, loss, given = compare.of_loss(name)
    if way == "two optimizers":

        class Sharing(Trainer):
            def training_step(self, batch):
                return {"loss": loss(self.model, batch)}

            evaluation_step = training_step

        groups = [
            [each for each in model.parameters() if each.ndim == 2],
            [each for each in model.parameters() if each.ndim < 2],
        ]
        given = {"cls": Sharing, "optimizer": [torch.optim.SGD(each, lr=0.01) for each in groups]}
    else:
        model.float()
        rows = [{key: each.float() if each.is_floating_point() else each for key, each in row.items()} for row in rows]
        given |= {"use_grad_scaler": True} if way == "scaler" or "sum" in name else {"mixed_precision": True}
    assert compare.gaps((model, rows, loss, given), **CUT) == pytest.approx((0, 0), abs=1e-2 if way == "fp16" else 1e-4)


def test_each_optimizer_has_its_own_divisor():
    def step(batch, trainer):
        return {"loss": (masked, kind)[trainer.optimizer_idx](trainer.model[trainer.optimizer_idx], batch)}

    def trained(**cut):
        model = nn.ModuleList([losses.model(), losses.model()])
        return fit(
            model,
            train_step=step,
            optimizer=[torch.optim.SGD(each.parameters(), lr=0.1) for each in model],
            **DATA,
            **cut,
        )

    cut, whole = trained(**CUT), trained(batch_size=11)
    same(cut.model, whole.model, exact=False)
    for part in ("train", "eval"):
        assert cut.history[0][part] == pytest.approx(whole.history[0][part])


class Speech(TrainerModel):
    def __init__(self, loss):
        super().__init__()
        self.inner, self.loss, self.calls = losses.model(), loss, 0

    def train_step(self, batch, criterion):
        self.calls += self.training
        return {}, {"loss": self.loss(self.inner, batch)}


def test_a_trainer_model_with_one_divisor_is_read():
    cut, whole = (fit(Speech(masked), **DATA, **each) for each in (CUT, {"batch_size": 11}))
    same(cut.model, whole.model, exact=False)


def test_one_with_several_keeps_coquis_meaning_at_no_cost():
    loss = losses.LOSSES["tokens and sentences"]
    trainer, expected = fit(Speech(loss), **DATA, **CUT), losses.model()
    pieces = [default_collate(losses.rows()[first : first + 3]) for first in range(0, 11, 3)]
    sum(loss(expected, each) * len(each["x"]) / 11 for each in pieces).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    same(trainer.model.inner, expected, exact=False)
    by_samples = sum(loss(expected, each).item() * len(each["x"]) / 11 for each in pieces)
    assert (trainer.model.calls, trainer.history[0]["eval"]["loss"]) == (4, pytest.approx(by_samples))


class Adversaries(TrainerModel):
    """As in VITS, each optimizer has a loss of its own."""

    def __init__(self, own_losses):
        super().__init__()
        self.parts = nn.ModuleList(losses.model() for _ in own_losses)
        self.own_losses, self.calls = own_losses, 0

    def get_optimizer(self):
        return [torch.optim.SGD(each.parameters(), lr=0.1) for each in self.parts]

    def train_step(self, batch, criterion, optimizer_idx):
        self.calls += self.training
        return {}, {"loss": self.own_losses[optimizer_idx](self.parts[optimizer_idx], batch)}


def two_alike(model, batch):
    return masked(model, batch) + tags(model, batch)


def tokens_and_sentences(model, batch):
    return tags(model, batch) + kind(model, batch)


def by_samples_in_a_loop(loss, pieces, per_update):
    """The model after an epoch, and the epoch's mean loss."""
    model, total = losses.model(), 0.0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for first in range(0, len(pieces), per_update):
        window = pieces[first : first + per_update]
        summed = sum(loss(model, each) * len(each["x"]) for each in window)
        (summed / sum(len(each["x"]) for each in window)).backward()
        optimizer.step()
        optimizer.zero_grad()
        total += summed.item()
    return model, total / sum(len(each["x"]) for each in pieces)


@pytest.mark.parametrize("per_update", [1, 2, 4])
@pytest.mark.parametrize("other", [masked, two_alike, tokens_and_sentences])
@pytest.mark.parametrize("place", [0, 1])
def test_and_so_do_the_losses_of_its_other_optimizers(place, other, per_update, caplog):
    own_losses = [other]
    own_losses.insert(place, tokens_and_sentences)
    pieces = [default_collate(losses.rows()[first : first + 3]) for first in range(0, 11, 3)]
    trainer = fit(Adversaries(own_losses), train_loader=pieces, grad_accum_steps=per_update)
    for index, loss in enumerate(own_losses):
        expected, mean = by_samples_in_a_loop(loss, pieces, per_update)
        same(trainer.model.parts[index], expected, exact=False)
        assert trainer.history[0]["train"][f"loss_{index}"] == pytest.approx(mean)
    assert trainer.model.calls == 2 * len(pieces)
    assert caplog.text.rpartition("Weight:")[2].strip().startswith("the samples")


def test_also_if_the_first_batchs_divisors_are_alike_by_chance(caplog):
    rows = losses.rows()
    pieces = [default_collate([rows[each] for each in chosen]) for chosen in ([2, 7], [0, 1, 3], [4, 5], [6, 8, 9])]
    assert pieces[0]["mask"].sum() == len(pieces[0]["kind"])
    trainer = fit(Speech(tokens_and_sentences), train_loader=pieces, grad_accum_steps=2)
    same(trainer.model.inner, by_samples_in_a_loop(tokens_and_sentences, pieces, 2)[0], exact=False)
    assert "first forward pass" not in caplog.text


def adversaries_on_two_processes():
    """In the second order, the divisors of the first process's first batch are alike.

    Only the second part is compared: the first may step once, by its own divisor, before the other's loss is seen.
    """
    own_losses = [two_alike, tokens_and_sentences]
    for order in ([0, 1, 2, 3, 4, 5, 6, 7], [2, 7, 0, 1, 3, 4, 5, 6]):
        rows = [losses.rows()[each] for each in order]
        pieces = [default_collate(rows[first : first + 2]) for first in range(0, 8, 2)]
        for steps in (1, 2):
            trainer = fit(Adversaries(own_losses), train_loader=pieces, grad_accum_steps=steps)
            same(trainer.model.parts[1], by_samples_in_a_loop(own_losses[1], pieces, 2 * steps)[0], exact=False)


@pytest.mark.slow
def test_also_on_two_processes():
    Path("job.py").write_text(f"from {__name__} import *\nadversaries_on_two_processes()")
    done = run([*torchrun(2), "job.py"])
    assert "first forward pass" not in done.stdout + done.stderr


def test_batches_with_unlike_losses_go_by_their_samples():
    pieces = [default_collate(losses.rows()[first : first + 3]) | {"task": first % 2} for first in range(0, 11, 3)]

    def loss(model, batch):
        return F.mse_loss(model(batch["x"]), batch["y"]) if batch["task"] else kind(model, batch)

    expected = losses.model()
    sum(loss(expected, each) * len(each["x"]) / 11 for each in pieces).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    same(
        fit(losses.model(), train_step=as_step(loss), train_loader=pieces, grad_accum_steps=4).model,
        expected,
        exact=False,
    )


def test_batches_that_are_fed_by_hand():
    loss = losses.LOSSES["tokens and sentences"]
    trainer = make(losses.model(), train_step=as_step(loss), grad_accum_steps=4)
    for step, first in enumerate(list(range(0, 11, 3)) * 2):
        trainer.train_step(default_collate(losses.rows()[first : first + 3]), 8, step)
    same(trainer.model, fit(losses.model(), train_step=as_step(loss), train_loader=[WHOLE] * 2).model, exact=False)


def test_a_hook_may_change_the_masks():
    def shorten(trainer):
        trainer.batch = copy.copy(trainer.batch) | {
            "tags": trainer.batch["tags"].index_fill(1, torch.arange(3, 7), -100)
        }

    given = {
        "train_step": as_step(losses.LOSSES["tokens and sentences"]),
        "callbacks": {"before_step": shorten},
        "epochs": 3,
    }
    same(
        fit(losses.model(), **given, **DATA, **CUT).model,
        fit(losses.model(), **given, **DATA, batch_size=11).model,
        exact=False,
    )
