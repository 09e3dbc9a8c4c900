"""Tasks: a loss, its metrics, and the number of items that the loss covers."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trainer.core import batches
from trainer.core.problem import IGNORED_LABEL, Arranged, Problem, Stated, in_one_shape
from trainer.errors import SettingError
from trainer.metrics import accuracy, perplexity, rmse

__all__ = ["Classifier", "JointTask", "LanguageModel", "Mean", "Regressor", "Seq2Seq", "Task"]

TARGET_MASKS = ("assistant_masks", "completion_mask")  # a batch's fields that are 1 at the tokens to train on


@dataclass(frozen=True)
class Mean:
    """In a step's result: a mean over `count` items. As the `loss`, it states the batch's weight.

    Args:
        value: The mean, as a scalar tensor or a number.
        count: What it was divided by, as a number or a scalar tensor.
    """

    value: Any
    count: Any

    def __post_init__(self) -> None:
        is_tensor = isinstance(self.count, torch.Tensor) and self.count.numel() == 1
        if not (is_tensor or (isinstance(self.count, numbers.Real) and 0 <= float(self.count) < math.inf)):
            raise ValueError(f"The count of a Mean must be a number of items, not {self.count!r:.80}.")


class Task:
    """Subclass it and define `compute_loss`.

    `batch_weight(batch)`, `split_batch(batch, parts)` and `count_tokens(batch)` are optional.
    """

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        """The mean loss of a batch, from the model's `outputs` and the batch's `labels`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_loss(outputs, labels).")

    def metrics(self) -> Mapping[str, Any]:
        """What to measure, in the form of the trainer's `metrics` argument."""
        return {}

    def labels(self, batch: Any) -> Any:
        """The labels in `batch`, where they are not in the usual place. None leaves the choice to the trainer."""
        return None


class JointTask(Task):
    """A loss across samples, such as a contrastive one. Subclass it, and define `encode` and `joint_loss`.

    However an update is cut, by accumulation, over processes or to fit memory, the loss gets all of its rows.
    """

    def encode(self, model: Any, batch: Any) -> tuple[torch.Tensor, ...]:
        """Run the `model` on the `batch`, and return tensors with a row for each sample."""
        raise NotImplementedError(f"{type(self).__name__} must define encode(model, batch).")

    def joint_loss(self, *encoded: torch.Tensor) -> torch.Tensor:
        """The loss of the `encoded` rows of a whole update, or of a batch in evaluation."""
        raise NotImplementedError(f"{type(self).__name__} must define joint_loss(*encoded).")


def logits_of(outputs: Any) -> Any:
    """The predictions among a model's outputs."""
    if isinstance(outputs, torch.Tensor):
        return outputs
    if isinstance(outputs, tuple | list) and outputs and not hasattr(outputs, "logits"):
        return outputs[1] if len(outputs) > 1 and getattr(outputs[0], "ndim", None) == 0 else outputs[0]  # after a loss
    return outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)


def _required(task: Task, outputs: Any, labels: Any) -> torch.Tensor:
    logits = logits_of(outputs)
    if not isinstance(logits, torch.Tensor):
        raise ValueError(f"{type(task).__name__} needs the model to return a tensor, or a mapping with 'logits'.")
    if not isinstance(labels, torch.Tensor):
        raise ValueError(f"{type(task).__name__} needs labels: a batch with a 'labels' tensor, or (inputs, labels).")
    return logits


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), targets.flatten().long(), ignore_index=IGNORED_LABEL)


def count_labels(labels: torch.Tensor, ignored: int = IGNORED_LABEL) -> int:
    if labels.ndim == 1 and labels.is_cpu:  # on so few, a list takes a tenth of the time of torch's kernels
        values = labels.tolist()
        return len(values) - values.count(ignored)
    if labels.ndim == 1 and ignored == IGNORED_LABEL:
        return labels.numel()  # counting would wait for the device at each step, and a sample's label is seldom ignored
    return int((labels.to(torch.promote_types(labels.dtype, torch.int32)) != ignored).sum())


def count_classes(labels: Any, ignored: int, weight: torch.Tensor | None, problem: Problem) -> float | None:
    """What a mean loss over these labels is divided by: their number, or the sum of their classes' `weight`."""
    if not isinstance(labels, torch.Tensor) or not labels.ndim:
        return None
    if weight is None:
        return count_labels(labels, ignored)
    counted = labels[labels.float() != ignored].double()
    if not counted.numel():
        return 0
    if problem.labels_each_class(labels, len(weight)):
        return counted.numel()  # torch does not divide by the weights of such labels
    if not 0 <= counted.min() <= counted.max() < len(weight):
        return None  # these are not yet the labels that the loss will get
    return float(weight.detach().to(labels.device)[counted.round().long()].sum())


