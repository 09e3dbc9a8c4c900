"""Hezar's conventions, on small stand-ins. `make test-tts` has a real model."""

from pathlib import Path

import pytest
import torch
from sklearn.metrics import precision_recall_fscore_support
from torch import nn
from torch.nn import functional as F

from tests.kit import by_hand, chunks, data, fit, make, net, same
from trainer import Classifier, SettingError, Trainer

BATCHES = [{"x": x, "labels": y, "mask": torch.ones(len(y))} for x, y in chunks(data(), 4)]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = net()

    def forward(self, x):
        return {"logits": self.inner(x), "hidden_states": None}


LOSSES = {
    "logits": lambda self, logits, labels: F.cross_entropy(logits, labels),
    "logits and mask": lambda self, logits, labels, mask=None: F.cross_entropy(logits, labels) * mask.max(),
    "outputs": lambda self, outputs, labels: F.cross_entropy(outputs["logits"], labels),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_a_models_loss_gets_what_it_names(kind):
    model = type("Model", (Named,), {"compute_loss": LOSSES[kind]})()
    same(fit(model, train_loader=BATCHES).model, by_hand(net(), chunks(data(), 4)))


def test_an_override_gets_the_entries_that_it_takes():
    def loss(outputs, labels, *got):
        seen.append(got)
        return F.cross_entropy(outputs["logits"], labels)

    seen = []
    for override in (
        lambda self, outputs, labels, **kwargs: loss(outputs, labels, *kwargs),
        lambda self, outputs, labels, mask: loss(outputs, labels, len(mask)),
        lambda self, x, y: loss(x, y),
    ):
        fit(Named(), cls=type("Own", (Trainer,), {"compute_loss": override}), train_loader=BATCHES[:1])
    assert seen == [("x", "mask"), (4,), ()]


@pytest.mark.parametrize("classes", [1, 3])
def test_scores_by_name_are_scikit_learns_macro_averages(classes):
    samples, model = data(41), nn.Linear(4, classes)
    inputs, labels = samples.tensors
    labels.clamp_(max=max(classes - 1, 1))[::5] = -100
    names = ["precision", "recall", "f1"]
    scores = make(model, task=Classifier(), metrics=names).evaluate(samples)
    predicted = model(inputs).argmax(1) if classes > 1 else model(inputs)[:, 0] > 0
    kept = labels != -100
    expected = precision_recall_fscore_support(labels[kept], predicted[kept].long(), average="macro", zero_division=0)
    assert [scores[name] for name in names] == pytest.approx(expected[:3])


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [
        ("reduce_on_plateau", {}, "ReduceLROnPlateau"),
        ("cosine_anealing", {}, "CosineAnnealingLR"),
        ("multi_step", {"milestones": [1]}, "MultiStepLR"),
        ("exponential", {"gamma": 0.5}, "ExponentialLR"),
        ("constant", {}, "ConstantLR"),
    ],
)
def test_its_names_of_schedules(name, arguments, kind):
    trainer = make(net(), train_dataset=data(), lr_scheduler=name, lr_scheduler_params=arguments)
    assert (type(trainer.lr_scheduler).__name__, trainer.learning_rates) == (kind, [0.1])
    assert make(net()).lr_scheduler is None


def test_linear_is_another_schedule_in_transformers():
    assert make(net(), train_dataset=data(), lr_scheduler="LinearLR").learning_rates == [pytest.approx(0.1 / 3)]
    with pytest.raises(SettingError, match="Write 'WarmupLinear'"):
        make(net(), train_dataset=data(), lr_scheduler="linear")


def test_the_models_own_preprocessor_is_exported_one_level_deep():
    class Tokenizer:
        def save(self, path):
            Path(path, "preprocessor").mkdir()
            Path(path, "preprocessor/tokenizer.json").touch()

    model = net()
    model.preprocessor = Tokenizer()
    make(model).save("export")
    assert [path.as_posix() for path in Path("export").rglob("tokenizer.json")] == [
        "export/preprocessor/tokenizer.json"
    ]
