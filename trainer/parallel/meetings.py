"""Making sure that every process has made a call, before that call sends its first message.

A message that the others do not expect ends in a hang or in a crash inside the backend. So the processes meet in the
job's store instead. One that has gone past a call tells so from a thread, once it waits in a later collective.
"""

import atexit
import contextlib
import json
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from trainer.core.signals import HANDLED

_SECONDS_BETWEEN_LOOKS = 0.5
_PAUSE_SECONDS = (0.0002, 0.05)  # at first, and at most


class _Place(NamedTuple):
    """How far a process has come."""

    meetings: int = 0
    call: str = ""  # of its last meeting
    collectives: int = 0  # that it has begun
    has_ended: bool = False


class Meetings:
    """One for each process, shared by its trainers. Between meetings it costs the thread that trains nothing."""

    def __init__(self, store: Any, rank: int, world_size: int, count_collectives: Callable[[], int]) -> None:
        self._store = store
        self._rank = rank
        self._others = [each for each in range(world_size) if each != rank]
        self._count_collectives = count_collectives
        self._place = _Place()
        self._lock = threading.Lock()
        self._tell()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._tell_when_waiting, name="trainer-meetings", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    @property
    def count(self) -> int:
        """Of the meetings that this process has come to."""
        return self._place.meetings

    def meet(self, call: str, seconds: float) -> None:
        """Wait until every process has made this call. Raise if one will not, or has not within `seconds`."""
        own = self._tell(meetings=self._place.meetings + 1, call=call, collectives=self._count_collectives())
        deadline, pause = time.monotonic() + seconds, _PAUSE_SECONDS[0]
        while late := self._late_ones(own):
            if time.monotonic() > deadline:
                raise self._absence(call, f"process {late[0]} has not called it within {seconds / 60:.3g} minutes")
            time.sleep(pause)
            pause = min(1.5 * pause, _PAUSE_SECONDS[1])

    def _late_ones(self, own: _Place) -> list[int]:
        try:
            told = self._store.multi_get([str(rank) for rank in self._others])
        except RuntimeError as error:  # without a launcher, the store ends with the main process
            raise _refusal(own.call, "the main process has ended without calling it") from error
        places = {rank: _Place(*json.loads(each)) for rank, each in zip(self._others, told, strict=True)}
        late = [rank for rank, place in places.items() if place.meetings < own.meetings]
        for rank, place in places.items():
            if place.meetings == own.meetings and place.call not in ("", own.call):
                raise _refusal(own.call, f"process {rank} has called {place.call} instead")
            if rank in late and place.has_ended:
                raise self._absence(own.call, f"process {rank} has ended without calling it")
            if rank in late and place.collectives > own.collectives:
                raise self._absence(own.call, f"process {rank} has gone on without calling it")
        return late

    def _absence(self, call: str, reason: str) -> RuntimeError:
        """The meeting does not count, so a script that catches the error is in step with the others."""
        self._tell(meetings=self._place.meetings - 1, call="")
        return _refusal(call, reason)

    def _tell(self, **news: Any) -> _Place:
        with self._lock:
            self._place = self._place._replace(**news)
            with contextlib.suppress(RuntimeError):  # whoever reads the store next finds that it is gone
                self._store.set(str(self._rank), json.dumps(self._place))
            return self._place

    def _tell_when_waiting(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # a signal must wake the main thread
            signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
        before = None
        while not self._ending.wait(_SECONDS_BETWEEN_LOOKS):
            now = self._count_collectives()
            if now == before and now > self._place.collectives:
                self._tell(collectives=now)
            before = now

    def _leave(self) -> None:
        self._ending.set()
        self._thread.join()
        self._tell(has_ended=True)


def _refusal(call: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"Every process must call {call}, and {reason}. Take the call out of `if trainer.is_main`, and put only what "
        "prints or writes its result there."
    )
