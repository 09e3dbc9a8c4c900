"""Outputs and labels, crossed with tasks, criteria, metrics and batch sizes, against scikit-learn and torch."""

import copy
import functools
import itertools
from typing import NamedTuple

import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from tests.kit import STILL, fit, make, outcome, same
from trainer import Classifier, Regressor, SettingError

SAMPLES, CLASSES = 13, 3
METRICS = ["accuracy", "f1", "precision", "recall"]


class Form(NamedTuple):
    """`shape` is one sample's outputs, with `axis` for its classes or tags. A single logit has no such axis."""

    kind: str  # "classes", "one-hot", "soft", "tags" or "binary"
    shape: tuple
    axis: int | None = None
    label_shape: tuple | None = None  # where it has other axes of size 1 than the outputs
    dtype: torch.dtype = torch.int64
    ignored: int | None = None


FLOAT = torch.float32
FORMS = {
    "classes": Form("classes", (3,), 0),
    "classes in a column": Form("classes", (3,), 0, (1,)),
    "classes as floats": Form("classes", (3,), 0, dtype=FLOAT),
    "classes as bytes": Form("classes", (3,), 0, dtype=torch.uint8),
    "classes, some ignored": Form("classes", (3,), 0, ignored=-100),
    "classes, one of them ignored": Form("classes", (3,), 0, ignored=0),
    "tokens": Form("classes", (5, 3), 1, ignored=-100),
    "frames, classes first": Form("classes", (3, 5), 0),
    "pixels with a void label": Form("classes", (3, 4, 2), 0, dtype=torch.uint8, ignored=255),
    "pixels with a channel": Form("classes", (3, 4, 2), 0, (1, 4, 2)),
    "one-hot": Form("one-hot", (3,), 0, dtype=FLOAT),
    "one-hot integers": Form("one-hot", (3,), 0),
    "one-hot pixels": Form("one-hot", (3, 4, 2), 0, dtype=FLOAT),
    "soft": Form("soft", (3,), 0, dtype=FLOAT),
    "soft tokens": Form("soft", (5, 3), 1, dtype=FLOAT),
    "tags": Form("tags", (3,), 0, dtype=FLOAT),
    "tags as integers": Form("tags", (3,), 0),
    "tags as booleans": Form("tags", (3,), 0, dtype=torch.bool),
    "tags, some missing": Form("tags", (3,), 0, dtype=FLOAT, ignored=-100),
    "tags of pixels": Form("tags", (3, 4, 2), 0, dtype=FLOAT),
    "a logit": Form("binary", ()),
    "a logit in a column": Form("binary", (1,), label_shape=()),
    "a logit, labels in a column": Form("binary", (), label_shape=(1,), dtype=FLOAT),
    "a logit, some ignored": Form("binary", (1,), ignored=-100),
    "a logit per frame": Form("binary", (5, 1), label_shape=(5,), ignored=-100),
    "a logit per pixel": Form("binary", (1, 4, 2), dtype=FLOAT),
    "a logit per pixel, a mask without a channel": Form("binary", (1, 4, 2), label_shape=(4, 2), dtype=torch.bool),
    "a logit per pixel, with a void label": Form("binary", (1, 4, 2), dtype=torch.uint8, ignored=255),
}


class Shaping(nn.Linear):
    def __init__(self, shape, end=None):
        super().__init__(4, torch.Size(shape).numel())
        self.shape, self.end = shape, end or (lambda logits: logits)

    def forward(self, x):
        return self.end(super().forward(x).reshape(len(x), *self.shape))


def as_rows(form, tensor):
    """One row for each item, with a column for each class or tag."""
    return tensor.flatten() if form.axis is None else tensor.movedim(form.axis + 1, -1).reshape(-1, CLASSES)


