"""The largest batch size that fits in memory."""

import itertools
import logging
from collections.abc import Iterator

import torch

from trainer.config import TrainerConfig
from trainer.data.content import length_of
from trainer.data.loaders import LazyLoader
from trainer.engine.cutting import is_out_of_memory, release_memory
from trainer.errors import SettingError
from trainer.parts import Parts
from trainer.tuning.trial import open_trial

log = logging.getLogger("trainer")

_UPDATES_THAT_MUST_FIT = 2  # the second runs beside the optimizer state that the first has made
_MOST_TRIES = 30  # a model may give no loss at first


def find_batch_size(parts: Parts, start: int) -> None:
    """Leave the size in `config.batch_size`. A run that has begun keeps its size."""
    if parts.run.state.has_begun:
        return
    with parts.launch.messages.attached():
        _halve_until_it_fits(parts, start)
    parts.optimizer_state.remake_schedules()
    parts.launch.write_settings()


def _halve_until_it_fits(parts: Parts, start: int) -> None:
    data, config = parts.datasets.train, parts.run.config
    if not isinstance(start, int) or start < 1:
        raise SettingError(f"starting_batch_size must be a whole number of at least 1, not {start!r}.")
    if data.build is None or isinstance(data.samples, Iterator):
        raise SettingError(
            "The batch size of this loader cannot be changed, because the trainer cannot rebuild it. Pass "
            "train_dataset (not a generator), or train_samples for the model's get_data_loader."
        )
    before, size = config.batch_size, min(start, length_of(data.samples) or start)
    try:
        while parts.run.processes.any(not _fits(parts, size)):
            if size == 1:
                raise torch.OutOfMemoryError("Out of memory even at batch size 1.")
            log.info("Batch size %d does not fit in memory.", size)
            size //= 2
    except BaseException:
        size = before
        raise
    finally:
        _rebuild(data, config, size)
    log.info("Training with batch size %d.", size)


def _rebuild(data: LazyLoader, config: TrainerConfig, size: int) -> None:
    config.batch_size, data.loader = size, None
    data.load_state_dict({})
    release_memory()


def _fits(parts: Parts, size: int) -> bool:
    data = parts.datasets.train
    _rebuild(data, parts.run.config, size)
    if getattr(data.loader, "batch_size", None) not in (None, size):
        raise SettingError("The loader ignores config.batch_size, so the trainer cannot rebuild it at another size.")
    with open_trial(parts) as trial:
        try:
            applied = 0
            for was_applied, _ in itertools.islice(trial.updates(_UPDATES_THAT_MUST_FIT), _MOST_TRIES):
                if (applied := applied + was_applied) == _UPDATES_THAT_MUST_FIT:
                    break
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False
    return True
