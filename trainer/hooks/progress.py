"""The progress bar."""

import sys
import warnings
from typing import Any

from trainer.errors import SettingError
from trainer.hooks.base import MainProcessHook
from trainer.logging.messages import is_interactive


class ProgressBarHook(MainProcessHook):
    """A bar with the loss, the rate and the time left, updated every `freq` steps.

    It shows in a terminal or a notebook. Elsewhere the trainer prints a plain line every `print_step` steps.
    """

    ord = 100

    def __init__(self, freq: int = 10) -> None:
        if not isinstance(freq, int) or freq < 1:
            raise SettingError(f"freq must be a whole number of at least 1, not {freq!r}.")
        self.freq = freq
        self._bar: Any = None
        self._shown: bool | None = None

    def before_step(self, trainer: Any) -> None:
        if self._shown is None and trainer.training:
            self._shown = is_interactive()
            if self._shown:
                self._bar = _open_bar(trainer)
        if self._bar is not None and trainer.training and trainer.state.batch_idx % self.freq == 0:
            losses = {name: f"{value:.4g}" for name, value in trainer.latest_values.items() if "loss" in name}
            self._bar.set_postfix({**dict(list(losses.items())[:3]), "lr": f"{trainer.learning_rates[0]:.3g}"}, False)
            self._bar.update(trainer.state.batch_idx - self._bar.n)

    def _close(self, trainer: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = self._shown = None

    on_train_epoch_end = after_fit = after_cancel = after_error = _close


def _open_bar(trainer: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # a notebook without ipywidgets gets the text bar, which is fine
        from tqdm.auto import tqdm

    state = trainer.state
    return tqdm(
        desc=f"Epoch {state.epoch + 1}/{trainer.config.epochs}",
        total=trainer.steps_per_epoch,
        initial=state.batch_idx,
        unit="step",
        leave=False,
        dynamic_ncols=True,
        file=sys.stdout,
    )
