"""The protocol for state, and the table that saving, continuing, trial updates and replayed events all walk."""

import abc
import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.core import serialization


class Stateful(abc.ABC):
    """Owns one piece of a run's state. After `load_state_dict(state_dict())`, it goes on as it would have."""

    @abc.abstractmethod
    def state_dict(self) -> Any:
        """Tensors and plain data. They may be live: whoever keeps them makes a copy."""

    @abc.abstractmethod
    def load_state_dict(self, state: Any) -> None: ...

    def state_to_inspect(self) -> Any:
        """For a check that keeps nothing. It may have more than `state_dict`, if leaving that out is costly."""
        return self.state_dict()

    def reshard(self, states: Sequence[Any], rank: int) -> None:
        """Load from the states of another number of processes."""
        self.load_state_dict(states[0])

    def condense(self, state: Any) -> Any:
        """On the main process: another process's state, without what that one will load from the main one anyway."""
        return state

    def reset(self) -> None:  # noqa: B027 - most states are whole, and need none
        """Before a load into a live run: forget what a state takes for granted of a newly built owner."""

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Whatever the block does to this state is put back."""
        earlier = serialization.kept(self.state_dict())
        try:
            yield
        finally:
            self.load_state_dict(earlier())


class Scope(enum.Enum):
    """What kind of state a part is, which decides when it is undone."""

    LEARNED = enum.auto()  # what training changes: weights, optimizers, hooks
    POSITION = enum.auto()  # how far the run has come: counters, generators, data
    RECORD = enum.auto()  # what the run has written down, which trials and replayed events leave alone


@dataclass(frozen=True)
class Part:
    """One line of the table. Its key is the name on disk, and stays whatever the owner is called."""

    key: str | tuple[str, ...]  # with several, the owner's state is a dict of just these
    owner: Stateful
    scope: Scope
    per_rank: bool = False  # each process saves its own
    overlay: bool = False  # per rank, and only what the other processes have in place of a part of the main one


class StateTable:
    """All parts of a run, in the order of loading. A part whose key a checkpoint lacks stays as it was built."""

    def __init__(self, parts: Sequence[Part], rank: int, world_size: int) -> None:
        self._parts: list[Part] = []
        self._rank = rank
        self._world_size = world_size
        self.add(*parts)

    def add(self, *parts: Part) -> None:
        self._parts += parts
        self._shared = [part for part in self._parts if not part.per_rank]
        self._per_rank = {str(part.key): part for part in self._parts if part.per_rank}

    def shared_state(self) -> dict[str, Any]:
        """What is the same on all processes."""
        return self._joined(lambda owner: owner.state_dict())

    def shared_state_to_inspect(self) -> dict[str, Any]:
        return self._joined(lambda owner: owner.state_to_inspect())

    def _joined(self, state_of: Callable[[Stateful], Any]) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for part in self._shared:
            own = state_of(part.owner)
            state |= {part.key: own} if isinstance(part.key, str) else own
        return state

    def rank_state(self) -> dict[str, Any]:
        """This process's entry in a checkpoint's `processes`."""
        return {key: part.owner.state_dict() for key, part in self._per_rank.items() if self._rank or not part.overlay}

    def condensed(self, rank_state: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._per_rank[key].owner.condense(state) for key, state in rank_state.items()}

    def load_shared_state(self, saved: Mapping[str, Any]) -> None:
        for part in self._shared:
            if not isinstance(part.key, str):
                part.owner.load_state_dict({key: saved[key] for key in part.key if key in saved})
            elif part.key in saved:
                part.owner.load_state_dict(saved[part.key])

    def load_rank_state(self, entries: Sequence[Mapping[str, Any]]) -> None:
        """`entries` has one for each process of the saved run."""
        for key, part in self._per_rank.items():
            if len(entries) == self._world_size:
                if key in entries[self._rank]:
                    part.owner.load_state_dict(entries[self._rank][key])
            elif key in entries[0]:
                part.owner.reshard([entry[key] for entry in entries], self._rank)

    def reset(self) -> None:
        for part in self._parts:
            part.owner.reset()

    @contextlib.contextmanager
    def undone(self, *scopes: Scope) -> Iterator[None]:
        """Whatever the block does to the parts of these scopes is put back, in the order of loading."""
        with contextlib.ExitStack() as stack:
            for part in reversed(self._parts):
                if part.scope in scopes and not part.overlay:
                    stack.enter_context(part.owner.undone())
            yield
