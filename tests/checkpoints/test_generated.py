"""Jobs with many features at once, killed and stopped at random, against the unbroken ones.

GENERATED_JOBS=300 runs that many seeds.
"""

import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

from tests.care.jobs import regression
from tests.kit import Crash, make
from trainer.cli import main as cli
from trainer.hooks import EMAHook, LambdaHook, RollbackHook

FEATURES = ("branch", "rollback", "sent", "frozen", "group", "hook", "durations", "stream", "average", "remote")
STEPS_PER_EPOCH = 70
RARE_MEETINGS = (6, 74, 107, 138)  # seeds that stop just after a thaw, a change of the rate or a best model
INTERRUPTIONS = ("kill", "kill in a write", "signal", "error")


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in torch.randperm(len(self.samples)))


def build(seed, folder, hooks=(), **given):
    """The same job in each launch."""
    chance = random.Random(seed)
    has = {name for name in FEATURES if chance.random() < 0.6}
    torch.manual_seed(0)
    model, rollback = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.02), nn.Linear(8, 1)), RollbackHook()
    model[0].requires_grad_(not has & {"frozen", "group"})
    job = regression(4 * STEPS_PER_EPOCH) | {"eval_dataset": regression(12)["train_dataset"], "shuffle": True}
    job |= {"run_name": "job", "auto_resume": True, "epochs": 3, "lr": 0.01, "plot_step": 9, "print_step": 999}
    job |= {"save_step": chance.choice([13, 35]), "save_n_checkpoints": chance.choice([1, 3])}
    job |= {"save_n_best": chance.choice([1, 2]), "optimizer_params": {"momentum": 0.5}}
    job["output_path"] = "local://" * ("remote" in has) + str(folder)
    steps = {name: chance.randrange(1, 200) for name in ("sent", "frozen", "group", "hook")}
    if "stream" in has:
        job["train_dataset"] = Stream(job["train_dataset"])
    if "durations" in has:
        job |= {"train_for": "790 samples", "evaluate_every": "30 updates", "checkpoint_every": "1 epoch"}
    if "group" in has:
        job["optimizer"] = torch.optim.SGD(model[2].parameters(), 0.01, momentum=0.5)
    job["save_frozen"] = "frozen" not in has

    def after_step(trainer):
        due = {name for name in has if steps.get(name) == trainer.total_steps_done and trainer.training}
        if due & {"frozen", "group"}:
            model[0].requires_grad_()
        if "group" in due:
            trainer.optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.001})
        if "hook" in due:
            trainer.config.lr = 0.005
        if "sent" in due and "remote" not in has:  # at a URL, the step at which it arrives is left to chance
            cli(["send", str(trainer.output_path), "lr=0.008"])
            time.sleep(0.003)
        if "rollback" in has and not rollback.rollbacks and trainer.total_steps_done >= 120:
            model[2].bias.data.fill_(9)

    own = [*[rollback] * ("rollback" in has), *[EMAHook(0.9)] * ("average" in has), LambdaHook(after_step=after_step)]
    if "branch" in has and "max_updates" not in given:
        job |= {"continue_path": next(Path("original").iterdir()), "branch": True}
    trainer = make(model, **job | given, hooks=[*own, *hooks])
    if trainer.total_steps_done < steps["sent"]:  # the job sends it again, at its step
        shutil.rmtree(Path(trainer.output_path, "commands"), ignore_errors=True)
    return trainer


def interrupted(seed, folder, way, count):
    """In a forked process. `count` is that of the steps, or of the files, that this launch gets done."""
    left, replace = iter(range(count)), os.replace

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def after_step(trainer):
        if way != "kill in a write" and next(left, None) is None:
            if way == "error":
                raise Crash
            die() if way == "kill" else os.kill(os.getpid(), signal.SIGTERM)

    def dying_replace(source, target):
        return (
            die() if not str(target).endswith("status.json") and next(left, None) is None else replace(source, target)
        )

    if way == "kill in a write":
        os.replace = os.rename = dying_replace
    try:
        build(seed, folder, [LambdaHook(after_step=after_step)]).fit()
    except Crash:
        os._exit(3)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if "second" not in str(key)}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if torch.is_tensor(value) else value


def left_by(trainer):
    folder = Path(str(trainer.output_path).removeprefix("local://"))
    names = sorted(path.name for path in folder.iterdir() if path.suffix in (".pth", ".partial"))
    last, best = (torch.load(folder / Path(path).name) for path in (trainer.last_checkpoint, "best_model.pth"))
    config = json.loads((folder / "config.json").read_text())
    events = [json.loads(each) for path in folder.glob("events.jsonl") for each in path.read_text().splitlines()]
    return plain(
        {
            "files": [name for name in names if not name.startswith("checkpoint")],  # an interruption adds its own
            "last": {key: last[key] for key in ("model", "optimizer", "state", "hooks", "step", "epoch")},
            "best": [trainer.best, best["step"], best["model"]],
            "records": [json.loads(each) for each in (folder / "metrics.jsonl").read_text().splitlines()],
            "table": trainer.load_csv_logs(),
            "config": config | {"output_path": None},
            "rollbacks": [each for each in events if each["kind"] == "rollback"],
        }
    )


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("GENERATED_JOBS", "3"))), *RARE_MEETINGS}))
def test_a_job_that_is_interrupted_at_random_leaves_what_an_unbroken_one_does(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    chance = random.Random(-seed)
    stop = chance.randrange(1, 115)
    build(
        seed,
        tmp_path / "original",
        [LambdaHook(after_step=lambda t: t.total_steps_done == stop and t.request_stop())],
        max_updates=None,
    ).fit()
    (unbroken := build(seed, tmp_path / "unbroken")).fit()
    statuses = []
    for way in chance.choices(INTERRUPTIONS, k=5):
        count = chance.randrange(12 if way == "kill in a write" else 70)
        launch = multiprocessing.get_context("fork").Process(
            target=interrupted, args=(seed, tmp_path / "broken", way, count)
        )
        launch.start()
        launch.join()
        statuses.append(launch.exitcode)
    assert any(statuses) and set(statuses) <= {0, 3, -signal.SIGKILL, 128 + signal.SIGTERM}
    (continued := build(seed, tmp_path / "broken")).fit()
    actual, expected = left_by(continued), left_by(unbroken)
    for name, value in expected.items():
        assert actual[name] == value, name
