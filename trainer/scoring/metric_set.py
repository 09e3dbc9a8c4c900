"""What is measured from a step's result."""

import contextlib
import copy
import functools
import inspect
import math
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainer.core import batches
from trainer.core.methods import takes_positional
from trainer.core.problem import LabelFinder, Problem
from trainer.errors import SettingError, unknown
from trainer.metrics import BY_NAME, MeanMetric, accuracy, accuracy_in, rmse
from trainer.scoring import class_scores, direction
from trainer.scoring.averages import PART, Term
from trainer.scoring.whole_set import WholeSetMetric

OPTIMIZER_LOSS = re.compile(r"loss_\d+")
_NESTED_TEXTS = re.compile(r"([\w.]*(Sequence|[Ll]ist)\[){2}str]]")
_USUAL_KEYS = ["logits", "labels"]


@dataclass(frozen=True)
class _Entry:
    """A metric, with the keys under which a step's result holds its inputs."""

    metric: Any
    prediction_key: str = "logits"
    label_key: str = "labels"
    problem: Problem | None = None  # of a built-in metric on classes


class MetricSet:
    """The task's metrics and the user's. Metric objects hold state only during an evaluation."""

    def __init__(
        self,
        from_task: Any,
        given: Any,
        device: torch.device,
        optimizers: int,
        labels: LabelFinder,
        object_keys: Sequence[str] = (),
        shifts_for_all: bool = False,
    ) -> None:
        """`object_keys` are what a metric object is fed unless it names its own.

        Where the loss shifts the labels, so do the built-in metrics, and with `shifts_for_all` the user's too.
        """
        self.is_default_step = False  # whose result has the labels as the batch has them
        self._labels = labels
        self._shifts_for_all = shifts_for_all
        own = _entries(given, labels.problem, object_keys)
        self._entries = entries = _entries(from_task, labels.problem, object_keys) | own
        self.names = list(entries)
        self._asked_for = set(own)  # a task's metrics give way to a step that does not feed them
        self._optimizers = optimizers
        self._sums = {name: entry for name, entry in entries.items() if isinstance(entry.metric, MeanMetric)}
        self._objects = {name: entry for name, entry in entries.items() if name not in self._sums}
        self.keys = {key for entry in entries.values() for key in (entry.prediction_key, entry.label_key)}
        on_outputs = [each for each in entries.values() if each.prediction_key not in object_keys[:1]]
        self._fed_in_evaluation = [each for each in on_outputs if getattr(each.metric, "terms", True)]
        self._fed_in_training = [each for each in self._fed_in_evaluation if isinstance(each.metric, MeanMetric)]
        self.has_classes = any(entry.problem is labels.problem for entry in entries.values())
        self._not_scalars = {"outputs", "logits", "labels", *self.keys}
        self._direction = {name: getattr(entry.metric, "higher_is_better", None) for name, entry in entries.items()}
        for entry in self._objects.values():
            if isinstance(entry.metric, torch.nn.Module):
                entry.metric.to(device)

    @property
    def has_objects(self) -> bool:
        return bool(self._objects)

    def reads_outputs(self, training: bool, built_in: bool = True) -> bool:
        """Whether any metric does, or any that is not `built_in`. Generated texts are no outputs of the step."""
        fed = self._fed_in_training if training else self._fed_in_evaluation
        return bool(fed) if built_in else not all(map(_is_built_in, fed))

    def try_out(self, result: dict[str, Any], batch: Any) -> None:
        """On a training step's result, with its graph: a built-in metric refuses now what it could not measure."""
        for name, entry in self._entries.items():
            pair = self._inputs(name, entry, result, batch, False, detached=False) if entry.problem else None
            if entry.problem and pair and name not in result and all(map(torch.is_tensor, pair)):
                entry.problem.decisions(*pair)
                if name in self._objects:
                    copy.deepcopy(entry.metric).update(*pair)

    def terms(self, result: dict[str, Any], batch: Any, weight: float, required: bool) -> list[Term]:
        """The sums to which one step adds. A training step need not return what the metrics are fed."""
        terms: list[Term] = []
        for name, value in result.items():
            if name in self._not_scalars:
                continue
            if isinstance(value, torch.Tensor):
                if value.ndim == 0:  # copied: a parameter would change later, as would the output of a CUDA graph
                    terms.append((name, value.detach().clone(), weight, False))
            elif isinstance(value, numbers.Real):
                terms.append((name, float(value), weight, False))
        for name, entry in self._sums.items():
            if (
                name not in result
                and entry.metric.terms is not None
                and (pair := self._inputs(name, entry, result, batch, required and name in self._asked_for))
            ):
                total, count = entry.metric.terms(*pair)
                terms.append((name, total, count, True))
        return terms

    def finish(self, means: dict[str, float]) -> dict[str, float]:
        """Add what follows from the means: the mean of the optimizers' losses, roots and exponentials."""
        for part in [name for name in means if PART in name]:
            whole = part.partition(PART)[0]
            means = {name: value for name, value in means.items() if name != part} | {
                whole: means.get(whole, 0.0) + means[part]
            }
        if self._optimizers > 1 and "loss" not in means:
            losses = [value for name, value in means.items() if OPTIMIZER_LOSS.fullmatch(name)]
            means = {"loss": sum(losses) / len(losses), **means} if losses else means
        for name, entry in self._sums.items():
            if (source := "loss" if entry.metric.terms is None else name) in means:
                means = {**means, name: entry.metric.finish(means[source])}
        return means

    def object_inputs(self, result: dict[str, Any], batch: Any) -> dict[str, Any]:
        return {name: self._inputs(name, entry, result, batch, True) for name, entry in self._objects.items()}

    def _inputs(
        self, name: str, entry: _Entry, result: dict[str, Any], batch: Any, required: bool, detached: bool = True
    ) -> list[Any] | None:
        keys = [entry.prediction_key, entry.label_key]
        pair: list[Any] = [result.get(key) for key in keys]
        for place, key in enumerate(keys):
            if pair[place] is None:
                outputs = result.get("outputs")
                named_outputs = batches.named_parts(outputs) or {}
                named = {**(batches.named_parts(batch) or {}), **named_outputs, **result}
                usual = {"labels": self._labels.of(batch), "logits": outputs if torch.is_tensor(outputs) else None}
                are_labels_of_loss = key == "labels" and usual[key] is not None and key not in named_outputs
                pair[place] = usual.get(key) if are_labels_of_loss or named.get(key) is None else named[key]
                if pair[place] is None:
                    if required:
                        raise ValueError(f"The metric {name!r} cannot be fed. " + unknown("result key", key, named))
                    return None
            if detached and isinstance(pair[place], torch.Tensor) and pair[place].requires_grad:
                pair[place] = pair[place].detach()
        may_shift = self._labels.problem.shifts and keys == _USUAL_KEYS and (self._shifts_for_all or entry.problem)
        return self._shifted(batch, *pair) if may_shift and all(map(torch.is_tensor, pair)) else pair

    def _shifted(self, batch: Any, predictions: torch.Tensor, labels: torch.Tensor) -> list[Any]:
        """Each position's prediction with the next label, unless a step of the user's has paired them already."""
        if not self.is_default_step:
            in_batch = self._labels.of(batch)
            if not (isinstance(in_batch, torch.Tensor) and torch.equal(in_batch, labels)):
                return [predictions, labels]
        places = labels.shape[-1] - 1
        return [predictions.narrow(labels.ndim - 1, 0, places), labels[..., 1:]]

    def twin(self) -> "MetricSet":
        """With metric objects of its own, to measure a part of the data."""
        twin = copy.copy(self)
        twin._objects = copy.deepcopy(self._objects)
        return twin

    def update_objects(self, inputs: dict[str, Any]) -> None:
        for name, (predictions, labels) in inputs.items():
            metric = self._objects[name].metric
            if isinstance(labels, list | tuple) and _takes_several_references(metric):
                labels = [[each] if isinstance(each, str) else each for each in labels]
            metric.update(
                _classes_second(predictions, labels) if hasattr(metric, "num_classes") else predictions, labels
            )

    def reset_objects(self) -> None:
        for entry in self._objects.values():
            entry.metric.reset()

    def compute_objects(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, entry in self._objects.items():
            with _without_own_sync(entry.metric):
                values.update(_flattened(name, entry.metric.compute()))
        return values

    def stated_mode(self, name: str) -> str | None:
        """Whether a measure is better at its "min" or its "max", by its metric's own statement or else by its name."""
        name = name if name in self._direction else name.rpartition("/")[2]  # of one evaluation set
        higher = self._direction.get(name)
        owner = max((each for each in self._objects if name.startswith(f"{each}_")), key=len, default=None)
        if higher is None and owner is not None:  # one may give several values, a loss among them
            part = direction.by_name(name.removeprefix(owner))
            higher = self._direction[owner] if part is None else part
        higher = direction.by_name(name) if higher is None else higher
        return None if higher is None else "max" if higher else "min"


def _is_built_in(entry: _Entry) -> bool:
    is_ours = entry.problem is not None or entry.metric is rmse
    return is_ours and [entry.prediction_key, entry.label_key] == _USUAL_KEYS


def _classes_second(logits: Any, labels: Any) -> Any:
    """As torchmetrics takes them. A tagger has them last."""
    are_last = torch.is_tensor(logits) and logits.ndim == 3 and logits.shape[:2] == getattr(labels, "shape", None)
    return logits.movedim(2, 1) if are_last and logits.shape[1] != logits.shape[2] else logits


def _takes_several_references(metric: Any) -> bool:
    """As BLEU does, which would take each letter of a bare string for a reference."""
    parameters = list(inspect.signature(metric.update).parameters.values())
    return len(parameters) > 1 and _NESTED_TEXTS.fullmatch(str(parameters[1].annotation)) is not None


def _named(name: str, problem: Problem) -> Any:
    if name.lower() in class_scores.NAMES:
        return class_scores.ClassScore(name.lower(), problem)
    if name.lower() not in BY_NAME:
        known = [*BY_NAME, *class_scores.NAMES]
        raise SettingError(unknown("metric", name, known) + " For others, pass a torchmetrics object.")
    return BY_NAME[name.lower()]


def _name_of(metric: Any) -> str:
    if isinstance(metric, str):
        return metric
    if isinstance(metric, functools.partial):
        return _name_of(metric.func)
    built_in = (name for name, each in BY_NAME.items() if each is metric)
    return next(built_in, str(getattr(metric, "__name__", type(metric).__name__)))


def _by_name(metrics: Sequence[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for each in metrics:
        if named.setdefault(name := _name_of(each), each) is not each and not isinstance(each, str):
            raise SettingError(f"Two metrics are called {name!r}. Pass a dict, with a name for each.")
    return named


def _entries(metrics: Any, runs_problem: Problem, object_keys: Sequence[str]) -> dict[str, _Entry]:
    if metrics is None:
        return {}
    if isinstance(metrics, str) or not (hasattr(metrics, "items") or isinstance(metrics, list | tuple)):
        metrics = [metrics]
    if not hasattr(metrics, "items"):
        metrics = _by_name(metrics)
    entries = {}
    for name, given in metrics.items():
        metric, *keys = given if isinstance(given, tuple) else (given,)
        problem = runs_problem if keys in ([], _USUAL_KEYS) else Problem()  # another head poses another
        if isinstance(metric, str):
            metric = _named(metric, problem)
        elif not (keys or isinstance(metric, MeanMetric)):
            keys = list(object_keys)
        usable = all(callable(getattr(metric, method, None)) for method in ("update", "compute", "reset"))
        if callable(metric) and not (usable or isinstance(metric, type)) and takes_positional(metric, 2):
            metric, usable = WholeSetMetric(metric), True
        if isinstance(metric, type) or not (usable or isinstance(metric, MeanMetric)) or len(keys) not in (0, 2):
            raise SettingError(
                f"The metric {name!r} must be a function of the predictions and the labels, an object with update, "
                f"compute and reset, or (metric, prediction key, label key), not {given!r:.80}."
            )
        is_on_classes = metric is accuracy or isinstance(metric, class_scores.ClassScore)
        metric = accuracy_in(problem) if metric is accuracy else metric
        prediction_key, label_key = keys or _USUAL_KEYS
        entry = _Entry(metric, prediction_key, label_key, problem if is_on_classes else None)
        entries[str(getattr(name, "value", name))] = entry
    return entries


@contextlib.contextmanager
def _without_own_sync(metric: Any) -> Iterator[None]:
    """The main process has been fed all of the data, so torchmetrics must not ask the others for more."""
    parts = metric.modules() if isinstance(metric, torch.nn.Module) else ()
    checks = [(part, part.distributed_available_fn) for part in parts if hasattr(part, "distributed_available_fn")]
    for part, _ in checks:
        vars(part)["distributed_available_fn"] = lambda: False
    try:
        yield
    finally:
        for part, check in checks:
            vars(part)["distributed_available_fn"] = check


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Numbers by name. An array stays whole."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            has_name = key == name or str(key).startswith(f"{name}_")
            yield from _flattened(str(key) if has_name else f"{name}_{key}", item)
    elif isinstance(value, tuple) and len(value) > 1:
        for place, item in enumerate(value):
            yield from _flattened(f"{name}_{place}", item)
    elif isinstance(value, list | tuple):
        yield from _flattened(name, value[0]) if len(value) == 1 else [(name, value)]
    elif isinstance(value, str):
        raise TypeError(f"The metric {name!r} must return numbers, not text. Many have an option such as output_dict.")
    elif math.prod(getattr(value, "shape", ())) == 1:
        yield name, float(value.item() if hasattr(value, "item") else value)
    else:
        yield name, batches.to_cpu(batches.cloned(value))
