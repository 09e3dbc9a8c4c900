"""Flags, attributes and keywords that were probably meant for a setting, and have not reached it."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec

from torch import nn
from torch.utils.data import RandomSampler

from trainer.config import TrainerArgs, TrainerConfig, autocast_precision, misplaced
from trainer.core.text import printable
from trainer.errors import SettingError, nearest
from trainer.optim import factories
from trainer.optim.optimization import Optimization
from trainer.schedulers import WarmupLinear
from trainer.settings import flags
from trainer.settings.names import RENAMED, is_another_name_for_a_setting, our_way
from trainer.settings.values import check_values, resolve

log = logging.getLogger("trainer")

P = ParamSpec("P")
InForce = Mapping[str, Sequence[object]]  # by setting, the values of objects that the script has built itself

_UNKNOWN = object()
_ONLY_FOR_SPEED = ("eval_batch_size", "num_loader_workers", "num_eval_loader_workers")
_NEAR = 0.86  # --grad_acum_steps is near, and --gpus is not
_FLAGS = {each.name: f"--{each.name}" for each in dataclasses.fields(TrainerArgs)}
_FLAGS |= {each.name: f"--config.{each.name}" for each in dataclasses.fields(TrainerConfig)}


def explaining_keywords(constructor: Callable[P, None]) -> Callable[P, None]:
    """Lightning's `Trainer` takes its settings as keywords, and Transformers' takes the model first."""
    known = inspect.signature(constructor).parameters

    @functools.wraps(constructor)
    def explained(*args: P.args, **kwargs: P.kwargs) -> None:
        for name in (each for each in kwargs if each not in known):
            ours, near = our_way(name), nearest(name, known)
            advice = f" Use {ours}." if ours else f" Did you mean {near!r}?" * bool(near)
            raise SettingError(misplaced(name, type(args[0])) or f"Trainer has no argument {name!r}.{advice}")
        if "model" not in kwargs and any(isinstance(each, nn.Module) for each in args[1:]):
            raise SettingError("The model goes by keyword: Trainer(args, config, model=model). args may be None.")
        constructor(*args, **kwargs)

    return explained


@dataclasses.dataclass
class UnreadSettings:
    """The settings that have had no part in a job, each with the reason."""

    passed_by: dict[str, str]
    left_to_user_code: dict[str, str] = dataclasses.field(default_factory=dict)  # which may have read them itself


@dataclasses.dataclass
class Job:
    """A built job, as far as flags concern it."""

    optimization: Optimization
    train_loader: object
    eval_loader: object
    settings: UnreadSettings

    def values_in_force(self) -> InForce:
        optimization, train_loader = self.optimization, self.train_loader
        groups = [group for each in optimization.optimizers for group in each.param_groups]
        batch_sampler = getattr(train_loader, "batch_sampler", None)
        is_shuffled = isinstance(getattr(train_loader, "sampler", None), RandomSampler)
        return {
            **{f"optimizer_params.{key}": [group.get(key) for group in groups] for key in groups[0] if key != "params"},
            "lr": [group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in groups],
            "optimizer": [type(each).__name__ for each in optimization.optimizers],
            "lr_scheduler": [type(each.scheduler).__name__ for each in optimization.schedules] or [None],
            "batch_size": [getattr(each, "batch_size", None) for each in (train_loader, batch_sampler)],
            "eval_batch_size": [getattr(self.eval_loader, "batch_size", None)],
            "num_loader_workers": [getattr(train_loader, "num_workers", None)],
            "drop_last": [getattr(train_loader, "drop_last", False)],
            "shuffle": [is_shuffled],
        }

    def without_effect(self, config: TrainerConfig) -> dict[str, str]:
        """The `unread` settings, and those that others leave nothing to act on."""
        schedules = [each for each in self.optimization.schedules if each.unit != "evaluation"]
        found = {}
        if not self.optimization.schedules:
            found["lr_scheduler_params"] = "lr_scheduler is not set"
        if all(isinstance(each.scheduler, WarmupLinear) and config.scheduler_after_epoch for each in schedules):
            found["scheduler_after_epoch"] = "there is no schedule whose unit it decides"
        if "max_lr" in (config.lr_scheduler_params or {}):
            found["lr"] = "the schedule takes its rates from lr_scheduler_params"
        if config.precision != "fp32" and autocast_precision(config) is None:
            found["precision"] = "mixed_precision is not on"
        if config.precision == "fp32" and config.mixed_precision:
            found["mixed_precision"] = "precision is fp32"
        return found | self.settings.passed_by


def check_config_flags(typed: Iterable[str], changed: Collection[str], config: TrainerConfig, job: Job) -> None:
    """Refuse a flag that would have changed the weights, and has not. `changed` differ from the script's settings."""
    in_force, without_effect = job.values_in_force(), job.without_effect(config)
    reasons = job.settings.left_to_user_code | without_effect
    for flag in typed:
        path = flag.replace("-", "_")
        if (name := path.partition(".")[0]) not in reasons:
            continue
        holder, key, _ = resolve(config, flag)
        value = getattr(config, key) if holder is config else holder[key]
        # A script that has read the flag itself has its value in its own config, and may have built anything from it.
        is_new_to_script = any(each == path or each.startswith(f"{path}.") for each in changed)
        if path in in_force and (wanted := _as_built(name, value)) is not _UNKNOWN:
            is_default = holder is config and value == getattr(TrainerConfig(), key)
            is_idle = (is_new_to_script or is_default) and not _is_among(wanted, in_force[path])
        else:
            is_idle = is_new_to_script and name in without_effect and value not in (None, {})
        if is_idle and name in _ONLY_FOR_SPEED:
            log.warning("--config.%s has no effect, since %s.", flag, reasons[name])
        elif is_idle:
            raise SettingError(f"--config.{flag} has no effect, since {reasons[name]}. Leave it out, or change that.")


