"""The index of a sharded checkpoint is a pickle, which may name nothing but its own classes."""

import pickle

import pytest
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING as MemoryFormat
from torch.distributed.checkpoint.metadata import Metadata

from trainer.checkpoints.shards import DamagedShardsError, _parse_index


class Attribute:
    """Pickles as a member of an enum does on Python 3.11.2."""

    def __init__(self, owner, name):
        self.arguments = owner, name

    def __reduce__(self):
        return getattr, self.arguments


def test_a_member_of_an_enum_is_read_as_an_early_python_writes_it():
    index = pickle.dumps(Attribute(MemoryFormat, "TORCH_CONTIGUOUS_FORMAT"))
    assert _parse_index(index) is MemoryFormat.TORCH_CONTIGUOUS_FORMAT


@pytest.mark.parametrize(("owner", "name"), [(Metadata, "__init__"), (MemoryFormat, "__new__"), ("text", "format")])
def test_any_other_attribute_is_refused(owner, name):
    with pytest.raises(DamagedShardsError, match="names code"):
        _parse_index(pickle.dumps(Attribute(owner, name)))
