"""Refusing a job that would train nothing, or fail late, before its first update changes a weight."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.weights import local_part, plain_parameters
from trainer.data.window import Window
from trainer.engine.engine import Engine
from trainer.engine.update import UpdateResult
from trainer.errors import DataError, NonFiniteError, SettingError, listed
from trainer.hooks.loop import LoopHook
from trainer.optim.master_weights import is_torchs
from trainer.run.length import RunLength

_BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)
_WINDOWS_WITHOUT_LABELS = 1000  # after which a stream, whose first epoch may never end, is taken to have none


class Preflight(LoopHook):
    """Judges the launch's first real update: after its events and its backward pass, and before each optimizer steps.

    A step without a loss, or a skipped one, decides nothing. What only a whole epoch can tell is judged at its end.
    A run with old maths has begun under other rules, and goes on as it is.
    """

    def __init__(self, engine: Engine, length: RunLength) -> None:
        self._engine = engine
        self._run = run = engine.run
        self._state = run.state
        self._modules = engine.modules
        self._optimization = engine.optimization
        self._is_manual = engine.step.is_manual
        self._length = length
        self._watching = contextlib.ExitStack()
        self._unjudged = set() if run.has_old_maths else set(range(engine.optimization.count))
        self._is_before_first_update = bool(self._unjudged)
        self._awaits_rate = bool(self._unjudged)
        self._windows = 0  # before the first update
        self._has_had_labels = False
        self._first_sums: list[float] = []
        self._norm_of_samples: str | None = None  # a BatchNorm that has one value of each channel for each sample

    def window_taken(self, window: Window) -> None:
        if not self._is_before_first_update:
            return
        self._windows += 1
        self._has_had_labels |= window.total_weight > 0
        if self._windows >= _WINDOWS_WITHOUT_LABELS and self._length.steps_per_epoch is None:
            self._check_labels()
        if self._is_manual and self._windows == 1:
            self._first_sums = self._sums()
        for name, norm in self._norms() if window.source.has_batch_of_one() and self._reaches_end_of_epoch() else ():
            self._watching.enter_context(norm.register_forward_pre_hook(self._watch_norm(name, window)))

    def window_done(self, window: Window, result: UpdateResult) -> None:
        self._watching.close()
        has_rate_to_check = self._awaits_rate and self._state.updates_done <= 1
        self.is_idle = not (self._is_before_first_update or self._unjudged or has_rate_to_check)

    def update_was_unusual(self, window: Window, outcome: UpdateResult | BaseException) -> None:
        self._watching.close()

    def before_stepping(self, index: int) -> None:
        if self._is_before_first_update:
            self._check_norms()
            self._engine.metrics.try_out(self._run.step.result, self._run.step.batch)
        if index in self._unjudged:
            self._check_parameters(index)
            self._unjudged.remove(index)
        if self._awaits_rate and self._state.updates_done <= 1:
            self._check_rates()
        self._is_before_first_update = False

    def training_ended(self) -> None:
        state = self._state
        if state.updates_done or not self._windows:
            return
        self._check_labels()
        if self._engine.guard.failing_streak and state.epoch + 1 >= self._length.epochs:
            raise NonFiniteError(
                "Every update of the run was non-finite (NaN or infinite), so nothing was trained. Check the data and "
                "the loss. A mean over labels that are all ignored is NaN too."
            )
        if self._is_manual and not state.skipped_in_epoch and self._windows > self._run.args.grad_accum_steps:
            self._check_own_cycle()

    # Something is trained

    def _check_labels(self) -> None:
        if not (self._has_had_labels or self._state.updates_done):
            raise DataError(
                f"None of the first {self._state.steps_done} batches has a label to learn from: all are ignored or "
                "masked, or have a batch_weight of 0. Look at a batch. Truncation may have cut off every target."
            )

    def _check_parameters(self, index: int) -> None:
        """An optimizer may leave out parameters, as for a linear probe, and may have some that are in no module."""
        optimization = self._optimization
        in_modules = {id(each) for module in self._modules for each in module.parameters()}
        optimized = {id(each) for each in optimization.all_parameters()}
        own = optimization.parameters(index)
        lost = [each for each in own if id(each) not in in_modules and each.requires_grad and each.grad is None]
        named = plain_parameters(self._modules[0])
        left_out = [name for name, each in named.items() if each.requires_grad and id(each) not in optimized]
        title = (
            f"The optimizer{f' {index}' * (optimization.count > 1)} ({type(optimization.optimizers[index]).__name__})"
        )
        if lost and left_out:
            raise SettingError(
                f"{title} has {len(lost)} parameter(s) that are not in the model and get no gradient, and no optimizer "
                f"has {listed(left_out)}. Change the model first, and then build the optimizer and the trainer."
            )
        if optimization.count == 1 and not self._is_manual and not optimization.gradients(index):
            raise SettingError(
                f"{title} has no parameter that gets a gradient, so it trains nothing. They are frozen, or the loss "
                "does not depend on them. Build it after any change to the model."
            )

    def _check_rates(self) -> None:
        """A step at a rate of 0 changes no weight, so a warm-up from 0 has until the second update to show."""
        optimization = self._optimization
        finds_its_own = any(getattr(each, "defaults", {}).get("lr", 0) is None for each in optimization.optimizers)
        if finds_its_own or any(
            group.get("lr") != 0 for each in optimization.optimizers for group in each.param_groups
        ):
            self._awaits_rate = False
            return
        units = {each.unit for each in optimization.schedules}
        if "epoch" in units and self._has_a_second_epoch():
            return
        was_lowered = not units and any(getattr(each, "defaults", {}).get("lr") for each in optimization.optimizers)
        if self._has_user_code() and was_lowered:  # by that code, which will raise it in its own time
            return
        if not self._state.updates_done and ("update" in units or self._has_user_code()):
            return
        remedy = "Set lr, and check the length of its schedule."
        if "epoch" in units:
            remedy = "Its schedule advances once per epoch: set scheduler_after_epoch=False to count updates."
        raise SettingError(f"The learning rate stays 0, so the job trains nothing. {remedy}")

    def _has_user_code(self) -> bool:
        """Whether any runs around an update, and may set the rate."""
        events = ("before_step", "after_loss", "after_backward", "before_update", "after_update", "after_step")
        is_wrapped = not all(map(is_torchs, self._optimization.optimizers))
        is_overridden = not self._engine.step.is_default or "optimization_step" in self._run.overridden
        return is_overridden or is_wrapped or self._engine.hooks.may_act_on(*events, "before_epoch", "after_epoch")

    def _has_a_second_epoch(self) -> bool:
        return self._length.epochs > 1 and self._reaches_end_of_epoch()

    def _sums(self) -> list[float]:
        trained = (each for each in self._modules[0].parameters() if not nn.parameter.is_lazy(each))
        return [float(local_part(each.detach()).sum(dtype=torch.float32)) for each in trained]

    def _check_own_cycle(self) -> None:
        """`optimize` may change the weights by its own means, unless a setting waits for an optimizer's step."""
        config, optimization = self._run.config, self._optimization
        is_waited_for = config.max_updates or config.train_for or optimization.schedules or optimization.clip_limit(0)
        if is_waited_for or self._sums() == self._first_sums:
            raise SettingError(
                "In a whole epoch, optimize has not called step() on any of the trainer's optimizers. Updates, "
                "schedules and clipping all wait for that call. Step trainer.optimizer, which get_optimizer can make."
            )

    # The last batch

    def _reaches_end_of_epoch(self) -> bool:
        limit, steps = self._length.limit(), self._length.steps_per_epoch or 0
        return limit is None or limit.unit != "updates" or limit.total * self._run.args.grad_accum_steps >= steps

    def _norms(self) -> Iterator[tuple[str, nn.Module]]:
        kinds = _BATCH_NORMS if self._run.processes.is_distributed else (*_BATCH_NORMS, nn.SyncBatchNorm)
        named = (pair for module in self._modules for pair in module.named_modules())
        return ((name, each) for name, each in named if isinstance(each, kinds))

    def _watch_norm(self, name: str, window: Window) -> Callable[[nn.Module, tuple[Any, ...]], None]:
        sizes = {each.size() for each in window.batches}

        def watch(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if norm.training and inputs and inputs[0].shape[2:].numel() == 1 and len(inputs[0]) in sizes:
                self._norm_of_samples = name

        return watch

    def _check_norms(self) -> None:
        name, self._norm_of_samples = self._norm_of_samples, None
        if name is not None:
            raise SettingError(
                f"The epoch has a batch of one sample, which the BatchNorm {name!r} cannot normalise. Set "
                "drop_last=True, in the config or on your loader, or choose another batch size."
            )
