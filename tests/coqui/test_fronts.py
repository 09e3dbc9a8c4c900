"""Coqui's module paths, called as TTS and user scripts call them."""

import json
import logging
import os
import subprocess
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler

from tests.coqui.models import Voice, batches, by_hand, fitted, job, layers, same, settings, tags
from trainer import SettingError, TrainerArgs, TrainerConfig, callbacks, generic_utils, io
from trainer.logging import BaseDashboardLogger, ConsoleLogger, logger_factory
from trainer.torch import DistributedSampler, DistributedSamplerWrapper, NoamLR, StepwiseGradualLR
from trainer.trainer_utils import get_optimizer, get_scheduler
from trainer.utils import callbacks as utils_callbacks
from trainer.utils import cuda_memory, distributed


def test_user_data_dir_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("TTS_HOME", str(tmp_path / "tts"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert io.get_user_data_dir("tts/bark") == tmp_path / "tts/tts/bark"
    monkeypatch.delenv("TTS_HOME")
    assert io.get_user_data_dir("tts") == tmp_path / "xdg/tts"
    monkeypatch.delenv("XDG_DATA_HOME")
    for platform, folder in {"linux": ".local/share", "darwin": "Library/Application Support"}.items():
        monkeypatch.setattr(sys, "platform", platform)
        assert io.get_user_data_dir("tts") == tmp_path / folder / "tts"
    assert not list(tmp_path.iterdir())


def test_load_fsspec_reads_any_torch_file_and_runs_no_code():
    io.save_fsspec(torch.arange(3), Path("new/stats[1].pth"))
    assert io.load_fsspec(Path("new/stats[1].pth"), map_location=torch.device("cpu")).tolist() == [0, 1, 2]
    torch.save(types.SimpleNamespace(a=1), "object.pth")
    with pytest.raises(Exception, match="Weights only load failed"):
        io.load_fsspec("object.pth")
    assert io.load_fsspec("object.pth", weights_only=False).a == 1
    with pytest.raises(FileNotFoundError):
        io.load_fsspec("absent.pth")


def test_a_download_is_kept_until_the_file_changes(monkeypatch, tmp_path):
    monkeypatch.setenv("TTS_HOME", str(tmp_path))
    url = f"memory://{tmp_path.name}/best_model.pth"
    io.save_fsspec([1], url)
    assert io.load_fsspec(url, cache=False) == [1] and not Path("tts_cache").exists()
    assert io.load_fsspec(url) == [1]
    [kept] = Path("tts_cache").glob("*/*")
    torch.save("from the cache", kept)
    assert io.load_fsspec(url) == "from the cache"
    io.save_fsspec([2] * 100, url)
    assert io.load_fsspec(url) == [2] * 100 and len(list(Path("tts_cache").glob("*/*"))) == 1


def test_an_own_loop_saves_as_the_encoder_script_does():
    model, config = Voice(), settings()
    optimizer = torch.optim.Adam(model.parameters())
    by_hand(model, batches(), optimizer)
    io.copy_model_files(config, "run", new_fields={"github_branch": "main"})
    assert json.loads(Path("run/config.json").read_text()) == {**config.to_dict(), "github_branch": "main"}
    for step in (9, 10, 100):
        more = {"criterion": {"w": torch.ones(1)}, "counts": np.arange(2), "save_n_checkpoints": 2}
        io.save_checkpoint(config, model, "run", current_step=step, epoch=1, optimizer=[optimizer], **more)
    paths = [os.path.abspath(f"run/checkpoint_{step}.pth") for step in (10, 100)]
    assert io.sort_checkpoints("run", "checkpoint") == paths
    os.utime(paths[1], (0, 0))
    assert io.sort_checkpoints("run", "checkpoint", use_mtime=True) == paths[::-1]
    assert io.get_last_checkpoint(Path("run")) == (paths[1], paths[1])
    loaded, saved = io.load_checkpoint(Voice(), paths[1], eval=True)
    same(loaded, model)
    assert not loaded.training and (saved["step"], saved["epoch"], saved["config"]) == (100, 1, config.to_dict())
    assert saved["criterion"]["w"] == 1 and saved["counts"].tolist() == [0, 1]
    torch.testing.assert_close(saved["optimizer"][0]["state"], optimizer.state_dict()["state"])


def test_save_func_gets_the_state_in_place_of_the_disk():
    model, got = Voice(), {}
    optimizer = torch.optim.SGD(model.parameters())
    more = {"optimizer": {"only": optimizer}, "save_func": lambda state, path: got.update(state, path=path)}
    io.save_checkpoint({"lr": 1}, model, "run", current_step=2, epoch=0, **more)
    assert got["optimizer"] == [optimizer.state_dict()] and got["path"].endswith("checkpoint_2.pth")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "form", [float, lambda x: {"train_loss": None, "eval_loss": x}, lambda x: {"train_loss": x, "eval_loss": None}]
)
def test_save_best_model_keeps_the_lowest(form):
    best = form(float("inf"))
    for step, loss in enumerate([0.1, 3.0, 2.0, float("nan"), 2.5], start=1):
        best = io.save_best_model(form(loss), best, {}, Voice(), "run", current_step=step, epoch=0, keep_after=1)
    assert best == form(2.0) == io.load_fsspec("run/best_model.pth")["model_loss"]
    assert sorted(os.listdir("run")) == ["best_model.pth", "best_model_3.pth"]
    io.save_best_model(form(1.0), best, {}, Voice(), "run", current_step=6, epoch=0, keep_all_best=True)
    assert len(os.listdir("run")) == 3


def test_get_last_checkpoint_goes_by_step_and_ignores_other_files():
    Path("run").mkdir()
    Path("run/speakers.pth").touch()
    with pytest.raises(ValueError, match="holds no checkpoint"):
        io.get_last_checkpoint("run")
    for name, expected in [
        ("best_model", ["best_model", "best_model"]),
        ("checkpoint_9", ["checkpoint_9", "best_model"]),
        ("best_model_10", ["best_model_10", "best_model_10"]),
        ("checkpoint_11", ["checkpoint_11", "best_model_10"]),
    ]:
        Path(f"run/{name}.pth").touch()
        assert [Path(each).stem for each in io.get_last_checkpoint("run")] == expected


def test_get_optimizer_takes_a_model_an_iterator_or_groups():
    model = layers(2, 2, 2)
    optimizer = get_optimizer("AdamW", {"betas": [0.8, 0.99]}, 0.5, model)
    assert optimizer.defaults == torch.optim.AdamW(model.parameters(), lr=0.5, betas=(0.8, 0.99)).defaults
    assert len(get_optimizer("SGD", {}, 0.5, parameters=model[0].parameters()).param_groups[0]["params"]) == 2
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
    assert [group["lr"] for group in get_optimizer("SGD", None, 0.5, parameters=groups).param_groups] == [0.1, 0.5]
    with pytest.raises(SettingError, match="nothing to optimize"):
        get_optimizer("SGD", {}, 0.5)


def test_radam_is_that_of_tts_once_tts_is_imported(monkeypatch):
    assert type(get_optimizer("RAdam", {}, 0.1, layers(2, 2, 2))) is torch.optim.RAdam
    own = type("RAdam", (torch.optim.SGD,), {})
    for name in ("TTS", "TTS.utils", "TTS.utils.radam"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(RAdam=own))
    assert type(get_optimizer("RAdam", {}, 0.1, layers(2, 2, 2))) is own


@pytest.mark.parametrize(
    ("name", "cls", "arguments", "rates"),
    [
        ("noamlr", NoamLR, {"warmup_steps": 2}, [0.5, 1, (2 / 3) ** 0.5, 0.5**0.5]),
        ("STEPWISEGRADUALLR", StepwiseGradualLR, {"gradual_learning_rates": [[1, 0.5], [3, 0.2]]}, [1, 0.5, 0.5, 0.2]),
        ("ExponentialLR", torch.optim.lr_scheduler.ExponentialLR, {"gamma": 0.5, "last_epoch": -1}, [1, 0.5, 0.25]),
    ],
)
def test_get_scheduler(name, cls, arguments, rates):
    optimizer = get_optimizer("SGD", {}, 1.0, layers(2, 2, 2))
    assert get_scheduler(None, arguments, optimizer) is None
    scheduler = get_scheduler(name, arguments, optimizer)
    assert type(scheduler) is cls
    for rate in rates:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)
        optimizer.step()
        scheduler.step()


