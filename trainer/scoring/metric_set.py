"""What is measured from a step's result."""

import contextlib
import copy
import inspect
import logging
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainer.core import batches, torch_internals
from trainer.errors import SettingError, unknown
from trainer.metrics import BY_NAME, MeanMetric
from trainer.scoring import class_scores
from trainer.scoring.averages import Term

log = logging.getLogger("trainer")

OPTIMIZER_LOSS = re.compile(r"loss_\d+")
_NESTED_TEXTS = re.compile(r"([\w.]*(Sequence|[Ll]ist)\[){2}str]]")


@dataclass(frozen=True)
class _Entry:
    """A metric, with the keys under which a step's result holds its inputs."""

    metric: Any
    prediction_key: str = "logits"
    label_key: str = "labels"


class MetricSet:
    """The task's metrics and the user's. Metric objects hold state only during an evaluation."""

    def __init__(
        self,
        from_task: Any,
        given: Any,
        device: torch.device,
        optimizers: int,
        labels_of: Callable[[Any], Any],
        object_keys: Sequence[str] = (),
    ) -> None:
        """`object_keys` are what a metric object is fed unless it names its own."""
        self.loss_is_summed = False  # over the batch's items, so that losses add up where they would be averaged
        self._labels_of = labels_of
        entries = {**_entries(from_task, object_keys), **_entries(given, object_keys)}
        self.names = list(entries)
        self._asked_for = set(_entries(given))  # a task's metrics give way to a step that does not feed them
        self._optimizers = optimizers
        self._sums = {name: entry for name, entry in entries.items() if isinstance(entry.metric, MeanMetric)}
        self._objects = {name: entry for name, entry in entries.items() if name not in self._sums}
        keys = (key for entry in entries.values() for key in (entry.prediction_key, entry.label_key))
        self._not_scalars = {"outputs", "logits", "labels", *keys}
        self._direction = {name: getattr(entry.metric, "higher_is_better", None) for name, entry in entries.items()}
        for entry in self._objects.values():
            if isinstance(entry.metric, torch.nn.Module):
                entry.metric.to(device)

    @property
    def has_objects(self) -> bool:
        return bool(self._objects)

    def terms(self, result: dict[str, Any], batch: Any, weight: float, required: bool) -> list[Term]:
        """The sums to which one step adds. A training step need not return what the metrics are fed."""
        terms: list[Term] = []
        for name, value in result.items():
            if name in self._not_scalars:
                continue
            if isinstance(value, torch.Tensor):
                if value.ndim == 0:  # copied, unless the step made it: a parameter or buffer would change later
                    fresh = value.grad_fn is not None and not torch_internals.is_view(value)
                    terms.append((name, value.detach() if fresh else value.detach().clone(), weight, False))
            elif isinstance(value, numbers.Real):
                terms.append((name, float(value), weight, False))
        if self.loss_is_summed:
            terms = [(term[0], term[1], None, True) if _is_loss(term[0]) else term for term in terms]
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
        if self._optimizers > 1 and "loss" not in means:
            losses = [value for name, value in means.items() if OPTIMIZER_LOSS.fullmatch(name)]
            means = {"loss": sum(losses) / len(losses), **means} if losses else means
        for name, entry in self._sums.items():
            if (source := "loss" if entry.metric.terms is None else name) in means:
                means = {**means, name: entry.metric.finish(means[source])}
        return means

    def object_inputs(self, result: dict[str, Any], batch: Any) -> dict[str, Any]:
        return {name: self._inputs(name, entry, result, batch, True) for name, entry in self._objects.items()}

    def _inputs(self, name: str, entry: _Entry, result: dict[str, Any], batch: Any, required: bool) -> list[Any] | None:
        pair: list[Any] = [result.get(entry.prediction_key), result.get(entry.label_key)]
        for place, key in enumerate((entry.prediction_key, entry.label_key)):
            if pair[place] is None:
                outputs = result.get("outputs")
                named = {**(batches.named_parts(batch) or {}), **(batches.named_parts(outputs) or {}), **result}
                usual = {"labels": self._labels_of(batch), "logits": outputs if torch.is_tensor(outputs) else None}
                own_labels = (
                    key == "labels" and usual[key] is not None and key not in (batches.named_parts(outputs) or {})
                )  # as the loss finds them
                pair[place] = usual.get(key) if own_labels or named.get(key) is None else named[key]
                if pair[place] is None:
                    if required:
                        raise ValueError(f"The metric {name!r} cannot be fed. " + unknown("result key", key, named))
                    return None
            if isinstance(pair[place], torch.Tensor) and pair[place].requires_grad:
                pair[place] = pair[place].detach()
        return pair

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
            metric.update(predictions, labels)

    def reset_objects(self) -> None:
        for entry in self._objects.values():
            entry.metric.reset()

    def compute_objects(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, entry in self._objects.items():
            with _without_own_sync(entry.metric):
                values.update(_flattened(name, entry.metric.compute()))
        return values

    def mode_of(self, name: str) -> str:
        """Whether a measure is better at its "min" or its "max"."""
        name = name if name in self._direction else name.rpartition("/")[2]  # of one evaluation set
        owners = (each for each in self._objects if name.startswith(f"{each}_"))  # one may give several values
        is_part = name not in self._direction and not _sounds_bad(name)
        higher = self._direction.get(max(owners, key=len, default=name) if is_part else name)
        higher = getattr(BY_NAME.get(name), "higher_is_better", None) if higher is None else higher
        if higher is None and not _sounds_bad(name):
            log.warning("The lowest %s counts as the best. If higher is better, set target_mode='max'.", name)
        return "max" if higher else "min"


def _is_loss(name: str) -> bool:
    return name == "loss" or OPTIMIZER_LOSS.fullmatch(name) is not None


def _sounds_bad(name: str) -> bool:
    return "loss" in name.lower() or "err" in name.lower()


def _takes_several_references(metric: Any) -> bool:
    """As BLEU does, which would take each letter of a bare string for a reference."""
    parameters = list(inspect.signature(metric.update).parameters.values())
    return len(parameters) > 1 and _NESTED_TEXTS.fullmatch(str(parameters[1].annotation)) is not None


def _named(name: str) -> Any:
    if name.lower() in class_scores.NAMES:
        return class_scores.ClassScore(name.lower())
    if name.lower() not in BY_NAME:
        known = [*BY_NAME, *class_scores.NAMES]
        raise SettingError(unknown("metric", name, known) + " For others, pass a torchmetrics object.")
    return BY_NAME[name.lower()]


def _entries(metrics: Any, object_keys: Sequence[str] = ()) -> dict[str, _Entry]:
    if metrics is None:
        return {}
    if isinstance(metrics, str) or not (hasattr(metrics, "items") or isinstance(metrics, list | tuple)):
        metrics = [metrics]
    if not hasattr(metrics, "items"):
        names = {metric: name for name, metric in BY_NAME.items()}
        metrics = {
            each if isinstance(each, str) else names[each] if each in list(names) else type(each).__name__: each
            for each in metrics
        }
    entries = {}
    for name, given in metrics.items():
        metric, *keys = given if isinstance(given, tuple) else (given,)
        if isinstance(metric, str):
            metric = _named(metric)
        elif not (keys or isinstance(metric, MeanMetric)):
            keys = list(object_keys)
        usable = all(callable(getattr(metric, method, None)) for method in ("update", "compute", "reset"))
        if isinstance(metric, type) or not (usable or isinstance(metric, MeanMetric)) or len(keys) not in (0, 2):
            raise SettingError(
                f"The metric {name!r} must be an object with update, compute and reset, "
                f"or (metric, prediction key, label key), not {given!r:.80}."
            )
        entries[str(getattr(name, "value", name))] = _Entry(metric, *keys)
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


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}_{key}", item)
    else:
        yield name, float(value)
