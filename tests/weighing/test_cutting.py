"""A batch is cut between its samples, and only if its loss allows that."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.kit import Noisy, by_hand, chunks, data, files, fit, loss_of, make, net, outcome, same
from trainer import Classifier


def limited(loss, most_rows, refused=None):
    def step(batch, trainer):
        if (rows := len(next(iter(batch.values())) if isinstance(batch, dict) else batch[0])) > most_rows:
            (refused if refused is not None else []).append(rows)
            raise torch.OutOfMemoryError("planted")
        return {"loss": loss(trainer.model, batch)}

    return step


class Preferences(Noisy):
    def __getitem__(self, index):
        return {"chosen": super().__getitem__(index)[0], "rejected": -self.plain[index][0]}


def stacked(samples):
    """It takes the entries out of its samples, as several collators of Transformers do."""
    return {"rows": torch.stack([each.pop(name) for name in ("chosen", "rejected") for each in samples])}


def preference(model, batch):
    chosen, rejected = model(batch["rows"]).sum(1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


@pytest.mark.parametrize("kind", ["dataset", "workers", "stream"])
def test_each_piece_is_collated_anew_from_the_same_samples(kind):
    def trained(most_rows, refused=None):
        dataset = Preferences(16)
        samples = (dataset[index] for index in range(16)) if kind == "stream" else dataset
        job = {"train_dataset": samples, "data_collator": stacked, "num_loader_workers": int(kind == "workers")}
        return fit(net(), train_step=limited(preference, most_rows, refused), **job, batch_size=8).model

    refused = []
    same(trained(6, refused), trained(16), exact=False)
    assert refused[:2] == [16, 8]


def test_a_collator_that_draws_does_not_break_a_continued_run():
    def noisy(samples):
        return {"rows": stacked(samples)["rows"] + torch.randn(()) + np.random.rand()}

    def run(name, **more):
        job = {"train_dataset": Preferences(16), "data_collator": noisy, "batch_size": 8, "epochs": 3, **more}
        return fit(net(), train_step=limited(preference, 6), run_name=name, auto_resume=True, **job)

    assert run("broken", max_updates=3).history[0]["train"]["split_updates"] == 2
    assert outcome(run("broken")) == outcome(run("unbroken"))


def test_what_a_hook_has_done_to_the_batch_stays():
    def double(trainer):
        trainer.batch[0].mul_(2)

    job = {"train_dataset": data(), "data_collator": lambda rows: list(map(torch.stack, zip(*rows, strict=True)))}
    job |= {"callbacks": {"before_step": double}, "batch_size": 8}
    cut, whole = (fit(net(), train_step=limited(loss_of, most), **job) for most in (3, 8))
    assert cut.history[0]["train"]["split_updates"]
    same(cut.model, whole.model, exact=False)


def contrastive(model, batch, noise=0.0):
    left, right = (
        model(batch[0] + noise * torch.randn_like(batch[0]) if noise else batch[0] * each) for each in (1, 2)
    )
    return F.cross_entropy(left @ right.T, torch.arange(len(left)))


ACROSS = {
    "contrastive": contrastive,
    "contrastive with noise": lambda model, batch: contrastive(model, batch, noise=0.1),
    "variance": lambda model, batch: -model(batch[0]).var(0, correction=0).mean(),
    "dice": lambda model, batch: (
        1 - (model(batch[0])[:, 0].sigmoid() * batch[1]).sum() / model(batch[0]).exp().sum().sqrt()
    ),
}


@pytest.mark.parametrize("name", ACROSS)
def test_a_loss_across_samples_is_not_cut_and_the_run_is_saved(name):
    def job(most_rows, run_name):
        def step(batch, trainer):
            return limited(ACROSS[name], most_rows if trainer.total_steps_done == 1 else 8)(batch, trainer)

        return make(
            net(dropout=0.2),
            train_step=step,
            train_dataset=Noisy(24),
            batch_size=8,
            run_name=run_name,
            auto_resume=True,
        )

    stopped = job(4, "broken")
    with pytest.raises(torch.OutOfMemoryError, match=r"across samples.*JointTask"):
        stopped.fit()
    assert files(stopped) == [1]
    continued, unbroken = job(8, "broken"), job(8, "unbroken")
    continued.fit()
    unbroken.fit()
    same(continued.model, unbroken.model)


def test_nor_is_it_cut_in_an_evaluation():
    with pytest.raises(torch.OutOfMemoryError, match="eval_batch_size"):
        make(net(), train_step=limited(contrastive, 4), eval_batch_size=8).evaluate(data())


def test_noise_in_the_step_is_no_reason_to_refuse():
    def denoising(model, batch):
        noise = torch.randn_like(batch[0])
        return F.mse_loss(model(batch[0] + noise), noise[:, :3])

    trainer = fit(net(), train_step=limited(denoising, 4), train_dataset=data(16), batch_size=8)
    assert trainer.history[0]["train"]["split_updates"] == 2


def test_batch_norm_is_not_given_very_few():
    trainer = make(net(norm=True), train_step=limited(loss_of, 3), train_dataset=data(16), batch_size=8)
    with pytest.raises(torch.OutOfMemoryError, match="BatchNorm would see only 2"):
        trainer.fit()
    same(trainer.model, net(norm=True))


class Refilling:
    """It has `count` sets of buffers, and fills them in turn."""

    def __init__(self, count, form):
        self.count, self.form = count, form

    def __iter__(self):
        buffers = [[torch.empty(4, 4), torch.empty(4, dtype=torch.long)] for _ in range(self.count)]
        for place, batch in enumerate(chunks(data(32), 4)):
            own = buffers[place % self.count]
            for buffer, values in zip(own, batch, strict=True):
                buffer.copy_(values)
            yield self.form(own)


def refilling_collator():
    buffers = [torch.empty(4, 4), torch.empty(4, dtype=torch.long)]
    return lambda rows: [torch.stack(each, out=out) for each, out in zip(zip(*rows, strict=True), buffers, strict=True)]


LOADERS = {
    "one set": lambda: Refilling(1, lambda own: own),
    "two sets": lambda: Refilling(2, tuple),
    "a collator": lambda: DataLoader(data(32), 4, collate_fn=refilling_collator()),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_that_refills_its_tensors(name):
    trainer = fit(net(), task=Classifier(), train_loader=LOADERS[name](), grad_accum_steps=4, save_step=1)
    same(trainer.model, by_hand(net(), chunks(data(32), 16)), exact=False)
