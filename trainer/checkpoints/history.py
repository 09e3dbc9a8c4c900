"""Writing a long history quickly.

`torch.save` makes a Python call for each number and name, which takes 50 ms for 3,000 epochs. So the history is pickled
apart, in C, and set into the file's pickle. A reader finds the same plain list.
"""

import io
import pickle
import struct
import types
import uuid
from typing import IO, Any

_PROTOCOL = 2  # torch's
_LONG = 32  # epochs
_PLACEHOLDER = f"history-{uuid.uuid4().hex}"


class _PlainPickler(pickle.Pickler):
    """Takes only what names no class."""

    def reducer_override(self, value: object) -> Any:
        raise pickle.PicklingError(type(value).__name__)


def set_apart(contents: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The contents with a placeholder for their history, and the arguments with which `torch.save` fills it in."""
    if len(contents["state"]["history"]) < _LONG:
        return contents, {}
    pickled = io.BytesIO()
    pickler = _PlainPickler(pickled, _PROTOCOL)
    pickler.fast = True  # no memo, whose numbers would clash with those of the whole
    try:
        pickler.dump(contents["state"]["history"])
    except pickle.PicklingError:  # a hook has put a tensor there, for example
        return contents, {}
    opcodes = pickled.getvalue()[len(pickle.PROTO) + 1 : -len(pickle.STOP)]
    placeholder = pickle.BINUNICODE + struct.pack("<I", len(_PLACEHOLDER)) + _PLACEHOLDER.encode()

    class Pickler(pickle.Pickler):
        """Writes the history where the placeholder would stand."""

        def __init__(self, file: IO[bytes], protocol: int) -> None:
            self._file = file
            self._whole = io.BytesIO()
            super().__init__(self._whole, protocol)

        def dump(self, value: object) -> None:
            super().dump(value)
            self._file.write(self._whole.getvalue().replace(placeholder, opcodes))

    module = types.SimpleNamespace(__name__=__name__, Pickler=Pickler)
    return {**contents, "state": {**contents["state"], "history": _PLACEHOLDER}}, {"pickle_module": module}
