"""Sending each event to those who listen to it: the model, its criteria and optimizers, callbacks and hooks."""

import contextlib
import copy
import logging
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainer.context import RunContext
from trainer.core import transfer
from trainer.core.rng import CPU
from trainer.core.table import Stateful
from trainer.errors import SettingError, unknown
from trainer.hooks.base import CALLBACKS, EVENTS, BaseHook, MainProcessHook, check_callback
from trainer.hooks.loop import LOOP_EVENTS, UPDATE_EVENTS, LoopHook
from trainer.hooks.progress import ProgressBarHook

log = logging.getLogger("trainer")

_ON_DEVICE = "on device"  # beside the states, and no name of a class
_OF_A_STEP = ("before_step", "after_loss", "after_backward", "before_update", "after_update", "after_step")
_HOLDERS: "weakref.WeakValueDictionary[int, Dispatcher]" = weakref.WeakValueDictionary()  # by a built-in hook's id


@dataclass
class Listener:
    """One function that an event is sent to."""

    call: Callable[[Any], object]
    label: str
    ord: float = 0
    in_evaluation: bool = True
    has_state: bool = False
    main_only: bool = False
    only_reads: bool = False
    is_ours: bool = False  # it looks neither at a step's batch nor at its outputs


def _own(hook: BaseHook, name: str) -> Any:
    method = getattr(hook, name, None)
    return None if getattr(method, "__func__", method) is getattr(BaseHook, name, None) else method


def _is_ours(method: object) -> bool:
    return str(getattr(method, "__module__", "")).startswith("trainer.hooks.")


