import sys
from pathlib import Path

import pytest

from tests.kit import run
from tests.probes.scripts import check, command, contents, write_script

pytestmark = pytest.mark.slow


def verdicts(checks):
    return {name: each["holds"] for name, each in checks.items()}


@pytest.mark.preloaded
def test_a_clean_script_without_a_seed_passes_and_nothing_of_the_users_is_touched():
    write_script(
        """
        args = TrainerArgs(auto_resume=True, grad_accum_steps=2)
        config.dashboard_logger, config.num_loader_workers = "tensorboard", 2
        job["hooks"] = [EMAHook(0.9), RollbackHook(), LambdaHook(after_update=lambda trainer: trainer.save("export"))]
        """
    )
    run([sys.executable, "train.py", "--config.max_updates", 3])
    Path("after_fit").unlink()
    before = contents(".")
    names = ["runs", "learns", "repeats", "resume", "evaluation", "split"]
    assert verdicts(check("train.py")) == dict.fromkeys(names, True)
    assert contents(".") == before


@pytest.mark.preloaded
def test_state_in_a_dataset_and_a_parameter_without_an_optimizer():
    write_script(
        """
        class Counting(list):
            def __getitem__(self, index):
                self.reads = getattr(self, "reads", 0) + 1
                return super().__getitem__(index)[0] + self.reads / 100, index % 3

        job |= dict(train_dataset=Counting(rows(64, 0)), eval_dataset=None)
        job["optimizer"] = torch.optim.SGD(model[0].parameters(), lr=0.1)
        """
    )
    status, out, _ = command("check", "train.py")
    lines = {line.split()[0]: line for line in out.splitlines()}
    assert status == 1 and "FAILS" in lines["learns"] and "3.weight" in lines["learns"]
    assert all(words in lines["resume"] for words in ("update 4, in the batch", "state_dict", "Counting.reads"))


@pytest.mark.preloaded
def test_state_in_a_module_a_buffer_that_evaluation_changes_and_a_masked_mean():
    write_script(
        """
        class Drifting(nn.Module):
            def __init__(self):
                super().__init__()
                self.calls = 0
                self.register_buffer("shift", torch.zeros(()))

            def forward(self, x):
                self.calls += self.training
                self.shift += 0.1 * (not self.training and not torch.is_grad_enabled())
                return x * (1 + self.calls / 100) + self.shift

        def step(batch, trainer):
            mask = batch[0][:, 0] > 0
            losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
            return {"loss": (losses * mask).sum() / mask.sum().clamp(1)}

        model.insert(0, Drifting())
        args.grad_accum_steps = 2
        job |= dict(task=None, train_step=step)
        """
    )
    checks = check("train.py", status=1)
    assert [(each["name"], each["update"], each["part"]) for each in checks.values() if each["holds"] is False] == [
        ("resume", 4, "loss"),
        ("evaluation", 4, "0.shift"),
        ("split", None, "loss"),
    ]
    assert "Drifting.calls" in checks["resume"]["detail"] and "Mean(loss, count)" in checks["split"]["detail"]


@pytest.mark.preloaded
def test_state_in_a_hook():
    write_script(
        """
        class Fading(BaseHook):
            seen = 0

            def before_update(self, trainer):
                self.seen += 1
                model[3].bias.grad.add_(1 / self.seen)

        job |= dict(hooks=[Fading()], eval_dataset=None)
        """
    )
    resume = check("--updates", 4, "train.py", status=1)["resume"]
    assert (resume["update"], resume["part"]) == (3, "3.bias") and "Fading.seen" in resume["detail"]


@pytest.mark.preloaded
def test_the_second_optimizers_loss_is_split_too_and_a_counter_without_effect_is_named():
    write_script(
        """
        class Pair(TrainerModel):
            def __init__(self):
                super().__init__()
                self.first, self.second = nn.Linear(4, 1), nn.Linear(4, 1)

            def get_optimizer(self):
                return [torch.optim.SGD(each.parameters(), lr=0.01) for each in (self.first, self.second)]

            def train_step(self, batch, criterion, optimizer_idx):
                losses = (self.first, self.second)[optimizer_idx](batch[0]).square()
                return {}, {"loss": losses.mean().square() if optimizer_idx else losses.mean()}

        class Counting(BaseHook):
            seen = 0

            def after_update(self, trainer):
                self.seen += 1

        model, args.grad_accum_steps = Pair(), 2
        job = dict(train_dataset=rows(64, 0), hooks=[Counting()])
        """
    )
    checks = check("train.py", status=1)
    assert [name for name, holds in verdicts(checks).items() if holds is False] == ["split"]
    assert "Counting.seen" in checks["resume"]["detail"]


@pytest.mark.preloaded
def test_an_unseeded_split():
    write_script('job["train_dataset"], _ = torch.utils.data.random_split(rows(64, 0), [0.8, 0.2])')
    checks = check("train.py", status=1)
    assert [checks["repeats"][key] for key in ("holds", "update", "part")] == [False, 1, "batch"]
    assert checks["resume"]["holds"] is None


@pytest.mark.preloaded
def test_a_failing_evaluation_is_a_finding_and_the_script_does_not_go_on():
    write_script('job["eval_dataset"] = [(torch.ones(5), 0)]')
    checks = check("train.py", status=1)
    assert checks["runs"]["holds"] is False and "evaluating. RuntimeError: mat1" in checks["runs"]["detail"]
    assert not Path("after_fit").exists()


@pytest.mark.preloaded
@pytest.mark.parametrize("text", [None, "raise KeyError('no such data')", "print('no trainer here')"])
def test_a_script_that_cannot_start(text):
    if text:
        Path("train.py").write_text(text)
    status, out, errors = command("check", "--json", "train.py")
    assert (status, out) == (2, "") and ("no such data" in errors or "no trainer here" in errors or not text)


@pytest.mark.preloaded
def test_batches_that_the_model_makes():
    write_script(
        """
        class Rollouts:
            def __iter__(self):
                for prompts in torch.randn(9, 4, 4):
                    yield prompts, model(prompts).detach().softmax(-1)

        args.accept_changed_data = True
        job = dict(train_loader=Rollouts(), train_step=lambda b, _: {"loss": F.cross_entropy(model(b[0]), b[1])})
        """
    )
    resume = check("train.py", status=1)["resume"]
    assert resume["holds"] is False and "whose batches the model makes" in resume["detail"]
