"""Methods that were written for Lightning's or Transformers' trainer, and that ours would never call."""

from collections.abc import Collection, Mapping

from trainer.core.methods import own_method
from trainer.errors import SettingError
from trainer.parts import Parts

# Under each name of ours, the other trainers' names for it.
_OF_A_MODEL = {
    "get_optimizer": ("configure_optimizers",),
    "train_step": ("training_step",),
    "eval_step": ("validation_step",),
    "optimize": ("optimizer_step",),
    "format_batch": ("on_before_batch_transfer",),
    "format_batch_on_device": ("on_after_batch_transfer",),
    "before_gradient_clipping": ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"),
    "on_train_step_start": ("on_train_batch_start",),
    "on_train_step_end": ("on_train_batch_end", "on_before_zero_grad"),
}
_OF_A_TRAINER = {
    "get_optimizer": ("create_optimizer", "create_optimizer_and_scheduler", "configure_optimizers"),
    "get_scheduler": ("create_scheduler",),
    "evaluation_step": ("prediction_step", "validation_step"),
}
_OF_A_HOOK = {
    "before_fit": ("on_train_begin", "on_train_start", "on_fit_start"),
    "before_epoch": ("on_epoch_begin",),
    "before_step": ("on_step_begin", "on_train_batch_start"),
    "before_update": ("on_pre_optimizer_step", "on_before_optimizer_step"),
    "after_update": ("on_optimizer_step", "on_step_end"),
    "after_step": ("on_train_batch_end",),
    "after_valid": ("on_evaluate", "on_validation_end", "on_validation_epoch_end"),
    "after_fit": ("on_train_end", "on_fit_end"),
}
_LIBRARIES = ("lightning", "pytorch_lightning", "transformers", "trainer")  # whose base classes only have stubs


def refuse_foreign_methods(parts: Parts) -> None:
    """One is let be if the job has its part in another way, which may call the method, or does not need that part."""
    trainer = parts.run.trainer()
    is_evaluated_otherwise = (
        parts.step.has_own_evaluation or trainer._evaluates_by_itself() or not parts.evaluations.is_on
    )
    has = {
        "get_optimizer": parts.has_given_optimizer or not parts.has_named_optimizer,
        "get_scheduler": bool(parts.optimization.schedules),
        "train_step": not parts.step.is_default,
        "eval_step": is_evaluated_otherwise,
        "evaluation_step": is_evaluated_otherwise,
    }
    served = [name for name in has if has[name]]
    _refuse(parts.model, "The model", _OF_A_MODEL, served)
    _refuse(trainer, "The trainer", _OF_A_TRAINER, served)
    for hook in parts.hooks.hooks:
        _refuse(hook, f"The hook {type(hook).__name__}", _OF_A_HOOK, ())


def _refuse(owner: object, title: str, names: Mapping[str, Collection[str]], served: Collection[str]) -> None:
    for ours, theirs in names.items():
        found = [name for name in theirs if _is_users(owner, name)]
        if found and ours not in served and not _is_users(owner, ours):
            raise SettingError(
                f"{title} has {found[0]}, which is another trainer's name, so it would never be called. Here it is "
                f"{ours}. Define that, or rename {found[0]} if it is meant for something else."
            )


def _is_users(owner: object, name: str) -> bool:
    method = own_method(owner, name)
    return method is not None and str(getattr(method, "__module__", "")).partition(".")[0] not in _LIBRARIES
