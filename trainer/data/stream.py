"""Any other iterable of batches. It is asked for its state if it has one, and replayed otherwise."""

import contextlib
import copy
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainer.core import batches, rng, samples, torch_internals, transfer
from trainer.core.signals import Interrupted
from trainer.data.batch import Batch
from trainer.data.content import length_of
from trainer.data.source import Source, has_state
from trainer.data.stream_replay import Mark, ReplayProgress, UsedBatches, mark_of, stream_units
from trainer.data.stream_state import WorkerStream, has_shuffle_buffer, has_state_in_workers
from trainer.data.workers import Counted, collating_anew, for_one_pass, workers_repeat_each_other
from trainer.errors import CheckpointError, DataError
from trainer.parallel.processes import Processes

log = logging.getLogger("trainer")


class StreamSource(Source):
    """A pass over batches that can only be read in order. It draws from generators of its own."""

    def __init__(
        self, loader: Any, seed: int, processes: Processes, limit: int | None, purpose: str, device: torch.device
    ) -> None:
        super().__init__(loader, seed, processes, limit, purpose, device)
        self._restarts = purpose != "train"
        self._has_workers = getattr(loader, "num_workers", 0) > 0
        dataset = None if self._has_workers else getattr(loader, "dataset", None)
        self._has_buffer = has_shuffle_buffer(loader)
        is_asked = has_state_in_workers(loader) and not (self._has_buffer or self._restarts)
        self._in_workers = WorkerStream(loader) if is_asked else None
        self._stateful = [each for each in (self._in_workers, loader, dataset) if has_state(each)][:1]
        self._generators = rng.own_generators([loader, *self._samplers, dataset])
        self._iterator: Iterator[Any] | None = None
        self._ended = False
        self._taken = 0  # batches, on all processes that share the stream
        self._lengths: list[int | None] = []
        self._samples_read = 0
        self._units: deque[int] = deque()  # by how much each loaded batch moves the position
        self._marks: deque[Mark] = deque()  # of each loaded batch, for `_used`
        self._loader_samples = loader.batch_size if isinstance(loader, DataLoader) else None
        self.compares_workers = True  # before the first pass
        self._is_read = not isinstance(loader, list | tuple)  # whose batches are there, and the same at each pass
        self.uses_training_rng = self._is_read  # the global generators stand in for its own while it is read
        self._used: UsedBatches | None = None  # in this pass, where they are known and a replay may differ
        self._broken_off: Interrupted | None = None  # in this pass
        # The stream has generators of its own. A replay, which runs no steps between batches, then draws the same.
        self._rng: dict[str, Any] = {}
        self._at_start: dict[str, Any] = {}
        self._at_position: dict[str, Any] | None = None
        self._just_loaded: dict[str, Any] | None = None  # a stream may not show its new state until it is read
        self._as_given: dict[str, Any] | None = None  # known once a pass has started from no saved state

    def rewind(self) -> None:
        if self._as_given is not None:
            self._restore(self._generators, self._stateful, self._as_given)

    def start(self, epoch: int) -> None:
        if self._restarts and not self._ended:  # the last pass was cut short
            self.rewind()
        if self._epoch == epoch and not self._restarts:
            if self._iterator is not None or self._ended:
                return
            self._saved = self.state_dict()
        saved, self._saved = self._saved, None
        before = saved or (self.state_dict() if self._ended and not self._restarts else None)
        try:
            self._open(epoch, saved if saved and saved["kind"] == type(self).__name__ else None)
        except (Interrupted, CheckpointError, DataError):  # a refusal holds for the next call too
            self._saved, self._epoch, self._iterator = before, None, None
            raise

    def _open(self, epoch: int, saved: dict[str, Any] | None) -> None:
        if self.compares_workers:
            self._use_one_worker_if_they_repeat()
        midway = saved is not None and saved["epoch"] == epoch
        self._broken_off = self._just_loaded = None
        self._loaded.clear()
        self._units.clear()
        self._marks.clear()
        self._used = UsedBatches() if self._is_read and not self._restarts else None
        self._epoch, self._ended, self._at_position = epoch, False, None
        self._samples_used = self._samples_read = 0
        self._lengths = []
        with rng.isolated(rng.derive_seed(self._seed, "stream", epoch)):
            if saved and not midway and saved["at_position"]:
                self._restore(self._generators, self._stateful, saved["at_position"])
            self._set_epoch(epoch)
            if saved and midway:
                self._resume(saved)
            else:
                self._let_workers_go()
                self._at_start = self._capture(self._generators, self._stateful)
                if not saved and self._as_given is None:
                    self._as_given = self._at_start
                self._iterator = self._iterate()
            self._rng = rng.capture()
        if saved and midway and saved["processes"] is None and saved["compared"]:
            self.shared = True
        elif self._processes.is_distributed:
            self.shared = not (saved and midway and saved["processes"]) and self._is_same_everywhere()
        if saved and midway:
            is_replayed = self._samples_used < saved["samples"]
            self._together(self._skip_to, self._position_in(saved, epoch))
            self._compare_replay(saved.get("used") if is_replayed else None)

    def _use_one_worker_if_they_repeat(self) -> None:
        if self.signals.wait_for(workers_repeat_each_other, self.loader):
            log.info("The %s data is read by one worker, since each would read all of it.", self._purpose)
            self.loader = copy.copy(self.loader)
            self.loader.num_workers = 1
            if self._in_workers is not None:
                self._in_workers = WorkerStream(self.loader)
                self._stateful = [self._in_workers]
        self.compares_workers = False

    def _iterate(self) -> Iterator[Any]:
        return torch_internals.iterate(self._in_workers or for_one_pass(self.loader))

    def _let_workers_go(self) -> None:
        if self._in_workers is not None:
            self._in_workers.close()

    def _together(self, read: Callable[[int], None], amount: int) -> None:
        """If a signal breaks off one process's reading, all stop."""
        number = 0
        try:
            read(amount)
        except Interrupted as signalled:
            number = signalled.number
        if number := max(self._processes.gather(number)):
            raise Interrupted(number)

    def _used_so_far(self) -> dict[str, int] | None:
        if self._used is None:
            return None
        workers = getattr(self.loader, "num_workers", 0)
        return {"batches": self._used.count, "checksum": self._used.checksum(), "workers": workers}

    def _compare_replay(self, saved: dict[str, int] | None) -> None:
        replayed, differs = self._used_so_far(), False
        if saved and replayed:
            # Batches of another size cannot be compared. Their samples keep their order unless workers take turns.
            is_recut = saved["batches"] != replayed["batches"] and max(saved["workers"], replayed["workers"]) <= 1
            differs = saved["checksum"] != replayed["checksum"] and not is_recut
        if self._processes.any(differs):
            had = f" It had {saved['workers']} worker(s)." if saved and saved["workers"] else ""
            self.on_other_pass(
                "Replayed up to the checkpoint, the stream gives other batches than the run has trained on, so the "
                "epoch's rest would repeat or miss samples. Continue with the earlier data, batch size and number of "
                f"workers.{had} Seed a stream that is random. One whose batches the model makes cannot be replayed: "
                "give it state_dict and load_state_dict."
            )

    def _resume(self, saved: dict[str, Any]) -> None:
        self._at_start = saved["at_start"]
        at_position = saved["at_position"]
        if at_position and (self._can_jump_to(at_position) or saved["ended"]):
            self._restore(self._generators, self._stateful, at_position)
            self._just_loaded = at_position
            used = saved.get("used")
            self._used = UsedBatches(used["batches"], used["checksum"]) if used else None
            self._samples_used = self._samples_read = saved["samples"]
            self._ended = saved["ended"]
            self._iterator = None if self._ended else self._iterate()
            rng.restore(at_position["rng"])
        else:
            self._let_workers_go()
            self._restore(self._generators, self._stateful, self._at_start)
            self._iterator = self._iterate()

    def _can_jump_to(self, position: dict[str, Any]) -> bool:
        if self._has_buffer or not (self._stateful and position["states"]):
            return False
        return self._in_workers is None or self._in_workers.fits(position["states"][0])

    def _is_same_everywhere(self) -> bool:
        """Whether each process was given the same stream, which they must then share out."""
        self._together(self._read, 2)
        prints = tuple(batches.fingerprint(each.raw) for each in itertools.islice(self._loaded, 2))
        length = length_of(self.loader)
        same = len(set(self._processes.gather((prints, length)))) == 1
        # Constant batches prove nothing, unless the lengths agree too.
        return same and (length is not None or len(set(prints)) == len(prints))

    def _skip_to(self, position: int) -> None:
        if self._samples_used < position:
            self._replay(position)
        if self._samples_used != position:
            raise CheckpointError(
                f"The checkpoint had used {position} samples of this epoch's stream, but replaying it gives "
                f"{self._samples_used} at the nearest batch. Continue with the earlier data and batch size."
            )
        self._at_position = None

    def _replay(self, position: int) -> None:
        reason = "the checkpoint has no state of it that fits" if self._stateful else "it has no state_dict"
        reason = "its shuffle buffer cannot be saved" if self._has_buffer else reason
        with contextlib.closing(ReplayProgress(position, reason, self._processes.is_main)) as progress:
            while self._samples_used < position:
                if self.signals.received:
                    raise Interrupted(self.signals.received)
                self._read(1)
                if not self._loaded:
                    break
                self._use_one()
                progress.show(self._samples_used)

    def _use_one(self) -> None:
        self._loaded.popleft()
        self._samples_used += self._units.popleft()
        if self._used is not None:
            self._used.add(self._marks.popleft())

    def _read(self, count: int) -> None:
        """Have `count` batches loaded, or all that are left."""
        if self._broken_off is not None:
            raise self._broken_off
        if len(self._loaded) >= count or self._ended or self._iterator is None:
            return
        iterator, self._iterator = self._iterator, None  # after an error it is replayed
        self._just_loaded = None
        with self._own_rng():
            while len(self._loaded) < count:
                try:
                    if self._limit is not None and self._samples_read >= self._limit:
                        raise StopIteration
                    if self._loaded and self._may_refill:
                        self._loaded[-1].raw = batches.cloned(self._loaded[-1].raw)
                    batch = self.signals.wait_for(next, iterator)
                except StopIteration:
                    self._ended = True
                    return
                except Interrupted as signalled:
                    self._broken_off, self._at_position = signalled, None  # it may have reset its state at its end
                    raise
                self._keep(batch)
        self._iterator = iterator

    def _keep(self, batch: Any) -> None:
        collate = None
        if isinstance(batch, Counted):
            batch, size, kept = batch
            collate = None if kept is None else collating_anew(self.loader.collate_fn, lambda: kept)
            loader_samples: int | None = size
        else:
            size, loader_samples = samples.count(batch, self._loader_samples).samples, self._loader_samples
        if self._used is not None:
            self._marks.append(mark_of(batch))
        self._loaded.append(
            Batch(transfer.pinned(batch) if self._pin else batch, size, loader_samples, collate=collate)
        )
        self._units.append(stream_units(batch))
        self._samples_read += size

    @contextlib.contextmanager
    def _own_rng(self) -> Iterator[None]:
        if not self._is_read:
            yield
            return
        with rng.isolated():
            rng.restore(self._rng)
            yield
            self._rng = rng.capture()

    def take(self, count: int) -> list[Batch]:
        first, stride = self.turns()
        self._read(count * stride)
        window = list(itertools.islice(self._loaded, count * stride))
        self._taken = len(window)
        return window[first::stride]

    def preview(self, count: int) -> list[Any]:
        self._read(self._taken + count)
        return [each.raw for each in self._loaded]

    def has_batch_of_one(self) -> bool:
        loader = self.loader
        if isinstance(loader, list | tuple):
            return samples.count(loader[-1]).samples == 1
        is_plain = isinstance(loader, DataLoader) and loader.num_workers <= 1 and not loader.drop_last
        return is_plain and (length_of(loader.dataset) or 0) % (loader.batch_size or 1) == 1

    def commit(self) -> None:
        for _ in range(self._taken):
            self._use_one()
        self._at_position = None

    def exhausted(self) -> bool:
        """A wait that a signal breaks off counts as more data. The next safe point or `take` answers the signal."""
        if self._broken_off is not None:
            return False
        if not self._loaded and self._stateful:
            self._at_position = self._snapshot()  # looking ahead moves the stream past the position
        try:
            self._read(1)
        except Interrupted:
            return False
        return not self._loaded

    def _snapshot(self) -> dict[str, Any]:
        return self._just_loaded or {**self._capture(self._generators, self._stateful), "rng": self._rng}

    def length(self) -> int | None:
        if not self._lengths:  # the answer is the same on every process, since a schedule may be sized by it
            self._lengths = self._processes.gather(length_of(self.loader))
        if None in self._lengths or self._limit is not None:
            return None
        longest = max(each or 0 for each in self._lengths)
        return -(-longest // self._processes.world_size) if self.shared and len(set(self._lengths)) == 1 else longest

    def close(self) -> None:
        # Any other iterator stays open: it may be the only pass that there is.
        if self._has_workers and self._iterator is not None:
            self._saved = self.state_dict()
            self._epoch = self._iterator = None
            self._let_workers_go()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._iterator = None

    def state_dict(self) -> dict[str, Any]:
        if self._epoch is None:
            return self._saved or {}
        # A stream may have reset its state on giving its last batch. Only a look ahead tells.
        ended = (self._ended or self._iterator is not None) and self.exhausted()
        return {
            **self._position(),
            "compared": self._processes.is_distributed,
            "ended": ended,
            "used": self._used_so_far(),
            "at_start": self._at_start,
            "at_position": self._snapshot() if ended else self._at_position,
        }