def _as_built(setting: str, value: Any) -> Any:
    """For a name, that of the class which the trainer would have built."""
    find = {"optimizer": factories.optimizer_class, "lr_scheduler": factories.scheduler_class}.get(setting)
    if find is None or value is None:
        return value
    try:
        return find(value).__name__ if isinstance(value, str) else _UNKNOWN
    except SettingError:  # a name of the model's own
        return _UNKNOWN


def check_unused(argv: list[str], args: TrainerArgs, config: TrainerConfig, in_force: InForce, refuses: bool) -> None:
    """The script may have read one itself, so only a value that differs from the one in force is told."""

    def differs(name: str, value: object) -> bool:
        if name not in _FLAGS:
            return not _is_among(value, in_force.get(f"optimizer_params.{name}", ()))
        own = getattr(args if name in TrainerArgs.__dataclass_fields__ else config, name)
        return not _is_among(value, [own, *in_force.get(name, ())])

    for typed, name, value in _stray_flags(argv, args):
        if differs(name, value):
            log.warning("The trainer does not read %s. Did you mean %s?", printable(typed), _FLAGS[name])
    for typed, value in vars(config).items() if refuses else ():
        is_meant = typed in TrainerArgs.__dataclass_fields__ or is_another_name_for_a_setting(typed)
        if is_meant and typed not in config.__dataclass_fields__ and differs(RENAMED.get(typed, typed), value):
            raise SettingError(
                f"The trainer does not read config.{typed}. Use {our_way(typed) or f'TrainerArgs({typed}=...)'}. If it "
                "is for your own code, declare it as a field of a subclass."
            )


def _is_among(value: object, others: Iterable[object]) -> bool:
    def plain(each: Any) -> object:
        each = each.tolist() if hasattr(each, "tolist") else each
        return each.lower().rstrip("/") if isinstance(each, str) else list(each) if isinstance(each, tuple) else each

    return plain(value) in map(plain, others)


def _stray_flags(argv: list[str], args: TrainerArgs) -> Iterator[tuple[str, str, Any]]:
    """Each as it was typed, the setting that it resembles, and the value that it would have given."""
    for typed, words in flags.others(argv, args):
        name = typed[2:].replace("-", "_")
        prefix, _, rest = name.replace(".", "_").partition("_")
        name = rest if rest in _FLAGS and nearest(prefix, flags.CONFIG_PREFIXES, cutoff=0.8) else name
        if (meant := nearest(name, _FLAGS, cutoff=_NEAR)) is None:
            continue
        try:
            yield typed, meant, _value_of(meant, words)
        except SettingError:  # no value for our setting, so the flag is the script's
            continue


def _value_of(name: str, words: list[str]) -> Any:
    args, config = TrainerArgs(), TrainerConfig()
    for settings, found in zip((args, config), flags.read_flags([_FLAGS[name], *words], args, config), strict=True):
        flags.apply_flags(settings, found)
        check_values(settings, type(settings))
        if name in found:
            return getattr(settings, name)
    raise SettingError(f"{words} is no value for {name}.")
