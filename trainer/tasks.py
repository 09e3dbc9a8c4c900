"""Tasks: a loss, its metrics, and the number of items that the loss covers."""

import ctypes
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trainer.core import batches
from trainer.errors import SettingError
from trainer.metrics import IGNORED_LABEL, accuracy, class_axis, is_binary, perplexity, rmse

__all__ = ["Classifier", "LanguageModel", "Regressor", "Seq2Seq", "Task"]

_FEW_BYTES = 4096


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


def _surely_lacks(labels: torch.Tensor, value: int) -> bool:
    """A search through a few labels' bytes. Starting a kernel for them costs a fiftieth of a small model's step."""
    is_plain = type(labels) is torch.Tensor and labels.is_cpu and labels.layout is torch.strided
    if not (is_plain and labels.dtype is torch.int64 and labels.nbytes <= _FEW_BYTES and labels.is_contiguous()):
        return False
    return int(value).to_bytes(8, sys.byteorder, signed=True) not in ctypes.string_at(labels.data_ptr(), labels.nbytes)


def count_labels(labels: torch.Tensor, ignored: int = IGNORED_LABEL) -> int:
    if _surely_lacks(labels, ignored):
        return labels.numel()
    if labels.is_cpu and labels.dtype is torch.int64 and not labels.is_pinned():
        return int(np.count_nonzero(np.from_dlpack(labels) != ignored))  # a third of torch's time, on so few values
    if labels.ndim == 1 and not labels.is_cpu and ignored == IGNORED_LABEL:
        return labels.numel()  # counting would wait for the device at each step, and a sample's label is seldom ignored
    return int((labels.to(torch.promote_types(labels.dtype, torch.int32)) != ignored).sum())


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

    def count_items(self, labels: Any) -> float | None:
        """How many of the `labels` the loss is a mean over. None leaves the batch to count for its samples."""
        raise NotImplementedError

    def batch_weight(self, batch: Any) -> float | None:
        """The number of items that the `batch`'s mean loss covers."""
        labels = self.labels(batch)
        return self.count_items(batches.labels_of(batch) if labels is None else labels)


class Classifier(CountingTask):
    """Cross-entropy and accuracy. A single logit per sample means two classes; the label -100 is ignored.

    Args:
        label_smoothing: The share of each label that is spread over all classes.
    """

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        logits = _required(self, outputs, labels)
        if is_binary(logits, labels):
            counted = (labels != IGNORED_LABEL).to(logits.dtype)
            targets = labels.to(logits.dtype) * counted * (1 - self.label_smoothing) + self.label_smoothing / 2
            mean = functional.binary_cross_entropy_with_logits(logits.reshape(labels.shape), targets, counted)
            return torch.div(mean, counted.mean(dtype=mean.dtype))
        if labels.shape != logits.shape:
            labels = labels if labels.dtype is torch.int64 else labels.long()
            logits = logits if class_axis(logits, labels) == 1 else logits.movedim(-1, 1)
        return functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)

    def metrics(self) -> Mapping[str, Any]:
        return {"accuracy": accuracy}

    def count_items(self, labels: Any) -> float | None:
        if not isinstance(labels, torch.Tensor) or not labels.ndim:
            return None
        has_probabilities = labels.is_floating_point() and labels.numel() != len(labels)
        return None if has_probabilities else count_labels(labels)


class Regressor(Task):
    """Mean squared error and its root."""

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        predictions = _required(self, outputs, labels)
        if predictions.squeeze().shape != labels.squeeze().shape:
            raise ValueError(f"The predictions have shape {list(predictions.shape)}, the labels {list(labels.shape)}.")
        if not labels.is_floating_point() or labels.dtype is torch.float64:
            labels = labels.to(torch.promote_types(predictions.dtype, torch.float32))
        return functional.mse_loss(predictions.reshape(labels.shape), labels)

    def metrics(self) -> Mapping[str, Any]:
        return {"rmse": rmse}


class LanguageModel(CountingTask):
    """Next-token cross-entropy and perplexity. The labels are shifted here; without any, the inputs serve."""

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
        # Shifting the labels, and not the logits, saves a copy of the largest tensor in the step.
        following = functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)
        return functional.cross_entropy(logits.flatten(0, -2), following.flatten().long(), ignore_index=IGNORED_LABEL)

    def metrics(self) -> Mapping[str, Any]:
        return {"perplexity": perplexity}

    def count_items(self, labels: Any) -> float | None:
        return None if labels is None else count_labels(torch.as_tensor(labels)[..., 1:])

    def count_tokens(self, batch: Any) -> int | None:
        """For a `batch` without names, whose first part is the tokens."""
        tokens = batch[0] if isinstance(batch, list | tuple) and batch else batch
        return tokens.numel() if isinstance(tokens, torch.Tensor) else None


class Seq2Seq(CountingTask):
    """An encoder-decoder's own loss, as a mean over the target tokens. An evaluation also generates.

    Metric objects are fed the decoded `predictions` and `references`, as lists of strings.

    Args:
        tokenizer: Anything with `batch_decode`, such as a tokenizer or a processor. It is exported with the model.
        **generate_arguments: For the model's `generate`. Unless they or the model set a length, it is 256 new tokens.
    """

    def __init__(self, tokenizer: Any, **generate_arguments: Any) -> None:
        if not callable(getattr(tokenizer, "batch_decode", None)):
            raise SettingError(f"Seq2Seq needs a tokenizer with batch_decode, not {tokenizer!r:.80}.")
        self.tokenizer = tokenizer
        self.generate_arguments = generate_arguments

    def compute_loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        logits = _required(self, outputs, labels)
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), ignore_index=IGNORED_LABEL)

    def count_items(self, labels: Any) -> float | None:
        return count_labels(labels) if isinstance(labels, torch.Tensor) else None

    def decode(self, tokens: torch.Tensor) -> list[str]:
        """A text for each row of `tokens`, without special and ignored ones."""
        rows = [[token for token in row if token != IGNORED_LABEL] for row in tokens.tolist()]
        return list(self.tokenizer.batch_decode(rows, skip_special_tokens=True))
