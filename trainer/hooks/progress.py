"""The progress bar."""

from typing import TYPE_CHECKING, Any

from trainer.core.text import is_interactive, open_bar
from trainer.errors import SettingError
from trainer.hooks.base import MainProcessHook

if TYPE_CHECKING:
    from trainer.base import BaseTrainer


class ProgressBarHook(MainProcessHook):
    """A bar with the loss, the rate and the time left, updated every `freq` steps. An evaluation has one too.

    It follows the limit that will end the run, or else the epoch. It shows in a terminal or a notebook. Elsewhere the
    trainer prints a plain line every `print_step` steps.

    Args:
        freq: The steps between two updates of the bar.
    """

    ord = 100

    def __init__(self, freq: int = 10) -> None:
        if not isinstance(freq, int) or freq < 1:
            raise SettingError(f"freq must be a whole number of at least 1, not {freq!r}.")
        self.freq = freq
        self._bar: Any = None
        self._unit = ""  # of the limit that the bar follows
        self._shown: bool | None = None

    def before_step(self, trainer: "BaseTrainer") -> None:
        if self._shown is None and trainer.training:
            self._shown = is_interactive()
        if self._shown and trainer.training and (self._bar is None or trainer.state.batch_idx % self.freq == 0):
            self._show(trainer)

    def _show(self, trainer: "BaseTrainer") -> None:
        state, limit = trainer.state, trainer.run_limit
        done, total, unit = limit or (state.batch_idx, trainer.steps_per_epoch, "steps")
        if self._bar is None or unit != self._unit:
            self._close_bar()
            title = "Training" if limit else f"Epoch {state.epoch + 1}/{trainer.planned_epochs}"
            self._bar, self._unit = open_bar(title, done, total, unit), unit
        losses = {name: f"{value:.4g}" for name, value in trainer.latest_values.items() if "loss" in name}
        self._bar.set_postfix({**dict(list(losses.items())[:3]), "lr": f"{trainer.learning_rates[0]:.3g}"}, False)
        self._bar.update(min(done, total or done) - self._bar.n)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _close(self, trainer: "BaseTrainer") -> None:
        """Takes the `trainer`'s bar off the screen."""
        self._close_bar()
        self._shown = None

    on_train_epoch_end = after_fit = after_cancel = after_error = _close
