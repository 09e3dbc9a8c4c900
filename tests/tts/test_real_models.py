"""Real coqui-tts models, made tiny. Each epoch has three steps."""

import json
import math
import subprocess
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.tts

QUICK = {"lr_scheduler_params": {"warmup_steps": 2}}  # under the default of 4000, most updates are rounded away
GRADUAL = {**QUICK, "gradual_training": [[0, 7, 4], [3, 5, 3], [4, 3, 2]], "save_best_after": 7}


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def has_learnt(report, within=""):
    before, after = report["initial"], report["weights"]
    parts = {}
    for name in (each for each in before if each.startswith(within)):
        parts.setdefault(name.startswith(("disc.", "model_d.")), []).append(not before[name].equal(after[name]))
    return all(each.isfinite().all() for each in after.values()) and all(sum(p) > len(p) / 2 for p in parts.values())


def is_sound(wave):
    return len(wave) > 1000 and all(map(math.isfinite, wave)) and any(wave)


def the_run(folder="runs"):
    [run] = Path(folder).iterdir()
    return run


def logged(kind):
    """The scopes under which TensorBoard has images or audio."""
    return {tag.partition("/")[0] for tag in EventAccumulator(str(the_run())).Reload().Tags()[kind]}


def killed_and_continued(train, kind, step, config, *flags, **job):
    """The reports of an unbroken run and of one killed a step after this one's checkpoint. They must agree."""
    config = {**config, "save_step": step}
    unbroken = train(kind, *flags, config={**config, "output_path": "unbroken"}, **job)
    train(kind, *flags, config=config, kill_at=step + 1, **job)
    continued = train(kind, "--continue_path", the_run(), config=config, seed=1, **job)
    same(continued["weights"], unbroken["weights"])
    assert continued["steps"] == unbroken["steps"][step:]
    assert continued["history"] == unbroken["history"]
    assert has_learnt(unbroken, within="xtts.gpt." if kind == "xtts" else "")
    return unbroken, continued


@pytest.mark.parametrize("using", ["ours", "ours, TTS 0.27"])
@pytest.mark.parametrize("kind", ["glow", "vits", "gan"])
def test_trains_continues_and_speaks(train, kind, using):
    config = {"test_delay_epochs": 2, **(QUICK if kind == "glow" else {})}
    first = train(kind, config=config, using=using)
    assert first["step"] == 6 and has_learnt(first)
    flags = ["--continue_path", first["run"], "--coqpit.epochs", "3"]
    second = train(kind, *flags, config=config, using=using, seed=1, infer=True)
    assert (second["run"], second["step"], len(second["steps"])) == (first["run"], 9, 3)
    assert is_sound(second["wave"])
    assert [line for line in second["log"].splitlines() if "Changed on" in line] == [
        "Changed on continuing: epochs, from 2 to 3."
    ]
    scopes = {"train", "eval"} if kind == "gan" else {"train", "eval", "test"}
    assert logged("images") | {"train"} == logged("audio") | {"train"} == scopes  # GAN logs training under eval


