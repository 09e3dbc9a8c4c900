"""Putting together the state of every part of a run, and handing it back to them."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.format import BEST_FILE
from trainer.checkpoints.provenance import Provenance
from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.store import CheckpointStore, is_finite
from trainer.core import rng, serialization, storage
from trainer.core.state import Phase
from trainer.core.weights import (
    is_sharded,
    laid_out_like,
    load_plain_state,
    plain_name,
    plain_parameters,
    plain_state,
)
from trainer.engine.update import Updater, Workbench
from trainer.errors import CheckpointError
from trainer.model import record_of
from trainer.optim.optimizer_state import OptimizerState
from trainer.scoring.metric_set import Target
from trainer.settings.values import as_data

log = logging.getLogger("trainer")


@dataclass
class Owners:
    """Those with state of their own, besides the parts on the workbench."""

    updater: Updater
    train_data: Any
    averages: Any
    journal: Any
    launch: Any
    unshared_tensors: Callable[[], list[torch.Tensor]]


class Checkpointer:
    def __init__(
        self, bench: Workbench, owners: Owners, keeper: CheckpointStore, folder: RunFolder, target: Target, mesh: Any
    ):
        self._bench = bench
        self._model = bench.modules[0]
        self._owners = owners
        self._folder = folder
        self._target = target
        self._mesh = mesh
        self.keeper = keeper
        self.optimizer_state = OptimizerState(bench.optimization, bench.config.lr)
        self.provenance = Provenance()
        self.last_checkpoint: str | None = None
        self.paused_rng: dict[str, Any] | None = None  # what the run goes on with, whatever is drawn meanwhile
        self._trainable_at_start = {name: each.requires_grad for name, each in plain_parameters(self._model).items()}
        self._gathered: tuple[int, list[dict[str, Any]]] | None = None
        self._saved_at = self._progress()

    def _progress(self) -> tuple[Any, ...]:
        state = self._bench.state
        return state.steps_done, state.epoch, str(state.phase), state.before_closing is None

    @property
    def has_unsaved_progress(self) -> bool:
        return self._progress() != self._saved_at

    def watch_weights(self) -> None:
        """From now on, weights that have turned non-finite are not saved. Some, such as masks, start that way."""
        parameters = plain_parameters(self._model).items()
        whole = [(name, p) for name, p in parameters if not is_sharded(p) and not torch.nn.parameter.is_lazy(p)]
        self.keeper.must_be_finite = [name for name, p in whole if is_finite(p.detach())]

    # What a checkpoint holds

    def _personal(self) -> dict[str, Any]:
        """What differs from process to process."""
        owners, bench = self._owners, self._bench
        state = {
            "rng": self.paused_rng or rng.capture(bench.device),
            "data": owners.train_data.state_dict(),
            "averages": owners.averages.state_dict(),
            "pieces": owners.updater.pieces.state_dict(),
        }
        if not bench.processes.is_main:
            state |= {"tensors": dict(enumerate(owners.unshared_tensors())), "hooks": bench.hooks.state_dict(True)}
        return state

    def gather(self) -> None:
        """Collect the other processes' states. Until the next step, the main one can then save without them."""
        if self._bench.processes.is_distributed:
            others = self._bench.processes.gather_on_main(serialization.copied(self._personal()))[1:]
            own = self._owners.unshared_tensors()
            for other in others:
                other["tensors"] = {i: t for i, t in other["tensors"].items() if not torch.equal(t, own[i].cpu())}
            self._gathered = (self._bench.state.steps_done, others)

    def _others(self) -> list[dict[str, Any]] | None:
        """The other processes' states, if they are those of this step."""
        if not self._bench.processes.is_distributed:
            return []
        return self._gathered[1] if self._gathered and self._gathered[0] == self._bench.state.steps_done else None

    def _learning_state(self) -> dict[str, Any]:
        parameters = plain_parameters(self._model).items()
        return {
            **self.optimizer_state.state_dict(),
            "criteria": [plain_state(each) for each in self._bench.modules[1:]],
            "trainable": {
                n: p.requires_grad for n, p in parameters if p.requires_grad != self._trainable_at_start.get(n)
            },
            "outside_parameters": self._bench.outside_parameters(),
            "hooks": self._bench.hooks.state_dict(),
            "guard": self._owners.updater.guard.state_dict(),
        }

    def state_dict(self) -> dict[str, Any]:
        bench, state = self._bench, self._bench.state
        last = state.history[-1] if state.history else {"train": {}, "eval": {}}
        return {
            "config": as_data(bench.config),
            **checkpoint_format.model_part(self._model, record_of(self._model)),
            **self._learning_state(),
            "step": state.steps_done,
            "epoch": state.epoch,
            "model_loss": {"train_loss": last["train"].get("loss"), "eval_loss": last["eval"].get("loss")},
            "state": state.state_dict(),
            "processes": [self._personal(), *(self._others() or ())],
            "last_record": self._owners.journal.last,
            "launch": self._owners.launch.record(),
            "provenance": self.provenance.records,
        }

    def evaluation_weights(self) -> dict[str, Any]:
        """The model's state, with averaged weights in place if a hook keeps any."""
        averages, parameters = self._bench.hooks.averaged_weights() or {}, plain_parameters(self._model)
        by_id = {id(p): averages[name].to(p.dtype) for name, p in parameters.items() if name in averages}
        tied = self._model.named_parameters(remove_duplicate=False)
        return plain_state(self._model) | {plain_name(self._model, n): by_id[id(p)] for n, p in tied if id(p) in by_id}

    # Saving

    def save(self, wait: bool = False) -> None:
        self.gather()
        self._write(f"checkpoint_{self._bench.state.steps_done}.pth", self.state_dict())
        if wait:
            self.announce(wait=True, insist=True)

    def _write(self, name: str, state: dict[str, Any], prune: bool = True, best: Any = None) -> None:
        try:
            self._owners.launch.write_config()
        except OSError as error:
            log.warning("The changed config could not be written: %s", error)
        # While updates fail, the weights may be the cause, and the older files the only good ones.
        self.keeper.save(name, state, prune and not self._owners.updater.guard.has_failing_streak, best)
        self._saved_at = self._saved_at if best else self._progress()

    def save_alone(self) -> None:
        """After an error, when the other processes may be gone."""
        bench = self._bench
        current = self._others() is not None
        if current and self._mesh is None and bench.processes.is_main and bench.state.steps_done != self._saved_at[0]:
            self._write(f"checkpoint_{bench.state.steps_done}.pth", self.state_dict())
            for path in self.keeper.collect(wait=True, insist=True):
                self.last_checkpoint = path
                log.info("Saved %s before stopping.", storage.without_credentials(self.last_checkpoint))

    def save_if_best(self, value: float | None, for_good: bool = True) -> None:
        """Unless `for_good`, the earlier best file stays, for a run that trains on and drops this result."""
        bench, target, state = self._bench, self._target, self._bench.state

        def improved() -> bool:
            self.keeper.writer.wait()  # a best model that could not be written does not count
            return target.improves(value, self.keeper.best["value"] if self.keeper.best else None)

        if state.steps_done >= bench.config.save_best_after and bench.processes.on_main(improved):
            self.gather()
            saved = self.state_dict()
            if bench.hooks.averaged_weights():
                saved |= {"model": self.evaluation_weights(), "training_model": saved["model"]}
            best = {**vars(target), "value": value, "step": state.steps_done, "epoch": state.epoch}
            self._write(f"best_model_{state.steps_done}.pth", saved, prune=for_good, best=best)

    def announce(self, wait: bool = False, insist: bool = False) -> None:
        for path in self._bench.processes.on_main(lambda: self.keeper.collect(wait, insist)):
            self.last_checkpoint = path
            self._bench.hooks.fire("after_save")

    def single_file(self, midway: bool) -> dict[str, Any] | None:
        """What `TrainerModel.save` writes beside the model's own part. None on all processes but the main one."""
        if self._mesh is not None:
            raise CheckpointError("A sharded model cannot be saved with model.save. Use trainer.save(folder).")
        if not self._bench.processes.is_main:
            return None
        self.keeper.writer.wait()
        best = self.keeper.best if self.best_path else None
        weights = checkpoint_format.read(self.best_path)["model"] if self.best_path else None
        inexact = midway or self._others() is None
        if inexact:
            log.warning("model.save was called in mid-step or mid-evaluation: that file will not continue exactly.")
        return {**self.state_dict(), "keeper": {"best": best, "files": {}}, "best_weights": weights, "inexact": inexact}

    @property
    def best_path(self) -> str | None:
        path = self._folder.file(BEST_FILE)
        return path if self.keeper.best and self.keeper.best["file"] and storage.is_file(path) else None

    # Loading

    def _load_learning_state(self, saved: dict[str, Any], wait_for_fit: bool = False) -> None:
        try:
            load_plain_state(self._model, saved.get("training_model") or saved["model"])
        except RuntimeError as error:
            raise CheckpointError(
                f"The checkpoint does not fit this model. Use restore_path to take the weights that do. {error}"
            ) from error
        for criterion, state in zip(self._bench.modules[1:], saved.get("criteria", ()), strict=False):
            load_plain_state(criterion, state, strict=False)
        for name, parameter in plain_parameters(self._model).items():
            parameter.requires_grad_(saved.get("trainable", {}).get(name, parameter.requires_grad))
        self.optimizer_state.load_state_dict(saved)
        for own, value in zip(self._bench.outside_parameters(), saved.get("outside_parameters", ()), strict=False):
            own.detach().copy_(value)
        self._bench.hooks.load_state_dict(saved.get("hooks", {}), wait_for_fit)
        if "guard" in saved:
            self._owners.updater.guard.load_state_dict(saved["guard"])

    def load(self, saved: dict[str, Any], in_its_folder: bool) -> None:
        bench, state = self._bench, self._bench.state
        self._load_learning_state(saved, wait_for_fit=True)
        checkpoint_format.load_about(self._model, record_of(self._model), saved.get("about_model", {}))
        state.load_state_dict(saved["state"])
        if saved.get("inexact"):
            log.warning("This file was saved in mid-step or mid-evaluation, so the run does not go on exactly.")
        if state.phase == Phase.DONE:
            state.next_epoch()
        self.provenance.records = list(saved.get("provenance", ()))
        self._owners.journal.rewind(saved.get("last_record", {}))
        self.keeper.load_state_dict(saved["keeper"])
        if not in_its_folder:
            self._adopt_best(saved)
        best = self.keeper.best
        if best and (best["name"], best["mode"]) != (self._target.name, self._target.mode):
            log.warning("The target has changed, so the best %s so far no longer counts.", best["name"])
            self.keeper.best = None
        if "processes" in saved:
            bench.hooks.report_changes(saved["hooks"] if bench.processes.is_main else bench.hooks.state_dict())
            self._load_personal(saved["processes"])
        self._saved_at = self._progress() if in_its_folder else (None,)

    def _load_personal(self, states: list[dict[str, Any]]) -> None:
        bench, owners, rank = self._bench, self._owners, self._bench.processes.rank
        same = len(states) == bench.processes.world_size
        own = states[rank if same else 0]
        if not same:
            log.info(
                "Changed on continuing: the number of processes, from %d to %d.",
                len(states),
                bench.processes.world_size,
            )
        owners.train_data.load_state_dict(own["data"])
        owners.updater.pieces.load_state_dict(own["pieces"])
        owners.averages.load_state_dict(*(each["averages"] for each in ([own] if same else [] if rank else states)))
        tensors = owners.unshared_tensors()
        for place, value in own.get("tensors", {}).items():
            tensors[place].data = value.to(tensors[place].device)
        bench.hooks.load_state_dict(own.get("hooks", {}), wait_for_fit=True)
        self.paused_rng = own["rng"]
        if rank and not same:
            with rng.isolated(rng.derive_seed(bench.config.training_seed, rank, bench.state.steps_done), bench.device):
                self.paused_rng = rng.capture(bench.device)

    def _adopt_best(self, saved: dict[str, Any]) -> None:
        """A single file goes on in a new folder, and takes its best weights along if it has them."""
        best, weights = self.keeper.best, saved.get("best_weights")
        best = best and {**best, "file": BEST_FILE if weights else None}
        self.keeper.load_state_dict({"best": best, "files": {}})
        if self._bench.state.before_closing:
            self._bench.state.before_closing["best"] = best
        if best and weights and self._bench.processes.is_main:
            kept = {key: saved[key] for key in ("config", "about_model")}
            checkpoint_format.write(self._folder.file(BEST_FILE), {**kept, "model": weights, "step": best["step"]})

    def restore_best(self) -> None:
        self.announce(wait=True)
        if (path := self._bench.processes.broadcast(self.best_path)) is None:
            raise CheckpointError("There is no best model yet: no finite target value has been saved in this run.")
        saved = checkpoint_format.read(path)
        load_plain_state(self._model, saved["model"])
        # Or evaluation and export would go on using the average from the end of the run.
        parameters = plain_parameters(self._model)
        for name, average in (self._bench.hooks.averaged_weights() or {}).items():
            average.copy_(laid_out_like(average, saved["model"].get(name, parameters[name].detach())))

    @contextlib.contextmanager
    def undone(self, needed: bool = True) -> Iterator[None]:
        """Whatever the block does to weights, optimizers, hook state or the generators is put back."""
        if not needed:
            yield
            return
        snapshot = serialization.copied({"model": plain_state(self._model), **self._learning_state()})
        try:
            with rng.isolated(device=self._bench.device):
                yield
        finally:
            self._load_learning_state(snapshot, wait_for_fit=self._bench.hooks.awaits_fit)
