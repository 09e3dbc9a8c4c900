"""Choosing among the ways to write a step, and wrapping the one that is chosen."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from trainer.core import torch_internals
from trainer.core.methods import own_method, parameter_names, takes_positional, weakly
from trainer.data.counter import SampleCounter
from trainer.engine.inputs import ModelInputs
from trainer.engine.joint_update import JointStep
from trainer.engine.losses import Losses
from trainer.engine.readers import Readers
from trainer.engine.skipping import Skipper
from trainer.engine.steps import Step, StepFunction, for_each_optimizer, function_step, other_entries_for
from trainer.errors import SettingError
from trainer.huggingface import model_kinds
from trainer.huggingface.generation import TEXT_KEYS, Generation
from trainer.huggingface.packing import Packing
from trainer.model import TrainerModel
from trainer.optim import factories
from trainer.parts import Parts
from trainer.run.checkpointer import will_save
from trainer.tasks import CountingTask, GeneratingTask, JointTask, Seq2Seq
from trainer.weighing.reader import Reader

_ON_BATCHES_AND_OUTPUTS = ("format_batch_on_device", "before_backward_pass", "train_log", "eval_log")


def make_step(
    parts: Parts, given_model: nn.Module, train_step: object, eval_step: object, criterion_wins: bool
) -> Generation | None:
    run, model, labels, overridden = parts.run, parts.model, parts.labels, parts.run.overridden
    is_compiled = torch_internals.COMPILED_MODULE in torch_internals.children_of(given_model)
    parts.model_call = given_model if is_compiled else model
    parts.counter = SampleCounter()
    has_no_first_pass = isinstance(model, TrainerModel) or parts.given_state.may_record_steps
    reader = Reader(run, has_no_first_pass, model_kinds.is_causal(model))
    parts.losses = Losses(run, model, parts.task, parts.criteria, labels, reader)
    parts.packing = Packing(model)
    parts.inputs = ModelInputs(model, parts.task, labels, parts.losses, run.step)
    parts.own_methods = {name: _own_methods(parts, name) for name in ("batch_weight", "split_batch", "count_tokens")}

    are_entries_read = "compute_loss" in overridden or parts.losses.model_keywords
    parts.entries_for_loss = other_entries_for(run.trainer().compute_loss) if are_entries_read else None
    plain = weakly(run.trainer()._forward_and_loss)
    parts.step = step = _choose_step(parts, plain, train_step)
    if eval_step is not None:
        step.evaluate = function_step(eval_step, "eval_step", run)
    step.has_own_evaluation = eval_step is not None or "evaluation_step" in overridden
    step.evaluates_forward = step.evaluate is plain and not step.has_own_evaluation
    step.is_default = step.calls_forward and not overridden & {"training_step", "compute_loss"}
    step.shares_loss = _shares_loss(parts)
    parts.metrics.is_default_step = step.calls_forward and step.evaluates_forward
    parts.counter.passes_over_none = step.is_default and not overridden & {"forward", "prepare_input_batch"}
    follow_criteria(parts, criterion_wins)
    _check_optimizers(parts)
    _make_skipper(parts, is_compiled or run.config.compile)

    generation = None
    if not step.calls_forward:
        step.train = parts.strategy.around_step(model, step.train)
        step.evaluate = step.evaluate and parts.strategy.around_step(model, step.evaluate)
    wants_texts = isinstance(parts.task, Seq2Seq) or TEXT_KEYS[0] in parts.metrics.keys
    if isinstance(parts.task, GeneratingTask) and parts.task.tokenizer is not None and wants_texts and step.evaluate:
        generation = Generation(model, parts.task, labels, parts.strategy, run.step)
        step.evaluate = generation.after(step.evaluate)
    if run.config.compile and not parts.strategy.compiles_blocks:
        _compile(parts)
    if parts.metrics.has_classes and not (run.config.compile or is_compiled):
        _watch_for_sigmoid(parts)
    return generation


def _make_skipper(parts: Parts, is_compiled: bool) -> None:
    """Under `compile` each new shape costs a compilation, and under sharding each pass is a collective."""
    run, labels = parts.run, parts.labels
    parts.readers = Readers(run, parts.hooks, parts.metrics, parts.losses, labels, parts.step)
    parts.readers.formats_batches |= parts.adapter.has("format_batch")
    parts.readers.has_user_code |= any(map(parts.adapter.has, _ON_BATCHES_AND_OUTPUTS))
    takes_tokens = "input_ids" in parameter_names(model_kinds.base_of(parts.model).forward)
    applies = run.config.skip_padding and takes_tokens and not (is_compiled or parts.strategy.splits_weights)
    parts.skipper = Skipper(run, parts.model, parts.inputs, labels, parts.readers, applies)


def _own_methods(parts: Parts, name: str) -> list[Callable[..., Any]]:
    """The model's comes before the task's. A built-in task's `batch_weight` is left to `Losses`."""
    found = (own_method(owner, name) for owner in (parts.model, parts.task))
    return [each for each in found if each and getattr(each, "__func__", None) is not CountingTask.batch_weight]