def draw_labels(form):
    """As the data set has them, and as rows. Tags begin with one-hot samples, which a small batch is misled by."""
    shape = (SAMPLES, *form.shape)
    if form.kind in ("tags", "binary"):
        labels = (torch.rand(shape) < 0.4).long()
        if form.shape == (CLASSES,):
            labels[:4] = torch.eye(CLASSES)[[0, 1, 2, 0]]
    elif form.kind == "soft":
        labels = torch.randn(shape).softmax(form.axis + 1)
    else:
        labels = torch.randn(shape).argmax(form.axis + 1)
        labels = F.one_hot(labels, CLASSES).movedim(-1, form.axis + 1) if form.kind == "one-hot" else labels
    if form.ignored is not None:
        labels[4:] = labels[4:].masked_fill(torch.rand(labels[4:].shape) < 0.3, form.ignored)
    rows = labels.flatten() if form.kind == "classes" else as_rows(form, labels)
    return labels.reshape(SAMPLES, *(labels.shape[1:] if form.label_shape is None else form.label_shape)).to(
        form.dtype
    ), rows


def true_loss(form, logits, rows, weight=None):
    logits = as_rows(form, logits)
    if form.kind == "classes":
        return F.cross_entropy(logits, rows, weight, ignore_index=-100 if form.ignored is None else form.ignored)
    if form.kind in ("one-hot", "soft"):
        return F.cross_entropy(logits, rows.float(), weight)
    kept = rows != (form.ignored or -100)
    if form.kind == "binary":
        return F.cross_entropy(torch.stack([0 * logits, logits], 1)[kept], rows[kept], weight)
    return F.binary_cross_entropy_with_logits(logits, rows.float() * kept, weight, reduction="none")[kept].mean()


def true_metrics(form, logits, rows):
    logits = as_rows(form, logits).detach()
    scores = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score}
    predicted = (logits > 0).long() if form.kind in ("tags", "binary") else logits.argmax(1)
    rows = rows.argmax(1) if form.kind in ("one-hot", "soft") else rows
    kept = rows != (-100 if form.ignored is None else form.ignored)
    pair = (rows * kept, predicted * kept) if form.kind == "tags" else (rows[kept], predicted[kept])
    values = {name: score(*pair, average="macro", zero_division=0) for name, score in scores.items()}
    return values | {"accuracy": sk.accuracy_score(rows[kept], predicted[kept])}


def ways(form):
    """Each has the trainer's arguments, the model's last function, and the weights of the classes."""
    ignoring = {} if form.ignored is None else {"ignore_index": form.ignored}
    weight = torch.tensor([1.0, 4.0, 0.5][: 2 if form.kind == "binary" else 3])
    yield "task", {"task": Classifier(**ignoring)}, None, None
    yield "weighted task", {"task": Classifier(weight=weight.tolist(), **ignoring)}, None, weight
    if form.kind in ("classes", "one-hot", "soft"):
        yield "module", {"criterion": nn.CrossEntropyLoss(**ignoring)}, None, None
        yield "function", {"criterion": functools.partial(F.cross_entropy, weight=weight, **ignoring)}, None, weight
    elif form.ignored is None:
        yield "logits", {"criterion": nn.BCEWithLogitsLoss()}, None, None
        yield "probabilities", {"criterion": nn.BCELoss()}, torch.sigmoid, None
        own = {"criterion": lambda made, labels: F.binary_cross_entropy(made, labels.float().view_as(made))}
        yield "own criterion", own, torch.sigmoid, None


@pytest.mark.parametrize("name", FORMS)
def test_each_ordinary_form_gives_torchs_update_and_scikit_learns_metrics(name, warnings_of):
    form = FORMS[name]
    torch.manual_seed(list(FORMS).index(name))
    inputs, (labels, rows) = torch.randn(SAMPLES, 4), draw_labels(form)
    samples = TensorDataset(inputs, labels)
    for (way, given, end, weight), size in itertools.product(ways(form), (1, 3, SAMPLES)):
        model = Shaping(form.shape, end)
        plain = Shaping(form.shape)
        plain.load_state_dict(model.state_dict())
        true_loss(form, plain(inputs), rows, weight).backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        sizes = {"batch_size": size, "eval_batch_size": size, "grad_accum_steps": SAMPLES, "shuffle": False}
        job = {"train_dataset": samples, "eval_dataset": samples, "save_checkpoints": False, "save_best_after": 99}
        got = fit(model, **given, **sizes, **job, metrics=METRICS).history[0]["eval"]
        logits = plain(inputs)
        expected = {"loss": true_loss(form, logits, rows, weight).item(), **true_metrics(form, logits, rows)}
        assert got == pytest.approx(expected, abs=1e-5), (way, size)
        same(model, plain, exact=False)
    assert warnings_of() == []


