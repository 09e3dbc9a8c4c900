"""Run by torchrun on two processes."""

import time
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.care.jobs import JOB, Damaged, diverging, events, line, regression
from tests.distributed.checks import everyones
from tests.distributed.harness import main
from tests.kit import at_step, by_hand, data, files, fit, make, net, same
from tests.probes.scripts import command
from trainer import DataError
from trainer.hooks import LambdaHook, MainProcessHook, RollbackHook


def check_unreadable_samples():
    samples = Damaged(41, [2, 3, 9, 16, 17, 18, 19])
    job = {**JOB, "train_dataset": samples, "on_bad_sample": "skip", "batch_size": 2, "num_loader_workers": 1}
    trainer = fit(net(), **job, max_updates=99, continue_path=str(fit(net(), **job, max_updates=3).output_path))
    same(trainer.model, by_hand(net(), samples.batches(4)), exact=False)
    assert [each["samples"] for each in events(trainer)] == [[2, 3], [9], [16, 17, 18, 19]]
    assert trainer.state.samples_seen == 34


def check_data_that_one_process_loses():
    samples = Damaged(400)

    def lose(trainer):
        samples.bad = range(400 * dist.get_rank())

    trainer = make(net(), **{**JOB, "train_dataset": samples}, on_bad_sample="skip", hooks=[at_step(3, lose)])
    with pytest.raises(DataError):
        trainer.fit()
    assert files(trainer) == [3]


def check_a_spike_is_skipped_by_all():
    for sharding in ("none", "fsdp"):
        trainer = fit(line(), **regression(400, [322]), lr=0.01, batch_size=2, on_spike="skip", sharding=sharding)
        assert everyones(trainer.state.updates_done) == [99, 99]
        assert [(each["step"], each["samples"]) for each in events(trainer)] == [(80, [320, 321, 322, 323])]


def check_a_rollback():
    for sharding in ("none", "fsdp"):
        trainer = fit(line(), **diverging(batch_size=8), hooks=[RollbackHook()], sharding=sharding)
        assert trainer.learning_rates == [0.5] and trainer.history[-1]["train"]["loss"] < 0.05


def check_commands_reach_all():
    def send(trainer):
        if trainer.is_main and trainer.total_steps_done in (2, 4):
            command("send", trainer.output_path, "lr=0.03" if trainer.total_steps_done == 2 else "stop")
            time.sleep(0.01)

    trainer = fit(net(), **{**JOB, "train_dataset": data(99)}, hooks=[LambdaHook(after_loss=send)])
    assert everyones((trainer.total_steps_done, trainer.learning_rates)) == [(5, [0.03])] * 2


def check_waiting_for_a_process_that_moves_is_no_stall():
    def slow_test(trainer):
        for _ in range(15 * trainer.is_main):
            trainer.evaluate(data(4))
            time.sleep(0.2)

    hook = MainProcessHook()
    hook.after_epoch = slow_test
    trainer = fit(net(), **JOB, stall_minutes=1.5 / 60, hooks=[hook])
    assert events(trainer) == [] and "No progress" not in Path(trainer.output_path, "trainer_0_log.txt").read_text()


if __name__ == "__main__":
    main(globals())
