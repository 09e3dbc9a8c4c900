"""The events that open a trainer, a `fit` and an epoch. A continued run fires them again, for the flags they set."""

import contextlib
from collections.abc import Iterator

from trainer.core.modes import TrainingModes
from trainer.core.parts import Scope, StateTable
from trainer.core.rng import GlobalGenerators
from trainer.core.state import Phase, RunState
from trainer.data.loaders import LoaderSlot
from trainer.hooks.dispatcher import Dispatcher
from trainer.optim.modes import OptimizerModes
from trainer.run.model_state import TrainableFlags


class OpeningEvents:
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
        train_data: LoaderSlot,
    ) -> None:
        self._hooks = hooks
        self._table = table
        self._generators = generators
        self._state = state
        self._flags = flags
        self._modes = modes
        self._optimizer_modes = optimizer_modes
        self._train_data = train_data
        self.has_opened_fit = False
        self.has_opened_epoch = False

    def end_construction(self, continued: bool) -> None:
        with self._undone_if(continued, "on_init_end"):
            self._hooks.fire("on_init_end")

    def open_fit(self) -> None:
        self.has_opened_fit = True
        with self._undone_if(self._state.has_begun, "before_fit"):
            self._hooks.fire("before_fit")
        with self._generators.undone():
            self._hooks.load_waiting_states()
        self._flags.launch()
        self._modes.note_users_choice()

    def close_fit(self) -> None:
        self.has_opened_fit = False

    def open_epoch(self) -> None:
        """Fired again, they see the step count that they saw at first: a model may pick its batch size by it."""
        self.has_opened_epoch = True
        self._optimizer_modes.train()
        continued = self._state.phase != Phase.NEW
        shown = self._state.as_at_epoch_start() if continued else contextlib.nullcontext()
        with self._undone_if(continued, "before_epoch", "on_train_epoch_start"), shown:
            with self._modes.around_start_events():
                self._hooks.fire("before_epoch")
                self._train_data.refresh()
            self._hooks.fire("on_train_epoch_start")

    @contextlib.contextmanager
    def _undone_if(self, repeated: bool, *events: str) -> Iterator[None]:
        if repeated and self._hooks.listens(*events):
            with self._table.undone(Scope.LEARNED), self._generators.undone():
                yield
        else:
            yield
