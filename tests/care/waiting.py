"""Data that stalls."""

from pathlib import Path

from tests.kit import Noisy, until


class WaitingForSave(Noisy):
    """One sample comes only once the run named "stalled" has a checkpoint."""

    def __init__(self, size, at):
        super().__init__(size)
        self.at = at

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == self.at:
            until(lambda: any(Path("output").glob("stalled-*/checkpoint_*.pth")))
        return sample
