"""A tensor's checksum, computed on its own device at the speed of a sum."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from trainer.core.weights import is_sharded

_ROW = 1021  # words. A prime, so that rows of a weight that change places move both sums.
_ROW_BYTES = 8 * _ROW
_CACHED_ROWS = 128  # A CPU sums columns several times faster in blocks that fit its cache.


def checksum(tensor: Tensor) -> int:
    """It does not depend on the device or the layout. For a sharded tensor, every process must call it.

    The bytes are laid out as a table of 64-bit words, whose row and column sums are hashed.
    """
    whole = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]
    raw = whole.resolve_conj().contiguous().view(-1).view(torch.uint8)
    end = len(raw) // _ROW_BYTES * _ROW_BYTES
    parts = [raw[end:]]
    if end:
        table = (raw.clone() if raw.storage_offset() % 8 else raw)[:end].view(torch.int64).view(-1, _ROW)
        parts += [sums.view(torch.uint8) for sums in _column_and_row_sums(table)]
    start = zlib.crc32(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    return zlib.crc32(torch.cat(parts).cpu().numpy().tobytes(), start)


def _column_and_row_sums(table: Tensor) -> tuple[Tensor, Tensor]:
    blocks = table.split(_CACHED_ROWS if table.is_cpu else len(table))
    # Rows come first: their sum reads memory in order, and leaves the block in the cache for the columns.
    rows, columns = zip(*((block.sum(1), block.sum(0)) for block in blocks), strict=True)
    return torch.stack(columns).sum(0), torch.cat(rows)


def checksums_by_name(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Tied weights are read once."""
    places = {name: name if is_sharded(each) else _place_in_memory(each) for name, each in tensors.items()}
    distinct = dict(zip(places.values(), tensors.values(), strict=True))
    sums = {place: checksum(each) for place, each in distinct.items()}
    return {name: sums[place] for name, place in places.items()}


def _place_in_memory(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def has_checksum(value: object) -> bool:
    """Whether it is a tensor with ordinary values."""
    is_ordinary = type(value) in (Tensor, nn.Parameter) or is_sharded(value)
    return (
        isinstance(value, Tensor)
        and is_ordinary
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized)
    )


def checksum_of_model(model: nn.Module) -> int:
    """Of its parameters."""
    return zlib.crc32(repr([checksum(each) for each in model.parameters() if has_checksum(each)]).encode())
