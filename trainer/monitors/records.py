"""What the run folder is told of a launch as it begins to train."""

from trainer.checkpoints.provenance import Provenance
from trainer.core.checksums import checksum_of_model
from trainer.engine.engine import Engine
from trainer.export.requests import preprocessor_in_use
from trainer.hooks.loop import LoopHook
from trainer.run.checkpointer import Checkpointer
from trainer.run.launch import Launch
from trainer.run.length import RunLength


class Records(LoopHook):
    """Keeps the tokenizer for an export, the start for a replay, and the provenance of each epoch."""

    def __init__(
        self, engine: Engine, launch: Launch, length: RunLength, checkpointer: Checkpointer, provenance: Provenance
    ) -> None:
        self._run = engine.run
        self._model = engine.modules[0]
        self._launch = launch
        self._length = length
        self._checkpointer = checkpointer
        self._provenance = provenance

    def run_opened(self) -> None:
        self._checkpointer.keep_tokenizer(preprocessor_in_use(self._run.trainer()))
        if self._length.reached_setting() is None:
            step = self._run.state.steps_done
            self._launch.record_start(step, None if step else checksum_of_model(self._model))

    def epoch_opened(self) -> None:
        self._provenance.record(self._run.state.epoch)
