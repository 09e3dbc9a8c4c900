"""What the run is doing, and for how long it has done each thing."""

import enum
import time


class Activity(enum.StrEnum):
    """The values are the words of the closing summary."""

    LOADING = "waiting for data"
    GENERATING = "generating"
    COMPUTING = "computing"
    EVALUATING = "evaluating"
    SAVING = "saving"


class ActivityClock:
    """`with clock.doing(activity):` charges the block's time to it. Where blocks nest, only the innermost pays."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(Activity, 0.0)
        self._open: list[Activity] = []
        self._since = 0.0

    @property
    def training_seconds(self) -> float:
        return self.seconds[Activity.LOADING] + self.seconds[Activity.GENERATING] + self.seconds[Activity.COMPUTING]

    @property
    def now(self) -> tuple[Activity | None, float]:
        """The current activity, and when the last one began or ended. Any thread may ask."""
        return next(iter(self._open[-1:]), None), self._since

    def doing(self, activity: Activity) -> "ActivityClock":
        now = time.perf_counter()
        if self._open:
            self.seconds[self._open[-1]] += now - self._since
        self._open.append(activity)
        self._since = now
        return self

    def __enter__(self) -> None:
        """`doing` has done the work: a generator here would cost twice as much, twice in each update."""

    def __exit__(self, *error: object) -> None:
        now = time.perf_counter()
        self.seconds[self._open.pop()] += now - self._since
        self._since = now