def test_the_wrapper_deals_out_samples_and_batches():
    def shares(sampler, count):
        return [list(DistributedSamplerWrapper(sampler, num_replicas=count, rank=rank)) for rank in range(count)]

    assert DistributedSampler is torch.utils.data.DistributedSampler
    assert shares([10, 11, 12, 13, 14], 2) == [[10, 12, 14], [11, 13, 10]]
    assert shares([7], 3) == [[7], [7], [7]]
    assert shares(BatchSampler(range(7), 2, False), 2) == [[[0, 1], [4, 5]], [[2, 3], [6]]]


def test_the_wrapper_passes_on_epoch_and_state():
    class Rotating(list):
        def set_epoch(self, epoch):
            self[:] = [(each + epoch) % 4 for each in range(4)]

        def state_dict(self):
            return {"order": list(self)}

        def load_state_dict(self, state):
            self[:] = state["order"]

    first, second = (DistributedSamplerWrapper(Rotating(range(4)), num_replicas=2, rank=0) for _ in range(2))
    first.set_epoch(1)
    second.load_state_dict(first.state_dict())
    assert list(first) == list(second) == [1, 3] and len(first) == 2 and first.dataset == [1, 2, 3, 0]


def test_partial_state_skips_what_does_not_fit():
    saved, model = layers(4, 6, 2, seed=1).state_dict(), layers(4, 6, 1)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    config = types.SimpleNamespace(reinit_layers=["0.bias"])
    merged = generic_utils.set_partial_state_dict(model.state_dict(), {**saved, "other": torch.ones(1)}, config)
    torch.testing.assert_close(dict(merged), {**before, "0.weight": saved["0.weight"]})


