"""Documents that are packed into one row, and told apart by their `position_ids`.

A Transformers model keeps them apart at best while it builds no cache of keys and values, and by default it builds one.
Each document would then attend to those before it, and so depend on how the batch was cut.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trainer.core import batches
from trainer.core.problem import IGNORED_LABEL
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")

_TRANSFORMERS_BASE = ("transformers.modeling_utils", "PreTrainedModel")
_OF_THE_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_ROUNDING = 2e-6  # of the largest output, by which experts' outputs move with the tokens that share them


class Packing:
    """Turns the cache off for a packed batch. If a probe shows that the documents mix all the same, it unpacks them."""

    def __init__(self, model: nn.Module) -> None:
        self._decoders: list[Any] = [each for each in model.modules() if _is_decoder_of_transformers(each)]
        self.applies = bool(self._decoders)
        self._mixes: dict[bool, bool] = {}  # by whether the batch has an attention mask
        self._is_packed = False  # the batch that was given out last

    def separated(self, raw: Any, try_step: Callable[[Any], None], together: Processes | None) -> Any:
        """The raw batch, or its documents as padded rows. The processes of a sharded model probe `together`."""
        named = batches.named_parts(raw) or {}
        self._is_packed = "input_ids" in named and is_packed(named)
        has_mask = named.get("attention_mask") is not None
        if has_mask not in self._mixes and "position_ids" in named:
            is_due = together.any(self._is_packed) if together else self._is_packed
            if is_due:
                mixes = self._probe(raw, try_step)
                self._mixes[has_mask] = together.any(mixes) if together else mixes
                if self._mixes[has_mask]:
                    log.info("Packed documents would see each other in this model, so they are run as padded rows.")
        if self._is_packed and self._mixes[has_mask]:
            self._is_packed = False
            return _unpacked(named)
        return raw

    def without_cache(self) -> contextlib.AbstractContextManager[None]:
        """Around the step on the batch that was given out last, whoever calls the model in it."""
        return self._cache_off() if self._is_packed else contextlib.nullcontext()

    @contextlib.contextmanager
    def _cache_off(self) -> Iterator[None]:
        configs = {id(each.config): each.config for each in self._decoders if getattr(each.config, "use_cache", False)}
        for config in configs.values():
            config.use_cache = False
        try:
            yield
        finally:
            for config in configs.values():
                config.use_cache = True

    def _probe(self, raw: Any, try_step: Callable[[Any], None]) -> bool:
        """Change each row's first document, and see whether the decoders' outputs for the others move."""
        named = dict(batches.named_parts(raw) or {})
        tokens, is_first = named["input_ids"], _documents(named) <= 1
        other = tokens.where(~is_first, torch.where(tokens > 1, tokens - 1, tokens + 1))
        outputs = [
            self._outputs_on(batches.rebuild(raw, list((named | {"input_ids": each}).values())), try_step)
            for each in (tokens, other)
        ]
        for before, after in zip(*outputs, strict=False):
            if before.shape[0] != tokens.shape[0] or before.shape[1] != tokens.shape[1]:
                return True  # as under prompt tuning, which adds positions and drops the borders
            later = ~is_first.to(before.device)
            if later.any() and (before[later] - after[later]).abs().max() > _ROUNDING * before.abs().max():
                return True
        return False

    def _outputs_on(self, raw: Any, try_step: Callable[[Any], None]) -> list[Tensor]:
        """The hidden states of each innermost decoder."""
        outputs: list[Tensor] = []

        def keep(module: nn.Module, inputs: object, output: Any) -> None:
            first = next((each for each in batches.leaves(output) if torch.is_tensor(each) and each.ndim == 3), None)
            outputs.extend([] if first is None else [first.detach().clone()])

        with contextlib.ExitStack() as stack, self._cache_off():
            for body in {getattr(each, "base_model", each): None for each in self._decoders}:
                stack.enter_context(body.register_forward_hook(keep))
            try_step(raw)
        return outputs


def _documents(named: Mapping[str, Any]) -> Tensor:
    """For each token, the number of its document in the row, from 1. Padding has 0."""
    positions, mask = named["position_ids"].expand_as(named["input_ids"]), named.get("attention_mask")
    is_token = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask != 0
    is_start = positions.diff(prepend=positions[:, :1]) <= 0
    is_first_token = is_token & (is_token.cumsum(1) == 1)
    return torch.cumsum((is_start & is_token) | is_first_token, 1) * is_token


def _unpacked(named: Mapping[str, Any]) -> dict[str, Any]:
    """A row for each document, padded on the right."""
    tokens, documents = named["input_ids"], _documents(named)
    lengths = [
        length for row in documents for length in row[row > 0].unique_consecutive(return_counts=True)[1].tolist()
    ]

    def as_rows(values: Tensor, padding: int = 0) -> Tensor:
        return pad_sequence(list(values[documents > 0].split(lengths)), batch_first=True, padding_value=padding)

    rows = {
        name: as_rows(value, IGNORED_LABEL if "labels" in name else 0)
        if isinstance(value, Tensor) and value.shape[:2] == tokens.shape
        else value
        for name, value in named.items()
        if name not in (*_OF_THE_PACKING, "position_ids")
    }
    return rows | {"attention_mask": as_rows(torch.ones_like(tokens))}


def _is_decoder_of_transformers(module: Any) -> bool:
    if not any((cls.__module__, cls.__name__) == _TRANSFORMERS_BASE for cls in type(module).__mro__):
        return False
    return module.can_generate() or any(getattr(each, "is_causal", None) is True for each in module.modules())


def has_samples_in_one_row(batch: Any, samples: int | None) -> bool:
    """Whether the collator has packed several of its `samples` into a row."""
    named = batches.named_parts(batch) or {}
    return is_packed(named) and len(named.get("input_ids", named["position_ids"])) < (samples or 0)


def is_packed(named: Mapping[str, Any]) -> bool:
    """Whether positions go back and count up again within a row. A mask of pairs sets borders of its own."""
    positions, mask = named.get("position_ids"), named.get("attention_mask")
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return False
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == positions.shape):
        return False
    steps = positions.diff()
    restarts = (steps[:, :-1] <= 0) & (steps[:, 1:] == 1)
    return bool((restarts if mask is None else restarts & (mask[:, :-2] != 0)).any())  # not the end of left padding
