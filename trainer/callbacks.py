"""The names that `Trainer(callbacks={name: function})` takes. Each function is given the trainer.

`CALLBACK_NAMES` are Coqui's. A model, a criterion or an optimizer may also have them as methods:

    on_init_start          the optimizers and the run folder exist; no weights have been restored yet
    on_init_end            weights have been restored
    on_epoch_start         before the loader is built
    on_train_epoch_start   after `model.train()`
    on_train_step_start    before the batch is formatted
    on_train_step_end      after the batch, and any update that it completes
    on_train_epoch_end     before the evaluation
    on_epoch_end           after the evaluation, the test run and the best model
    on_keyboard_interrupt  a signal has stopped the run

`EVENTS` are those of `trainer.hooks.BaseHook`.
"""

from trainer.hooks.base import CALLBACKS, EVENTS

__all__ = ["CALLBACK_NAMES", "EVENTS"]

CALLBACK_NAMES = tuple(CALLBACKS)
