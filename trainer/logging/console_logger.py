"""The lines that a run prints. Pass a subclass as `c_logger` to change them."""

from collections.abc import Mapping
from typing import Any

from trainer.core.text import printable
from trainer.logging.messages import log, show_on_console


def format_values(values: Mapping[str, Any]) -> str:
    shown = {name: value for name, value in values.items() if value or not name.endswith("_updates")}
    parts = (f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}" for name, value in shown.items())
    return printable(", ".join(parts))


def step_line(batch_steps: int | None, step: int, global_step: int, values: Mapping[str, Any]) -> str:
    return f"  step {global_step} ({step}/{batch_steps or '?'}): {format_values(values)}"


class tcolors:
    """Terminal colours, for a console logger of your own."""

    ENDC = "\x1b[0m"
    BOLD = "\x1b[1m"
    UNDERLINE = "\x1b[4m"
    FAIL = "\x1b[91m"
    OKGREEN = "\x1b[92m"
    WARNING = "\x1b[93m"
    OKBLUE = "\x1b[94m"
    HEADER = "\x1b[95m"


class ConsoleLogger:
    """The lines that a run prints. The method names and arguments are those of Coqui's class.

    In each method, `epoch` counts from 0 and is shown from 1. `step` counts within the epoch or evaluation, and
    `global_step` over the run. `loss_dict` holds the latest values, and `avg_loss_dict` the means so far.
    """

    def log_with_flush(self, msg: str) -> None:
        """Write `msg` to the console and the run's log."""
        if not log.handlers:  # used without a trainer
            show_on_console()
        log.info("%s", msg)

    def print_epoch_start(self, epoch: int, max_epoch: int, output_path: Any = None) -> None:
        """An epoch starts, of `max_epoch` in all, in the run folder `output_path`."""
        self.log_with_flush(f"Epoch {epoch + 1}/{max_epoch}")

    def print_train_start(self) -> None:
        """Prints nothing here: the epoch's line has said it."""

    def print_train_step(
        self,
        batch_steps: int | None,
        step: int,
        global_step: int,
        loss_dict: Mapping[str, Any],
        avg_loss_dict: Mapping[str, Any],
    ) -> None:
        """Every `print_step` steps. The epoch has `batch_steps`, which is None if that is unknown."""
        self.log_with_flush(step_line(batch_steps, step, global_step, loss_dict))

    def print_train_epoch_end(
        self, global_step: int, epoch: int, epoch_time: float, print_dict: Mapping[str, Any]
    ) -> None:
        """The epoch's training took `epoch_time` seconds, and `print_dict` holds its means."""
        self.log_with_flush(f"  train: {format_values(print_dict) or 'no loss'} ({epoch_time:.1f} s)")

    def print_eval_start(self) -> None:
        """Prints nothing here: the result's line follows."""

    def print_eval_step(self, step: int, loss_dict: Mapping[str, Any], avg_loss_dict: Mapping[str, Any]) -> None:
        """After each evaluation step, with `print_eval`."""
        self.log_with_flush(f"  eval step {step}: {format_values(loss_dict)}")

    def print_epoch_end(self, epoch: int, avg_loss_dict: Mapping[str, Any]) -> None:
        """After an evaluation."""
        self.log_with_flush(f"  eval:  {format_values(avg_loss_dict)}")
