"""Loaders from `accelerator.prepare`, which read ahead and share out the data by rules of their own."""

import pytest
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from tests.kit import by_hand, chunks, data, fit, make, net, same
from trainer import Classifier


def prepared(**options):
    return prepare_data_loader(DataLoader(data(), 4), num_processes=1, process_index=0, **options)


WAYS = {
    "train_loader": lambda loader: make(net(), task=Classifier(), train_loader=loader),
    "train_dataset": lambda loader: make(net(), task=Classifier(), train_dataset=loader),
    "named set": lambda loader: make(net(), task=Classifier(), eval_loader={"news": loader}),
    "assigned": lambda loader: setattr(make(net(), task=Classifier()), "train_loader", loader),
    "evaluate": lambda loader: make(net(), task=Classifier()).evaluate(loader),
    "predict": lambda loader: make(net(), task=Classifier()).predict(loader),
}


@pytest.mark.parametrize("way", WAYS)
def test_one_is_refused_with_the_remedy(way):
    with pytest.raises(TypeError, match="Pass it unprepared"):
        WAYS[way](prepared())


def test_one_with_a_state_trains_and_is_warned_of_once(warnings_of):
    loader = prepared(use_stateful_dataloader=True)
    stopped = fit(net(), task=Classifier(), train_loader=loader, epochs=2, max_updates=2)
    stopped.evaluate(prepared(use_stateful_dataloader=True))
    assert ["Pass it unprepared" in each for each in warnings_of()] == [True]
    given = {"train_loader": prepared(use_stateful_dataloader=True), "continue_path": str(stopped.output_path)}
    continued = fit(net(), task=Classifier(), **given, epochs=2, max_updates=99)
    same(continued.model, by_hand(net(), chunks(data(), 4), epochs=2))