@pytest.mark.parametrize("name", FORMS)
def test_an_evaluation_alone_measures_a_step_of_the_users_rightly(name):
    form = FORMS[name]
    torch.manual_seed(0)
    inputs, (labels, rows), model = torch.randn(SAMPLES, 4), draw_labels(form), Shaping(form.shape)
    task = Classifier(ignore_index=-100 if form.ignored is None else form.ignored)
    step = {"eval_step": lambda batch, trainer: {"logits": trainer.model(batch[0])}}
    got = make(model, task=task, **step, metrics=METRICS, eval_batch_size=1).evaluate(TensorDataset(inputs, labels))
    assert got == pytest.approx(true_metrics(form, model(inputs), rows))


def answers(*shape):
    return (torch.rand(SAMPLES, *shape) < 0.5).float()


@pytest.mark.parametrize(
    ("shape", "labels", "given", "words"),
    [
        ((1, 4, 2), lambda: 255 * answers(1, 4, 2), {"task": Classifier()}, "One is 255"),
        ((1,), lambda: 2 * answers() - 1, {"criterion": nn.BCEWithLogitsLoss()}, "One is -1"),
        ((1,), lambda: answers(1), {"criterion": nn.CrossEntropyLoss()}, "always 0"),
        ((3,), lambda: torch.rand(SAMPLES, 3), {"task": Classifier()}, "multilabel=True"),
        ((3,), lambda: 2 * torch.rand(SAMPLES), {"task": Classifier()}, "Regressor"),
        ((3,), lambda: answers().long(), {"task": Classifier(multilabel=True)}, "for each tag"),
        ((3,), lambda: answers().long(), {"task": Classifier(weight=[1, 2])}, "2 value"),
        ((3,), lambda: answers(2).long(), {"task": Classifier()}, "shape"),
        ((4, 2), lambda: answers(2, 4), {"task": Regressor()}, "shape"),
        ((3,), lambda: answers(1), {"criterion": nn.MSELoss()}, "shape"),
        ((4, 2), lambda: answers(4, 2), {"criterion": nn.BCEWithLogitsLoss(), "metrics": ["f1"]}, "axis of size 1"),
        ((1,), answers, {"task": Classifier(), "end": torch.sigmoid}, "ends in a sigmoid"),
    ],
)
def test_what_leaves_doubt_is_refused_before_the_first_update(shape, labels, given, words):
    torch.manual_seed(0)
    given = dict(given)
    model = Shaping(shape, given.pop("end", None))
    start = copy.deepcopy(model)
    with pytest.raises(SettingError, match=words):
        fit(model, train_dataset=TensorDataset(torch.randn(SAMPLES, 4), labels()), **given)
    same(model, start)


@pytest.mark.parametrize("criterion", [nn.MSELoss(), F.l1_loss, nn.HuberLoss()])
@pytest.mark.parametrize(("shape", "label_shape"), [((1,), ()), ((), (1,))])
def test_a_column_is_not_broadcast_against_a_row(criterion, shape, label_shape):
    inputs, labels, model = torch.randn(SAMPLES, 4), torch.randn(SAMPLES), Shaping(shape)
    samples, made = TensorDataset(inputs, labels.reshape(SAMPLES, *label_shape)), model(inputs).flatten().detach()
    got = make(model, criterion=criterion, metrics=["rmse"], eval_batch_size=4).evaluate(samples)
    expected = {"loss": criterion(made, labels).item(), "rmse": sk.root_mean_squared_error(labels, made)}
    assert got == pytest.approx(expected)


def test_tags_stay_tags_in_a_batch_of_one_hot_rows_also_after_a_resume():
    inputs, labels = torch.randn(8, 4), torch.eye(3)[[0, 1, 2, 0, 1, 2, 0, 1]]
    labels[0, 1] = 1
    job = {"task": Classifier(), "train_dataset": TensorDataset(inputs, labels), "batch_size": 2, "shuffle": False}
    model = nn.Linear(4, 3)
    plain, unbroken = copy.deepcopy(model), fit(copy.deepcopy(model), **job)
    for x, y in zip(inputs.split(2), labels.split(2), strict=True):
        F.binary_cross_entropy_with_logits(plain(x), y).backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        plain.zero_grad()
    same(unbroken.model, plain, exact=False)
    stopped = fit(model, **job, max_updates=2)
    continued = fit(nn.Linear(4, 3), **job, max_updates=99, continue_path=stopped.output_path)
    assert outcome(continued)["model"] == outcome(unbroken)["model"]


