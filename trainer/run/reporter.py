"""What a run says about itself, and when."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainer.core.state import crossed
from trainer.core.storage import without_credentials
from trainer.core.weights import count_parameters
from trainer.engine.update import Workbench
from trainer.logging.async_dashboards import AsyncDashboards
from trainer.logging.console_logger import ConsoleLogger, step_line
from trainer.logging.files import MetricFiles
from trainer.logging.messages import Messages, is_interactive, log
from trainer.scoring.averages import Averages, read_numbers

_DATA_SHARE_WORTH_ADVICE = 0.4


class Reporter:
    def __init__(
        self,
        bench: Workbench,
        console: Any,
        messages: Messages,
        journal: MetricFiles,
        dashboards: AsyncDashboards,
        log_record: Callable[[dict[str, Any], int], None],
    ) -> None:
        self._bench = bench
        self._is_main = bench.processes.is_main
        self._messages = messages
        self._log_record = log_record  # the trainer's `log`, which a subclass may replace
        self.console = console
        self.journal = journal
        self.dashboards = dashboards
        self.averages = Averages()
        self.seconds = dict.fromkeys(("waiting for data", "computing", "evaluating", "saving"), 0.0)
        self.steps_per_epoch: int | None = None
        self._rates: list[float] = []
        self._plot_due = self._print_due = False
        self.is_due = False  # the current update ends with a record or a line
        self._speed_since = (0.0, 0)
        self._epoch_began = time.perf_counter()

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - began

    def write(self, logs: Mapping[str, Any], step: int) -> None:
        """The default `log`: to the metric files and the dashboards."""
        values = {name: value.item() if hasattr(value, "item") else value for name, value in logs.items()}
        for name, value in values.items():
            if not isinstance(value, int | float | str):
                raise TypeError(f"log takes numbers and text, but {name!r} is a {type(value).__name__}.")
        self.journal.add(values, step, self._bench.state.epoch)
        self.dashboards.log({name: value for name, value in values.items() if not isinstance(value, str)}, step)

    def _record(self, scope: str, values: Mapping[str, Any]) -> None:
        if self._is_main:
            numbers = {f"{scope}/{name}": value for name, value in values.items() if isinstance(value, int | float)}
            with self._bench.hooks.on_main_only():
                self._log_record(numbers, self._bench.state.steps_done)

    def epoch_started(self, output_path: Any) -> None:
        self._epoch_began = time.perf_counter()
        self._speed_since = (self._training_seconds(), self._bench.state.samples_seen)
        if self._is_main:
            self.console.print_epoch_start(self._bench.state.epoch, self._bench.config.epochs, output_path)
            self.console.print_train_start()

    def _training_seconds(self) -> float:
        return self.seconds["waiting for data"] + self.seconds["computing"]

    def before_update(self, steps_before: int, steps_after: int) -> None:
        config, optimization = self._bench.config, self._bench.optimization
        self._plot_due = crossed(config.plot_step, steps_before, steps_after)
        self._print_due = crossed(config.print_step, steps_before, steps_after)
        self.is_due = optimization.wants_norms = self._plot_due or self._print_due
        if self.is_due:
            self._rates = optimization.rates()  # those that this update uses, before its schedule moves on
            optimization.norms.clear()

    def after_update(self) -> None:
        if not self.is_due:
            return
        bench, state = self._bench, self._bench.state
        values = self.train_means("recent")
        suffixes = [""] if len(self._rates) == 1 else [f"_{index}" for index in range(len(self._rates))]
        values |= {f"lr{suffix}": rate for suffix, rate in zip(suffixes, self._rates, strict=True)}
        norms = bench.optimization.norms
        values |= {f"grad_norm{suffixes[i]}": n for i, n in zip(norms, read_numbers([*norms.values()]), strict=True)}
        seconds, samples = self._training_seconds(), state.samples_seen
        values["samples_per_second"] = (samples - self._speed_since[1]) / max(seconds - self._speed_since[0], 1e-9)
        if self._print_due:
            line = (self.steps_per_epoch, state.batch_idx + 1, state.steps_done, values)
            own_console = type(self.console) is not ConsoleLogger
            means = self.train_means() if own_console else {}
            if self._is_main and (own_console or (bench.config.progress and not is_interactive())):
                self.console.print_train_step(*line, means)
            else:
                self._messages.note(step_line(*line))
        if self._plot_due:
            self._record("train", values)
            self.averages.reset("recent")
            self._speed_since = (seconds, samples)

    def train_means(self, span: str = "whole") -> dict[str, Any]:
        return self._bench.measures.finish(self.averages.means(self._bench.processes, span))

    def epoch_means(self) -> dict[str, Any]:
        state = self._bench.state
        return {**self.train_means(), "skipped_updates": state.skipped_in_epoch, "split_updates": state.split_in_epoch}

    def epoch_trained(self, means: Mapping[str, Any]) -> None:
        bench, state = self._bench, self._bench.state
        self._record("epoch", means)
        if self._is_main:
            seconds = time.perf_counter() - self._epoch_began
            self.console.print_train_epoch_end(state.steps_done, state.epoch, seconds, dict(means))
            if bench.config.model_param_stats:
                self.dashboards.model_weights(bench.modules[0], state.steps_done)
        if state.skipped_in_epoch and not any(bench.optimization.stepped_in_epoch):
            log.warning("No update was applied in epoch %d.", state.epoch + 1)

    def evaluation_step(self, step: int, averages: Averages) -> None:
        if self._bench.config.print_eval:
            means = self._bench.measures.finish(averages.means(self._bench.processes))
            if self._is_main:
                self.console.print_eval_step(step, self._bench.measures.finish(dict(averages.latest)), means)

    def evaluated(self, means: Mapping[str, float], record: bool) -> None:
        if record:
            self._record("eval", means)
        if self._is_main:
            self.console.print_epoch_end(self._bench.state.epoch, dict(means))

    def summarise(self, best: Mapping[str, Any] | None, best_path: str | None, last: str | None) -> None:
        state, total = self._bench.state, sum(self.seconds.values())
        lines = [f"Done: {state.epoch} epoch(s), {state.steps_done} steps, {state.updates_done} updates."]
        if best and best_path:
            lines.append(f"Best {best['name']}: {best['value']:.5g} at step {best['step']}, saved in {best_path}")
        if last:
            lines.append(f"Last checkpoint: {last}")
        if self._training_seconds():
            shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in self.seconds.items())
            lines.append(f"Time: {total:.1f} s ({shares}).")
            if self.seconds["waiting for data"] > _DATA_SHARE_WORTH_ADVICE * self._training_seconds():
                lines.append("Data is the bottleneck: raise num_loader_workers, or make the samples cheaper to load.")
        log.info("%s", without_credentials("\n".join(lines)))


def describe_run(bench: Workbench, facts: Mapping[str, Any], accumulation: int) -> str:
    """The start-up summary. `facts` holds the lines that the workbench cannot tell."""
    config, model, optimization = bench.config, bench.modules[0], bench.optimization
    total, trainable = count_parameters(model), count_parameters(model, trainable_only=True)
    rates = zip(optimization.optimizers, optimization.rates(unscheduled=True), strict=True)
    precision = config.precision if config.mixed_precision else "full precision"
    lines = {
        "Run": facts["Run"],
        "About": config.run_description,
        "Model": f"{type(model).__name__}, {total:,} parameters ({trainable:,} trainable)",
        **facts,
        "Optimizer": ", ".join(f"{type(each).__name__} at lr {rate:.3g}" for each, rate in rates),
        "Schedule": ", ".join(f"{type(s.scheduler).__name__}, advancing per {s.unit}" for s in optimization.schedules),
        "Update": f"{accumulation} batch(es) x {bench.processes.world_size} process(es); {bench.device}, {precision}",
        "Length": f"{config.epochs} epoch(s)"
        + (f", at most {config.max_updates} updates" if config.max_updates else ""),
    }
    return without_credentials("\n".join(f"{name + ':':<11}{text}" for name, text in lines.items() if text))
