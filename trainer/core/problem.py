"""What kind of problem a run's outputs and labels are. The loss and the built-in metrics all ask here."""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from trainer.core.sigmoids import SigmoidWatch
from trainer.core.table import Stateful
from trainer.errors import SettingError

IGNORED_LABEL = -100

_STATE_THE_KIND = "Say which it is: Classifier(multilabel=True) for any number of tags, or False for one class."


class Stated(NamedTuple):
    """What the task, the criterion and the model say of the problem. None is what they leave open."""

    multilabel: bool | None = None
    is_binary: bool | None = None  # each output answers a question of its own, by yes or no
    ignore_index: int = IGNORED_LABEL
    class_axis: int | None = None  # where the shapes would fit two
    gives_probabilities: bool | None = None
    is_shifted: bool | None = True  # each label stands where it is predicted. If not, it stands one place later.
    is_causal: bool = False  # the model predicts the next token


class Arranged(NamedTuple):
    """Outputs and labels in the form that torch's losses take."""

    outputs: Tensor  # with any classes or tags on axis 1
    labels: Tensor  # class indices, or else of the outputs' shape
    is_binary: bool = False
    has_tags: bool | None = False  # several answers side by side. None if the shape leaves that open.


class Decisions(NamedTuple):
    """The predicted and the true classes or answers, and which of them count."""

    predicted: Tensor
    true: Tensor
    counted: Tensor
    has_tags: bool | None = False


