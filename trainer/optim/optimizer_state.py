"""Saving optimizers and schedules, and loading them so that a changed setting is applied."""

import contextlib
import copy
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainer.core import batches, torch_internals
from trainer.core.notices import Notices
from trainer.core.serialization import is_storable
from trainer.core.table import Stateful
from trainer.core.weights import is_sharded, laid_out_like
from trainer.errors import CheckpointError
from trainer.optim import added_groups, matching, timm
from trainer.optim.nested import NestedState, storable_state
from trainer.optim.optimization import Optimization
from trainer.optim.rates import base_rate, change_rate
from trainer.optim.units import LENGTHS
from trainer.settings.values import merge

log = logging.getLogger("trainer")


_RESTART_HINT = "Change it back, or use restore_path to start a new run from the weights."
_FOLLOWING = {"initial_lr", "base_lrs", "fused", "foreach", *LENGTHS}  # from another setting, or from the device


class OptimizerState(Stateful):
    """The state of all optimizers, schedules and the scaler, with the settings that they were built with."""

    KEYS = ("optimizer", "scheduler", "scaler", "optimization")

    def __init__(
        self, optimization: Optimization, modules: list[nn.Module], lr_setting: float | list[float], may_read_it: bool
    ) -> None:
        """Unless the optimizers `may_read_it`, the next launch builds them at one rate, whatever `config.lr` is."""
        self._may_read_setting = may_read_it
        self.changed: list[str] = []  # the arguments that differ from those of the loaded state
        self._modules = modules
        self._notices = Notices()
        self._lr_setting = copy.copy(lr_setting)
        self._optimization = optimization
        self._rate_factor = 1.0  # by which the rate was changed in mid-run
        self._group_counts = self._count_groups()
        self._note_as_built()

    def remake_schedules(self) -> None:
        """For another length of the run, before it has begun."""
        made, rate = self._optimization.schedules, base_rate(self._optimization)
        made[:] = [each.remake() if each.remake else each for each in made]
        if base_rate(self._optimization) != rate:  # a flag had replaced the one that they were made with
            change_rate(self._optimization, rate)
        self._note_as_built()

    def _note_as_built(self) -> None:
        """What differs from the checkpoint's own note is what the user has changed."""
        optimization = self._optimization
        self._nested = [NestedState(each.scheduler) for each in optimization.schedules]
        if unsaved := [path for each in self._nested for path in each.unsaved]:
            self._notices.warn(
                "A checkpoint cannot hold %s of the schedule, so a continued run builds it anew. If it changes in "
                "training, give it state_dict and load_state_dict.",
                ", ".join(unsaved),
            )
        self._as_built: dict[str, Any] = {
            "optimizers": [type(each).__name__ for each in optimization.optimizers],
            "groups": [[_settings(group) for group in each.param_groups] for each in optimization.optimizers],
            "schedulers": [type(each.scheduler).__name__ for each in optimization.schedules],
            "scheduler_states": copy.deepcopy(self._scheduler_states()),
        }

    def follow_changes(self, lr_setting: float | list[float]) -> None:
        """Between updates, after code of the user's."""
        if self._group_counts != (counts := self._count_groups()):
            for optimizer, known in zip(self._optimization.optimizers, self._group_counts, strict=True):
                added_groups.drop_gradients(optimizer.param_groups[known:])
            self._group_counts = counts
        if lr_setting != self._lr_setting:
            self._follow_rate(lr_setting)

    def _count_groups(self) -> list[int]:
        return [len(each.param_groups) for each in self._optimization.optimizers]

    def _follow_rate(self, lr_setting: float | list[float]) -> None:
        """Apply a `config.lr` that was changed on a live trainer, as it would be on continuing."""
        before, self._lr_setting = self._lr_setting, copy.copy(lr_setting)
        if not self._may_read_setting or any(timm.is_schedule(x.scheduler) for x in self._optimization.schedules):
            self.set_rate(lr_setting)
            return
        saved, self._as_built = self.state_dict(), copy.deepcopy(self._as_built)
        built_from_it = [group for groups in self._as_built["groups"] for group in groups if group.get("lr") == before]
        for group in built_from_it:
            group.update({key: lr_setting for key in ("lr", "initial_lr") if key in group})
        for state in self._as_built["scheduler_states"]:
            if "base_lrs" in state:
                state["base_lrs"] = [lr_setting if rate == before else rate for rate in state["base_lrs"]]
        if built_from_it:
            self.load_state_dict(saved)
        else:
            self.set_rate(lr_setting)

    @property
    def has_other_rate(self) -> bool:
        """Than the optimizers were built with, as after one was sent."""
        return self._rate_factor != 1

    def set_rate(self, rate: float | list[float]) -> None:
        """A `config.lr` that is changed later replaces it."""
        before = base_rate(self._optimization)
        change_rate(self._optimization, rate)
        self._rate_factor *= base_rate(self._optimization) / before if before else 1.0

    def _scheduler_states(self) -> list[dict[str, Any]]:
        return [storable_state(each.scheduler) for each in self._optimization.schedules]

    def state_dict(self) -> dict[str, Any]:
        optimization = self._optimization
        layouts = matching.layouts_of(optimization.optimizers, self._modules)
        if any(added_groups.lack_names(*pair) for pair in zip(layouts, self._as_built["groups"], strict=True)):
            self._notices.warn(
                "An optimizer has got a parameter group with a tensor that is in no module, so the next launch cannot "
                "make it again and will not continue. Make the tensor a parameter of the model."
            )
        return {
            "optimizer": [each.state_dict() for each in optimization.optimizers],
            "scheduler": self._scheduler_states(),
            "scaler": optimization.scaler.state_dict() if optimization.scaler else None,
            "optimization": {
                "as_built": self._as_built,
                "parameters": layouts,
                "nested": [each.state_dict() for each in self._nested],
                "planned": [each.planned for each in optimization.schedules],
                "paces": [(each.unit, each.follows_run) for each in optimization.schedules],
                "beside": [each.state_beside_scheduler() for each in optimization.schedules],
                "rate_factor": self._rate_factor,
                "stepped_in_epoch": list(optimization.stepped_in_epoch),
                "gradients": {i: p.grad for i, p in enumerate(optimization.all_parameters()) if p.grad is not None},
            },
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        optimization, own = self._optimization, saved.get("optimization")
        earlier = own["as_built"] if own else None
        if len(saved["optimizer"]) != optimization.count:
            raise CheckpointError(
                f"The checkpoint has {len(saved['optimizer'])} optimizer(s), this run {optimization.count}. "
                + _RESTART_HINT
            )
        for kind in ("optimizers", "schedulers") if earlier else ():
            if earlier and _families(earlier[kind]) != _families(self._as_built[kind]):
                raise CheckpointError(
                    f"The {kind} changed from {earlier[kind] or 'none'} to {self._as_built[kind] or 'none'}, "
                    f"and the saved state fits only the former. {_RESTART_HINT}"
                )
        self._rate_factor = (own or {}).get("rate_factor", 1.0)
        self.changed = _changed_settings(earlier, self._as_built) if earlier else []
        for index, layout in enumerate((own or {}).get("parameters", ())):
            counts = len((earlier or self._as_built)["groups"][index]), len(self._as_built["groups"][index])
            if counts[0] == counts[1]:
                with _refused_unless_it_fits():
                    added_groups.follow(optimization.optimizers[index], counts[0], layout, self._modules)
        self._group_counts = self._count_groups()
        layouts = matching.layouts_of(optimization.optimizers, self._modules)
        saved_order: list[torch.Tensor] = []
        for index, state in enumerate(saved["optimizer"]):
            with _refused_unless_it_fits():
                places = matching.places_in((own or {}).get("parameters", layouts)[index], layouts[index])
                self._load_optimizer(
                    index, matching.reordered(state, places), earlier["groups"][index] if earlier else None
                )
            for group, order in zip(optimization.optimizers[index].param_groups, places, strict=False):
                saved_order += [
                    each for _, each in sorted(zip(order, group["params"], strict=False), key=lambda pair: pair[0])
                ]
        for nested, state in zip(self._nested, (own or {}).get("nested", ()), strict=False):
            nested.load_state_dict(state)
        for place, (schedule, state) in enumerate(zip(optimization.schedules, saved["scheduler"], strict=False)):
            before = earlier["scheduler_states"][place] if earlier else None
            self._load_scheduler(place, state, before)
            if own and "beside" in own:
                schedule.load_state_beside_scheduler(own["beside"][place])
            schedule.planned = own["planned"][place] if own else schedule.planned
            unit, schedule.follows_run = own["paces"][place] if own and "paces" in own else (schedule.unit, False)
            schedule.unit = schedule.unit if schedule.is_unit_stated else unit
        if optimization.scaler is not None and saved.get("scaler"):
            optimization.scaler.load_state_dict(saved["scaler"])
        if own:
            optimization.stepped_in_epoch = list(own["stepped_in_epoch"])
            for optimizer in itertools.compress(optimization.optimizers, own["stepped_in_epoch"]):
                torch_internals.mark_as_stepped(optimizer)  # in the launch that saved
            for place, parameter in enumerate({id(each): each for each in saved_order}.values()):
                gradient = own["gradients"].get(place)
                parameter.grad = None if gradient is None else _fitted(parameter, gradient).clone()

    def _load_optimizer(self, index: int, state: Any, earlier: list[dict[str, Any]] | None) -> None:
        optimizer = self._optimization.optimizers[index]
        if earlier and isinstance(state, dict) and "param_groups" in state:
            groups = [dict(group) for group in state["param_groups"]]
            for group, before, now in zip(groups, earlier, self._as_built["groups"][index], strict=False):
                _apply_changes(group, before, now, self._rate_factor)
            if earlier[0].get("lr") != self._as_built["groups"][index][0].get("lr"):
                self._rate_factor = 1.0
            state = {**state, "param_groups": groups}
        optimizer.load_state_dict(_sharded_for(optimizer, state))
        matching.check_moments(optimizer)
        matching.restore_precision(optimizer, state, self._optimization.with_master_weights(index))
        for parameter, moments in getattr(optimizer, "state", {}).items():
            for name, value in moments.items() if isinstance(parameter, torch.Tensor) else ():
                if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                    moments[name] = _fitted(parameter, value)

    def _load_scheduler(self, place: int, state: dict[str, Any], earlier: dict[str, Any] | None) -> None:
        schedule, now = self._optimization.schedules[place], self._as_built["scheduler_states"][place]
        changed = bool(earlier) and repr(earlier) != repr(now)
        if earlier is not None and changed:
            state = merge(earlier, now, state)
            for key in (key for key in now if not key.startswith("_") and repr(earlier.get(key)) != repr(now[key])):
                log.info("Changed: the schedule's %s, from %s to %s.", key, earlier.get(key), now[key])
        if hasattr(schedule.scheduler, "load_state_dict"):
            schedule.scheduler.load_state_dict(copy.deepcopy(state))
        elif state:
            vars(schedule.scheduler).update(copy.deepcopy(state))
        if changed:
            groups = self._optimization.optimizers[schedule.optimizer_idx].param_groups
            torch_internals.set_last_rates(schedule.scheduler, [group["lr"] for group in groups])
            schedule.recompute_rate()


def _changed_settings(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A schedule's rates follow the optimizer's, and its length may follow the run's."""
    pairs = [
        pair for groups in zip(earlier["groups"], now["groups"], strict=False) for pair in zip(*groups, strict=False)
    ]
    pairs += zip(earlier["scheduler_states"], now["scheduler_states"], strict=False)
    names = (name for before, own in pairs for name in own if name in before and repr(before[name]) != repr(own[name]))
    return sorted({name for name in names if not name.startswith("_")} - _FOLLOWING)


def _families(names: list[str]) -> list[str]:
    """A run may go on from the stable phase of one of these with the other."""
    return ["WarmupStableDecay" if name == "WarmupConstant" else name for name in names]


@contextlib.contextmanager
def _refused_unless_it_fits() -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError) as error:
        raise CheckpointError(
            f"The saved optimizer does not fit this run's parameter groups ({error}). {_RESTART_HINT}"
        ) from error


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in group.items() if key != "params" and is_storable(value)}
    if "lr" in settings:  # a warm-up has already changed it
        settings["lr"] = settings.get("initial_lr", settings["lr"])
    # Copied, because an optimizer may keep a cache in its groups, as Coqui's RAdam does.
    return {key: each.tolist() if torch.is_tensor(each) else copy.deepcopy(each) for key, each in settings.items()}


