"""Batches that the model makes itself, as in reinforcement learning."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from trainer.context import RunContext
from trainer.core import batches, liveness, rng, samples, serialization, transfer
from trainer.core.activity import Activity
from trainer.core.methods import takes_positional
from trainer.data.batch import Batch
from trainer.data.source import Source
from trainer.errors import SettingError

log = logging.getLogger("trainer")


class Rollouts:
    """A `train_loader` whose batches are made from prompts, with the current weights, just before their update.

    A run on it continues exactly at any update.

    Args:
        prompts: A `DataLoader`, or any iterable of batches. Several processes share it out.
        generate: A function of a batch of prompts, on the device, and the trainer, which returns a batch to train on.
            It runs in eval mode, without gradients and under the run's precision.
        reuse: The updates that each update's batches serve. Above 1 they are saved with the run, so they must be
            dicts, lists or tuples of tensors and plain data.
    """

    def __init__(self, prompts: Iterable[Any], generate: Callable[[Any, Any], Any], *, reuse: int = 1) -> None:
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise SettingError(f"prompts must be a loader or an iterable of batches, not {prompts!r:.80}.")
        if not callable(generate) or not takes_positional(generate, 2):
            raise SettingError("generate must be a function of (batch, trainer).")
        if not isinstance(reuse, int) or reuse < 1:
            raise SettingError(f"reuse must be a whole number of at least 1, not {reuse!r:.40}.")
        self.prompts = prompts
        self.generate = generate
        self.reuse = reuse

    @property
    def dataset(self) -> Any:
        """That of the prompts."""
        return getattr(self.prompts, "dataset", self.prompts)

    def __len__(self) -> int:
        return len(self.prompts) * self.reuse  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("Only the trainer's own loop can read Rollouts, since each batch needs the latest weights.")


class RolloutSource(Source):
    """Nothing is made ahead: its state and its end are those of the prompts, and of the batches in use."""

    def __init__(
        self,
        rollouts: Rollouts,
        prompts: Source,
        run: RunContext,
        generating: Callable[[], contextlib.AbstractContextManager[None]],
        purpose: str,
    ) -> None:
        super().__init__(rollouts, run.config.training_seed, run.processes, None, purpose, run.device)
        self._prompts = prompts
        self._run = run
        self._generating = generating
        self._reuse = rollouts.reuse if purpose == "train" else 1
        self.can_retake = prompts.can_retake
        self.uses_training_rng = True
        self._made: list[Any] | None = None  # of the prompts that are taken and not committed
        self._in_use: list[Any] = []
        self._indices: list[list[Any]] = []
        self._uses_left = 0

    def start(self, epoch: int) -> None:
        self._prompts.signals = self.signals
        self._prompts.start(epoch)
        self.shared = self._prompts.shared
        self._made = None

    def take(self, count: int) -> list[Batch]:
        if not self._uses_left and self._made is None:
            self._made = self._generate(self._prompts.take(count))
            self._indices = self._prompts.taken_indices()
        raws = self._in_use if self._made is None else self._made
        return [Batch(batches.cloned(each), samples.count(each).samples) for each in raws]

    def peek(self, count: int) -> list[Batch]:
        return [Batch(each, samples.count(each).samples) for each in self._generate(self._prompts.peek(count))]

    def _generate(self, prompts: list[Batch]) -> list[Any]:
        """Under a seed of its own, so that a window which is taken again comes out the same."""
        run, made = self._run, []
        seed = rng.derive_seed(self._seed, "rollouts", run.state.steps_done, run.processes.rank)
        with run.clock.doing(Activity.GENERATING), self._generating(), rng.isolated(seed, run.device), torch.no_grad():
            for each in prompts:
                batch = self.loader.generate(transfer.to_device(each.raw, run.device), run.trainer())
                made.append(serialization.copied(batch) if self._reuse > 1 else batches.to_cpu(batch))
                liveness.beat()
        return made

    def commit(self) -> None:
        if self._made is not None:
            self._prompts.commit()
            self._in_use, self._made = self._made, None
            self._uses_left = self._reuse
        self._uses_left -= 1
        if not self._uses_left:
            self._in_use = []

    def exhausted(self) -> bool:
        return not self._uses_left and self._prompts.exhausted()

    def taken_indices(self) -> list[list[Any]]:
        return self._indices

    def length(self) -> int | None:
        steps = self._prompts.length()
        return None if steps is None else steps * self._reuse

    def close(self) -> None:
        self._prompts.close()
        self._made = None

    def rewind(self) -> None:
        self._prompts.rewind()

    def state_dict(self) -> dict[str, Any]:
        in_use = {"batches": self._in_use, "indices": self._indices, "processes": self._processes.world_size}
        return self._prompts.state_dict() | {"uses_left": self._uses_left, "in_use": self._uses_left and in_use}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._prompts.load_state_dict(state if "kind" in state else {})
        self._made, self._in_use, self._uses_left = None, [], 0
        if (in_use := state.get("in_use")) and in_use["processes"] != self._processes.world_size:
            log.info("Changed on continuing: the rollouts in use were for other processes, and are not used again.")
        elif in_use:
            self._in_use = in_use["batches"]
            self._indices = in_use["indices"]
            self._uses_left = state["uses_left"]
