"""Documents that are packed into one row, and told apart by their `position_ids`.

A Transformers model keeps them apart only while it builds no cache of keys and values, and by default it builds one.
Each document then attends to those before it, and so depends on how the batch was cut.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainer.core import batches
from trainer.core.methods import parameter_names
from trainer.core.notices import Notices

_TRANSFORMERS_BASE = ("transformers.modeling_utils", "PreTrainedModel")
_OVERRULING = ("attention_mask", "past_key_values", "use_cache")
# The kinds of layer that follow the mask which Transformers makes from the positions, or see one token at a time.
_SEPARATING_LAYERS = {
    *("attention", "full_attention", "sliding_attention", "chunked_attention", "window_attention"),
    *("mlp", "moe", "dense", "sparse"),
}


class Packing:
    """Turns the cache off in the trainer's own call of the model. `base` is the model without PEFT's wrapper."""

    def __init__(self, model: nn.Module, base: nn.Module) -> None:
        self._decoders: list[Any] = [each for each in base.modules() if _is_decoder_of_transformers(each)]
        self._takes_switch = base in self._decoders and "use_cache" in parameter_names(base.forward)
        self._has_prompt = base is not model and any(
            each.is_prompt_learning for each in getattr(model, "peft_config", {}).values()
        )
        self.has_switched = False  # since it was last reset
        self._notices = Notices()

    @property
    def applies(self) -> bool:
        return bool(self._decoders)

    def keywords_for(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What to add to the keywords that the model is `given`."""
        is_left_open = self._takes_switch and all(given.get(name) is None for name in _OVERRULING)
        if not (is_left_open and self._is_mixed_by_cache() and is_packed(given)):
            return {}
        self.has_switched = True
        return {"use_cache": False}

    def warn_if_mixed(self, batch: Any) -> None:
        """After the model has been called on this `batch`."""
        if self.applies and (reason := self._why_mixed(batch)):
            self._notices.warn("Documents that are packed into one row see each other: %s", reason)

    def _why_mixed(self, batch: Any) -> str | None:
        named = batches.named_parts(batch) or {}
        if not is_packed(named):
            return None
        layers = {kind for each in self._decoders for kind in getattr(each.config, "layer_types", None) or ()}
        if self._has_prompt:
            return "PEFT's prompt and prefix tuning drop the borders between them. Pad the documents instead."
        if not any("position_ids" in parameter_names(each.forward) for each in self._decoders):
            return "this model takes no position_ids. Pad the documents instead."
        if others := sorted(layers - _SEPARATING_LAYERS):
            return (
                f"the model's {others[0]!r} layers do not go by position_ids, and only some models' GPU kernels go by "
                "seq_idx. Pad the documents instead."
            )
        if named.get("attention_mask") is not None:
            is_flash = all(_has_flash_attention(each.config) for each in self._decoders)
            return None if is_flash else "the attention_mask overrules their positions. Leave it out."
        if self._is_mixed_by_cache() and not self.has_switched and named.get("use_cache") is not False:
            return "the model's cache is on, unless your own call turns it off. Set use_cache = False on its config."
        return None

    def _is_mixed_by_cache(self) -> bool:
        configs = (each.config for each in self._decoders)
        return any(getattr(each, "use_cache", False) and not _has_flash_attention(each) for each in configs)


def _is_decoder_of_transformers(module: Any) -> bool:
    if not any((cls.__module__, cls.__name__) == _TRANSFORMERS_BASE for cls in type(module).__mro__):
        return False
    return module.can_generate() or any(getattr(each, "is_causal", None) is True for each in module.modules())


def _has_flash_attention(config: Any) -> bool:
    """It reads the positions itself."""
    return "flash" in str(getattr(config, "_attn_implementation", ""))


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
