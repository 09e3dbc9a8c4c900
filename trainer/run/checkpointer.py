"""Turning the table of state into checkpoints and best models, and a checkpoint back into a run."""

import logging
from typing import Any

from torch import nn

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints import ranking
from trainer.checkpoints.format import BEST_FILE
from trainer.checkpoints.store import CheckpointStore
from trainer.config import TrainerConfig
from trainer.core import serialization, storage
from trainer.core.activity import Activity
from trainer.core.model_record import TrainingState
from trainer.core.state import Phase
from trainer.core.table import Stateful, StateTable
from trainer.core.weights import with_averages
from trainer.engine.engine import Engine
from trainer.errors import CheckpointError
from trainer.export import pretrained
from trainer.hooks.evaluation_weights import EvaluationWeights
from trainer.parallel.strategy import Feature
from trainer.run.launch import Launch
from trainer.run.model_state import Weights, completed
from trainer.scoring.target import Target
from trainer.settings.values import as_data

log = logging.getLogger("trainer")


def will_save(config: TrainerConfig) -> bool:
    """A run saves at least its best model, unless that is put off."""
    return config.save_checkpoints or not config.save_best_after


class Checkpointer:
    """Knows what is saved and what is not yet. It names no piece of state: those are in the table."""

    def __init__(
        self,
        engine: Engine,
        launch: Launch,
        table: StateTable,
        store: CheckpointStore,
        target: Target,
        weights: EvaluationWeights,
        model_weights: Weights,
    ) -> None:
        run = engine.run
        self._trainer = run.trainer
        self._config = run.config
        self._processes = run.processes
        self._state = run.state
        self._clock = run.clock
        self._notices = run.notices
        self._model = engine.modules[0]
        self._strategy = engine.strategy
        self._optimization = engine.optimization
        self._guard = engine.guard
        self._hooks = engine.hooks
        self._launch = launch
        self._folder = launch.open_folder()
        self._table = table
        self.store = store
        self._target = target
        self._weights = weights
        self._model_weights = model_weights
        self.is_distributed = run.processes.is_distributed  # also while one of them acts alone
        self.writes = run.processes.is_main or engine.strategy.splits_weights  # this process does
        self.last_checkpoint: str | None = None
        self.to_load: str | None = None  # agreed by all processes
        self._gathered: tuple[int, list[dict[str, Any]]] | None = None  # a step, and the other processes' states at it
        self._saved_at: tuple[object, ...] = self._place()
        self._loaded_at: tuple[object, ...] = ()

    def _place(self) -> tuple[object, ...]:
        state = self._state
        return state.steps_done, state.epoch, str(state.phase), state.before_closing is None

    @property
    def current_file(self) -> str | None:
        """The last checkpoint, if the run has not moved since."""
        has_moved = self._place()[:3] not in (self._saved_at[:3], self._loaded_at[:3])  # a closing entry aside
        return None if has_moved else self.last_checkpoint

    @property
    def can_save_stalled(self) -> bool:
        """Shards are written by all processes together, which a stalled job cannot do."""
        is_new = self._state.steps_done != self._saved_at[0]
        return is_new and self._config.save_checkpoints and not self._strategy.splits_weights

    def watch_weights(self) -> None:
        """From now on, what turns non-finite is noticed."""
        self.store.watch_health(self._model, self._table.shared_state_to_inspect())

    def check_state(self, data: Stateful | None = None) -> None:
        """Fail now, and not at the first save. It copies no tensor."""
        state = self._table.shared_state_to_inspect() | {"data": data and data.state_dict()}
        try:
            serialization.encode(state, "checkpoint", lambda tensor, where: None)
        except CheckpointError as error:
            if will_save(self._config):
                raise
            self._notices.warn("No best model can be saved: %s", error)

    def keep_tokenizer(self, tokenizer: object) -> None:
        """For `trainer export`. It is too large to be in each checkpoint."""
        if self._processes.is_main and will_save(self._config):
            pretrained.keep_tokenizer(tokenizer, self._folder.path)

    # What a checkpoint holds

    def gather(self) -> None:
        """Collect the other processes' states. Until the next step, the main one can then save without them."""
        if self._processes.is_distributed:
            others = self._processes.gather_on_main(serialization.copied(self._table.rank_state()))[1:]
            self._gathered = (self._state.steps_done, [self._table.condensed(each) for each in others])

    def gather_to_save(self) -> None:
        self._strategy.check_replicas(self._model, self._optimization.optimizers, self._state.steps_done)
        self.gather()

    def _others(self) -> list[dict[str, Any]] | None:
        """The other processes' states, if they are those of this step."""
        if not self._processes.is_distributed:
            return []
        return self._gathered[1] if self._gathered and self._gathered[0] == self._state.steps_done else None

    def _contents(self) -> dict[str, Any]:
        """The keys before the table's are for readers of the file: no part is loaded from them."""
        state = self._state
        last = state.history[-1] if state.history else {"train": {}, "eval": {}}
        return {
            "evaluation_weights": dict(self._weights.overrides()),
            "config": as_data(self._launch.config),
            "launch": self._launch.record(),
            "step": state.steps_done,
            "epoch": state.epoch,
            "model_loss": {"train_loss": last["train"].get("loss"), "eval_loss": last["eval"].get("loss")},
            **self._table.shared_state(),
            "processes": [self._table.rank_state(), *(self._others() or ())],
        }

    # Saving

    def save(self, wait: bool = False) -> None:
        """A save that is due. It goes through the trainer, so a script's own `save_checkpoint` has its say."""
        with self._clock.doing(Activity.SAVING):
            self.gather_to_save()
            self._trainer()._write_due_checkpoint()
            self._saved_at = self._place()
            if wait:
                self.announce(wait=True, insist=True)

    def save_now(self) -> str:
        """For a caller that needs the file. Returns its path."""
        with self._clock.doing(Activity.SAVING):
            self.gather_to_save()
            self.write_checkpoint()
            self._saved_at = self._place()
            self.announce(wait=True, insist=True)
        return self.last_checkpoint or ""

    def finish(self, save: bool) -> None:
        """Wait for the files that are being written. With `save`, the last one is of the run as it stands."""
        if save and self._place() != self._saved_at:
            self.save(wait=True)
        with self._clock.doing(Activity.SAVING):
            self.announce(wait=True, insist=True)
            self._deliver()
            if save and self._loaded_at and self._processes.is_main and not self._guard.failing_streak:
                self.store.finish_pruning(self._state.steps_done, (self._state.before_closing or {}).get("best"))
            if not save and self.writes:
                self.store.check_health({**self._table.shared_state_to_inspect(), "step": self._state.steps_done})

    def save_alone(self) -> None:
        """After an error, when the other processes may be gone."""
        has_everything = self._processes.is_main and self._others() is not None and not self._strategy.splits_weights
        if has_everything and self._state.steps_done != self._saved_at[0]:
            self._trainer()._write_due_checkpoint()
            self._saved_at = self._place()
            for path in self.store.collect(wait=True, insist=True):
                self.last_checkpoint = path
                log.info("Saved %s before stopping.", storage.without_credentials(path))

    def save_stalled(self, own: dict[str, Any], others: list[dict[str, Any]]) -> str | None:
        """From another thread of the main process, given each one's state. The loop announces it if it goes on."""
        name = f"checkpoint_{self._state.steps_done}.pth"
        self._write(name, self._contents() | {"processes": [own, *map(self._table.condensed, others)]}, prune=True)
        return self.store.path_when_written(name)

    def save_if_best(self, value: float | None, for_good: bool = True) -> None:
        """Unless `for_good`, the earlier best file stays, for a run that trains on and drops this result."""
        with self._clock.doing(Activity.SAVING):
            if self.agree_if_best(value):
                self.gather_to_save()
                self.write_best(value, for_good)

    def agree_if_best(self, value: float | None) -> bool:
        if BEST_FILE in ranking.files(self.store.best):
            self.store.best = ranking.without_repeat(self.store.best, self._state.steps_done, value)
        return self.may_save_best and self._processes.on_main(lambda: self.is_among_best(value))

    @property
    def may_save_best(self) -> bool:
        return self._state.steps_done >= self._config.save_best_after

    def is_among_best(self, value: float | None) -> bool:
        self.store.writer.wait()  # a best model that could not be written does not count
        return ranking.admits(self.store.best, value, self._target.improves, self._config.save_n_best)

    def write_best(self, value: float | None, for_good: bool) -> None:
        """A process that does not write only takes note of it."""
        state, contents = self._state, self._contents()
        if overrides := contents["evaluation_weights"]:
            trained = contents["model"]
            contents |= {"model": with_averages(self._model, trained, overrides), "training_model": trained}
            contents["evaluation_weights"] = {}
            contents["about_model"] = pretrained.derived_anew(contents["about_model"], self._model, overrides)
        name = f"best_model_{state.steps_done}.pth"
        entry = {**vars(self._target), "value": value, "step": state.steps_done, "epoch": state.epoch, "file": name}
        best = ranking.joined(self.store.best, entry, self._target.improves, self._config.save_n_best)
        self._write(name, contents, prune=for_good, best=best)

    def write_checkpoint(self) -> str:
        """Start writing, once the states are gathered. Returns the file's name."""
        name = f"checkpoint_{self._state.steps_done}.pth"
        self._write(name, self._contents(), prune=True)
        return name

    def _write(self, name: str, contents: dict[str, Any], prune: bool, best: dict[str, Any] | None = None) -> None:
        try:
            self._launch.check_folder()
            self._launch.write_settings()
        except Exception as error:  # a store's library has errors of its own
            log.warning("The changed config could not be written: %s", error)
        # While updates fail, the weights may be the cause, and the older files the only good ones.
        self.store.save(name, contents, prune and not self._guard.failing_streak, best)

    def announce(self, wait: bool = False, insist: bool = False) -> None:
        for path in self._processes.on_main(lambda: self.store.collect(wait, insist)):
            self.last_checkpoint = path
            self._hooks.fire("after_save")

    def _deliver(self) -> None:
        if self._folder.is_remote:
            self._processes.on_main(self.store.deliver)
            if self.last_checkpoint and not storage.is_remote(self.last_checkpoint):  # it has waited in the outbox
                sent = self._folder.file(storage.split(self.last_checkpoint)[1])
                self.last_checkpoint = self.last_checkpoint if storage.is_file(self.last_checkpoint) else sent

    def single_file(self, in_step: bool) -> TrainingState:
        """What `TrainerModel.save` writes beside the model's own part. It refers to tensors, and not to the model."""
        self._strategy.require(Feature.SINGLE_FILE)
        if not self._processes.is_main:
            return lambda model: None
        self.store.writer.wait()
        best_path, thawed = self.store.best_path, self._model_weights.thawed
        contents = {key: value for key, value in self._contents().items() if key not in ("model", "frozen")}
        contents["keeper"] = self.store.state_dict() | {"best": self.store.best if best_path else None, "files": {}}
        contents["inexact"] = in_step or self._others() is None

        def with_best_weights(model: nn.Module) -> dict[str, Any]:
            if contents["inexact"]:
                log.warning("model.save was called in mid-step or mid-evaluation: that file will not continue exactly.")
            best = checkpoint_format.read(best_path) if best_path and storage.is_file(best_path) else None
            return contents | {"best_weights": best and completed(best, model, thawed)}  # opened without a base model

        return with_best_weights

    # Loading

    def load(self, saved: dict[str, Any], path: str, in_its_folder: bool) -> None:
        self._table.load_shared_state(_as_trained(saved))
        if saved.get("inexact"):
            log.warning("This file was saved in mid-step or mid-evaluation, so the run does not go on exactly.")
        place_in_file = self._place()
        if self._state.phase == Phase.DONE:
            self._state.next_epoch()
        if not in_its_folder:
            self._adopt_best(saved)
        best = self.store.best
        if best and (best["name"], best["mode"]) != (self._target.name, self._target.mode):
            log.warning("The target has changed, so the best %s so far no longer counts.", best["name"])
            self.forget_best()
        elif in_its_folder:
            self.store.best = self._processes.on_main(lambda: self.store.best_left_after(self._state.steps_done))
        if "processes" in saved:
            self._report_changes(saved)
            self._table.load_rank_state(saved["processes"])
        is_own_checkpoint = in_its_folder and storage.split(path)[1].startswith("checkpoint_")  # and no best model
        self._saved_at = place_in_file if is_own_checkpoint else (None,)
        self._loaded_at = self._place()
        self._gathered = None
        self.last_checkpoint = path

    def forget_best(self) -> None:
        """It was measured on other data, or by another target. Its files stay."""
        self.store.forget_best()
        if self._state.before_closing:
            self._state.before_closing["best"] = None

    def store_answers(self) -> bool:
        self.announce(wait=True)
        return not self._folder.is_remote or self._processes.on_main(self.store.answers)

    def read_own(self, path: str) -> dict[str, Any]:
        """One of the run's own files, once those that are being written are complete."""
        self.announce(wait=True)
        self._deliver()
        saved = self._read(path)
        if "state" not in saved:
            raise CheckpointError(f"{storage.without_credentials(path)} holds no position in the run to go back to.")
        return saved

    def reload(self, saved: dict[str, Any], path: str) -> None:
        """Load into a run that has already moved. A file that does not fit changes nothing."""
        before = serialization.kept(self._table.shared_state())
        groups = [list(each.param_groups) for each in self._optimization.optimizers]
        try:
            self._table.load_shared_state(_as_trained(saved))
        finally:
            for optimizer, own in zip(self._optimization.optimizers, groups, strict=True):
                optimizer.param_groups[:] = own  # one that was added may have tensors without a name
            self._table.load_shared_state(before())
        self._table.reset()
        self.load(saved, path, in_its_folder=True)
        self._processes.on_main(self.store.point_at_best)

    def _report_changes(self, saved: dict[str, Any]) -> None:
        if self._processes.is_main:
            self._hooks.report_changes(saved["hooks"])
        before, now = len(saved["processes"]), self._processes.world_size
        if before != now:
            log.info("Changed on continuing: the number of processes, from %d to %d.", before, now)

    def _adopt_best(self, saved: dict[str, Any]) -> None:
        """A single file goes on in a new folder, and takes its best weights along if it has them."""
        weights = saved.get("best_weights")
        best = self.store.best and {**ranking.entries(self.store.best)[0], "file": BEST_FILE if weights else None}
        self.store.load_state_dict({"best": best, "files": {}})
        if self._state.before_closing:
            self._state.before_closing["best"] = best
        if best and weights and self._processes.is_main:
            kept = {key: saved[key] for key in ("config", "about_model")}
            checkpoint_format.write(self._folder.file(BEST_FILE), {**kept, "model": weights, "step": best["step"]})

    def restore_best(self) -> None:
        self._processes.meet("restore_best")
        self.announce(wait=True)
        if (path := self._processes.broadcast(self.store.best_path)) is None:
            if self.store.best and self.store.best["file"]:
                raise CheckpointError(f"The file of the best model, {self.store.best['file']}, is gone.")
            raise CheckpointError("There is no best model yet: no finite target value has been saved in this run.")
        self._weights.load(self._model_weights.completed(self._read(path)))
        self._weights.best_restored_at = self._state.steps_done

    def _read(self, path: str) -> dict[str, Any]:
        if self._strategy.splits_weights:
            self._processes.on_main(lambda: checkpoint_format.verify(path))
        return checkpoint_format.read(path, mesh=self._strategy.mesh)


def _as_trained(saved: dict[str, Any]) -> dict[str, Any]:
    """A best model's file may have other weights under `model`."""
    return {**saved, "model": saved.get("training_model") or saved["model"]}