def count_input_ids(batch: Any) -> int | None:
    """The items of `input_ids` that `attention_mask` does not hide. None if the batch has no `input_ids`."""
    named = batches.named_parts(batch) or {}
    if (tokens := named.get("input_ids")) is None:
        return None
    total, mask = _size(tokens), named.get("attention_mask")
    if mask is None or _size(mask) != total:  # a mask of pairs, as for packed documents, hides no padding
        return total
    parts = batches.leaves(mask)
    return sum(int(each.count_nonzero() if torch.is_tensor(each) else np.count_nonzero(each)) for each in parts)


def _size(values: Any) -> int:
    return sum(math.prod(getattr(each, "shape", ())) for each in batches.leaves(values))


class CountingTask(Task):
    """A task whose loss is a mean over labels. The trainer finds them, for the loss, the weight and the metrics."""

    _problem: Problem | None = None  # that of the run which is using the task

    def _stated(self) -> Stated:
        return Stated()

    def _current_problem(self) -> Problem:
        """Outside a run, each batch is judged by itself."""
        return self._problem or Problem(self._stated())

    def count_items(self, labels: Any) -> float | None:
        """How many of the `labels` the loss is a mean over. None leaves the batch to count for its samples."""
        raise NotImplementedError

    def batch_weight(self, batch: Any) -> float | None:
        """The number of items that the `batch`'s mean loss covers."""
        labels = self.labels(batch)
        return self.count_items(batches.labels_of(batch) if labels is None else labels)


class Classifier(CountingTask):
    """Cross-entropy and accuracy, for classes or tags, of a sample or of each of its tokens, frames or pixels.

    A single logit means two classes. With several tags, the accuracy is per tag.

    Args:
        label_smoothing: The share of each label that is spread over all classes.
        weight: A number for each class or tag, as torch's losses take it. A single logit has two classes.
        ignore_index: The label that the loss and the metrics leave out.
        multilabel: Whether a sample may have any number of tags. None goes by the model's `problem_type`, else by the
            first batches.
    """

    # For a subclass with a constructor of its own
    weight: torch.Tensor | None = None
    ignore_index = IGNORED_LABEL
    multilabel: bool | None = None

    def __init__(
        self,
        label_smoothing: float = 0.0,
        *,
        weight: torch.Tensor | Sequence[float] | None = None,
        ignore_index: int = IGNORED_LABEL,
        multilabel: bool | None = None,
    ) -> None:
        if not isinstance(multilabel, bool | None) or not isinstance(ignore_index, int):
            raise SettingError(
                f"multilabel must be True, False or None, and ignore_index a whole number, not {multilabel!r:.40} and "
                f"{ignore_index!r:.40}."
            )
        self.label_smoothing = label_smoothing
        self.weight = None if weight is None else torch.as_tensor(weight).detach().flatten()
        self.ignore_index = ignore_index
        self.multilabel = multilabel

    def _stated(self) -> Stated:
        return Stated(self.multilabel, is_binary=self.multilabel, ignore_index=self.ignore_index)

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        problem = self._current_problem()
        pair = problem.arrange(_required(self, outputs, labels), labels)
        if pair.is_binary and problem.gives_probabilities:
            raise SettingError(
                "Classifier takes logits, and the model ends in a sigmoid. Take that out, or pass "
                "criterion=nn.BCELoss() in place of the task."
            )
        if pair.is_binary:
            return self._binary_loss(pair)
        if self.multilabel:
            raise SettingError(
                f"With multilabel=True the labels must have the outputs' shape, with a 0 or 1 for each tag. They have "
                f"the shape {list(labels.shape)}."
            )
        weight = self._weight_for(pair.outputs, pair.outputs.shape[1])
        logits = pair.outputs if weight is None else pair.outputs.to(weight.dtype)
        if pair.labels.is_floating_point():
            return functional.cross_entropy(logits, pair.labels, weight, label_smoothing=self.label_smoothing)
        settings: dict[str, Any] = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
        if logits.ndim == 2:
            return functional.cross_entropy(logits, pair.labels, weight, **settings)
        # On CUDA, torch's own mean over tokens or pixels has no deterministic kernel.
        losses = functional.cross_entropy(logits, pair.labels, weight, reduction="none", **settings)
        is_counted = pair.labels != self.ignore_index
        shares = is_counted if weight is None else weight[pair.labels * is_counted] * is_counted
        return losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / shares.sum()

    def _binary_loss(self, pair: Arranged) -> torch.Tensor:
        logits = pair.outputs.to(torch.promote_types(pair.outputs.dtype, torch.float32))
        values = pair.labels.to(logits.dtype)
        shares = scales = (values != self.ignore_index).to(logits.dtype)
        values = values * shares
        if (weight := self._weight_for(logits, logits.shape[1] if pair.has_tags else 2)) is not None:
            if pair.has_tags:
                scales = shares * weight.reshape(-1, *[1] * (logits.ndim - 2))
            else:
                shares = scales = shares * weight[values.round().long()]
        targets = values * (1 - self.label_smoothing) + self.label_smoothing / 2
        return functional.binary_cross_entropy_with_logits(logits, targets, scales) / shares.mean()

    def _weight_for(self, logits: torch.Tensor, classes: int) -> torch.Tensor | None:
        if self.weight is None:
            return None
        if len(self.weight) != classes:
            raise SettingError(f"weight has {len(self.weight)} value(s), for {classes} classes or tags.")
        return self.weight.to(logits.device, torch.promote_types(logits.dtype, torch.float32), non_blocking=True)

    def metrics(self) -> Mapping[str, Any]:
        return {"accuracy": accuracy}

    def count_items(self, labels: Any) -> float | None:
        return count_classes(labels, self.ignore_index, self.weight, self._current_problem())