def test_small_helpers():
    model = nn.Linear(3, 2)
    model.bias.requires_grad = False
    assert generic_utils.count_parameters(model) == 6
    assert generic_utils.is_pytorch_at_least_2_3() and generic_utils.is_pytorch_at_least_2_4()
    moved = generic_utils.to_cuda(torch.ones(2, 3).T)
    assert moved.is_contiguous() and moved.device == generic_utils.get_cuda()[1] and generic_utils.to_cuda(None) is None
    assert cuda_memory.should_reduce_batch_size(torch.OutOfMemoryError("CUDA out of memory"))
    averages = generic_utils.KeepAverage()
    averages.add_values({"b": 9.0})
    for value in (1.0, 3.0, 8.0):
        averages.update_values({"a": value, "b": value})
    averages.update_value("b", 104.0, weighted_avg=True)
    assert dict(averages.items()) == {"a": 4.0, "b": 5.0} and averages["a"] == 4.0


def test_git_helpers_describe_the_scripts_repository(monkeypatch, tmp_path):
    Path("train.py").touch()
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "train.py"), raising=False)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert (generic_utils.get_git_branch(), generic_utils.get_commit_hash()) == ("unknown", "0000000")
    subprocess.run(["git", "init", "-q", "-b", "voices"], check=True)
    assert generic_utils.get_git_branch() == "voices"


def test_an_experiment_folder_with_weights_is_never_removed():
    folder = generic_utils.get_experiment_folder_path("runs", "encoder")
    assert folder.parent == Path("runs") and folder.name.startswith("encoder-") and not folder.exists()
    (folder / "old").mkdir(parents=True)
    (folder / "old/checkpoint_1.pth").touch()
    generic_utils.remove_experiment_folder(folder)
    (folder / "old/checkpoint_1.pth").unlink()
    generic_utils.remove_experiment_folder(folder)
    assert not folder.exists()


def test_rank_helpers_go_by_the_launcher_before_the_processes_join(monkeypatch, capsys, caplog):
    caplog.set_level(logging.INFO, "own")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        assert (distributed.get_rank(), distributed.is_main_process()) == (rank, rank == 0)
        distributed.rank_zero_print(f"from {rank}")
        distributed.rank_zero_logger_info("from %d", logging.getLogger("own"), rank)
    assert capsys.readouterr().out == "from 0\n" and caplog.messages == ["from 0"]
    assert not distributed.is_dist_avail_and_initialized()
    assert distributed.reduce_tensor(torch.tensor(3.0), 1) == 3


