"""Generating in evaluation, for the task `Seq2Seq`."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from trainer.core import batches
from trainer.core.methods import parameter_names
from trainer.core.state import StepContext
from trainer.core.text import printable
from trainer.errors import SettingError, nearest
from trainer.huggingface.model_kinds import base_of
from trainer.parallel.strategy import Strategy
from trainer.tasks import Seq2Seq, Task

Result = dict[str, Any]

TEXT_KEYS = ("predictions", "references")
_NEW_TOKENS = 256
_SHORT_BY_DEFAULT = 20  # Transformers' own max_length, at which most outputs would be cut off
_EXAMPLES = 5
_NEAR = 0.85


def check_task(model: nn.Module, task: Task | None) -> None:
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", None)
    if isinstance(task, Seq2Seq) and (is_encoder_decoder is False or not hasattr(model, "generate")):
        raise SettingError(
            f"Seq2Seq is for an encoder-decoder with a generate method, unlike {type(model).__name__}. "
            "For a causal language model, pass task=LanguageModel()."
        )
    if isinstance(task, Seq2Seq) and (config := getattr(model, "generation_config", None)) is not None:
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

    def __init__(self, model: Any, task: Seq2Seq, strategy: Strategy, context: StepContext) -> None:
        self._model = model
        self._task = task
        self._context = context
        self._generate = strategy.around_step(model, self._generated)
        self._in_step = {"synced_gpus": True} if strategy.splits_weights else {}  # each token takes a collective
        accepted = parameter_names(base_of(model).forward)
        self._inputs = {name for name in accepted if not name.startswith(("label", "decoder_"))}
        self._examples: list[tuple[str, str]] = []

    def after(self, step: Callable[[Any], Result]) -> Callable[[Any], Result]:
        def step_and_generate(batch: Any) -> Result:
            labels = self._task.labels(batch)
            labels = batches.labels_of(batch) if labels is None else labels
            result = step(batch)
            generated = self._generate(batch)
            first_of_each = generated[:: max(1, len(generated) // len(labels))]  # with num_return_sequences
            texts = self._task.decode(first_of_each), self._task.decode(labels)
            if not self._context.is_padding:
                self._examples += list(zip(*texts, strict=False))[: _EXAMPLES - len(self._examples)]
            return dict(zip(TEXT_KEYS, texts, strict=True)) | result

        return step_and_generate

    def _generated(self, batch: Any) -> Any:
        arguments = self._length() | self._in_step | self._task.generate_arguments
        if (named := batches.named_parts(batch)) is None:
            generated = self._model.generate(batch[0], **arguments)
        else:
            generated = self._model.generate(**{k: v for k, v in named.items() if k in self._inputs}, **arguments)
        return getattr(generated, "sequences", generated)

    def _length(self) -> dict[str, Any]:
        own = getattr(self._model, "generation_config", None)
        if own is None or self._task.generate_arguments.keys() & {"max_length", "max_new_tokens", "generation_config"}:
            return {}
        has_length = own.max_new_tokens or (own.max_length or 0) > _SHORT_BY_DEFAULT
        return {} if has_length else {"max_length": _NEW_TOKENS + 1}

    def take_examples(self) -> str:
        """As a code block, to which no markup applies."""
        examples, self._examples = self._examples, []
        lines = (f"generated: {printable(made)}\nreference: {printable(wanted)}" for made, wanted in examples)
        return textwrap.indent("\n\n".join(lines), "    ")