class Regressor(Task):
    """Mean squared error and its root."""

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        predictions, labels = in_one_shape(_required(self, outputs, labels), labels)
        if not labels.is_floating_point() or labels.dtype is torch.float64:
            labels = labels.to(torch.promote_types(predictions.dtype, torch.float32))
        return functional.mse_loss(predictions, labels)

    def metrics(self) -> Mapping[str, Any]:
        return {"rmse": rmse}


class GeneratingTask(CountingTask):
    """A task on text, whose evaluation may also generate."""

    tokenizer: Any = None
    generate_arguments: Mapping[str, Any] = MappingProxyType({})

    def _take_tokenizer(self, tokenizer: Any, generate_arguments: dict[str, Any]) -> None:
        if not callable(getattr(tokenizer, "batch_decode", None)):
            raise SettingError(
                f"{type(self).__name__} needs a tokenizer with batch_decode to generate, not {tokenizer!r:.80}."
            )
        self.tokenizer = tokenizer
        self.generate_arguments = generate_arguments

    def decode(self, tokens: torch.Tensor) -> list[str]:
        """A text for each row of `tokens`, without special and ignored ones."""
        rows = [[token for token in row if token != IGNORED_LABEL] for row in tokens.tolist()]
        return list(self.tokenizer.batch_decode(rows, skip_special_tokens=True))


class LanguageModel(GeneratingTask):
    """Cross-entropy and perplexity of tokens. Without labels, the inputs serve.

    Only the tokens that a batch's `assistant_masks` or `completion_mask` marks are trained on.

    Args:
        tokenizer: With one, metric objects are fed texts as under `Seq2Seq`. An evaluation then generates from all
            that comes before each row's last stretch of targets, which is the reference.
        shifted: Whether the labels are the next tokens already. None shifts them if they are the inputs.
        **generate_arguments: For the model's `generate`, as under `Seq2Seq`.
    """

    shifted: bool | None = None  # for a subclass with a constructor of its own

    def __init__(self, tokenizer: Any = None, *, shifted: bool | None = None, **generate_arguments: Any) -> None:
        if not isinstance(shifted, bool | None):
            raise SettingError(f"shifted must be True, False or None, not {shifted!r:.80}.")
        self.shifted = shifted
        if tokenizer is not None or generate_arguments:
            self._take_tokenizer(tokenizer, generate_arguments)

    def _stated(self) -> Stated:
        return Stated(is_shifted=self.shifted, class_axis=-1)

    def labels(self, batch: Any) -> Any:
        labels, named = batches.labels_of(batch), batches.named_parts(batch)
        if labels is not None:
            return labels
        if named is None:
            return batch[0] if isinstance(batch, list | tuple) else batch
        tokens, mask = named.get("input_ids"), named.get("attention_mask")
        return tokens if tokens is None or mask is None else tokens.masked_fill(mask == 0, IGNORED_LABEL)

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        logits = _required(self, outputs, labels)
        return token_loss(logits, self._current_problem().targets(labels))

    def metrics(self) -> Mapping[str, Any]:
        return {"perplexity": perplexity}

    def count_items(self, labels: Any) -> float | None:
        first = 1 if self._current_problem().shifts else 0
        return None if labels is None else count_labels(torch.as_tensor(labels)[..., first:])

    def count_tokens(self, batch: Any) -> int | None:
        """For a `batch` without names, whose first part is the tokens."""
        tokens = batch[0] if isinstance(batch, list | tuple) and batch else batch
        return tokens.numel() if isinstance(tokens, torch.Tensor) else None


class Seq2Seq(GeneratingTask):
    """An encoder-decoder's own loss, as a mean over the target tokens. An evaluation also generates.

    Metric objects are fed the decoded `predictions` and `references`, as lists of strings.

    Args:
        tokenizer: Anything with `batch_decode`, such as a tokenizer or a processor. It is exported with the model.
        **generate_arguments: For the model's `generate`. Unless they or the model set a length, it is 256 new tokens.
    """

    def __init__(self, tokenizer: Any, **generate_arguments: Any) -> None:
        self._take_tokenizer(tokenizer, generate_arguments)

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        return token_loss(_required(self, outputs, labels), labels)

    def count_items(self, labels: Any) -> float | None:
        return count_labels(labels) if isinstance(labels, torch.Tensor) else None
