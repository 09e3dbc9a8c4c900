"""A live trainer that loads one of its checkpoints goes on as if it had never been further."""

import functools

import pytest
import torch

from tests.checkpoints.jobs import DATA, Meddler
from tests.kit import WAYS, Gan, Noisy, at_step, chunks, data, files, fit, make, net, outcome, written_as
from trainer import CheckpointError, Classifier
from trainer.hooks import EarlyStoppingHook, EMAHook, LambdaHook

TASK = {"task": Classifier(), "train_dataset": data()}


def job(way, source, *hooks):
    given = {
        **DATA[source](),
        "eval_dataset": Noisy(7),
        "hooks": [Meddler(), EMAHook(0.8), EarlyStoppingHook(9), *hooks],
    }
    given |= {"epochs": 3, "optimizer": "adam", "lr": 0.05, "lr_scheduler": "NoamLR", "use_grad_scaler": True}
    given |= {"save_step": 2, "save_n_checkpoints": 99, "save_all_best": True, "plot_step": 1, "run_eval_steps": 4}
    return make(Gan(), **given) if way == "gan" else written_as(way, net(dropout=0.2, norm=True), **given)


def what_it_left(trainer):
    best = torch.load(trainer.output_path / "best_model.pth", weights_only=True)["model"]
    return outcome(trainer), {name: each.tolist() for name, each in best.items()}, files(trainer)


@functools.cache
def what_an_unbroken_run_leaves(way, source):
    unbroken = job(way, source)
    unbroken.fit()
    return what_it_left(unbroken)


def go_back(way, source, event, step, file):
    steps, asked = [], []

    def ask(trainer):
        if trainer.total_steps_done >= step and not asked:
            asked.append(len(steps))
            trainer.load_checkpoint(trainer.output_path / file)

    count = LambdaHook(on_train_step_end=lambda trainer: steps.append(trainer.total_steps_done))
    trainer = job(way, source, count, LambdaHook(**{event: ask}))
    trainer.fit()
    assert len(steps) > trainer.total_steps_done, "steps were taken again"
    assert what_it_left(trainer) == what_an_unbroken_run_leaves(way, source)
    assert files(trainer, "superseded-*/checkpoint_*")


@pytest.mark.filterwarnings("ignore:.*worker processes")
@pytest.mark.parametrize("source", DATA)
@pytest.mark.parametrize(
    ("step", "file"), [(4, "checkpoint_2.pth"), (14, "checkpoint_4.pth"), (14, "checkpoint_8.pth")]
)
def test_every_kind_of_data_goes_back(source, step, file):
    go_back("task", source, "after_update", step, file)


@pytest.mark.parametrize("way", [each for each in (*WAYS, "gan") if each != "own loop"])
def test_every_way_goes_back(way):
    go_back(way, "dataset", "after_update", 9, "checkpoint_4.pth")


@pytest.mark.parametrize(
    "event", ["before_epoch", "after_backward", "after_valid", "on_train_epoch_end", "after_epoch"]
)
@pytest.mark.parametrize("file", ["checkpoint_4.pth", "checkpoint_6.pth", "best_model_4.pth"])
def test_any_event_may_ask(event, file):
    go_back("task", "dataset", event, 12, file)


def test_a_finished_run_goes_back_to_its_very_start():
    trainer = make(net(0.2), task=Classifier(), **DATA["stateful stream"](), epochs=2)
    start = trainer.save_checkpoint()
    trainer.fit()
    expected = outcome(trainer)
    trainer.load_checkpoint(start)
    assert (trainer.total_steps_done, trainer.history) == (0, [])
    torch.rand(3)
    trainer.fit()
    assert outcome(trainer) == expected


def test_a_file_that_cannot_be_loaded_changes_nothing():
    trainer, other = fit(net(), **TASK, save_step=2), fit(net(), **TASK)
    expected, damaged = outcome(trainer), trainer.output_path / "checkpoint_2.pth"
    damaged.write_bytes(damaged.read_bytes()[:-99])
    for path, message in [
        (other.last_checkpoint, "not a file of this run"),
        (trainer.output_path / "checkpoint_3.pth", "does not exist"),
        (damaged, "damaged"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            trainer.load_checkpoint(path)
    assert outcome(trainer) == expected


def test_a_generator_cannot_go_back():
    hook = at_step(4, lambda trainer: trainer.load_checkpoint(trainer.save_checkpoint()))
    with pytest.raises(CheckpointError, match="cannot go back"):
        fit(net(), task=Classifier(), train_loader=iter(chunks(data(), 4)), hooks=[hook])


def test_the_file_that_was_asked_for_is_not_pruned_meanwhile():
    steps = []

    def ask(trainer):
        steps.append(trainer.total_steps_done)
        if len(steps) == 4:
            trainer.load_checkpoint(trainer.output_path / "checkpoint_2.pth")

    trainer = fit(net(), **TASK, save_step=2, save_n_checkpoints=1, hooks=[LambdaHook(after_step=ask)])
    assert (steps, files(trainer)) == ([1, 2, 3, 4, 3, 4, 5, 6], [6])


def test_a_stream_goes_back_twice_and_files_may_be_named_without_their_folder():
    trainer = make(net(0.2), task=Classifier(), **DATA["stateful stream"](), epochs=2, save_step=4)
    trainer.save_checkpoint()
    trainer.fit()
    expected = outcome(trainer)
    for name in ("checkpoint_4.pth", "checkpoint_0.pth"):
        trainer.load_checkpoint(name)
        trainer.fit()
        assert outcome(trainer) == expected


def test_a_save_after_going_back_is_where_the_run_continues():
    trainer = fit(net(), **TASK, save_step=2)
    trainer.load_checkpoint("checkpoint_2.pth")
    trainer.save_checkpoint()
    assert make(net(), **TASK, continue_path=trainer.output_path).total_steps_done == 2


def test_a_file_that_no_longer_fits_changes_nothing():
    trainer = fit(net(), **TASK, save_step=2)
    trainer.optimizer.param_groups[0]["params"].append(torch.ones(1, requires_grad=True))
    expected = outcome(trainer)
    with pytest.raises(CheckpointError, match="parameter groups"):
        trainer.load_checkpoint("checkpoint_2.pth")
    assert outcome(trainer) == expected


def test_a_request_from_the_constructor_waits_and_one_after_the_last_boundary_is_told(caplog):
    first, steps = fit(net(), **TASK, save_step=2), []
    expected = outcome(first)
    hook = LambdaHook(
        on_init_end=lambda trainer: trainer.load_checkpoint("checkpoint_4.pth"),
        after_step=lambda trainer: steps.append(trainer.total_steps_done),
        after_fit=lambda trainer: trainer.load_checkpoint("checkpoint_2.pth"),
    )
    trainer = fit(net(), **TASK, save_step=2, continue_path=first.output_path, hooks=[hook])
    trainer.fit()
    assert (steps, outcome(trainer)) == ([5, 6], expected)
    assert "had no effect" in caplog.text
