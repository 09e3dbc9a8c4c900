"""Loaders from `accelerator.prepare`, on one process."""

import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from tests.kit import Noisy, by_hand, chunks, data, fit, loss_of, net, same
from trainer import Classifier


def prepared(dataset, **options):
    return prepare_data_loader(DataLoader(dataset, 4, **options), num_processes=1, process_index=0)


def test_they_train_evaluate_and_predict_as_plain_ones(warnings_of):
    trainer = fit(net(), task=Classifier(), train_loader=prepared(data()), eval_loader=prepared(data(5)), epochs=2)
    expected = by_hand(net(), chunks(data(), 4), epochs=2)
    same(trainer.model, expected)
    assert trainer.history[-1]["eval"]["loss"] == pytest.approx(loss_of(expected, data(5).tensors).item())
    same(trainer.predict(prepared(data(5))), expected(data(5).tensors[0]).detach(), exact=False)
    assert trainer.state.samples_seen == 44 and warnings_of() == []


@pytest.mark.parametrize("stop", [2, 6, 8])
def test_a_shuffled_one_continues_exactly(stop):
    def job(**more):
        return fit(net(0.2), task=Classifier(), train_loader=prepared(Noisy(), shuffle=True), epochs=2, **more)

    continued = job(continue_path=str(job(max_updates=stop).output_path), max_updates=99)
    same(continued.model, job().model)
