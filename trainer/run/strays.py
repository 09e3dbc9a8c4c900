"""Flags, attributes and keywords that were probably meant for a setting, and have not reached it."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec

from torch import nn

from trainer.config import TrainerArgs, TrainerConfig, misplaced
from trainer.core.text import printable
from trainer.errors import SettingError, nearest
from trainer.optim.optimization import Optimization
from trainer.settings import flags
from trainer.settings.names import RENAMED, our_way
from trainer.settings.values import check_values

log = logging.getLogger("trainer")

P = ParamSpec("P")
InForce = Mapping[str, Sequence[object]]  # by setting, the values of objects that the script has built itself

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


def values_in_force(optimization: Optimization, train_loader: object, eval_loader: object) -> InForce:
    groups = [group for each in optimization.optimizers for group in each.param_groups]
    batch_sampler = getattr(train_loader, "batch_sampler", None)
    return {
        "lr": [group.get("initial_lr", group.get("lr")) for group in groups],
        "optimizer": [type(each).__name__ for each in optimization.optimizers],
        "lr_scheduler": [type(each.scheduler).__name__ for each in optimization.schedules],
        "batch_size": [getattr(each, "batch_size", None) for each in (train_loader, batch_sampler)],
        "eval_batch_size": [getattr(eval_loader, "batch_size", None)],
        "num_loader_workers": [getattr(train_loader, "num_workers", None)],
        "drop_last": [getattr(train_loader, "drop_last", None)],
    }


def warn_of_strays(argv: list[str], args: TrainerArgs, config: TrainerConfig, in_force: InForce) -> None:
    """The script may have read one itself, so only a value that differs from the one in force is told."""

    def differs(name: str, value: object) -> bool:
        own = getattr(args if name in TrainerArgs.__dataclass_fields__ else config, name)
        return _plain(value) not in map(_plain, [own, *in_force.get(name, ())])

    for typed, name, value in _stray_flags(argv, args):
        if differs(name, value):
            log.warning("The trainer does not read %s. Did you mean %s?", printable(typed), _FLAGS[name])
    for typed, value in vars(config).items():
        name = RENAMED.get(typed, typed)
        if typed not in config.__dataclass_fields__ and name in _FLAGS and differs(name, value):
            log.warning("The trainer does not read config.%s. %s", typed, _advice(typed))


def _advice(name: str) -> str:
    return f"Use {our_way(name) or f'TrainerArgs({name}=...)'}."


def _plain(value: object) -> object:
    return value.lower().rstrip("/") if isinstance(value, str) else value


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
