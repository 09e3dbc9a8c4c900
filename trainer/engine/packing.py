"""Documents that are packed into one row, and told apart by their `position_ids`.

A Transformers model keeps them apart only while it builds no cache of keys and values, and by default it builds one.
Each document then attends to those before it, and so depends on how the batch was cut.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from trainer.core import batches
from trainer.core.methods import parameter_names

_OVERRULING = ("attention_mask", "past_key_values", "use_cache")


class Packing:
    """Turns the cache off in the trainer's own call of the model. `base` is the model without PEFT's wrapper."""

    def __init__(self, base: nn.Module) -> None:
        attentions = [each for each in base.modules() if _is_causal_attention(each)]
        self._configs: list[Any] = list({id(each.config): each.config for each in attentions}.values())
        self._takes_switch = self.applies and "use_cache" in parameter_names(base.forward)
        self._has_switched = False

    @property
    def applies(self) -> bool:
        return bool(self._configs)

    def keywords_for(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What to add to the keywords that the model is `given`."""
        if not (self._takes_switch and _is_packed(given)):
            return {}
        self._has_switched = True
        return {"use_cache": False}

    def has_mixed(self, batch: Any) -> bool:
        """After a step on this `batch`: whether its documents saw each other, unless the user's own call saw to it."""
        may_mix = not self._has_switched and any(map(_mixes_documents, self._configs))
        return may_mix and _is_packed(batches.named_parts(batch) or {})


def _is_causal_attention(module: nn.Module) -> bool:
    is_of_transformers = type(module).__module__.startswith("transformers")
    return is_of_transformers and getattr(module, "is_causal", None) is True and hasattr(module, "config")


def _is_packed(named: Mapping[str, Any]) -> bool:
    """Positions that start again at 0, in a batch that says nothing else of what attends to what."""
    positions = named.get("position_ids")
    if not isinstance(positions, Tensor) or any(named.get(name) is not None for name in _OVERRULING):
        return False
    return positions.ndim == 2 and bool((positions[:, 1:] == 0).any())


def _mixes_documents(config: Any) -> bool:
    """FlashAttention reads the positions itself."""
    return bool(getattr(config, "use_cache", False)) and "flash" not in str(getattr(config, "_attn_implementation", ""))