class Problem(Stateful):
    """Goes by what is `stated`, then by the shapes, and by the values only where those leave no doubt.

    What the values have told is the state. It holds for the whole run, also for a batch that could be read otherwise.
    """

    def __init__(self, stated: Stated | None = None) -> None:
        self.stated = stated or Stated()
        self.sigmoids = SigmoidWatch()
        self._has_tags: bool | None = None  # in labels of the outputs' shape, which are otherwise shares of classes
        self._axis: int | None = None  # of the classes or tags: 1 or -1
        self._ends_in_sigmoid: bool | None = None
        self._is_shifted: bool | None = None
        self._has_settled_shift = False
        self._has_checked_values = False
        self._labels_each_class: bool | None = None  # and not each item, with a number or a yes

    # Classes and tags

    def arrange(self, outputs: Tensor, labels: Tensor) -> Arranged:
        """Decide what the pair is, or refuse it. Axes of size 1 may differ between the two."""
        if (
            labels.dtype is torch.int64
            and outputs.ndim == 2
            and outputs.shape[:1] == labels.shape
            and outputs.shape[1] > 1
        ):
            return Arranged(outputs, labels)
        is_numbered = outputs.numel() != labels.numel()
        pair = self._with_class_indices(outputs, labels) if is_numbered else self._with_label_each(outputs, labels)
        self._labels_each_class = not is_numbered and (not pair.is_binary or bool(pair.has_tags))
        return pair

    def labels_each_class(self, labels: Tensor, classes: int) -> bool:
        """For a batch's weight, which is needed before its outputs. Until any were seen, the labels' look must do."""
        if self._labels_each_class is not None or labels.ndim < 2:
            return bool(self._labels_each_class) and labels.ndim > 1
        are_shares = labels.is_floating_point() and -1 in _axes_of_shares(labels)
        is_last = labels.ndim == 3 and labels.shape[-1] == classes and (self.stated.multilabel or are_shares)
        return bool(labels.shape[1] == classes or is_last) and not (labels.float() > 1).any()

    def _with_label_each(self, outputs: Tensor, labels: Tensor) -> Arranged:
        outputs, labels = in_one_shape(outputs, labels)
        if outputs.ndim > 3 and outputs.shape[2:].numel() == 1:  # pooled, and not flattened
            outputs, labels = outputs.flatten(1), labels.flatten(1)
        if outputs.ndim < 2 or any(outputs.shape[axis] == 1 for axis in ([self._axis] if self._axis else [1, -1])):
            return self._binary(outputs, labels, has_tags=False)
        if self._is_softmax(outputs) or not self._are_tags(labels):
            axis = self._axis or 1
            shares = labels if labels.is_floating_point() else labels.to(outputs.dtype)
            return Arranged(outputs.movedim(axis, 1), shares.movedim(axis, 1))
        if outputs.ndim != 3:
            return self._binary(outputs, labels, has_tags=True)
        if self.stated.multilabel:
            self._axis = -1
            return self._binary(outputs.movedim(-1, 1), labels.movedim(-1, 1), has_tags=True)
        return self._binary(outputs, labels, has_tags=None)

    def _with_class_indices(self, outputs: Tensor, labels: Tensor) -> Arranged:
        if outputs.ndim == 1:  # a batch of one sample, squeezed
            outputs = outputs[None]
        if outputs.ndim == 2 and len(outputs) == labels.numel():
            labels = labels.flatten()
        axes = [each for each in (1, -1) if outputs.ndim > 1 and _fit(outputs.select(each, 0), labels)]
        if not axes:
            raise _misfit(outputs, labels)
        if len(axes) == 1:
            self._axis = axes[0]
        axis = self._axis or self.stated.class_axis or (-1 if outputs.ndim == 3 else 1)
        if labels.is_floating_point() and self._may_check(labels) and labels.frac().any():
            raise SettingError(
                f"Labels of shape {list(labels.shape)} for outputs of shape {list(outputs.shape)} are class numbers, "
                "but these have fractions. For a regression, give the model one output and pass task=Regressor()."
            )
        return Arranged(outputs.movedim(axis, 1), labels.reshape(outputs.select(axis, 0).shape).long())

    def _binary(self, outputs: Tensor, labels: Tensor, has_tags: bool | None) -> Arranged:
        if self._ends_in_sigmoid is None and not torch.compiler.is_compiling():
            self._ends_in_sigmoid = self.sigmoids.has_given(outputs)
        self.check_answers(outputs, labels, self.stated.ignore_index)
        return Arranged(outputs, labels, True, has_tags)

    def check_answers(self, outputs: Tensor, labels: Tensor, ignored: float = math.nan) -> None:
        """torch's binary losses take any number for a label, such as the 255 of a mask's file."""
        if self._may_check(labels):
            values = labels.float()
            if (odd := values[((values < 0) | (values > 1)) & (values != ignored)]).numel():
                raise SettingError(
                    f"With outputs of shape {list(outputs.shape)}, each has a label of its own, from 0 to 1. One is "
                    f"{odd[0]:g}. Scale the labels, pass task=Classifier(ignore_index={odd[0]:g}) to leave that value "
                    "out, or give the model an output for each class."
                )

    def _may_check(self, labels: Tensor) -> bool:
        """On a device, each look at the values is a wait."""
        if torch.compiler.is_compiling():
            return False
        is_first, self._has_checked_values = not self._has_checked_values, True
        return is_first or labels.is_cpu

    def _is_softmax(self, outputs: Tensor) -> bool:
        """Its outputs are classes, also under a binary criterion."""
        if not self.stated.gives_probabilities or self.stated.multilabel is not None:
            return False
        if self._has_tags is None and not torch.compiler.is_compiling():
            self._has_tags = bool(((outputs.sum(1) - 1).abs() > 1e-5).any()) if self.stated.is_binary else None
        return bool(self.stated.is_binary) and self._has_tags is False

    def _are_tags(self, labels: Tensor) -> bool:
        is_binary = self.stated.is_binary
        if is_binary or (is_binary is None and self._has_tags):
            return True
        if self._has_tags is False and (is_binary is False or torch.compiler.is_compiling()):
            return False
        axes = _axes_of_shares(labels)
        if axes or is_binary is False:
            self._has_tags = False
            self._axis = self._axis or next(iter(axes), None)
        elif self._has_tags is False:
            raise SettingError(
                "So far each sample's labels have added up to 1, and were taken for one class. This batch has "
                f"others. {_STATE_THE_KIND}"
            )
        elif not self._are_answers(labels):
            raise SettingError(
                f"The labels of shape {list(labels.shape)} are not all 0 or 1, and do not add up to 1 for each "
                f"sample. {_STATE_THE_KIND}"
            )
        else:
            self._has_tags = True
        return self._has_tags

    def _are_answers(self, labels: Tensor) -> bool:
        values = labels.float()
        return bool(((values == 0) | (values == 1) | (values == self.stated.ignore_index)).all())

    @property
    def may_yet_have_tags(self) -> bool:
        return self.stated.is_binary is None and not self._has_tags

    def shows_tags(self, labels: Tensor) -> bool | None:
        """None for one-hot labels, which are also what a few samples with one tag each look like."""
        return self._are_answers(labels) and (None if _axes_of_shares(labels) else True)

    def take_as_tags(self) -> None:
        self._has_tags = True
        self._axis = None

    @property
    def gives_probabilities(self) -> bool:
        stated = self.stated.gives_probabilities
        return bool(self._ends_in_sigmoid) if stated is None else stated

    def decisions(self, outputs: Tensor, labels: Tensor) -> Decisions:
        """`outputs` may be classes already."""
        ignored = self.stated.ignore_index
        if not outputs.is_floating_point():
            outputs, labels = (each.long() for each in in_one_shape(outputs, labels))
            are_tags = labels.ndim == 2 and labels.shape[1] > 1 and bool(self.stated.is_binary)
            return Decisions(outputs, labels, (labels != ignored) & (labels >= 0), are_tags)
        outputs, labels, is_binary, has_tags = self.arrange(outputs, labels)
        if is_binary:
            predicted = outputs > (0.5 if self.gives_probabilities else 0.0)
            return Decisions(predicted.long(), (labels > 0.5).long(), labels.float() != ignored, has_tags)
        if labels.is_floating_point():
            return Decisions(outputs.argmax(1), labels.argmax(1), labels.sum(1) > 0)
        # A label that is no class is one that the loss leaves out, or the loss would have failed.
        return Decisions(outputs.argmax(1), labels, (labels != ignored) & (labels >= 0) & (labels < outputs.shape[1]))

    # Tokens

    @property
    def shifts(self) -> bool:
        """Whether each position predicts the label of the next."""
        stated = self.stated.is_shifted
        return not (self._is_shifted if stated is None else stated)

    @property
    def is_shift_open(self) -> bool:
        return self.stated.is_shifted is None and not self._has_settled_shift

    def compare(self, inputs: Tensor, labels: Tensor, settles: bool) -> None:
        """Labels that are the inputs are shifted. Any others are the next tokens already, or masked ones, or tags."""
        as_inputs = _share_equal(labels, inputs)
        as_next = _share_equal(labels[..., :-1], inputs[..., 1:])
        if as_inputs is None or as_inputs == as_next == 1:
            return  # this batch cannot tell
        if settles and not self.stated.is_causal and 0.5 <= as_inputs < 1 and as_next != 1:
            raise SettingError(
                f"{as_inputs:.0%} of the labels equal the inputs, which does not tell whether to shift them. Pass "
                "LanguageModel(shifted=False) if each position is to predict the next label, or True for its own."
            )
        self._is_shifted = as_next == 1 if self.stated.is_causal else as_inputs < 1
        self._has_settled_shift = settles

    def targets(self, labels: Tensor) -> Tensor:
        """What each position is to predict. Shifting the labels, and not the logits, saves a large copy."""
        return next_labels(labels) if self.shifts else labels

    def state_dict(self) -> dict[str, Any]:
        return {
            "tags": self._has_tags,
            "each_class": self._labels_each_class,
            "axis": self._axis,
            "sigmoid": self._ends_in_sigmoid,
            "shifted": self._is_shifted if self._has_settled_shift else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_tags = state["tags"]
        self._labels_each_class = state["each_class"]
        self._axis = state["axis"]
        self._ends_in_sigmoid = state["sigmoid"]
        self._is_shifted = state["shifted"]
        self._has_settled_shift = state["shifted"] is not None


class LabelFinder(Protocol):
    """Finds a batch's labels as the loss does."""

    problem: Problem

    def of(self, batch: Any, is_prepared: bool = False) -> Any: ...


def next_labels(labels: Tensor, ignored: int = IGNORED_LABEL) -> Tensor:
    return functional.pad(labels[..., 1:], (0, 1), value=ignored)


def in_one_shape(outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For a label to each output. torch would broadcast `[N, 1]` against `[N]`, and compare all with all."""
    if outputs.shape == labels.shape:
        return outputs, labels
    if not _fit(outputs, labels):
        raise _misfit(outputs, labels)
    if outputs.ndim < labels.ndim:
        return outputs.reshape(labels.shape), labels
    return outputs, labels.reshape(outputs.shape)


def _fit(one: Tensor, other: Tensor) -> bool:
    return [size for size in one.shape if size != 1] == [size for size in other.shape if size != 1]


def _misfit(outputs: Tensor, labels: Tensor) -> SettingError:
    return SettingError(
        f"The predictions have shape {list(outputs.shape)}, the labels {list(labels.shape)}. There must be a label for "
        "each output or, for classes, a class number for each output along axis 1 or the last."
    )


def _axes_of_shares(labels: Tensor) -> list[int]:
    """Those along which the labels add up to 1."""
    values = labels.float()
    return [axis for axis in (1, -1) if ((values.sum(axis) - 1).abs() < 0.01).all() and (values >= 0).all()]


def _share_equal(labels: Tensor, tokens: Tensor) -> float | None:
    """Of the labels that are not ignored. None if there are none."""
    counted = labels != IGNORED_LABEL
    return int((counted & (labels == tokens)).sum()) / total if (total := int(counted.sum())) else None
