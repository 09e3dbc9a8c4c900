"""A script's own versions of the methods of Coqui's trainer, on a subclass or on the instance."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from trainer.coqui.means import means_in
from trainer.core.activity import Activity
from trainer.core.isolation import Undo, isolated
from trainer.core.methods import takes_positional
from trainer.errors import SettingError
from trainer.parts import Parts

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

CALLED = {"save_checkpoint": 0, "save_best_model": 0, "eval_epoch": 0, "test_run": 0, "format_batch": 1}  # arguments

_REPLACEMENTS = {
    "training_step": "train_step _model_train_step _compute_loss",
    "training_step or optimization_step": "optimize",
    "evaluation_step": "eval_step _model_eval_step",
    "grad_clip": "_grad_clipping _set_grad_clip_per_optimizer",
    "a hook's before_update": "_compute_grad_norm master_params",
    "a hook's on_init_end": "restore_model restore_lr restore_scheduler reset_lr save_training_script",
    "best_path": "_restore_best_loss",
    "get_optimizer": "get_lr",
    "get_train_dataloader or get_eval_dataloader": "_get_loader get_test_dataloader prepare_accelerate_loader",
    "log": "update_training_dashboard_logger detach_loss_dict _detach_loss_dict",
    "fit": "_fit",
    "test_run": "test",
    "target_loss": "_pick_target_avg_loss",
    "precision": "_get_autocast_args",
    "the constructor's arguments": "init_loggers init_training setup_training_environment setup_small_run parse_argv "
    "setup_accelerate init_accelerate run_get_model run_get_data_samples _get_model _setup_logger_config",
}
NEVER_CALLED = {name: ours for ours, names in _REPLACEMENTS.items() for name in names.split()}

# A job that leaves one of these out gives other numbers than its script means.
_DECIDING = ("training_step", "training_step or optimization_step", "evaluation_step", "grad_clip", "target_loss")
_MAY_CALL_THEM = (
    *("fit", "train_epoch", "inner_training_loop", "eval_epoch"),
    *("training_step", "optimization_step", "evaluation_step"),
)

_defaults: set[Callable[..., Any]] = set()


def replaceable(method: Method) -> Method:
    """Marks the trainer's own version. A script may have patched the class itself."""
    _defaults.add(method)
    return method


def _never_called(name: str) -> str:
    return f"The trainer never calls its {name}, as Coqui's did. Use {NEVER_CALLED[name]} in its place."


def _misfit(name: str, wanted: str) -> SettingError:
    return SettingError(
        f"The trainer calls its {name} as Coqui's did, so that must take {wanted}. If it is a helper, rename it."
    )


def _is_the_scripts(method: object) -> bool:
    return isinstance(method, staticmethod | classmethod) or (
        callable(method) and not (getattr(method, "__module__", None) or "").startswith("trainer.")
    )


