"""The trainer's methods for evaluating, testing and predicting."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from trainer.assembly import Assembly
from trainer.coqui.adapters import NOT_GIVEN
from trainer.core import rng, serialization
from trainer.data.loaders import check_data
from trainer.data.source import Source
from trainer.engine import results


class Measuring(Assembly):
    def evaluate(self, eval_dataset: Any = None) -> dict[str, float]:
        """Measure the model. It changes nothing: no history, best model, schedule or random state."""
        with self._messages.attached(), self._with_whoever_is_here():
            self._eval_data.refresh()
            source = self._eval_data.source if eval_dataset is None else self._source_for(eval_dataset, "eval")
            return self._measure(source, scheduled=False)

    def predict(self, dataset: Any) -> Any:
        """The outputs of `forward` for each sample, in the dataset's order, on the CPU."""
        with self._with_whoever_is_here():
            return self._evaluator.predict(self._source_for(dataset, "predict"))

    def _with_whoever_is_here(self) -> contextlib.AbstractContextManager[None]:
        if self._hooks.alone and self._mesh is not None:
            raise RuntimeError("A sharded model needs all processes, and this code runs on the main one only.")
        return self._processes.alone(self._hooks.alone)

    def _source_for(self, data: Any, purpose: str) -> Source:
        check_data("The dataset", data)
        with rng.isolated(self.config.training_seed):
            if isinstance(data, list) and self._conventions.has_loaders() and self.train_dataset is None:
                data = self.get_eval_dataloader(data, verbose=False)
            elif not isinstance(data, DataLoader):
                data = self.create_eval_dataloader(data)
        return self._source(data, purpose, whole=True)

    def _run_evaluation(self, record: bool = True) -> dict[str, float]:
        self._saver.gather()
        self._eval_data.refresh()
        with self._reporter.timing("evaluating"):
            if self.is_main:
                self.c_logger.print_eval_start()
            means = self._measure(self._eval_data.source, scheduled=True)
        self._reporter.evaluated(means, record)
        return means

    def _measure(self, source: Source, scheduled: bool) -> dict[str, float]:
        def after_batch(step: int, averages: Any) -> None:
            self._reporter.evaluation_step(step, averages)
            if scheduled:
                self._supervisor.check_signals()

        announce = self.training  # not from within an evaluation, or a hook that evaluates would call itself
        with self._evaluator.measuring():
            if announce:
                self._hooks.fire("before_valid")
            means = self._evaluator.evaluate(source, after_batch)
            if scheduled and self.is_main and self.result.get("outputs") is not None:
                self._let_model_log("eval_log", self.batch, self.result["outputs"])
            self.result = means
            if announce:
                self._hooks.fire("after_valid")
        return results.as_numbers(means)

    def _run_test(self) -> None:
        if self._conventions.can_test() and self.state.epoch >= self.config.test_delay_epochs:
            with self._reporter.timing("evaluating"), self._evaluator.measuring():
                outputs = self._conventions.test(self)
                if self.is_main and outputs is not NOT_GIVEN:
                    self._let_model_log("test_log", outputs)

    def _let_model_log(self, method: str, *args: Any) -> None:
        with self._hooks.on_main_only():
            self._conventions.log(method, *args, logger=self.model_logger, step=self.total_steps_done)

    def _judge(self, value: float | None) -> None:
        """Give the target's value to all who go by it."""
        self.state.evaluations_done += 1
        self.state.target_value = value
        self._optimization.feed_plateaus(value)
        with self._reporter.timing("saving"):
            self._saver.save_if_best(value)

    @contextlib.contextmanager
    def _hook_states_kept(self) -> Iterator[None]:
        """For an evaluation that an unbroken run would not have had."""
        listening = self._hooks.listens("before_valid", "after_valid", "before_step", "after_loss", "after_step")
        states = serialization.copied(self._hooks.state_dict(per_rank_only=True)) if listening else {}
        try:
            yield
        finally:
            self._hooks.load_state_dict(states)
