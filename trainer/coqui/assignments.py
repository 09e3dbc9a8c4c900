"""What becomes of an assignment to a built trainer. Coqui's parts were plain attributes, and scripts replace them."""

from collections.abc import Callable
from typing import Any

from torch import nn

from trainer.build.steps import follow_criteria
from trainer.context import STEP_METHODS
from trainer.coqui.manual_steps import ManualSteps
from trainer.coqui.means import KeepAverage, Means
from trainer.coqui.overrides import ScriptOverrides
from trainer.core.weights import unwrap
from trainer.engine.criteria import checked_criteria
from trainer.errors import SettingError
from trainer.hooks.loop import LoopHook
from trainer.model import TrainerModel
from trainer.optim import factories
from trainer.parts import Parts

_DATA = {f"{kind}_{form}": (kind, form) for kind in ("train", "eval") for form in ("dataset", "samples")}
# A checkpoint is loaded into these as the trainer is built, so a later one could not be continued.
_TOO_LATE = {"get_optimizer": "optimizer", "get_scheduler": "lr_scheduler"}
_WITHOUT_EFFECT = {
    "lr_scheduler": "Pass lr_scheduler= to the constructor.",
    "task": "Pass task= to the constructor.",
}
_COQUIS_WITHOUT_EFFECT = {
    "best_loss": "Use best_path, or restore_path for a run that starts its best anew.",
    "use_amp_scaler": "Set use_grad_scaler or precision in the config.",
    "use_cuda": "Set device in the config.",
    "num_gpus": "The launcher sets the number of processes.",
    "overfit_batch": "Set it in TrainerArgs.",
    "log_model_step": "Set it in the config.",
    "callbacks": "Pass callbacks= or hooks= to the constructor.",
}


class Assignments(LoopHook):
    """Each takes effect, or is refused or warned of with the remedy."""

    def __init__(self, parts: Parts, script: ScriptOverrides, means: Means, manual_steps: ManualSteps) -> None:
        self._parts = parts
        self._trainer: Callable[[], Any] = parts.run.trainer
        self._notices = parts.run.notices
        self._model = parts.model
        self._script = script
        self._means = means
        self._manual_steps = manual_steps
        self._criteria_in_use = list(parts.criteria)
        self._has_trained = False  # the run has been closed once

    def run_opened(self) -> None:
        self._use_criterion(self._trainer().criterion)  # an item of the list may have been replaced

    def epoch_opened(self) -> None:
        self._use_criterion(self._trainer().criterion)

    def run_ended(self) -> None:
        self._has_trained = True

    def check(self, name: str, value: Any) -> None:
        """Before the attribute is set."""
        if name in _TOO_LATE:
            raise AttributeError(
                f"The trainer has already called {name}. Define it on a subclass, or pass {_TOO_LATE[name]}= to the "
                "constructor."
            )
        if name in ("config", "args") and value is not getattr(self._trainer(), name):
            raise AttributeError(f"The trainer's {name} cannot be replaced. Change its fields, or build a new trainer.")
        if name in STEP_METHODS:
            raise AttributeError(f"The trainer was built to suit its {name}. Override that in a subclass.")
        self._script.check(name, value)
        if name == "model":
            self._check_model(value)
        if name == "epochs_done" and self._manual_steps.awaits_end:
            self._trainer().end_epoch()  # the script counts the epochs, and the trainer must not count this one again

    def apply(self, name: str, value: Any) -> None:
        """After it."""
        remedies = _WITHOUT_EFFECT | (_COQUIS_WITHOUT_EFFECT if isinstance(self._model, TrainerModel) else {})
        if name == "criterion":
            self._use_criterion(value)
        elif name == "format_batch":
            self._parts.readers.formats_batches = True
        elif name == "get_criterion":
            self._trainer().criterion = value()
        elif name in ("keep_avg_train", "keep_avg_eval") and self._resets_means(value):
            del vars(self._trainer())[name]
            self._means.start_over(name, value)
        elif name in _DATA:
            self._parts.datasets.assign(*_DATA[name], value)
        elif name in remedies:
            self._notices.warn(f"Assigning to the trainer's {name} does not change how it trains. {remedies[name]}")

    def _resets_means(self, value: Any) -> bool:
        """An `eval_epoch` that the loop has called is filling in its own."""
        return isinstance(value, KeepAverage | None) and not self._script.due("eval_epoch")

    def _check_model(self, value: Any) -> None:
        """A wrapper may serve the script's own overrides."""
        if value is None or (isinstance(value, nn.Module) and unwrap(value) is self._model):
            return
        is_wrapper = isinstance(value, nn.Module) and any(each is self._model for each in value.modules())
        if is_wrapper and self._parts.run.overridden & {"forward", "training_step"}:
            return
        if not (is_wrapper or self._has_trained):
            raise AttributeError(
                "The trainer's model cannot be replaced, since its optimizer has the first one's parameters. Build the "
                "trainer with the new model, or copy the weights with trainer.model.load_state_dict."
            )
        self._notices.warn("The trainer goes on training, evaluating and saving the model that it was built with.")

    def _use_criterion(self, given: Any) -> None:
        parts, new, old = self._parts, checked_criteria(given), self._criteria_in_use
        if list(map(id, new)) == list(map(id, old)):
            return
        if parts.step.is_default and parts.task is not None:
            raise SettingError("The trainer has a task, so it would not use the criterion that was assigned.")
        self._criteria_in_use = list(new)
        parts.criteria[:] = new
        parts.criteria.names = new.names
        parts.criteria.was_bare = new.was_bare
        parts.modules[1:] = [each.to(parts.run.device) for each in new if isinstance(each, nn.Module)]
        if parts.has_named_optimizer and not parts.run.has_old_maths:
            self._check_parameters_of_criteria()
        if not parts.start_events.has_opened_epoch:  # the last launch assigned it too, and saved its state
            parts.criterion_weights.load_state_dict(parts.criterion_weights.loaded)
        parts.hooks.forget(lambda each: id(getattr(each.call, "__self__", each)) in map(id, old))
        parts.adapter.add_listeners(parts.hooks, new)
        follow_criteria(parts, criterion_wins=bool(new) and not parts.run.has_old_maths)

    def _check_parameters_of_criteria(self) -> None:
        optimized = set(self._parts.optimization.all_parameters())
        own = factories.parameters_of_criteria(self._parts.modules[1:], self._model)
        if any(each.requires_grad and each not in optimized for each in own):
            raise SettingError(
                "The criterion that was assigned has parameters to train, and the optimizer is built already. Pass "
                "criterion= to the constructor, or freeze them."
            )