def test_tags_that_show_too_late_stop_the_run():
    labels = torch.eye(3)[torch.arange(400) % 3]
    labels[-1] = 1
    with pytest.raises(SettingError, match="multilabel=True"):
        fit(nn.Linear(4, 3), task=Classifier(), train_dataset=TensorDataset(torch.randn(400, 4), labels), shuffle=False)


def test_the_class_axis_holds_for_a_batch_with_as_many_frames_as_classes():
    batches = [(torch.randn(2, 4, frames), torch.randint(3, (2, frames))) for frames in (5, 3)]
    model = nn.Conv1d(4, 3, 1)
    losses = [F.cross_entropy(model(x), y, reduction="sum") for x, y in batches]
    assert make(model, task=Classifier(), eval_loader=batches).evaluate()["loss"] == pytest.approx(
        sum(losses).item() / 16
    )


def test_trainers_that_share_a_task_each_have_their_own_problem():
    task, inputs, classes = Classifier(), torch.randn(6, 4), torch.eye(3)[[0, 1, 2, 0, 1, 2]]
    tags, model = classes.index_fill(1, torch.tensor([0]), 1), nn.Linear(4, 3)
    first, second = (make(model, task=task, eval_loader=[(inputs, each)]) for each in (tags, classes))
    got = [each.evaluate()["loss"] for each in (first, second, first)]
    by_tag, by_class = F.binary_cross_entropy_with_logits(model(inputs), tags), F.cross_entropy(model(inputs), classes)
    assert got == pytest.approx([by_tag.item(), by_class.item(), by_tag.item()])


@pytest.mark.slow
def test_a_models_problem_type_settles_one_hot_labels():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {
        "vocab_size": 9,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = BertConfig(**sizes, num_labels=3, problem_type="multi_label_classification")
    model, batch = (
        BertForSequenceClassification(config).eval(),
        {"input_ids": torch.randint(9, (3, 4)), "labels": torch.eye(3)},
    )
    assert make(model, task=Classifier(), eval_loader=[batch]).evaluate()["loss"] == pytest.approx(
        model(**batch).loss.item()
    )


class Squashed(nn.Linear):
    def forward(self, x):
        return torch.sigmoid(super().forward(x))


@pytest.mark.parametrize("cls", [Squashed, nn.Linear])
@pytest.mark.parametrize("way", ["evaluation alone", "detached"])
def test_outputs_without_a_graph_are_told_from_logits_that_lie_between_0_and_1(cls, way):
    def dice(outputs, labels):
        shares = outputs if cls is Squashed else outputs.sigmoid()
        return 1 - (shares * labels).sum() / (shares + labels).sum()

    def step(batch, trainer):
        return {"loss": dice(outputs := model(batch[0]), batch[1]), "logits": outputs.detach()}

    inputs = torch.linspace(0.05, 0.95, SAMPLES)[:, None]
    model, dataset = cls(1, 1), TensorDataset(inputs, (inputs > 0.3).float())
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([-0.4 * (cls is Squashed)])})
    if way == "detached":
        measured = fit(model, train_step=step, train_dataset=dataset, metrics=["accuracy"], lr=STILL).history[0][
            "train"
        ]
    else:
        measured = make(model, criterion=dice, metrics=["accuracy"]).evaluate(dataset)
    expected = sk.accuracy_score(inputs > 0.3, model(inputs) > 0.5 * (cls is Squashed))
    assert measured["accuracy"] == pytest.approx(expected)


def test_a_softmax_gives_classes_also_under_a_binary_criterion():
    model, labels = nn.Sequential(nn.Linear(4, CLASSES), nn.Softmax(1)), torch.arange(SAMPLES) % CLASSES
    dataset = TensorDataset(inputs := torch.randn(SAMPLES, 4), F.one_hot(labels).float())
    measured = make(model, criterion=nn.BCELoss(), metrics=["accuracy"]).evaluate(dataset)
    assert measured["accuracy"] == pytest.approx(sk.accuracy_score(labels, model(inputs).argmax(1)))
