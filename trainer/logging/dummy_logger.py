"""The dashboard named "none"."""

import torch

from trainer.logging.base_dash_logger import BaseDashboardLogger


class DummyLogger(BaseDashboardLogger):
    """Accepts every record and keeps none."""

    def model_weights(self, model: torch.nn.Module, step: int) -> None:
        """Skips the statistics, which nobody would read."""