def test_each_listed_callback_name_is_taken_and_documented():
    assert utils_callbacks.CALLBACK_NAMES is callbacks.CALLBACK_NAMES
    assert all(name in callbacks.__doc__ for name in callbacks.CALLBACK_NAMES)
    fired = set()
    listeners = {name: lambda trainer, name=name: fired.add(name) for name in callbacks.CALLBACK_NAMES}
    fitted(Voice(), callbacks=listeners)
    assert fired == set(callbacks.CALLBACK_NAMES) - {"on_keyboard_interrupt"}


def test_loggers_work_without_a_trainer():
    from matplotlib.figure import Figure

    from trainer.logging.tensorboard_logger import TensorboardLogger

    logger = logger_factory(TrainerConfig(), "run")
    assert isinstance(logger, BaseDashboardLogger) and isinstance(logger, TensorboardLogger) and ConsoleLogger()
    for scope in ("train", "eval", "test"):
        getattr(logger, f"{scope}_figures")(1, {"a/b": Figure(figsize=(1, 1))})
        getattr(logger, f"{scope}_audios")(1, {"a/c": np.zeros(100)}, 8000)
    logger.train_epoch_stats(1, {"loss": 1.0})
    logger.eval_stats(1, {"loss": 2.0})
    logger.writer.add_histogram("weights", torch.arange(5.0), 1)
    logger.finish()
    assert tags("run", "images") == {"train/a/b", "eval/a/b", "test/a/b"}
    assert tags("run", "audio") == {"train/a/c", "eval/a/c", "test/a/c"}
    assert tags("run", "scalars") == {"epoch/loss", "eval/loss"} and tags("run", "histograms") == {"weights"}


def test_args_can_be_extended_and_parsed_as_train_tts_does(monkeypatch):
    @dataclass
    class ScriptArgs(TrainerArgs):
        config_path: str | None = field(default=None, metadata={"help": "Path to the config file."})

    words = ["--config_path", "c.json", "--grad_accum_steps", "2", "--coqpit.lr", "0.5"]
    parsed, rest = ScriptArgs.init_argparse(arg_prefix="").parse_known_args(words)
    args = ScriptArgs(restore_path=None)
    args.parse_args(parsed)
    assert (args.config_path, args.grad_accum_steps, rest) == ("c.json", 2, ["--coqpit.lr", "0.5"])
    monkeypatch.setattr(sys, "argv", ["train.py", *words])
    assert job(Voice(), args={"restore_path": None}).config.lr == 0.5
    assert job(Voice(), parse_command_line_args=False).config.lr == 0.1


def test_a_config_may_have_been_through_coqpits_own_flag_parser():
    config = settings()
    config.parse_known_args(["--coqpit.epochs", "2"], relaxed_parser=True)
    assert config.grad_clip is None and config.lr_scheduler_params is None
    config.save_json("as_coqui_writes_it.json")
    run = fitted(Voice(), config).output_path
    Path("as_coqui_writes_it.json").replace(run / "config.json")
    trainer = fitted(Voice(), settings(epochs=3), {"continue_path": str(run)})
    same(trainer.model, by_hand(Voice(), batches() * 3))


@pytest.mark.slow
def test_importing_has_no_side_effects(tmp_path):
    program = """
import logging, os, random, signal, sys, threading, warnings
import coqpit, numpy, torch

def observe():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    randomness = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
    logs = [(list(each.handlers), each.level, each.propagate) for each in map(logging.getLogger, (None, "trainer"))]
    hooks = sys.excepthook, sys.stdout, list(warnings.filters), torch.serialization.get_safe_globals()
    return dict(os.environ), handlers, randomness, logs, hooks, threading.active_count(), torch.get_num_threads()

before, events = observe(), []
sys.addaudithook(lambda name, _: events.append(name) if name.startswith(("socket.", "subprocess.")) else None)
import trainer
fronts = "io torch generic_utils trainer_utils callbacks utils.callbacks utils.distributed utils.cuda_memory".split()
assert not [name for name in fronts if f"trainer.{name}" in sys.modules], "our own code uses a front"
for name in [*fronts, "config", "trainer", "logging.base_dash_logger", "logging.tensorboard_logger"]:
    __import__(f"trainer.{name}")
assert observe() == before and not events, events
heavy = {"accelerate", "tensorboard", "matplotlib", "fsspec", "huggingface_hub", "torch._dynamo"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""
    environment = {**os.environ, "HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())
