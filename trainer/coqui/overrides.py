"""A script's own versions of the methods of Coqui's trainer, on a subclass or on the instance."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from trainer.coqui.means import means_in
from trainer.core import rng
from trainer.core.methods import takes_positional
from trainer.core.modes import modes_kept
from trainer.core.notices import Notices
from trainer.errors import SettingError
from trainer.model import TrainerModel
from trainer.run.detours import Detours

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

CALLED = {"save_checkpoint": 0, "save_best_model": 0, "eval_epoch": 0, "test_run": 0, "format_batch": 1}  # arguments

_NOT_COQUIS = {"evaluate", "predict", "restore_best", "push_to_hub"}  # methods that only our trainer has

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

_defaults: set[Callable[..., Any]] = set()


def replaceable(method: Method) -> Method:
    """Marks the trainer's own version. A script may have patched the class itself."""
    _defaults.add(method)
    return method


def _never_called(name: str) -> str:
    return f"The trainer never calls its {name}, as Coqui's did. Use {NEVER_CALLED[name]} in its place."


class ScriptOverrides(Detours):
    """Calls them where Coqui's loop would. While one runs, the trainer's own version does the work that is due."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._notices = Notices()
        self._due: dict[str, Callable[[], Any]] = {}
        self._helpers: dict[Callable[..., Any], bool] = {}
        self._fitting: dict[str, Callable[..., Any]] = {}  # whose signatures have been checked

    def own(self, name: str) -> Callable[..., Any] | None:
        """The script's version, if it can be called as Coqui's."""
        method = getattr(self._trainer, name)
        function: Any = getattr(method, "__func__", None)
        if (function in _defaults and function.__name__ == name) or self._is_helper(name, function):
            return None
        if name in CALLED and method != self._fitting.get(name):
            if not (callable(method) and takes_positional(method, CALLED[name])):
                self._warn_of_signature(name, f"{CALLED[name]} argument(s)")
                return None
            self._fitting[name] = method
        return method if callable(method) else None

    def _is_helper(self, name: str, function: Any) -> bool:
        """A trainer for a plain module need not come from Coqui's, and may have the name for a purpose of its own."""
        if not inspect.isfunction(function) or isinstance(self._trainer.model, TrainerModel):
            return False
        if function not in self._helpers:
            code = function.__code__
            is_new = name not in code.co_names  # it does not wrap the usual method
            is_used = is_new and self.is_subclass_own(name)
            is_unlike = code.co_argcount - 1 > CALLED.get(name, code.co_argcount) or bool(
                _NOT_COQUIS.intersection(code.co_names)
            )
            self._helpers[function] = is_used or (is_new and is_unlike)
            if self._helpers[function] and not is_used:
                self._notices.warn(
                    f"The loop does not call the trainer's {name}, which is unlike that of Coqui's trainer. "
                    f"Rename it, or call super().{name} in it if it is an override."
                )
        return self._helpers[function]

    def _warn_of_signature(self, name: str, wanted: str) -> None:
        if not self.is_subclass_own(name):
            self._notices.warn(f"The trainer cannot call its {name}, which must take {wanted}, as in Coqui's trainer.")

    def due(self, name: str) -> Callable[[], Any] | None:
        return self._due.get(name)

    def _around(self, name: str, work: Callable[[], Any], call: Callable[[], T]) -> T:
        self._due[name] = work
        try:
            return call()
        finally:
            del self._due[name]

    def warn_of_idle_ones(self) -> None:
        for name in NEVER_CALLED:
            if callable(inspect.getattr_static(self._trainer, name, None)):
                self.warn_if_idle(name)

    def warn_if_idle(self, name: str) -> None:
        if NEVER_CALLED[name] not in _DECIDING and self._is_idle(name):
            self._notices.warn(_never_called(name))

    def refuse_idle_ones(self) -> None:
        """As the trainer's own loop begins. A script that feeds `train_step` by hand may call them itself."""
        for name, ours in NEVER_CALLED.items():
            if (
                ours in _DECIDING
                and callable(inspect.getattr_static(self._trainer, name, None))
                and self._is_idle(name)
            ):
                raise SettingError(_never_called(name))

    def _is_idle(self, name: str) -> bool:
        return getattr(getattr(self._trainer, name), "__func__", None) not in _defaults and not self.is_subclass_own(
            name
        )

    def is_subclass_own(self, name: str, seen: frozenset[str] = frozenset()) -> bool:
        """Whether the subclass uses the name itself, in another method that is ever called."""
        classes = [cls for cls in type(self._trainer).__mro__ if not cls.__module__.startswith("trainer.")]
        methods = [
            (key, inspect.unwrap(each))
            for cls in classes
            for key, each in vars(cls).items()
            if inspect.isfunction(each)
        ]
        users = {key for key, each in methods if name in each.__code__.co_names} - seen - {name}
        return any(key not in NEVER_CALLED or self.is_subclass_own(key, seen | {name}) for key in users)

    # While the trainer is built

    def ask(self, name: str, default: Callable[[], Any], **known: Any) -> Any:
        """For `get_optimizer` and the like. Coqui's trainer 0.3 passed them the model, the config and the optimizer."""
        if (method := self.own(name)) is None:
            return default()
        known |= {"model": self._trainer.model, "config": self._trainer.config}
        parameters = inspect.signature(method).parameters.values()
        needed = [
            each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        if not known.keys() >= set(needed):
            self._warn_of_signature(name, "no arguments")
            return default()
        try:
            return method(*(known[each] for each in needed))
        except AttributeError as error:
            if error.name not in ("criterion", "optimizers", "optimization"):
                raise
            return default()  # it only hands out the part that is being made

    # In the loop

    @property
    def has_evaluation(self) -> bool:
        return self.own("eval_epoch") is not None

    @property
    def has_test(self) -> bool:
        return self.own("test_run") is not None

    def save(self, write: Callable[[], None], path_when_written: Callable[[], str | None]) -> None:
        def write_whole() -> str | None:
            write()
            return path_when_written()

        if (method := self.own("save_checkpoint")) and not self.due("save_checkpoint"):
            self._around("save_checkpoint", write_whole, method)
        else:
            write()

    @property
    def may_revise_best(self) -> bool:
        return self.own("save_best_model") is not None

    def save_best(self, write_if_better: Callable[[dict[str, float]], None], wait: Callable[[], None]) -> None:
        def shown() -> dict[str, float]:
            averages = self._trainer.keep_avg_eval or self._trainer.keep_avg_train
            return means_in(getattr(averages, "avg_values", {}))

        def write_whole() -> None:
            write_if_better({name: value for name, value in shown().items() if value != before.get(name)})
            wait()

        if (method := self.own("save_best_model")) and not self.due("save_best_model"):
            before = shown()
            self._around("save_best_model", write_whole, method)
        else:
            write_if_better({})

    def test(self, run_test: Callable[[], None]) -> None:
        self._around("test_run", run_test, self.own("test_run") or run_test)

    def evaluate(self, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        """The result is what the script leaves in `keep_avg_eval`, and any dict of numbers that it returns."""
        trainer = self._trainer
        if (method := self.own("eval_epoch")) is None or self.due("eval_epoch"):
            return measure()

        def measure_and_show() -> None:
            vars(trainer).pop("keep_avg_eval", None)
            measure()

        with modes_kept(trainer.model), rng.isolated(device=trainer.device):
            returned = self._around("eval_epoch", measure_and_show, method)
        left = vars(trainer).pop("keep_avg_eval", None) or trainer.keep_avg_eval
        return means_in(left.avg_values) | (means_in(returned) if isinstance(returned, dict) else {})
