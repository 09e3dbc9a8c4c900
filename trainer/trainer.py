"""Where Coqui's scripts import `Trainer` from. The loop and the override points are in `base.py`."""

from trainer.coqui.trainer import Trainer

__all__ = ["Trainer"]
