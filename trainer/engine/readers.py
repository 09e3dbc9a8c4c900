"""Who may look at a step's batch and outputs. What nobody does need not be computed or kept."""

from trainer.context import RunContext
from trainer.engine.labels import Labels
from trainer.engine.losses import Losses
from trainer.engine.steps import Step
from trainer.hooks.dispatcher import Dispatcher
from trainer.scoring.metric_set import MetricSet

_WITHOUT_THE_STEP = {"batch_weight", "split_batch", "count_tokens"}  # override points that only get raw batches


class Readers:
    """It goes by who could read, since a hook may look only now and then."""

    def __init__(
        self, run: RunContext, hooks: Dispatcher, metrics: MetricSet, losses: Losses, labels: Labels, step: Step
    ) -> None:
        self.formats_batches = "prepare_input_batch" in run.overridden  # user code gets them before they are moved
        self.has_user_code = not (step.is_default and step.evaluates_forward and run.overridden <= _WITHOUT_THE_STEP)
        self._step = run.step
        self._state = run.state
        self._hooks = hooks
        self._metrics = metrics
        self._losses = losses
        self._problem = labels.problem

    def may_see_steps(self) -> bool:
        """Whether code of the user's runs in a step, or gets its result."""
        return self.has_user_code or self.formats_batches or self._hooks.may_see_steps

    def may_read_logits(self) -> bool:
        """After the loss. The first update's are also tried on the metrics of the evaluation."""
        return self.may_see_steps() or self.has_metric() or (self._metrics.has_classes and not self._state.updates_done)

    def has_metric(self) -> bool:
        return self._metrics.reads_outputs(self._step.training)

    def has_own_metric(self) -> bool:
        return self._metrics.reads_outputs(self._step.training, built_in=False)

    def is_loss_built_in(self) -> bool:
        return self._losses.are_known

    def takes_models_loss(self, shifts: bool | None = None) -> bool:
        """Whether a loss that the model returns stands as it is. It `shifts` the labels, where that is known."""
        return self._losses.takes_models_loss(is_shifted_alike=shifts in (None, self._problem.shifts))
