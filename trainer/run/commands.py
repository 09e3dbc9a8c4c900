"""Carrying out what `trainer send` has left in the run folder."""

import logging
import os
import time
from collections.abc import Callable, Iterable

from trainer.checkpoints.run_folder import RunFolder
from trainer.context import RunContext
from trainer.core import mailbox
from trainer.core.events import Event, EventLog
from trainer.core.mailbox import Command
from trainer.core.text import printable
from trainer.data.window import Window
from trainer.errors import SettingError
from trainer.hooks.loop import LoopHook

log = logging.getLogger("trainer")

_SECONDS_BETWEEN_LOOKS = 0.002


class Commands(LoopHook):
    """The main process reads them. A rate is recorded first, and applied from the record before that step's update.

    So a stretch that is run again, after a kill or in a replay, gets it at the same step. A rollback drops the later
    ones, since they may be what it undoes. So does a launch that gives a new rate.
    """

    def __init__(
        self, run: RunContext, folder: RunFolder, events: EventLog, set_rate: Callable[[float], None], optimizers: int
    ) -> None:
        self._processes = processes = run.processes
        self._state = run.state
        self._folder = folder
        self._events = events
        self._set_rate = set_rate
        self._optimizers = optimizers
        self._is_local = processes.is_main and not folder.is_remote
        self._local_path = os.path.join(folder.path, mailbox.FOLDER)
        self._next_look = 0.0
        self._waiting: list[str] = []
        self._done: set[str] = set()  # also those whose file could not be removed
        self._rates: list[tuple[int, float]] = []  # each with its step
        self._overruling: tuple[float, bool] | None = None

    def overrule(self, rate: float, has_sent_rate: bool) -> None:
        """This launch gives a new rate. It is recorded as the run goes on, if any that was sent stands against it."""
        self._overruling = (rate, has_sent_rate) if self._optimizers == 1 else None

    def run_opened(self) -> None:
        is_main, step = self._processes.is_main, self._state.steps_done
        self.follow_record(self._events.read() if is_main else ())
        if self._overruling is None:
            return
        (rate, has_sent_rate), self._overruling = self._overruling, None
        if has_sent_rate or any(sent_at >= step for sent_at, _ in self._rates):
            if is_main:
                detail = f"lr={rate:g} at the launch, in place of the rates that were sent"
                self._events.add(
                    step, "command", id=f"lr={rate}", command="lr", value=rate, to_step=step, detail=detail
                )
            self.follow_record(self._events.read() if is_main else ())

    def follow_record(self, events: Iterable[Event]) -> None:
        """`events` are the main process's."""
        self._rates, self._done = [], set()
        for event in self._processes.broadcast([each for each in events if each["kind"] in ("command", "rollback")]):
            if "to_step" in event:
                self.drop_rates_from(event["to_step"])
            if event["kind"] == "command":
                self._done.add(event.get("id", ""))
            if event.get("command") == "lr":
                self._rates.append((event["step"], event["value"]))
        self.is_idle = not self._rates

    def drop_rates_from(self, step: int) -> None:
        self._rates = [each for each in self._rates if each[0] < step]

    def look(self) -> None:
        """For a folder at a URL, another thread calls it."""
        self._waiting = [name for name in mailbox.waiting(self._folder.path) if name not in self._done]

    @property
    def are_waiting(self) -> bool:
        if self._is_local and (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
            if os.access(self._local_path, os.R_OK):
                self.look()
        return bool(self._waiting)

    def take(self) -> set[str]:
        """Every process must call it. Returns the names of the commands."""
        taken = self._processes.broadcast(self._read_all() if self._processes.is_main else [])
        self._rates += [(self._state.steps_done, each.value) for each in taken if each.value is not None]
        self.is_idle = not self._rates
        return {each.name for each in taken}

    def _read_all(self) -> list[Command]:
        names, self._waiting = self._waiting, []
        taken: list[Command] = []
        for name in (each for each in names if each not in self._done):
            self._done.add(name)
            taken += filter(None, [self._read(name)])
            try:
                self._folder.send_logs()
                mailbox.remove(self._folder.path, name)
            except Exception as error:  # a store's library has errors of its own
                log.info("The command %s stays in the folder, and is not carried out again: %s", printable(name), error)
        return taken

    def _read(self, name: str) -> Command | None:
        step = self._state.steps_done
        try:
            command = mailbox.read(self._folder.path, name)
            if command.name == "lr" and self._optimizers > 1:
                raise SettingError("The run has several optimizers, so one rate is not enough.")
        except Exception as error:
            log.warning("The command %s was refused: %s", printable(name), printable(str(error)))
            self._events.add(step, "command", id=name, refused=True, detail=f"Refused: {error}")
            return None
        log.info("Received the command %s at step %d.", command, step)
        self._events.add(step, "command", id=name, command=command.name, value=command.value, detail=str(command))
        return command

    def window_taken(self, window: Window) -> None:
        for step, rate in self._rates:
            if 0 <= step - self._state.steps_done < window.steps:
                self._set_rate(rate)