def _apply_changes(group: dict[str, Any], before: dict[str, Any], now: dict[str, Any], rate_factor: float) -> None:
    for key, value in now.items():
        if key not in before or before[key] == value:
            continue
        scheduled = key == "lr" and (base := before[key] * rate_factor) and group[key] != base
        group[key] = group[key] * value / base if scheduled else value
        if key != "initial_lr":
            log.info("Changed: the optimizer's %s, from %s to %s.", key, before[key], value)


def _sharded_for(optimizer: Any, state: Any) -> Any:
    """torch would move whole moments to the device."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if not (any(map(is_sharded, parameters)) and isinstance(state, dict) and state.keys() >= {"state", "param_groups"}):
        return state
    keys = (key for group in state["param_groups"] for key in group["params"])
    moments = dict(state["state"])
    for key, parameter in zip(keys, parameters, strict=False):
        if isinstance(own := moments.get(key), dict):
            fitting = (name for name, value in own.items() if getattr(value, "shape", None) == parameter.shape)
            moments[key] = own | {name: laid_out_like(parameter, own[name]) for name in fitting}
    return {**state, "state": moments}


def _fitted(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`value` in the parameter's layout. Fused optimizers walk both in memory order, and do not check."""
    value = laid_out_like(parameter, value)
    if value.is_sparse or is_sharded(value) or value.stride() == parameter.stride():
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def move_state_to_parameters(optimizer: Any) -> None:
    """As `load_state_dict` would place it, and without changing any type."""
    for inner in (each for each in getattr(optimizer, "__dict__", {}).values() if isinstance(each, Optimizer)):
        move_state_to_parameters(inner)
    states = getattr(optimizer, "state", {})
    for group in optimizer.param_groups:
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for parameter in (each for each in group["params"] if not each.is_cpu and each in states):
            state, move = states[parameter], functools.partial(_moved, parameter.device)
            for name in (name for name in state if name != "step" or not counts_on_host):
                state[name] = batches.map_tensors(state[name], move)


def _moved(device: torch.device, leaf: Any) -> Any:
    return leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf
