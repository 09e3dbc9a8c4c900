"""Coqui's names for recognising that memory ran out, and for freeing it."""

from trainer.engine.cutting import is_out_of_memory as should_reduce_batch_size
from trainer.engine.cutting import release_memory as gc_cuda

__all__ = ["gc_cuda", "should_reduce_batch_size"]
