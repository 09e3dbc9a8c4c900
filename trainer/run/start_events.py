"""The events around a trainer, a `fit` and an epoch. A continued run fires them again, for the flags they set."""

import contextlib
from collections.abc import Callable, Iterator

from trainer.core.modes import TrainingModes
from trainer.core.rng import GlobalGenerators
from trainer.core.state import Phase, RunState
from trainer.core.table import Scope, StateTable
from trainer.data.loaders import LazyLoader
from trainer.hooks.dispatcher import Dispatcher
from trainer.hooks.loop import LoopHook
from trainer.optim.modes import OptimizerModes
from trainer.run.control import Control
from trainer.run.model_state import TrainableFlags


class StartEvents(LoopHook):
    """Knows which of them this launch has fired. What a repeated one does to the saved state is undone."""

    def __init__(
        self,
        hooks: Dispatcher,
        table: StateTable,
        generators: GlobalGenerators,
        state: RunState,
        flags: TrainableFlags,
        modes: TrainingModes,
        optimizer_modes: OptimizerModes,
        train_data: LazyLoader,
        control: Control,
    ) -> None:
        self._hooks = hooks
        self._table = table
        self._generators = generators
        self._state = state
        self._flags = flags
        self._modes = modes
        self._optimizer_modes = optimizer_modes
        self._train_data = train_data
        self._control = control
        self.is_run_open = False
        self.has_opened_epoch = False

    def start_construction(self) -> None:
        with self._control.not_saving(is_repeat=False):  # the weights are not yet the run's
            self._hooks.fire("on_init_start")

    def end_construction(self, continued: bool) -> None:
        with self._undone_if(continued, "on_init_end"):
            self._hooks.fire("on_init_end")

    def open_run(self) -> None:
        self.is_run_open = True
        self._fire_once("before_fit", is_past=self._state.has_begun)
        with self._generators.undone():
            self._hooks.load_waiting_states()
        self._flags.launch()
        self._modes.note_users_choice()

    def follow_script(self) -> None:
        """Between two calls on an open run, the script may have put a part of the model in eval mode."""
        if self.is_run_open and self._state.phase == Phase.NEW:
            self._modes.note_users_choice(keeps_earlier=True)

    def close_run(self) -> None:
        self._fire_once("after_fit")
        self.is_run_open = False

    def checkpoint_loaded(self) -> None:
        self.has_opened_epoch = False

    def open_epoch(self) -> None:
        """Fired again, they see the step count that they saw at first: a model may pick its batch size by it."""
        self.has_opened_epoch = True
        self._optimizer_modes.train()
        if self._state.phase == Phase.NEW:
            self._start_events(self._fire_once)
        else:
            with self._undone_if(True, "before_epoch", "on_train_epoch_start"), self._state.as_at_epoch_start():
                self._start_events(self._hooks.fire)

    def _start_events(self, fire: Callable[[str], object]) -> None:
        with self._modes.around_start_events():
            fire("before_epoch")
            self._train_data.refresh(self._control.signals_in_user_code)
        fire("on_train_epoch_start")

    def _fire_once(self, event: str, is_past: bool = False) -> None:
        """It is noted beforehand, since a listener may save the run."""
        state = self._state
        before = state.fired
        is_repeat = is_past or event in before
        state.fired = before if is_repeat else [*before, event]
        try:
            with self._undone_if(is_repeat, event):
                self._hooks.fire(event)
        except BaseException:
            state.fired = before
            raise

    @contextlib.contextmanager
    def _undone_if(self, is_repeat: bool, *events: str) -> Iterator[None]:
        if is_repeat and self._hooks.listens(*events):
            with self._control.not_saving(is_repeat), self._table.undone(Scope.LEARNED), self._generators.undone():
                yield
        else:
            yield
