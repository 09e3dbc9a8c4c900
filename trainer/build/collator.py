"""The collator of a job that has none."""

from collections.abc import Callable
from typing import Any

from trainer.core import batches
from trainer.core.methods import own_method, parameter_names
from trainer.export.requests import preprocessor_in_use
from trainer.huggingface import model_kinds
from trainer.huggingface.collation import PadTokens, can_pad
from trainer.parts import Parts
from trainer.tasks import TARGET_MASKS, Task

_READ_BY_THE_TRAINER = ("input_ids", "attention_mask", "labels", "label", "shift_labels", *TARGET_MASKS)


def default_collator(parts: Parts) -> Callable[[list[Any]], Any]:
    preprocessor = preprocessor_in_use(parts.run.trainer())
    tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
    return PadTokens(tokenizer, parts.columns) if can_pad(tokenizer) else batches.collate


def settle_columns(parts: Parts) -> None:
    """Those that anything reads, where that is known. A model of Transformers would take any other as a keyword."""
    has_own_task = parts.task is not None and type(parts.task).__module__ != Task.__module__
    of_model = any(own_method(parts.model, name) for name in ("compute_loss", *parts.own_methods))
    has_own_methods = parts.run.overridden or of_model
    has_user_code = parts.readers.may_see_steps() or parts.step.predict or has_own_task or has_own_methods
    if model_kinds.class_in_transformers(parts.model) and not has_user_code:
        inputs = parameter_names(model_kinds.base_of(parts.model).forward)
        parts.columns.update(inputs, parts.metrics.keys, _READ_BY_THE_TRAINER)
