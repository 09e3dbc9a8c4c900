"""Real processes over gloo. A launch takes long, so `checks.py` puts many checks into one."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.distributed.harness import Launch, checks_in
from tests.kit import by_hand, chunks, data, fit, free_port, make, net, run, same, script, torchrun
from tests.language.parts import LIBRARIES
from trainer import Classifier, distribute

pytestmark = pytest.mark.slow

CHECKS_FILE = Path(__file__).with_name("checks.py")
CHECKS = checks_in(CHECKS_FILE)
ON_THREE = ["check_every_way_equals_the_large_batch", "check_streams", "check_two_optimizers", "check_token_weights"]
LAUNCH = ["-m", "trainer.distribute", "--script", "train.py"]
RESIZED = {"task": Classifier(), "train_dataset": data(61), "optimizer_params": {"momentum": 0.9}, "batch_size": 6}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    for name in ("none", "fsdp"):
        fit(
            net(), **RESIZED, run_name=name, max_updates=2, output_path=folder / "output", parse_command_line_args=False
        )
    return Launch(CHECKS_FILE, 2, folder)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.preloaded(*LIBRARIES)
def test_two_processes(launched, name):
    launched.assert_passed(name)


@pytest.mark.parametrize("name", ["none", "fsdp"])
@pytest.mark.preloaded(*LIBRARIES)
def test_one_process_then_two_then_one_repeats_and_drops_nothing(launched, name):
    trainer = make(net(), **RESIZED, run_name=name, auto_resume=True, output_path=launched.folder / "output")
    assert trainer.state.updates_done == 5
    trainer.fit()
    unbroken = fit(net(), **RESIZED)
    same(trainer.model, unbroken.model, exact=False)
    assert trainer.history[0]["train"] == pytest.approx(unbroken.history[0]["train"])


@pytest.mark.preloaded
def test_three_processes():
    run([*torchrun(3), CHECKS_FILE, *ON_THREE])
    assert len(list(Path().glob("*.passed*"))) == 3 * len(ON_THREE)


SIMPLE = "fit(net(), task=Classifier(), train_dataset=data(19), shuffle=False)"


def assert_equals_one_process(batch_size):
    (checkpoint,) = Path("output").glob("*/checkpoint_*.pth")
    expected = by_hand(net(), chunks(data(19), batch_size))
    same(torch.load(checkpoint, weights_only=True)["model"], expected.state_dict(), exact=False)


@pytest.mark.preloaded
def test_two_nodes_equal_one_process_and_flags_reach_the_script():
    script(SIMPLE)
    nodes = ["--nproc=1", "--nnodes=2", f"--master_port={free_port()}"]
    command = [sys.executable, *LAUNCH, *nodes, "--config.batch_size", "3", "--r"]
    with subprocess.Popen([*command, "--node_rank=1"]) as second:
        run(command)
    assert second.returncode == 0
    assert_equals_one_process(6)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
@pytest.mark.parametrize("start", ["", "torch.distributed.init_process_group('gloo')"], ids=["our group", "own group"])
def test_a_finished_job_exits_cleanly_when_gloo_lags_behind(start):
    """In new interpreters: a preloaded one does not abort, with or without our wait for gloo."""
    script(f"""
        import contextlib

        {start}
        trainer = fit(net(), task=Classifier(), train_dataset=data(), eval_dataset=data())
        cores = sorted(os.sched_getaffinity(0))
        for thread in Path("/proc/self/task").iterdir():  # gloo's threads get the core only when nothing else wants it
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):  # a thread of the run has just ended
                os.sched_setaffinity(int(thread.name), [cores[int(os.environ["RANK"]) % len(cores)]])
                if "gloo_runloop" in (thread / "comm").read_text():
                    os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
                    Path("slowed").touch()
        trainer.evaluate()
        """)
    run([sys.executable, *LAUNCH, "--nproc", 2])
    assert Path("slowed").exists()


@pytest.mark.preloaded
def test_accelerate_launch(monkeypatch):
    script(SIMPLE)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    run([sys.executable, "-m", "accelerate.commands.launch", *options, "train.py"])
    assert_equals_one_process(8)


@pytest.mark.preloaded
def test_an_accelerator_that_contradicts_the_config_is_refused():
    run(
        script("""
        import pytest
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
        trainer = make(net(), accelerator=accelerator)
        assert (trainer.config.mixed_precision, trainer.config.precision, trainer.grad_accum_steps) == (True, "bf16", 2)
        for clash in ({"mixed_precision": True}, {"grad_accum_steps": 3}):
            with pytest.raises(ValueError, match="contradicts"):
                make(net(), accelerator=accelerator, **clash)
        """)
    )


@pytest.mark.parametrize(
    ("failure", "message", "saved"),
    [
        ("hooks=[LambdaHook(after_step=lambda t: t.is_main or t.training or 1 / 0)]", "ZeroDivisionError", 1),
        ("hooks=[LambdaHook(after_backward=lambda t: t.is_main or torch.empty(1 << 60))]", "exchanging gradients", 0),
    ],
)
@pytest.mark.preloaded
def test_one_failing_process_ends_the_job(failure, message, saved):
    script(f"""
        Path(f"{{os.getpid()}}.pid").touch()
        fit(net(), task=Classifier(), train_dataset=data(), eval_dataset=data(), {failure})
        """)
    assert message in run([sys.executable, *LAUNCH, "--nproc", 2], status=1).stderr
    assert [psutil.pid_exists(int(path.stem)) for path in Path().glob("*.pid")] == [False, False]
    assert len(list(Path("output").glob("*/checkpoint_3.pth"))) == saved


@pytest.mark.preloaded
def test_a_job_whose_worker_is_killed_finishes_on_its_own():
    script("""
        def job(name, *hooks):
            settings = {"run_name": name, "auto_resume": True, "epochs": 2, "save_step": 2, "plot_step": 1}
            return fit(net(0.2), task=Classifier(), train_dataset=Noisy(40), hooks=hooks, **settings)

        restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
        continued = job("killed", at_step(7, lambda t: restarted or t.is_main or send(signal.SIGKILL)(t)))
        assert restarted and outcome(continued) == outcome(job("unbroken"))
        """)
    assert "Continuing from" in run([sys.executable, *LAUNCH, "--nproc", 2, "--max_restarts", 1]).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--gpus", "0,99"], "does not exist"), (["--gpus", "a"], "0,1"), (["--nproc", "0"], "--nproc")],
)
def test_the_launcher_refuses_bad_flags(flags, message, capsys):
    script("")
    with pytest.raises(SystemExit, match="2"):
        distribute.main(["--script", "train.py", *flags])
    assert message in capsys.readouterr().err
