"""Which entries of a batch the model is called with."""

import inspect
from typing import Any

from torch import nn

from trainer.core import batches
from trainer.core.methods import parameter_names
from trainer.core.state import StepContext
from trainer.engine.labels import Labels
from trainer.engine.losses import Losses
from trainer.huggingface import model_kinds
from trainer.tasks import TARGET_MASKS, LanguageModel, Task

Arguments = tuple[Any, dict[str, Any]]  # positional and by keyword


class ModelInputs:
    """A mapping gives the entries that `forward` accepts, and a tuple its first ones."""

    def __init__(self, model: nn.Module, task: Task | None, labels: Labels, losses: Losses, step: StepContext) -> None:
        self._task = task
        self._labels = labels
        self._losses = losses
        self._step = step
        self._keywords = parameter_names(model.forward)
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(model.forward).parameters.values())
        self._named_by_transformers: list[str] = []
        if model_kinds.class_in_transformers(model):
            self._named_by_transformers = parameter_names(model_kinds.base_of(model).forward)
        self._is_encoder_decoder = model_kinds.is_encoder_decoder(model)
        self._guesses_its_loss = model_kinds.guesses_its_loss(model)

    def of(self, batch: Any) -> Arguments:
        if isinstance(batch, list | tuple):
            inputs = batch[:1] if len(batch) < 3 else batch[: len(self._labels.required_inputs) or 1]
            keywords = self._derived_labels(batch, len(inputs))
        elif (named := batches.named_parts(batch)) is None:
            inputs, keywords = [batch], self._derived_labels(batch, 1)
        else:
            inputs, keywords = self._of_mapping(batch, named)
        self._losses.model_has_labels = "labels" in keywords
        return inputs, keywords

    def _of_mapping(self, batch: Any, named: Any) -> Arguments:
        required = self._labels.required_inputs
        if "label" in named and "labels" not in named and "labels" in self._keywords:
            named = {"labels" if key == "label" else key: value for key, value in named.items()}
        given = {key: value for key, value in named.items() if self._takes_any or key in self._keywords}
        if self._named_by_transformers:
            given = self._for_transformers(given)
        if self._withholds_labels():
            given.pop("labels", None)
        elif isinstance(self._task, LanguageModel):
            given = {key: value for key, value in given.items() if key in self._keywords or key not in TARGET_MASKS}
            given |= {"labels": self._labels.of(batch)} if "labels" in given else self._derived_labels(batch, 0)
        if missing := [name for name in required if name not in given]:
            inputs = [value for key, value in named.items() if key not in ("labels", "label")]
            if len(inputs) == len(required) == 1:
                return inputs, {"labels": given["labels"]} if "labels" in given and "labels" in self._keywords else {}
            raise ValueError(
                f"The model's forward needs {missing}, but the batch has the keys {list(named)}. "
                "Rename them, or override Trainer.forward."
            )
        return (), given

    def _for_transformers(self, given: dict[str, Any]) -> dict[str, Any]:
        """Its models hand any keyword on to their layers and loss, where a column of text may collide with a name."""
        names = self._named_by_transformers
        if not any(key in names and key != "labels" for key in given):
            raise ValueError(
                f"The batch has the keys {list(given)}, and none is an input of the model. Tokenize the rows, or pass "
                "data_collator=Chat(tokenizer) for conversations."
            )
        return {key: value for key, value in given.items() if key in names or not _is_text(value)}

    def _withholds_labels(self) -> bool:
        """Only where the model would use them for nothing but a loss that is not wanted."""
        if self._task is None:
            return self._losses.criterion_wins and (self._guesses_its_loss or self._labels.problem.stated.is_causal)
        if "labels" in self._labels.required_inputs or self._is_encoder_decoder:
            return self._guesses_its_loss
        return self._guesses_its_loss or self._step.is_predicting

    def _derived_labels(self, batch: Any, positional: int) -> dict[str, Any]:
        """A language model adds its auxiliary losses only if it is given labels."""
        if not isinstance(self._task, LanguageModel) or "labels" not in self._keywords[positional:]:
            return {}
        labels = None if self._withholds_labels() else self._labels.of(batch)
        return {} if labels is None else {"labels": labels}


def _is_text(column: Any) -> bool:
    return isinstance(column, list | tuple) and any(isinstance(each, str) for each in column)