class Dispatcher(Stateful):
    """The listeners of each event, in the order of `ord`, and the state of the hooks among them."""

    def __init__(self, run: RunContext) -> None:
        self._device = run.device
        self._trainer = run.trainer
        self._is_main = run.processes.is_main
        self._loop_hooks: dict[str, list[tuple[Callable[..., None], weakref.ref[LoopHook]]]] = {
            event: [] for event in LOOP_EVENTS
        }
        self.hooks: list[BaseHook] = []
        self._active: dict[str, BaseHook] = {}  # by the name under which their state is saved
        self._listeners: dict[str, list[Listener]] = {}
        self._waiting_states: dict[str, Any] = {}
        self._awaits_fit = True
        self._unreached: list[Iterator[Listener]] = []  # of each event that is being fired, the outermost first
        self.is_on_main_only = False  # inside user code that only the main process runs
        self.is_consistent = True  # until an error keeps an event from a hook with state
        self.may_edit_batches = False  # user code listens to `before_step`
        self.may_see_steps = False  # user code listens to any event of a step
        self.may_end_on_one_process = False
        self.enders: list[BaseHook] = []

    @property
    def per_rank(self) -> Stateful:
        return _PerRankHooks(self)

    def attach(self, hook: LoopHook, first: bool = False) -> None:
        """Its owner must keep it alive: most of them refer to this object."""
        for event in LOOP_EVENTS:
            if (method := getattr(type(hook), event)) is not getattr(LoopHook, event):
                others = self._loop_hooks[event]
                others.insert(0 if first else len(others), (method, weakref.ref(hook)))

    def tell(self, event: str, *arguments: object) -> None:
        """Send one of the events of `LoopHook`."""
        for method, reference in self._loop_hooks[event]:
            if (hook := reference()) is not None and not (hook.is_idle and event in UPDATE_EVENTS):
                method(hook, *arguments)

    def listen(self, name: str, listener: Listener) -> None:
        listener.in_evaluation = listener.in_evaluation and name not in CALLBACKS
        event = CALLBACKS.get(name, name)
        self.may_edit_batches |= event == "before_step" and not listener.only_reads
        self.may_see_steps |= event in _OF_A_STEP and not listener.is_ours
        self._listeners[event] = sorted([*self._listeners.get(event, ()), listener], key=lambda each: each.ord)

    def add_callbacks(self, callbacks: Mapping[str, Any] | None) -> None:
        if not isinstance(callbacks, Mapping | None):
            raise SettingError("callbacks must be a dict from event names to functions. Hook objects go in hooks=.")
        for name, given in (callbacks or {}).items():
            for function in given if isinstance(given, list | tuple) else [given]:
                check_callback(name, function)
                self.listen(name, Listener(function, f"callback {getattr(function, '__name__', name)}"))

    def add_hook(self, hook: object) -> None:
        label = type(hook).__name__
        if not isinstance(hook, BaseHook):
            raise SettingError(f"A hook must be an instance of a BaseHook subclass, not {hook!r:.80}.")
        for name in dir(hook):
            if name.startswith(("before_", "after_")) and name not in EVENTS and callable(getattr(hook, name)):
                raise SettingError(f"{label}: {unknown('event', name, EVENTS)}")
        if _own(hook, "_start_afresh"):
            if (holder := _HOLDERS.get(id(hook), self)) is not self:
                holder._go_on_with_copy_of(hook)
            _HOLDERS[id(hook)] = self
            hook._start_afresh(self._trainer())
        self.hooks.append(hook)
        self.may_end_on_one_process |= bool(_own(hook, "ends_run")) and not hook.same_on_all_processes
        if (main_only := isinstance(hook, MainProcessHook)) and not self._is_main:
            return
        alike = sum(type(each).__name__ == label for each in self.hooks)
        self._active[label if alike == 1 else f"{label}#{alike}"] = hook
        self.enders += [hook] if _own(hook, "ends_run") else []
        for name in (*EVENTS, *CALLBACKS):
            if method := _own(hook, name):
                listener = Listener(method, label, hook.ord, main_only=main_only)
                listener.has_state = bool(_own(hook, "state_dict"))
                listener.only_reads = type(hook) is ProgressBarHook
                listener.is_ours = _is_ours(method)
                self.listen(name, listener)

    def _go_on_with_copy_of(self, hook: BaseHook) -> None:
        """A newer trainer has been given the hook. This one may still train, evaluate or export."""
        twin = copy.copy(hook)
        _HOLDERS[id(twin)] = self
        self.hooks[:] = [twin if each is hook else each for each in self.hooks]
        self.enders = [twin if each is hook else each for each in self.enders]
        self._active = {name: twin if each is hook else each for name, each in self._active.items()}
        for listener in (each for own in self._listeners.values() for each in own):
            if isinstance(listener.call, types.MethodType) and listener.call.__self__ is hook:
                listener.call = types.MethodType(listener.call.__func__, twin)

    @contextlib.contextmanager
    def listening(self, listeners: Mapping[str, Listener]) -> Iterator[None]:
        """For the length of the block."""
        for name, listener in listeners.items():
            self.listen(name, listener)
        try:
            yield
        finally:
            self.forget(lambda listener: any(listener is own for own in listeners.values()))

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        listeners, self._listeners = self._listeners, {}
        try:
            yield
        finally:
            self._listeners = listeners

    def forget(self, is_unwanted: Callable[[Listener], bool]) -> None:
        for event, each in list(self._listeners.items()):
            self._listeners[event] = [one for one in each if not is_unwanted(one)]
            if not self._listeners[event]:
                del self._listeners[event]

    def listens(self, *events: str) -> bool:
        return not self._listeners.keys().isdisjoint(events)

    def may_act_on(self, *events: str) -> bool:
        """Whether anyone listens who may do more than read."""
        return any(not each.only_reads for event in events for each in self._listeners.get(event, ()))

    def needs_end_of_update(self) -> bool:
        """Whether user code follows each update, or a loop hook waits for the safe point."""
        listeners = (each for event in ("after_update", "after_step") for each in self._listeners.get(event, ()))
        loop_hooks = (reference() for _, reference in self._loop_hooks["at_safe_point"])
        is_asked = not all(_is_ours(hook.ends_run) for hook in self.enders)
        return is_asked or any(not each.is_ours for each in listeners) or any(x and not x.is_idle for x in loop_hooks)

    def may_keep(self, *events: str) -> bool:
        """Whether a hook listens whose state is saved."""
        return any(each.has_state for event in events for each in self._listeners.get(event, ()))

    def fire(self, event: str) -> bool:
        """Returns whether anyone listened."""
        if event not in self._listeners:
            return False
        self._call(self._listeners[event])
        return True

    def fire_in_evaluation(self, event: str) -> None:
        if event in self._listeners:
            self._call([each for each in self._listeners[event] if each.in_evaluation])

    @property
    def is_firing(self) -> bool:
        return bool(self._unreached)

    def finish_events(self) -> None:
        """From within a listener: call those that come after it now, so that no event is left half fired."""
        for waiting in self._unreached[::-1]:
            self._call(waiting)

    def _call(self, listeners: Iterable[Listener]) -> None:
        waiting, alone = iter(listeners), self.is_on_main_only
        self._unreached.append(waiting)
        try:
            for listener in waiting:
                self.is_on_main_only = alone or listener.main_only
                listener.call(self._trainer())
        except BaseException:
            self.is_consistent &= not any(each.has_state for each in waiting)
            raise
        finally:
            self._unreached.pop()
            self.is_on_main_only = alone

    @contextlib.contextmanager
    def on_main_only(self) -> Iterator[None]:
        """Around user code that the other processes do not run."""
        alone, self.is_on_main_only = self.is_on_main_only, True
        try:
            yield
        finally:
            self.is_on_main_only = alone

    def ends_run(self) -> bool:
        ready = (hook for hook in self.enders if not (self._awaits_fit and _own(hook, "before_fit")))
        answers = [hook.ends_run(self._trainer()) for hook in ready]  # ask them all
        return any(answers)

    def averaged_weights(self) -> Mapping[str, torch.Tensor] | None:
        return next((weights for hook in self._active.values() if (weights := hook.averaged_weights())), None)

    def describe(self) -> str:
        order = dict.fromkeys(["on_init_start", "on_init_end", *EVENTS[:2], "on_train_epoch_start", *EVENTS[2:8]])
        order |= dict.fromkeys(["on_train_epoch_end", *EVENTS[8:]])
        lines = [
            f"{event}: " + ", ".join(f"{each.label} (ord {each.ord:g})" for each in self._listeners[event])
            for event in order
            if event in self._listeners
        ]
        return "\n".join(lines) or "No hooks."

    def state_dict(self, per_rank_only: bool = False) -> dict[str, Any]:
        states = {
            name: self._waiting_states[name] if name in self._waiting_states else hook.state_dict()
            for name, hook in self._active.items()
            if _own(hook, "state_dict") and not (per_rank_only and hook.same_on_all_processes)
        }
        paths = [] if self._device == CPU else transfer.on_device(states)
        return {**states, _ON_DEVICE: paths} if paths else states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """A hook that sets itself up in `before_fit` gets its state after that."""
        states = transfer.placed(states, states.get(_ON_DEVICE, ()), self._device)
        for name, hook in self._active.items():
            if name in states and self._awaits_fit and _own(hook, "before_fit"):
                self._waiting_states[name] = states[name]
            elif name in states:
                self._waiting_states.pop(name, None)
                hook.load_state_dict(transfer.placed(states[name], self._now_on_device(hook), self._device))

    def _now_on_device(self, hook: BaseHook) -> list[str]:
        """A checkpoint from a run on the CPU cannot tell."""
        try:
            return [] if self._device == CPU else transfer.on_device(hook.state_dict())
        except Exception:  # it has no state before its first step
            return []

    def load_waiting_states(self) -> None:
        self._awaits_fit = False
        self.load_state_dict(dict(self._waiting_states))

    def report_changes(self, saved: Iterable[str]) -> None:
        now = {name for name, hook in self._active.items() if _own(hook, "state_dict")}
        for name in sorted(now.symmetric_difference(saved) - {_ON_DEVICE}):
            log.info("Changed on continuing: the hook %s %s.", name, "is new" if name in now else "is gone")


class _PerRankHooks(Stateful):
    """The state of those hooks that may differ from process to process."""

    def __init__(self, hooks: Dispatcher) -> None:
        self._hooks = hooks

    def state_dict(self) -> dict[str, Any]:
        return self._hooks.state_dict(per_rank_only=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._hooks.load_state_dict(state)
