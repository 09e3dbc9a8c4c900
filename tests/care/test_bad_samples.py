from pathlib import Path

import pytest
from torch.utils.data import Subset

from tests.care.jobs import JOB, Damaged, events, once
from tests.kit import by_hand, data, files, fit, loss_of, make, net, outcome, same
from trainer import DataError


@pytest.mark.parametrize("workers", [0, 2])
def test_the_original_error_names_the_sample_and_the_setting(workers):
    with pytest.raises(OSError, match="cannot identify image") as error:
        fit(net(), **{**JOB, "train_dataset": Damaged(22, [9])}, num_loader_workers=workers)
    assert error.value.__notes__ == ['Reading sample 9 failed. With on_bad_sample="skip" it would be left out.']


@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_equals_a_loop_that_drops_them_also_across_a_resume(workers, warnings_of):
    samples = Damaged(41, [2, 8, 9, 10, 11, 40])
    job = {**JOB, "train_dataset": samples, "on_bad_sample": "skip", "num_loader_workers": workers, "epochs": 2}
    job |= {"eval_dataset": Damaged(20, [3]), "save_step": 3}
    unbroken = fit(net(), **job)
    assert len(warnings_of()) == 1
    same(unbroken.model, by_hand(net(), samples.batches(4), epochs=2))
    expected = loss_of(unbroken.model, job["eval_dataset"].batches(20)[0]).item()
    assert unbroken.history[-1]["eval"]["loss"] == pytest.approx(expected) and unbroken.state.samples_seen == 70
    stopped = fit(net(), **job, max_updates=11)
    continued = fit(net(), **job, max_updates=99, continue_path=str(stopped.output_path / "checkpoint_6.pth"))
    assert outcome(continued) == outcome(unbroken)
    trained = [[each for each in events(one) if each["data"] == "train"] for one in (continued, unbroken)]
    assert trained[0] == trained[1]
    assert [(each["step"], each["samples"]) for each in trained[0][:3]] == [(0, [2]), (2, [8, 9, 10, 11]), (9, [40])]


def test_accumulation_weighs_what_is_left():
    samples = Damaged(24, [1, 4, 5, 6, 7])
    trainer = fit(net(), **{**JOB, "train_dataset": samples}, on_bad_sample="skip", grad_accum_steps=2)
    same(trainer.model, by_hand(net(), samples.batches(8)), exact=False)


def test_a_lost_mount_stops_the_run_with_a_checkpoint_that_has_lost_nothing():
    job = {**JOB, "train_dataset": Damaged(400), "on_bad_sample": "skip"}
    trainer = make(net(), **job, hooks=[once(7, lambda _: Path("unmounted").touch())])
    with pytest.raises(DataError, match="seems to be gone"):
        trainer.fit()
    assert files(trainer) == [7]
    Path("unmounted").unlink()
    same(fit(net(), **job, continue_path=str(trainer.output_path)).model, fit(net(), **job).model)


def test_failures_at_round_numbers_are_no_lost_mount():
    job = {**JOB, "train_dataset": Damaged(3200, range(0, 3200, 100)), "batch_size": 200}
    assert fit(net(), **job, on_bad_sample="skip").state.samples_seen == 3168


def test_a_sample_of_a_subset_is_also_named_by_its_place_in_the_whole():
    with pytest.raises(OSError, match="cannot identify") as error:
        fit(net(), **{**JOB, "train_dataset": Subset(Damaged(22, [9]), range(5, 22))})
    assert "sample 4 failed. It is sample 9 of the whole Damaged." in error.value.__notes__[0]


def test_a_long_stretch_of_failures_stops_the_run():
    with pytest.raises(DataError):
        fit(net(), **{**JOB, "train_dataset": Damaged(1000, range(800, 1000))}, on_bad_sample="skip")


def test_predictions_are_never_dropped_and_a_stream_is_warned_of(warnings_of):
    with pytest.raises(OSError, match="cannot identify"):
        make(net(), **JOB, on_bad_sample="skip").predict(Damaged(8, [1]))
    fit(net(), **{**JOB, "train_dataset": iter(list(data()))}, on_bad_sample="skip")
    assert ["no effect on the train data" in each for each in warnings_of()] == [True]