@pytest.mark.parametrize("step", [1, 4], ids=["while initialising", "while training"])
def test_glow_killed_in_mid_epoch_equals_an_unbroken_run(train, step):
    killed_and_continued(train, "glow", step, {**QUICK, "shuffle": True, "num_loader_workers": step // 4})


def test_glow_learning_rate_moves_under_the_default_schedule(train):
    rates = [step["lr"] for step in train("glow", config={"epochs": 3})["steps"]]
    assert rates == pytest.approx([1e-3 * (step // 3 + 1) / 4000 for step in range(9)])


def test_glow_with_averaged_weights(train):
    report = train("glow", config={"lr_scheduler": None}, ema=True, infer=True)
    best = torch.load(the_run() / "best_model.pth", weights_only=True)
    assert any(not best["model"][name].equal(best["training_model"][name]) for name in report["weights"])
    assert is_sound(report["wave"])


def test_vits_with_accumulation_equals_a_hand_written_loop(train):
    config = {"epochs": 1, "run_eval": False}
    accumulated = train("vits", "--grad_accum_steps", "2", config=config)
    assert has_learnt(accumulated)
    same(accumulated["weights"], train("vits", config=config, by_hand=2)["weights"])


@pytest.mark.parametrize(
    "sampling",
    [{}, {"use_weighted_sampler": True, "weighted_sampler_attrs": {"speaker_name": 1.0}}],
    ids=["plain", "wrapped"],
)
def test_vits_on_two_processes_keeps_equal_replicas(tts_python, corpus, sampling):
    job = {"kind": "vits", "corpus": corpus, "config": {"batch_size": 2, **sampling}}
    launcher = [tts_python, "-m", "trainer.distribute", "--nproc", "2"]
    subprocess.run([*launcher, "--script", Path(__file__).with_name("recipe.py"), json.dumps(job)], check=True)
    first, second = (torch.load(f"report_{rank}.pt", weights_only=True) for rank in (0, 1))
    same(first["weights"], second["weights"])
    assert has_learnt(first) and first["history"] == second["history"]
    seen = [[name for step in report["steps"] for name in step["files"]] for report in (first, second)]
    assert seen[0] != seen[1]
    if not sampling:
        assert len({*seen[0][:5], *seen[1][:5]}) == 10
        assert seen[0][:5] != seen[0][5:]  # each epoch is shuffled anew


def test_the_check_finds_nothing_in_a_recipe(tts_python, corpus):
    job = json.dumps({"kind": "glow", "corpus": corpus, "config": QUICK})
    command = [tts_python, "-m", "trainer.cli", "check", "--json", Path(__file__).with_name("recipe.py"), job]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    checks = json.loads(done.stdout)["checks"]
    assert [each["holds"] for each in checks] == [True] * 5 + [None], checks
    assert not Path("runs").exists()


def test_tacotron_gradual_training_rebuilds_its_loaders_and_continues_exactly(train):
    # The third stage is due at step 4, inside the second epoch, and has to wait for that epoch's end.
    unbroken, continued = killed_and_continued(train, "tacotron", 5, GRADUAL, infer=True)
    assert [(step["r"], step["batch_size"]) for step in unbroken["steps"]] == [(7, 4)] * 3 + [(5, 3)] * 4
    assert torch.load(the_run() / "best_model.pth", weights_only=True)["config"]["r"] == 5
    assert is_sound(continued["wave"])


def test_xtts_accumulates_equal_shares_and_continues_exactly(train):
    config = {"batch_size": 2, "epochs": 2}  # five batches, whose texts differ in length
    unbroken, _ = killed_and_continued(train, "xtts", 7, config, "--grad_accum_steps", "2")
    assert unbroken["shares"] == [0.5, 0.5, 0.5, 0.5, 1.0] * 2


def test_capacitron_continues_exactly(train):
    unbroken, _ = killed_and_continued(train, "capacitron", 1, {"epochs": 1, "run_eval": False})
    beta = "capacitron_vae_layer.beta"
    assert not unbroken["weights"][beta].equal(unbroken["initial"][beta])


@pytest.mark.parametrize("using", ["ours", "ours, TTS 0.27"])
def test_overflow_reads_its_data_while_the_trainer_is_built(train, using):
    config = {"epochs": 1, "run_eval": False, "force_generate_statistics": True}
    killed_and_continued(train, "overflow", 2, config, using=using)
    assert Path("statistics.pt").exists()


def test_gan_continues_exactly_across_the_start_of_its_discriminator(train):
    killed_and_continued(train, "gan", 1, {})


def test_wavegrad_asks_for_a_loader_in_its_test_run(train):
    killed_and_continued(train, "wavegrad", 4, {"test_delay_epochs": 0})
    assert "eval" in logged("audio")  # where its test_log puts it; it has no eval_log


@pytest.mark.parametrize(("kind", "script"), [("glow", "train_tts"), ("gan", "train_vocoder")])
def test_training_script_with_continue_path(train, execute, kind, script):
    train(kind, only_config=True)
    execute(f"TTS.bin.{script}", "--config_path", "given.json", "--coqpit.epochs", "1")
    assert (the_run() / "checkpoint_3.pth").exists()
    execute(f"TTS.bin.{script}", "--continue_path", the_run(), "--coqpit.epochs", "2")
    saved = torch.load(the_run() / "checkpoint_6.pth", weights_only=True)
    assert [entry["epoch"] for entry in saved["state"]["history"]] == [0, 1]


@pytest.mark.parametrize(
    ("kind", "theirs", "ours"),
    [("glow", "Coqui 0.4", "ours"), ("gan", "Coqui 0.4", "ours"), ("glow", "Coqui 0.3", "ours, TTS 0.27")],
)
def test_a_run_of_coquis_trainer_continues_here(train, kind, theirs, ours):
    first = train(kind, using=theirs)
    best = torch.load(the_run() / "best_model.pth", weights_only=True)
    idle = train(kind, "--continue_path", first["run"], using=ours, seed=1)
    same(idle["weights"], first["weights"])
    assert "written by Coqui's trainer" in idle["log"]
    assert (idle["best"]["value"], idle["best"]["step"]) == (best["model_loss"]["eval_loss"], best["step"])
    second = train(kind, "--continue_path", first["run"], "--coqpit.epochs", "3", using=ours, seed=1, infer=True)
    assert (second["run"], second["step"]) == (first["run"], 9)
    assert is_sound(second["wave"])


@pytest.mark.parametrize("kind", ["glow", "gan"])
def test_our_run_continues_under_coquis_trainer(train, kind):
    first = train(kind, config=QUICK if kind == "glow" else {})
    second = train(kind, "--continue_path", first["run"], "--coqpit.epochs", "3", using="Coqui 0.4", seed=1)
    assert second["step"] >= 9 and has_learnt({**second, "initial": first["weights"]})
    assert all((second["weights"][name] - each).abs().max() < 0.01 for name, each in first["weights"].items())
