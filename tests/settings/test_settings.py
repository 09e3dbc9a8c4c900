"""Config files and flags, as people write them."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import yaml
from coqpit import Coqpit
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.kit import by_hand, chunks, data, fit, make, net, same
from trainer import Classifier, SettingError, Trainer, TrainerArgs, TrainerConfig
from trainer.settings.flags import apply_flags, read_flags

TASK = {"task": Classifier(), "train_dataset": data()}
CLEAN = TrainerConfig(lr=0.001, run_eval=False, batch_size=10, on_nonfinite="off", optimizer_params={"eps": 1e-8})
YAML = "# a run\nlr: 1e-3\nrun_eval: False\nbatch-size: 010\non_nonfinite: off\noptimizer_params: {eps: 1e-8}\n"
JSON = """{ // a run
"lr": "1e-3", "run_eval": false, /* not yet */ "batch_size": 10.0, "on_nonfinite": "OFF",
"optimizer_params": {"eps": 1e-8,},}"""
QUICK = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize(("name", "text"), [("é [1].yaml", YAML), ("a b.JSON", JSON)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_save_it(name, text, encoding, newline, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path(name).write_text(text, encoding, newline=newline)
    assert TrainerConfig.load(f"~/{name}") == CLEAN


def test_a_file_in_a_windows_code_page_is_refused_with_the_remedy():
    Path("c.yaml").write_text("run_name: café", "cp1252")
    with pytest.raises(SettingError, match="save the file as UTF-8"):
        TrainerConfig.load("c.yaml")


def test_empty_text_and_a_tuple_as_python_writes_it():
    Path("c.yaml").write_text("run_description:\ndashboard_logger: None\noptimizer_params:\n  betas: (0.8, 0.9)\n")
    trainer = Trainer(None, TrainerConfig.load("c.yaml"), model=net())
    assert (trainer.config.dashboard_logger, trainer.optimizer.param_groups[0]["betas"]) == ("none", (0.8, 0.9))


def bomb(merge):
    wrap = "{{<<: [{}]}}" if merge else "[{}]"
    return "a0: &a0 {x: 1}\n" + "\n".join(
        f"a{n}: &a{n} " + wrap.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 30)
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "epoch: 3", "c.yaml: Unknown setting 'epoch'. Did you mean 'epochs'"),
        ("c.yaml", "grad_accum_steps: 2", "field of TrainerArgs"),
        ("c.yaml", "training: {lr: 1}", "Unknown setting 'training'"),
        ("c.yaml", "epochs: 2.7", "epochs must be int"),
        ("c.yaml", "epochs:", "epochs must be int"),
        ("c.yaml", "lr: 0,001", "lr must be float"),
        ("c.yaml", "lr: -1", "at least 0"),
        ("c.yaml", "lr: 1\nlr: 2", "'lr' is given twice"),
        ("c.yaml", "batch_size: 1\nbatch-size: 2", "given twice"),
        ("c.yaml", "lr: [1", "line"),
        ("c.yaml", "- 1", "names and their values"),
        ("c.yaml", "lr: !!python/name:os.getcwd", "constructor"),
        ("c.yaml", "optimizer_params: &a {x: *a}", "recursive|nested"),
        ("c.json", '{\n"lr": }', "line 2"),
        pytest.param("c.yaml", bomb(False), "50000 values", id="alias bomb"),
        pytest.param("c.yaml", bomb(True), "50000 values", id="merge bomb"),
        pytest.param("c.yaml", "[" * 100_000, "32 levels", id="deep yaml"),
        pytest.param("c.yaml", f"a: &s {'x' * 500_000}\nb: [{'*s,' * 99}]", "50000 values", id="aliased text"),
        pytest.param("c.yaml", f"epochs: {'1' * 200_000}x", "epochs must be int", id="digits"),
        ("c.yaml", "shuffle: !!bool maybe", "c.yaml.*maybe"),
        pytest.param("c.json", "[" * 100_000, "32 levels", id="deep json"),
        pytest.param("c.json", " " * 2**21, "1 MiB", id="huge"),
    ],
)
def test_a_bad_file_names_the_cause(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(SettingError, match=message):
        TrainerConfig.load(name)


def test_a_hydra_config_is_a_mapping():
    from omegaconf import OmegaConf

    config = TrainerConfig.load(
        OmegaConf.create("batch_size: 3\neval_batch_size: ${batch_size}\non_nonfinite: off\ngrad_clip: [1]")
    )
    assert (config.eval_batch_size, config.on_nonfinite, config.grad_clip) == (3, "off", [1.0])


@dataclass
class Audio(Coqpit):
    rate: int = 1


@dataclass
class Own(TrainerConfig):
    audio: Audio = field(default_factory=Audio)
    sizes: list[int] = field(default_factory=list)


def parsed(*argv):
    args, config = TrainerArgs(), Own()
    for target, flags in zip((args, config), read_flags(list(argv), args, config), strict=True):
        apply_flags(target, flags)
    return args, config


def test_flags_in_every_spelling():
    line = """--config.lr 3e-4 --coqpit.run-eval=False --auto-resume data.txt --grad_accum_steps=2 --coqpit.small_run 5
        --config.audio.rate 8 --config.sizes 1 2 --config.grad_clip [1,2] --config.optimizer_params.eps 1e-8
        --config.save_minutes none --config.test_delay_epochs -1 --config.run_name 007 --config.compile"""
    args, config = parsed(*line.split())
    assert args == TrainerArgs(auto_resume=True, grad_accum_steps=2, small_run=5)
    expected = {"lr": 3e-4, "run_eval": False, "audio": Audio(8), "sizes": [1, 2], "grad_clip": [1, 2], "compile": True}
    more = {"optimizer_params": {"eps": 1e-8}, "save_minutes": None, "test_delay_epochs": -1, "run_name": "007"}
    assert config == Own(**expected, **more)


def test_flags_that_are_not_ours_are_left_alone(monkeypatch):
    foreign = ["-f", "k.json", "--f=k.json", "-x", "--tb=short", "--continue", "a", "--config", "c.yaml", "--lr", "1"]
    assert parsed(*foreign, "--", "--gpu", "3") == (TrainerArgs(), Own())
    monkeypatch.setattr("sys.argv", ["x", "--config.lr", "5", "--help"])
    assert make(net(), **TASK, parse_command_line_args=False).config.lr == 0.1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--config.batch 3", "Did you mean 'batch_size'"),
        ("--config.epochs many", "epochs must be int"),
        ("--config.shuffle maybe", "shuffle must be bool"),
        ("--auto_resume flase", "true or false"),
        ("--continue_path", "a value must follow"),
        ("--config.audio.rat 1", "Did you mean 'rate'"),
    ],
)
def test_a_bad_flag_names_the_cause(line, message):
    with pytest.raises(SettingError, match=message):
        parsed(*line.split())


@pytest.mark.parametrize("name", ["007", "1.10", "2026_01_15", "12e3456"])
def test_text_that_looks_like_a_number_keeps_its_spelling(name):
    Path("c.yaml").write_text(f"run_name: {name}\nproject_name: {name}\nlr_scheduler_params: {{a: [{{1: 010}}]}}")
    config = TrainerConfig.load("c.yaml")
    assert (config.run_name, config.project_name, type(config.run_name)) == (name, name, str)
    assert config.lr_scheduler_params == {"a": [{1: 10}]}


def test_words_for_an_optimizer_mean_what_they_say(monkeypatch):
    flags = "betas 0.8 0.9", "weight-decay 0.5", "amsgrad yes", "maximize no", "foreach none"
    monkeypatch.setattr("sys.argv", ["x", *" ".join(f"--config.optimizer_params.{each}" for each in flags).split()])
    trainer = fit(net(), **TASK, optimizer="adam", optimizer_params={"eps": "1e-3"}, shuffle=False)
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.1, (0.8, 0.9), eps=1e-3, weight_decay=0.5, amsgrad=True)
    same(trainer.model, by_hand(model, chunks(data(), 4), optimizer=optimizer))

    monkeypatch.setattr("sys.argv", ["x"])
    stepped = fit(net(), **TASK, lr_scheduler="MultiStepLR", lr_scheduler_params={"milestones": ["1"], "gamma": "0.5"})
    assert stepped.learning_rates == [0.05]
    with pytest.raises(SettingError, match="maximize must be true or false"):
        make(net(), **TASK, optimizer_params={"maximize": "never"})


def test_help_lists_every_setting(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["x", "--help"])
    with pytest.raises(SystemExit, match="0"):
        Trainer(None, Own(), model=net())
    out = capsys.readouterr().out
    assert all(f"--config.{name} " in out for name in Own())
    assert all(f"--{name} " in out for name in TrainerArgs())


def test_mistakes_in_code_are_caught():
    class Undecorated(TrainerConfig):
        epochs: int = 3

    with pytest.raises(TypeError, match="Did you mean 'epochs'"):
        TrainerConfig(epoch=3)
    misspelt = TrainerConfig()
    misspelt.batchsize = 3
    for config, message in ((misspelt, "Did you mean 'batch_size'"), (Undecorated(), "@dataclass")):
        with pytest.raises(SettingError, match=message):
            Trainer(None, config, model=net())
    with pytest.raises(SettingError, match=r"Trainer\(args, config\)"):
        Trainer(TrainerConfig(), model=net())


def test_names_and_paths_in_any_spelling_give_the_same_run(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    one, other = fit(net(), **TASK, optimizer="adamw", output_path="~/é [1]/"), fit(net(), **TASK, optimizer="AdamW")
    assert (one.history, one.output_path.parent) == (other.history, tmp_path / "é [1]")
    assert TrainerConfig.load(one.output_path / "config.json") == one.config


def test_backend_flags(request):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    for owner, name in ((cudnn, "enabled"), (cudnn, "benchmark"), (cudnn, "deterministic"), (matmul, "allow_tf32")):
        request.addfinalizer(functools.partial(setattr, owner, name, getattr(owner, name)))
    make(net(), cudnn_enable=False, cudnn_benchmark=True, cudnn_deterministic=True, allow_tf32=True)
    assert (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, matmul.allow_tf32) == (False, True, True, True)


VALID = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.floats(0, 10),
        "epochs": st.integers(0, 10**9),
        "shuffle": st.booleans(),
        "max_updates": st.none() | st.integers(1, 99),
        "run_name": st.text(st.characters(codec="utf-8"), max_size=8),
        "grad_clip": st.lists(st.floats(0, 9), min_size=1, max_size=3),
    },
)


@QUICK
@given(VALID)
def test_files_and_flags_give_back_what_was_written(values):
    Path("c.json").write_text(json.dumps(values))
    Path("c.yaml").write_text(yaml.safe_dump(values, default_style='"' if values.keys() == {"run_name"} else None))
    flags = [f"--config.{name.replace('_', '-')}={value}" for name, value in values.items()]
    assert Own.load("c.json") == Own.load("c.yaml") == parsed(*flags)[1] == Own(**values)


WORDS = [*Own(), "--config.", "--gpu", ".", "0", "1e999", "9" * 400, "-", ": ", "\n", "=", *"[]{}\"'#&*!,é²"]


@QUICK
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=5).map("".join), max_size=4))
def test_any_text_is_read_or_refused_with_our_error(words):
    Path("c.yaml").write_text(": ".join(words))
    Path("c.json").write_text("{" + ": ".join(words) + "}")
    for read in (lambda: Own.load("c.yaml"), lambda: Own.load("c.json"), lambda: parsed(*words)[1]):
        try:
            assert isinstance(read(), Own)
        except SettingError as error:
            assert str(error)
