"""What becomes of an assignment to a built trainer. Coqui's parts were plain attributes, and scripts replace them."""

from collections.abc import Callable
from typing import Any

from torch import nn

from trainer.coqui.means import KeepAverage, Means
from trainer.coqui.overrides import ScriptOverrides
from trainer.core.notices import Notices
from trainer.core.weights import unwrap
from trainer.engine.protocols import Overrides
from trainer.model import TrainerModel
from trainer.run.datasets import Datasets
from trainer.run.session import EpochOutcome, Session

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


class Assignments:
    """Each takes effect, or is refused or warned of with the remedy."""

    def __init__(
        self,
        trainer: Any,
        script: ScriptOverrides,
        overrides: Overrides,
        datasets: Datasets,
        use_criterion: Callable[[Any], None],
        means: Means,
        session: Session,
    ) -> None:
        self._trainer = trainer
        self._model: nn.Module = trainer.model
        self._script = script
        self._overrides = overrides
        self._datasets = datasets
        self._use_criterion = use_criterion
        self._means = means
        self._session = session
        self._notices = Notices()
        self.has_trained = False  # a `fit` has come to its end

    def check(self, name: str, value: Any) -> None:
        """Before the attribute is set."""
        if name in _TOO_LATE:
            raise AttributeError(
                f"The trainer has already called {name}. Define it on a subclass, or pass {_TOO_LATE[name]}= to the "
                "constructor."
            )
        if name in ("config", "args") and value is not getattr(self._trainer, name):
            raise AttributeError(f"The trainer's {name} cannot be replaced. Change its fields, or build a new trainer.")
        self._script.check(name, value)
        if name == "model":
            self._check_model(value)
        if name == "epochs_done" and self._session.outcome is EpochOutcome.AWAITS_END:
            self._trainer.end_epoch()  # the script counts the epochs, and the trainer must not count this one again

    def apply(self, name: str, value: Any) -> None:
        """After it."""
        remedies = _WITHOUT_EFFECT | (_COQUIS_WITHOUT_EFFECT if isinstance(self._model, TrainerModel) else {})
        if name == "criterion":
            self._use_criterion(value)
        elif name == "get_criterion":
            self._trainer.criterion = value()
        elif name in ("keep_avg_train", "keep_avg_eval") and self._resets_means(value):
            del vars(self._trainer)[name]
            self._means.start_over(name, value)
        elif name in _DATA:
            self._datasets.assign(*_DATA[name], value)
        elif name in remedies:
            self._notices.warn(f"Assigning to the trainer's {name} does not change how it trains. {remedies[name]}")
        elif name in (*vars(self._overrides), "log") and name not in ("replaced", "backward"):
            self._notices.warn(f"The trainer took its {name} as it was built. Override it in a subclass.")

    def _resets_means(self, value: Any) -> bool:
        """An `eval_epoch` that the loop has called is filling in its own."""
        return isinstance(value, KeepAverage | None) and not self._script.due("eval_epoch")

    def _check_model(self, value: Any) -> None:
        """A wrapper may serve the script's own overrides."""
        if value is None or (isinstance(value, nn.Module) and unwrap(value) is self._model):
            return
        is_wrapper = isinstance(value, nn.Module) and any(each is self._model for each in value.modules())
        if is_wrapper and self._overrides.replaced & {"forward", "training_step"}:
            return
        if not (is_wrapper or self.has_trained):
            raise AttributeError(
                "The trainer's model cannot be replaced, since its optimizer has the first one's parameters. Build the "
                "trainer with the new model, or copy the weights with trainer.model.load_state_dict."
            )
        self._notices.warn("The trainer goes on training, evaluating and saving the model that it was built with.")