class ScriptOverrides:
    """Calls them where Coqui's loop would. While one runs, the trainer's own version does the work that is due."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._trainer: Callable[[], Any] = parts.run.trainer
        self._notices = parts.run.notices
        self._due: dict[str, Callable[[], Any]] = {}

    def own(self, name: str) -> Callable[..., Any] | None:
        """The script's version, if it has one."""
        method = getattr(self._trainer(), name)
        function: Any = getattr(method, "__func__", None)
        return method if callable(method) and not (function in _defaults and function.__name__ == name) else None

    def check(self, name: str, method: object) -> None:
        """A method with one of Coqui's names is an override, so the loop must be able to call it."""
        if name in CALLED and callable(method) and not takes_positional(method, CALLED[name]):
            raise _misfit(name, f"{CALLED[name]} argument(s)")
        if name in NEVER_CALLED and NEVER_CALLED[name] not in _DECIDING and _is_the_scripts(method):
            self._notices.warn(_never_called(name))

    def check_all(self) -> None:
        for name in CALLED:
            self.check(name, getattr(self._trainer(), name))
        for name in NEVER_CALLED:
            self.check(name, inspect.getattr_static(self._trainer(), name, None))

    def due(self, name: str) -> Callable[[], Any] | None:
        return self._due.get(name)

    def _around(self, name: str, work: Callable[[], Any], call: Callable[[], T]) -> T:
        self._due[name] = work
        try:
            return call()
        finally:
            del self._due[name]

    def refuse_idle_ones(self) -> None:
        """As the trainer's own loop begins. A script that has its own step or epoch may call them from there."""
        if any(_is_the_scripts(inspect.getattr_static(self._trainer(), name)) for name in _MAY_CALL_THEM):
            return
        for name, ours in NEVER_CALLED.items():
            if ours in _DECIDING and _is_the_scripts(inspect.getattr_static(self._trainer(), name, None)):
                raise SettingError(_never_called(name))

    # While the trainer is built

    def ask(self, name: str, default: Callable[[], Any], **known: Any) -> Any:
        """For `get_optimizer` and the like. Coqui's trainer 0.3 passed them the model, the config and the optimizer."""
        if (method := self.own(name)) is None:
            return default()
        known |= {"model": self._trainer().model, "config": self._trainer().config}
        parameters = inspect.signature(method).parameters.values()
        needed = [
            each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        if not known.keys() >= set(needed):
            raise _misfit(name, "no arguments")
        try:
            return self._around(name, default, lambda: method(*(known[each] for each in needed)))
        except AttributeError as error:
            if error.name not in ("criteria", "optimizers", "optimization"):
                raise
            return default()  # it only hands out the part that is being made

    # In the loop

    def save_checkpoint(self) -> bool:
        """Returns False if the script has no such method, or this process does not write."""
        checkpointer = self._parts.checkpointer

        def write_whole() -> str | None:
            path = checkpointer.store.path_when_written(checkpointer.write_checkpoint())
            checkpointer.last_checkpoint = path or checkpointer.last_checkpoint
            return path

        if (method := self.own("save_checkpoint")) is None or self.due("save_checkpoint") or not checkpointer.writes:
            return False
        with self._on_writers():
            self._around("save_checkpoint", write_whole, method)
        return True

    def save_best_model(self, value: float | None, for_good: bool) -> bool:
        """It goes by the means as the script's method leaves them. Returns False if there is no such method."""
        parts, checkpointer, trainer = self._parts, self._parts.checkpointer, self._trainer()
        if (method := self.own("save_best_model")) is None or self.due("save_best_model"):
            return False
        written: list[float | None] = []

        def shown() -> float | None:
            averages = trainer.keep_avg_eval or trainer.keep_avg_train
            return means_in(getattr(averages, "avg_values", {})).get(parts.target.name)

        def write_if_better() -> None:
            revised = shown()
            is_revised = revised not in (None, before)
            if (
                checkpointer.may_save_best
                and not written
                and (checkpointer.is_among_best(revised) if is_revised else is_best)
            ):
                written.append(revised if is_revised else value)
                checkpointer.write_best(written[0], for_good)
            checkpointer.store.writer.wait()

        with parts.run.clock.doing(Activity.SAVING):
            is_best, before = checkpointer.agree_if_best(value), shown()
            if checkpointer.may_save_best:
                checkpointer.gather_to_save()
            if checkpointer.writes:
                with self._on_writers():
                    self._around("save_best_model", write_if_better, method)
            if checkpointer.may_save_best and (scores := parts.run.processes.broadcast(written)) and not written:
                checkpointer.write_best(scores[0], for_good)  # the other processes only take note
        return True

    def _on_writers(self) -> contextlib.AbstractContextManager[None]:
        parts = self._parts
        is_alone = parts.checkpointer.is_distributed and not parts.strategy.splits_weights
        return parts.hooks.on_main_only() if is_alone else contextlib.nullcontext()

    def test(self, run_test: Callable[[], None]) -> None:
        self._around("test_run", run_test, self.own("test_run") or run_test)

    def evaluate(self, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """The result is what the script leaves in `keep_avg_eval`, and any dict of numbers that it returns."""
        trainer = self._trainer()
        if (method := self.own("eval_epoch")) is None or self.due("eval_epoch"):
            return measure()

        def measure_and_show() -> None:
            vars(trainer).pop("keep_avg_eval", None)
            measure()

        with isolated(Undo.RNG | Undo.MODES, [self._parts.model], trainer.device):
            returned = self._around("eval_epoch", measure_and_show, method)
        left = vars(trainer).pop("keep_avg_eval", None) or trainer.keep_avg_eval
        return means_in(left.avg_values) | (means_in(returned) if isinstance(returned, dict) else {})
