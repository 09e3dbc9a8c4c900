"""Generating in evaluation, for the tasks `Seq2Seq` and `LanguageModel`."""

import math
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from trainer.core import batches
from trainer.core.methods import parameter_names
from trainer.core.problem import IGNORED_LABEL, LabelFinder
from trainer.core.state import StepContext
from trainer.core.text import printable
from trainer.errors import SettingError, nearest
from trainer.huggingface.collation import padding_token
from trainer.huggingface.model_kinds import base_of, is_encoder_decoder
from trainer.huggingface.packing import is_packed
from trainer.parallel.strategy import Strategy
from trainer.tasks import GeneratingTask, Seq2Seq, Task

Result = dict[str, Any]

TEXT_KEYS = ("predictions", "references")
_NEW_TOKENS = 256
_SHORT_BY_DEFAULT = 20  # Transformers' own max_length, at which most outputs would be cut off
_EXAMPLES = 5
_NEAR = 0.85


def check_task(model: nn.Module, task: Task | None) -> None:
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", None)
    if isinstance(task, Seq2Seq) and (has_decoder is False or not hasattr(model, "generate")):
        raise SettingError(
            f"Seq2Seq is for an encoder-decoder with a generate method, unlike {type(model).__name__}. "
            "For a causal language model, pass task=LanguageModel()."
        )
    if isinstance(task, GeneratingTask) and (config := getattr(model, "generation_config", None)) is not None:
        _refuse_misspelt(task.generate_arguments, model, config)


def _refuse_misspelt(arguments: Iterable[str], model: Any, config: Any) -> None:
    """`generate` would do so only in the first evaluation. It passes on names that we cannot list."""
    base = base_of(model)
    known = {*vars(config), *parameter_names(base.generate), *parameter_names(base.forward)}
    for name in arguments:
        if name not in known and (meant := nearest(name, known, _NEAR)):
            raise SettingError(f"Unknown generate argument {name!r}. Did you mean {meant!r}?")


class Generation:
    """Adds decoded texts to an evaluation step's result, and keeps an evaluation's first few for the dashboards."""

    def __init__(
        self, model: Any, task: GeneratingTask, labels: LabelFinder, strategy: Strategy, context: StepContext
    ) -> None:
        if not hasattr(model, "generate"):
            raise SettingError(f"A metric on text needs a model with a generate method, unlike {type(model).__name__}.")
        self._model = model
        self._task = task
        self._labels = labels
        self._context = context
        self._has_decoder = isinstance(task, Seq2Seq) or is_encoder_decoder(model)
        self._generate = strategy.around_step(model, self._translated if self._has_decoder else self._continued)
        self._in_step = {"synced_gpus": True} if strategy.splits_weights else {}  # each token takes a collective
        accepted = parameter_names(base_of(model).forward)
        self._inputs = {name for name in accepted if not name.startswith(("label", "decoder_"))}
        self._examples: list[tuple[str, str]] = []

    def after(self, step: Callable[[Any], Result]) -> Callable[[Any], Result]:
        def step_and_generate(batch: Any) -> Result:
            labels = self._labels.of(batch)
            result = step(batch)
            generated, references = self._generate((batch, labels))
            first_of_each = generated[:: max(1, len(generated) // len(labels))]  # with num_return_sequences
            texts = self._task.decode(first_of_each), self._task.decode(references)
            if not self._context.is_padding:
                self._examples += list(zip(*texts, strict=False))[: _EXAMPLES - len(self._examples)]
            return dict(zip(TEXT_KEYS, texts, strict=True)) | result

        return step_and_generate

    def _translated(self, labelled: tuple[Any, Tensor]) -> tuple[Tensor, Tensor]:
        batch, labels = labelled
        length = {} if self._has_length() else {"max_length": _NEW_TOKENS + 1}
        if (named := batches.named_parts(batch)) is None:
            return self._call(length, batch[0]), labels
        return self._call(length | {name: value for name, value in named.items() if name in self._inputs}), labels

    def _continued(self, labelled: tuple[Any, Tensor]) -> tuple[Tensor, Tensor]:
        """Each row's prompt is all before its last stretch of targets."""
        batch, labels = labelled
        named = batches.named_parts(batch) or {"input_ids": batch[0] if isinstance(batch, list | tuple) else batch}
        if is_packed(named):
            raise SettingError("Packed documents have no prompt to generate from. Pad the evaluation data.")
        tokens, mask = named["input_ids"], named.get("attention_mask")
        labels = labels if self._labels.problem.shifts else functional.pad(labels, (1, 0), value=IGNORED_LABEL)
        prompts, references = [], []
        for row, targets in enumerate(labels):
            first = 0 if mask is None else int(mask[row].int().argmax())
            start, end = _last_stretch(targets.ne(IGNORED_LABEL).tolist(), first + 1)
            prompts.append(tokens[row, first:start])
            references.append(targets[start:end])
        padding = padding_token(self._task.tokenizer)
        inputs = pad_sequence(prompts, True, padding, "left")
        mask = pad_sequence([torch.ones_like(each) for each in prompts], True, 0, "left")
        room = getattr(self._model.config, "max_position_embeddings", math.inf) - inputs.shape[1]
        length = {} if self._has_length() else {"max_new_tokens": max(min(_NEW_TOKENS, room), 1)}
        generated = self._call(length | {"input_ids": inputs, "attention_mask": mask, "pad_token_id": padding})
        return generated[:, inputs.shape[1] :], pad_sequence(references, True, IGNORED_LABEL)

    def _call(self, keywords: dict[str, Any], *inputs: Any) -> Any:
        generated = self._model.generate(*inputs, **keywords | self._in_step | dict(self._task.generate_arguments))
        return getattr(generated, "sequences", generated)

    def _has_length(self) -> bool:
        own = getattr(self._model, "generation_config", None)
        if own is None or self._task.generate_arguments.keys() & {"max_length", "max_new_tokens", "generation_config"}:
            return True
        return bool(own.max_new_tokens or (own.max_length or 0) > _SHORT_BY_DEFAULT)

    def take_examples(self) -> str:
        """As a code block, to which no markup applies."""
        examples, self._examples = self._examples, []
        lines = (f"generated: {printable(made)}\nreference: {printable(wanted)}" for made, wanted in examples)
        return textwrap.indent("\n\n".join(lines), "    ")


def _last_stretch(is_target: list[bool], earliest: int) -> tuple[int, int]:
    """Its start and its end. A prompt needs a token, so it starts no sooner than `earliest`."""
    end = max((place + 1 for place, each in enumerate(is_target) if each), default=earliest)
    start = end
    while start > earliest and is_target[start - 1]:
        start -= 1
    return start, end
