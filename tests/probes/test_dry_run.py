import gc
from pathlib import Path

import pytest

from tests.kit import WAYS, Recorder, data, fit, net, written_as
from tests.probes.scripts import contents
from trainer import Classifier

JOB = {"train_dataset": data(400), "eval_dataset": data(400), "epochs": 5}


@pytest.mark.parametrize("way", WAYS)
def test_it_trains_evaluates_saves_and_estimates_in_a_throwaway_folder(way, capsys, warnings_of):
    trainer = written_as(way, net(), **JOB, dry_run=3, dashboard_logger="tensorboard")
    trainer.fit()
    trainer.restore_best()
    trainer.save("export")
    assert trainer.push_to_hub("me/model") is None
    out, folder = capsys.readouterr().out, trainer.output_path
    assert trainer.state.updates_done == 3 and trainer.history[0]["eval"]
    assert all(
        words in out for words in ("of training, at", "for each evaluation", "a peak of", "for all that are kept")
    )
    assert not list(Path().iterdir()) and not list(folder.glob("events.out*")) and warnings_of() == []
    del trainer
    gc.collect()
    assert not folder.exists()


def test_a_real_run_is_neither_continued_nor_changed_and_schedules_keep_their_length():
    job = {**JOB, "task": Classifier(), "run_name": "real", "auto_resume": True, "lr_scheduler": "WarmupLinear"}
    real = fit(net(), **job, max_updates=7)
    before, recorder = contents("."), Recorder()
    assert fit(net(), **job, dry_run=2, hooks=[recorder]).state.updates_done == 2
    assert recorder.rates == pytest.approx([0.1, 0.1 * 499 / 500])
    assert fit(net(), **job, dry_run=2, max_updates=99, continue_path=str(real.output_path)).state.updates_done == 9
    assert contents(".") == before
