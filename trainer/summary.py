"""The start-up summary."""

from trainer.config import autocast_precision
from trainer.core.storage import without_credentials
from trainer.core.text import printable
from trainer.core.weights import count_parameters
from trainer.errors import listed
from trainer.optim import timm
from trainer.parts import Parts


def summarise_job(parts: Parts) -> dict[str, str]:
    """The job in a few lines, by their titles."""
    run, config, model, optimization = parts.run, parts.run.config, parts.model, parts.optimization
    data = (
        [parts.datasets.train, parts.datasets.eval]
        if parts.evaluations.is_on and parts.datasets.eval.exists
        else [parts.datasets.train]
    )
    total, trainable = count_parameters(model), count_parameters(model, trainable_only=True)
    rates = zip(optimization.optimizers, optimization.rates(unscheduled=True), strict=True)
    schedules = (f"{type(each.scheduler).__name__}, advancing per {each.unit}" for each in optimization.schedules)
    precision = autocast_precision(config) or "no mixed precision"
    precision += ", float32 master weights" if optimization.has_master_weights else ""
    optimized = {id(each) for each in optimization.all_parameters()}
    untrained = [name for name, each in model.named_parameters() if each.requires_grad and id(each) not in optimized]
    steps = parts.engine.steps_per_update
    processes = run.processes.world_size
    limits = [config.max_updates and f"{config.max_updates} updates", printable(config.train_for or "")]
    if parts.launch.has_epochs or not any(limits):
        limits.insert(0, f"{config.epochs} epoch(s)")
    scales = (timm.missing_scales(each.param_groups) for each in optimization.optimizers)
    has_layer_decay = optimization.applies_layer_decay and any(set(each) != {1} for each in scales)
    is_mostly_frozen = config.save_frozen and trainable < total / 2
    lines = {
        "Run": parts.launch.open_folder().path,
        "About": "\n".join(map(printable, config.run_description.split("\n"))),
        "Model": f"{type(model).__name__}, {total:,} parameters ({trainable:,} trainable)",
        "Frozen": "Most of the model. save_frozen=False leaves that out of checkpoints." * is_mostly_frozen,
        "Untrained": f"No optimizer has {listed(untrained)}." if untrained else "",
        "Step": "the trainer's training_step" if "training_step" in run.overridden else parts.step.source,
        "Data": "; ".join(each.describe() for each in data),
        "Best by": f"{parts.target.mode} {'eval' if parts.evaluations.is_on else 'train'} {parts.target.name}",
        "Optimizer": ", ".join(f"{type(each).__name__} at lr {rate:.3g}" for each, rate in rates),
        "Layers": "each group's rate is multiplied by its lr_scale" * has_layer_decay,
        "Schedule": ", ".join(schedules),
        "Update": f"{steps} batch(es) x {processes} process(es); {run.device}, {precision}",
        "Length": ", at most ".join(each for each in limits if each),
    }
    return {name: without_credentials(text) for name, text in lines.items() if text}
