"""What a run says about itself, and when."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trainer.checkpoints.store import CheckpointStore
from trainer.core.activity import Activity
from trainer.core.storage import without_credentials
from trainer.core.text import is_interactive, open_bar
from trainer.data.window import Window
from trainer.engine.engine import Engine
from trainer.engine.update import UpdateResult
from trainer.hooks.loop import LoopHook
from trainer.logging.async_dashboards import AsyncDashboards
from trainer.logging.console_logger import ConsoleLogger, step_line
from trainer.logging.files import MetricFiles
from trainer.logging.messages import log
from trainer.parallel.processes import Processes
from trainer.run.durations import Durations
from trainer.run.launch import Launch
from trainer.run.length import RunLength
from trainer.scoring.averages import Averages, Term, read_numbers

_DATA_SHARE_WORTH_ADVICE = 0.4


class Reporter(LoopHook):
    """Owns the running means, and writes to the console, the metric files and the dashboards from the main process.

    Every process must call it all the same, since means are gathered.
    """

    def __init__(
        self,
        engine: Engine,
        launch: Launch,
        length: RunLength,
        durations: Durations,
        console: ConsoleLogger,
        metric_files: MetricFiles,
        dashboards: AsyncDashboards,
    ) -> None:
        run = engine.run
        self._trainer = run.trainer
        self._config = run.config
        self._processes = run.processes
        self._is_main = run.processes.is_main
        self._state = run.state
        self._clock = run.clock
        self._model = engine.modules[0]
        self._optimization = engine.optimization
        self._metrics = engine.metrics
        self._hooks = engine.hooks
        self._skipper = engine.skipper
        self._launch = launch
        self._folder = launch.open_folder()
        self._length = length
        self._durations = durations
        self.console = console
        self.metric_files = metric_files
        self.dashboards = dashboards
        self.averages = Averages()
        self.is_due = False  # the current update ends with a record or a line
        self._rates: list[float] = []
        self._group_rates: list[list[float]] = []  # by optimizer
        self._speed_since = dict.fromkeys(("recent", "line"), (0.0, 0, 0))  # training seconds, samples and tokens
        self._epoch_began = time.perf_counter()
        self._evaluation_bar: Any = None
        self.latest_record: dict[str, float] = {}  # replaced, and never changed, as another thread reads it
        self._has_opened_logs = False

    # The logs

    def open_logs(self, store: CheckpointStore) -> None:
        """Once it is certain that this launch adds to the run: drop what was written after its checkpoint."""
        if self._has_opened_logs:
            return
        self._has_opened_logs = True
        step = self._state.steps_done
        self._launch.write_settings()
        if self._launch.continues_in_place:
            self._processes.on_main(lambda: store.set_aside_later(step, self._launch.log_files))
        self.dashboards.rewind(step)
        self.dashboards.add_config(self._launch.config)

    def checkpoint_loaded(self) -> None:
        self._has_opened_logs = False

    def flush_logs(self) -> None:
        self.dashboards.flush()
        self._folder.send_logs()

    def close_logs(self) -> None:
        self.dashboards.finish()
        self._folder.send_logs()

    def write(self, logs: Mapping[str, Any], step: int) -> None:
        """The default `log`: to the metric files and the dashboards."""
        values = {name: value.item() if hasattr(value, "item") else value for name, value in logs.items()}
        for name, value in values.items():
            if not isinstance(value, int | float | str):
                raise TypeError(f"log takes numbers and text, but {name!r} is a {type(value).__name__}.")
        self.metric_files.add(values, step, self._state.epoch)
        self.dashboards.log({name: value for name, value in values.items() if not isinstance(value, str)}, step)

    def _record(self, scope: str, values: Mapping[str, Any]) -> None:
        if self._is_main:
            numbers = {f"{scope}/{name}": value for name, value in values.items() if isinstance(value, int | float)}
            self.latest_record = self.latest_record | numbers
            with self._hooks.on_main_only():
                self._trainer().log(numbers, self._state.steps_done)

    def let_model_draw(self, draw: Callable[[object, int], None]) -> None:
        if self._is_main:
            with self._hooks.on_main_only():
                draw(self.dashboards.for_models, self._state.steps_done)

    def show_text(self, title: str, text: str) -> None:
        self.dashboards.add_text(title, text, self._state.steps_done)

    # Training

    def epoch_opened(self) -> None:
        self._epoch_began = time.perf_counter()
        self._speed_since = dict.fromkeys(self._speed_since, self._work_done())
        if self._is_main:
            if type(self.console) is ConsoleLogger and self._length.is_ended_by_another_limit:
                self.console.log_with_flush(f"Epoch {self._state.epoch + 1}")
            else:
                self.console.print_epoch_start(self._state.epoch, self._length.planned_epochs, self._folder.public_path)
            self.console.print_train_start()

    def window_taken(self, window: Window) -> None:
        crossed = self._durations.crossed
        self.is_due = self._optimization.wants_norms = "plot_step" in crossed or "print_step" in crossed
        if self.is_due:
            self._rates = self._optimization.rates()  # those that this update uses, before its schedule moves on
            self._group_rates = list(map(self._optimization.group_rates, range(self._optimization.count)))
            self._optimization.norms.clear()

    def window_done(self, window: Window, result: UpdateResult) -> None:
        self.averages.add(result.terms)
        if not self.is_due:
            return
        if "print_step" in self._durations.crossed:
            values = self._take_values("line")
            self.latest_record = self.latest_record | {f"train/{name}": value for name, value in values.items()}
            self._print_step(values)
        if "plot_step" in self._durations.crossed:
            self._record("train", self._take_values("recent") | self._rates_of_groups())

    def _rates_of_groups(self) -> dict[str, float]:
        """Of each optimizer that has several."""
        prefixes = ["lr"] if len(self._rates) == 1 else [f"lr_{index}" for index in range(len(self._rates))]
        several = (each for each in zip(prefixes, self._group_rates, strict=True) if len(each[1]) > 1)
        return {f"{prefix}_group_{place}": rate for prefix, rates in several for place, rate in enumerate(rates)}

    def _work_done(self) -> tuple[float, int, int]:
        return self._clock.training_seconds, self._state.samples_seen, self._state.tokens_seen

    def _take_values(self, span: str) -> dict[str, float]:
        """The means and speeds of this stretch, which then starts over."""
        means, norms = self._train_means(span), self._optimization.norms
        self.averages.start_over(span)
        since, self._speed_since[span] = self._speed_since[span], self._work_done()
        suffixes = [""] if len(self._rates) == 1 else [f"_{index}" for index in range(len(self._rates))]
        own = {f"lr{suffix}": rate for suffix, rate in zip(suffixes, self._rates, strict=True)}
        own |= {f"grad_norm{suffixes[i]}": n for i, n in zip(norms, read_numbers([*norms.values()]), strict=True)}
        seconds = self._clock.training_seconds - since[0]
        own["samples_per_second"] = (self._state.samples_seen - since[1]) / max(seconds, 1e-9)
        if tokens := self._state.tokens_seen:
            own |= {"tokens_seen": tokens, "tokens_per_second": (tokens - since[2]) / max(seconds, 1e-9)}
        return means | {f"trainer_{name}" if name in means else name: value for name, value in own.items()}

    def _print_step(self, values: Mapping[str, float]) -> None:
        line = (self._length.steps_per_epoch, self._state.batch_idx + 1, self._state.steps_done, values)
        own_console = type(self.console) is not ConsoleLogger
        means = self._train_means() if own_console else {}
        if self._is_main and (own_console or (self._config.progress and not is_interactive())):
            self.console.print_train_step(*line, means)
        else:
            self._launch.messages.note(step_line(*line))

    def _train_means(self, span: str = "whole") -> dict[str, float]:
        return self._metrics.finish(self.averages.means(self._processes, span))

    def own_means(self, averages: Averages, pending: Sequence[Term] = ()) -> dict[str, float]:
        """This process's, without a message to the others."""
        joined = Averages()
        joined.load_state_dict(averages.state_dict())
        joined.add(list(pending))
        return self._metrics.finish(joined.means(Processes()))

    def latest_values(self, read_device: bool) -> dict[str, float]:
        if read_device:
            self.averages.fold()
        return self._metrics.finish(dict(self.averages.latest))

    def epoch_means(self) -> dict[str, Any]:
        state = self._state
        return {**self._train_means(), "skipped_updates": state.skipped_in_epoch, "split_updates": state.split_in_epoch}

    def epoch_trained(self) -> None:
        state = self._state
        self._record("epoch", state.train_means)
        if self._is_main:
            seconds = time.perf_counter() - self._epoch_began
            self.console.print_train_epoch_end(state.steps_done, state.epoch, seconds, dict(state.train_means))
            if self._config.model_param_stats:
                self.dashboards.model_weights(self._model, state.steps_done)
        self.averages.start_over("whole")

    # Evaluation

    def evaluation_started(self) -> None:
        if self._is_main:
            self.console.print_eval_start()

    @contextlib.contextmanager
    def evaluation_bar(self, steps: int | None) -> Iterator[None]:
        if self._config.progress and self._is_main and is_interactive():
            self._evaluation_bar = open_bar("Evaluating", 0, steps, "steps")
        try:
            yield
        finally:
            if self._evaluation_bar is not None:
                self._evaluation_bar.close()
            self._evaluation_bar = None

    def evaluation_step(self, step: int, averages: Averages) -> None:
        if self._evaluation_bar is not None:
            self._evaluation_bar.update()
        if self._config.print_eval:
            means = self._metrics.finish(averages.means(self._processes))
            if self._is_main:
                self.console.print_eval_step(step, self._metrics.finish(dict(averages.latest)), means)

    def evaluated(self, means: Mapping[str, float], record: bool) -> None:
        if record:
            self._record("eval", means)
        if self._is_main:
            self.console.print_epoch_end(self._state.epoch, dict(means))

    # The last words

    def progress(self) -> str:
        state = self._state
        length = f"{state.epoch} epoch(s), {state.steps_done} steps, {state.updates_done} updates"
        return length + (f", {state.tokens_seen:,} tokens" if state.tokens_seen else "")

    def summarise(self, store: CheckpointStore, last_checkpoint: str | None, was_over: bool) -> None:
        length, seconds = self.progress(), self._clock.seconds
        lines = [f"Done: {length}."]
        if was_over:
            limit = self._length.reached_setting() or "the patience"
            advice = (
                "To train on, raise epochs"
                if limit == "epochs"
                else f"To train on, raise {limit}, and epochs if need be"
            )
            lines = [f"The run is already finished, after {length}, so nothing was trained. {advice}."]
        if (best := store.best) and (best_path := store.best_path):
            lines.append(f"Best {best['name']}: {best['value']:.5g} at step {best['step']}, saved in {best_path}")
        if last_checkpoint:
            lines.append(f"Last checkpoint: {last_checkpoint}")
        if self._clock.training_seconds:
            total = sum(seconds.values())
            shown = (each for each in seconds if seconds[each] or each is not Activity.GENERATING)
            shares = ", ".join(f"{activity} {seconds[activity] / total:.0%}" for activity in shown)
            lines.append(f"Time: {total:.1f} s ({shares}).")
            if savings := self._skipper.describe_savings():
                lines.append(savings)
            if seconds[Activity.LOADING] > _DATA_SHARE_WORTH_ADVICE * self._clock.training_seconds:
                lines.append("Data is the bottleneck: raise num_loader_workers, or make the samples cheaper to load.")
        log.info("%s", without_credentials("\n".join(lines)))
