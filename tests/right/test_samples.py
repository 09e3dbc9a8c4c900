"""How many samples a batch has, and along which axis."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from tests.kit import WAYS, Gan, by_hand, chunks, data, fit, loss_of, make, net, same, written_as
from trainer import Classifier
from trainer.hooks import LambdaHook

FORMS = {
    "ragged list first": lambda x, y: {"text": [torch.ones(int(each) * 9 + 1) for each in y], "x": x, "labels": y},
    "flat patches first": lambda x, y: {"patches": torch.ones(int(y.sum()) + 9, 2), "x": x, "labels": y},
    "table first": lambda x, y: {"table": torch.ones(7), "x": x, "labels": y},
}


def keyed_step(batch, trainer):
    return {"loss": loss_of(trainer.model, (batch["x"], batch["labels"]))}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("by_loader", [False, True])
def test_batches_count_for_their_samples(form, by_loader, warnings_of):
    loader = DataLoader(data(), 4, collate_fn=lambda samples: FORMS[form](*default_collate(samples)))
    batches = loader if by_loader else list(loader)
    trainer = fit(net(), train_step=keyed_step, train_loader=batches, eval_loader=batches, grad_accum_steps=3)
    expected = by_hand(net(), chunks(data(), 12))
    same(trainer.model, expected, exact=False)
    assert trainer.history[0]["eval"]["loss"] == pytest.approx(loss_of(expected, data().tensors).item())
    assert (trainer.state.samples_seen, warnings_of()) == (22, [])


def test_the_loaders_count_settles_a_batch_that_has_time_first(warnings_of):
    def collate(samples):
        x, y = default_collate(samples)
        return x.T, y.expand(4, -1)

    step = {"train_step": lambda batch, trainer: {"loss": loss_of(trainer.model, (batch[0].T, batch[1][0]))}}
    job = {"train_dataset": data(8), "data_collator": collate, "batch_size": 5, "shuffle": False}
    same(fit(net(), **step, **job, grad_accum_steps=2).model, by_hand(net(), [data(8).tensors]), exact=False)
    assert warnings_of() == []


def test_fields_that_settle_nothing_are_warned_of_once(warnings_of):
    batches = [{"x": torch.ones(9, 4), "y": torch.ones(2)}] * 3
    fit(net(), train_step=lambda batch, trainer: {"loss": trainer.model(batch["x"]).mean()}, train_loader=batches)
    assert ["Override batch_weight" in each for each in warnings_of()] == [True]


def out_of_memory_at(step):
    shortages = []

    def run(batch, trainer):
        if (step is None or trainer.total_steps_done == step) and len(batch["x"]) > 2:
            shortages.append(step)
            raise torch.OutOfMemoryError("out of memory")
        return keyed_step(batch, trainer)

    return run, shortages


@pytest.mark.parametrize("step", [0, 3])
def test_flat_patches_are_never_cut(step):
    run, shortages = out_of_memory_at(step)
    batches = [FORMS["flat patches first"](*each) for each in chunks(data(), 4)]
    with pytest.raises(torch.OutOfMemoryError, match=r"batch\['patches'\].*split_batch"):
        fit(net(), train_step=run, train_loader=batches)
    assert shortages == [step]
    with pytest.raises(torch.OutOfMemoryError, match=r"evaluation.*split_batch"):
        make(net(), train_step=out_of_memory_at(None)[0], eval_loader=batches).evaluate()


def test_a_table_that_batches_have_in_common_goes_to_each_piece_also_after_continuing():
    run, shortages = out_of_memory_at(3)
    job = {"train_step": run, "train_loader": [FORMS["table first"](*each) for each in chunks(data(), 4)]}
    trainer = fit(net(), **job, continue_path=fit(net(), **job, max_updates=3).output_path)
    assert shortages == [3]
    same(trainer.model, by_hand(net(), chunks(data(), 4)), exact=False)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_predict_joins_a_recurrent_state_along_its_samples(size, warnings_of):
    model, inputs = nn.LSTM(4, 2, num_layers=2, batch_first=True), torch.randn(8, 5, 4)
    with torch.no_grad():
        same(make(model, eval_batch_size=size).predict(list(inputs)), model(inputs), exact=False)
    assert warnings_of() == []


def test_predict_tells_of_an_output_without_a_sample_axis(warnings_of):
    class Pooled(nn.Linear):
        def forward(self, x):
            return {"each": super().forward(x), "pooled": super().forward(x).mean(0)}

    assert make(Pooled(4, 3), eval_batch_size=5).predict(data())["each"].shape == (22, 3)
    assert [each.startswith("outputs['pooled'] has no axis") for each in warnings_of()] == [True]


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_batch_counts_for_what_a_hook_leaves_of_it(place, in_place, warnings_of):
    def shorten(trainer):
        if len(seen) % 3 == place and in_place:
            trainer.batch[1][1:] = -100
        elif len(seen) % 3 == place:
            trainer.batch = [each[:1] for each in trainer.batch]
        seen.append(1)

    seen, kept = [], [index for index in range(12) if index // 4 != place or index % 4 == 0]
    job = {"train_dataset": data(12), "eval_dataset": data(12), "eval_batch_size": 4, "shuffle": False}
    trainer = fit(net(), task=Classifier(), **job, grad_accum_steps=3, hooks=[LambdaHook(before_step=shorten)])
    expected = by_hand(net(), [data(12)[kept]])
    same(trainer.model, expected, exact=False)
    assert trainer.history[0]["train"]["loss"] == pytest.approx(loss_of(net(), data(12)[kept]).item())
    assert trainer.history[0]["eval"]["loss"] == pytest.approx(loss_of(expected, data(12)[kept]).item())
    assert warnings_of() == []


def test_a_shortened_batch_under_several_optimizers():
    shorten = LambdaHook(before_step=lambda t: t.total_steps_done and setattr(t, "batch", [t.batch[0][:1]]))
    first, second = chunks(data(8), 4)
    trainer = fit(Gan(), train_loader=[first, second], grad_accum_steps=2, hooks=[shorten])
    same(trainer.model, fit(Gan(), train_loader=[first, [second[0][:1]]], grad_accum_steps=2).model, exact=False)


def dropping(samples):
    kept = [each for each in samples if each is not None]
    return default_collate(kept) if kept else None


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("bad", [0, 2, 5])
def test_a_batch_of_none_is_passed_over(way, bad, warnings_of):
    samples = [None if place // 4 == bad or place == 5 else each for place, each in enumerate(data())]
    job = {"train_dataset": samples, "eval_dataset": samples, "data_collator": dropping, "eval_batch_size": 4}
    trainer = written_as(way, net(), **job, shuffle=False)
    trainer.fit()
    expected = by_hand(net(), [each for each in DataLoader(samples, 4, collate_fn=dropping) if each is not None])
    same(trainer.model, expected)
    assert trainer.history[0]["eval"]["loss"] == pytest.approx(loss_of(expected, dropping(samples)).item())
    assert (trainer.history[0]["train"]["skipped_updates"], warnings_of()) == (0, [])


def test_a_step_that_makes_its_own_data_may_be_fed_none():
    def step(batch, trainer):
        return {"loss": F.mse_loss(trainer.model(torch.ones(4)), torch.ones(3))}

    assert fit(net(), train_step=step, train_loader=[None] * 3).state.updates_done == 3