def _choose_step(parts: Parts, plain: StepFunction, train_step: object) -> Step:
    """An override on the trainer wins, then a function, then the model's own methods."""
    run, count = parts.run, parts.optimization.count
    if isinstance(parts.task, JointTask):
        if "compute_loss" in run.overridden:
            raise SettingError(
                "A JointTask computes the loss itself, so the trainer's compute_loss would not be called."
            )
        joint = JointStep(parts.task, parts.model_call)
        return Step(joint, joint, f"the task {type(parts.task).__name__}", joint=joint)
    is_overridden = bool(run.overridden & {"forward", "compute_loss"})
    of_model = (f"the model's {name}" for name in ("optimize", "train_step") if parts.adapter.has(name))
    own = "a function" if train_step is not None else next(of_model, None)
    if is_overridden and own:
        return Step(plain, plain, "the trainer's overrides", calls_forward=True, replaces=own)
    if train_step is not None:
        train = function_step(train_step, "train_step", run)
        return Step(train, for_each_optimizer(train, count, run.step, parts.adapter), "a function")
    if step := parts.adapter.step(parts.criteria, count):
        if step.is_manual and "training_step" in run.overridden:
            return Step(_refuse_super, step.evaluate, step.source)
        return step
    source = f"the task {type(parts.task).__name__}" if parts.task else "the model's forward"
    source = "the trainer's overrides" if is_overridden else source
    return Step(plain, parts.adapter.evaluation_step(parts.criteria, count) or plain, source, calls_forward=True)


def _refuse_super(batch: object) -> NoReturn:
    raise TypeError("An override of training_step replaces the model's optimize, so it cannot call super().")


def _shares_loss(parts: Parts) -> bool | None:
    """A task or a criterion gives each optimizer the same loss. An override may tell them apart."""
    optimization = parts.optimization
    if optimization.count == 1 or parts.step.joint:
        return True
    if not parts.step.calls_forward or parts.adapter.edits_losses or optimization.have_parameters_in_common():
        return False
    if not parts.run.overridden & {"forward", "compute_loss", "training_step", "backward"}:
        return True
    return False if parts.run.has_old_maths else None


def follow_criteria(parts: Parts, criterion_wins: bool) -> None:
    """As the trainer is built, and after a script has replaced one."""
    step, losses = parts.step, parts.losses
    if len(parts.criteria) > 1 and criterion_wins and step.is_default:
        raise SettingError(
            f"There are {len(parts.criteria)} criteria, and the default step has one loss. Combine them in one "
            "function, or write the step."
        )
    losses.follow_criteria(criterion_wins, step.is_default if parts.run.has_old_maths else step.calls_forward)


def _check_optimizers(parts: Parts) -> None:
    is_manual = parts.step.is_manual
    if (every := parts.run.config.optimizer_every) is not None:
        if is_manual:
            raise SettingError("optimizer_every cannot reach into the model's optimize, which steps as it sees fit.")
        if len(every) != parts.optimization.count or min(every) != 1:
            raise SettingError(
                f"optimizer_every needs a whole number for each of the {parts.optimization.count} optimizer(s), the "
                f"smallest of them 1, such as [1, 5]. It is {every}."
            )
    is_stepped_by_us = not (is_manual or "optimization_step" in parts.run.overridden)
    for index, each in enumerate(parts.optimizers):
        factories.refuse_other_protocols(each, is_stepped_by_us, will_save(parts.run.config))
        if is_manual and parts.optimization.clip_limit(index) and not isinstance(each, Optimizer):
            raise SettingError(
                f"grad_clip cannot reach the step of a {type(each).__name__}, which is no torch optimizer. Clip in "
                "optimize, and leave grad_clip out."
            )


def make_predict_step(parts: Parts, function: Any) -> None:
    run = parts.run
    if function is None:
        return
    if not callable(function) or not takes_positional(function, 2):
        raise SettingError("predict_step must be a function of (batch, trainer).")
    parts.step.predict = parts.strategy.around_step(parts.model, lambda batch: function(batch, run.trainer()))


def check_evaluation(parts: Parts, has_evaluate_fn: bool) -> None:
    """Refuse a job whose first evaluation is known to fail."""
    run, step, data = parts.run, parts.step, parts.datasets.eval
    may_add_numbers = run.processes.any(parts.hooks.listens("after_valid")) or has_evaluate_fn
    is_evaluated = (run.config.run_eval or run.config.evaluate_every) and data.exists
    if (
        not is_evaluated
        or run.overridden & {"training_step", "evaluation_step"}
        or run.trainer()._evaluates_by_itself()
    ):
        return
    if step.evaluate is None:
        raise SettingError("There is evaluation data, but the model defines optimize and no eval_step.")
    if step.evaluates_forward and not (parts.metrics.has_objects or may_add_numbers):
        prefixes = ["", *(f"{name}/" for name in data.set_names)]
        parts.target.check([prefix + name for prefix in prefixes for name in ("loss", *parts.metrics.names)])


def _compile(parts: Parts) -> None:
    step, compiler, trainer = parts.step, parts.compiler, parts.run.trainer()
    if step.is_manual or step.joint:
        for child in parts.model.children():
            compiler.module(child)
    elif "training_step" in parts.run.overridden:
        vars(trainer)["backward"] = torch.compiler.disable(weakly(trainer.backward))
        step.compiled_training_step = compiler.function(type(trainer).training_step)
    else:
        step.train = compiler.function(step.train)


def _watch_for_sigmoid(parts: Parts) -> None:
    """In the steps whose outputs may have no graph."""
    problem, step, state = parts.labels.problem, parts.step, parts.run.state

    def is_open() -> bool:
        return problem.stated.gives_probabilities is None and not state.steps_done

    if not step.is_default:
        step.train = problem.sigmoids.over_first_call(step.train, is_open)
    step.evaluate = step.evaluate and problem.sigmoids.over_first_call(step.evaluate, is_open)
