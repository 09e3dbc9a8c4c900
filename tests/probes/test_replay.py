import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.kit import run, same, torchrun
from tests.probes.scripts import answer, command, contents, write_script

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]

PLANTED = """
from trainer import cli

args.grad_accum_steps = 2
config.num_loader_workers, config.save_step, config.plot_step, config.epochs = 2, 4, 2, 1
config.lr_scheduler = "WarmupCosine"
model[1] = nn.ReLU()
samples = job["train_dataset"] = rows(128, 0)
samples[17] = (torch.full((4,), torch.nan), 0)
samples[40] = (samples[40][0] * 1e3, 2)
if "--send" in __import__("sys").argv:
    send = lambda t: t.is_main and t.total_steps_done == 2 and cli.main(["send", str(t.output_path), "lr=0.02"])
    job["hooks"] = [LambdaHook(after_update=send)]
config.save_n_checkpoints = 0
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_planted_samples_are_found_and_a_deleted_checkpoint_is_rebuilt(processes):
    write_script(PLANTED, seeded=True)
    done = run([*(torchrun(2) if processes > 1 else [sys.executable]), "train.py", "--send"])
    (folder,) = Path("output").iterdir()
    events = {each["kind"]: each for each in map(json.loads, (folder / "events.jsonl").read_text().splitlines())}
    step = events["nonfinite"]["step"]
    assert 17 in events["nonfinite"]["samples"] and len(events["nonfinite"]["samples"]) == 8 * processes
    assert done.stderr.count(f"trainer replay --run {folder.resolve()} --step {step} train.py") == 1
    for number in (4, 8):
        shutil.move(folder / f"checkpoint_{number}.pth", f"deleted_{number}.pth")
    before = contents("output")

    found = answer("replay", "--run", folder, "--step", step, "train.py")
    assert (found["step"], found["matches_record"], found["first_nonfinite_module"]) == (step, True, "0")
    assert found["samples"][0]["index"] == 17 and found["samples"][0]["loss"] is None
    assert sorted(each["index"] for each in found["samples"]) == sorted(events["nonfinite"]["samples"])

    found = answer("replay", "--run", folder, "--step", 8, "--save", "rebuilt.pth", "train.py")
    assert (found["matches_record"], found["from_step"], events["command"]["value"]) == (True, 0, 0.02)
    rebuilt, deleted = torch.load("rebuilt.pth"), torch.load("deleted_8.pth")
    same([rebuilt["model"], rebuilt["optimizer"][0]["state"]], [deleted["model"], deleted["optimizer"][0]["state"]])
    assert all(rebuilt[key] == deleted[key] for key in ("state", "scheduler", "spikes", "config"))
    same(
        [each["rng"]["torch"] for each in rebuilt["processes"]], [each["rng"]["torch"] for each in deleted["processes"]]
    )
    assert contents("output") == before


def test_samples_are_ranked_by_their_own_gradient_and_what_cannot_be_rebuilt_is_explained():
    changes = "config.shuffle, config.save_step, config.plot_step = False, 8, 1\nmodel[1] = nn.Identity()"
    write_script(changes + '\njob["train_dataset"][34] = (torch.full((4,), 50.0), 1)')
    run([sys.executable, "train.py", "--config.lr", 0.001])
    (folder,) = Path("output").iterdir()
    found = answer("replay", "--run", folder, "--step", 8, "train.py")
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Identity(), torch.nn.Identity(), torch.nn.Linear(8, 3))
    model.load_state_dict(torch.load(folder / "checkpoint_8.pth")["model"])
    loss = torch.nn.functional.cross_entropy(model(torch.full((1, 4), 50.0)), torch.tensor([1]))
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    own = next(each for each in found["samples"] if each["index"] == 34)
    assert (own["loss"], own["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4, abs=1e-6)
    assert found["samples"] == sorted(found["samples"], key=lambda each: -each["grad_norm"]) and found["matches_record"]

    assert "other initial weights" in command("replay", "--run", folder, "--step", 3, "train.py")[2]
    assert "ends at step 32" in command("replay", "--run", folder, "--step", 99, "train.py")[2]
    write_script(changes)
    status, out, _ = command("replay", "--run", folder, "--step", 9, "train.py")
    assert status == 0 and "did NOT come out as recorded" in out


def test_a_sample_that_failed_only_in_the_run_is_named_though_the_step_has_no_record():
    write_script(
        """
        class Flaky(list):
            def __getitem__(self, index):
                if index == 5 and not __import__("os").path.exists("after_fit"):
                    raise OSError("timed out")
                return super().__getitem__(index)

        config.shuffle, config.on_bad_sample, job["train_dataset"] = False, "skip", Flaky(rows(64, 0))
        """,
        seeded=True,
    )
    run([sys.executable, "train.py"])
    found = answer("replay", "--run", *Path("output").iterdir(), "--step", 6, "train.py")
    assert found["matches_record"] is False and "At step 1," in found["note"] and "sample(s) 5" in found["note"]
