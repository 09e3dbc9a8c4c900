"""The promises on a CUDA device. These are skipped without one."""

import pytest
import torch
from torch import nn

from tests.kit import ROOT, by_hand, chunks, data, fit, loss_of, net, run, same, torchrun
from trainer import Classifier
from trainer.hooks import LambdaHook

pytestmark = pytest.mark.gpu


def on_gpu(batches):
    return [[each.cuda() for each in batch] for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
def test_plain_with_pinned_batches(workers):
    pinned = []
    hook = LambdaHook(before_step=lambda trainer: pinned.append(trainer.batch[0].is_pinned()))
    job = {"train_dataset": list(data()), "shuffle": False, "num_loader_workers": workers, "hooks": [hook]}
    same(fit(net(), task=Classifier(), **job).model, by_hand(net().cuda(), on_gpu(chunks(data(), 4))))
    assert all(pinned)


def test_sharding_over_nccl_with_a_resume():
    run([*torchrun(min(torch.cuda.device_count(), 2)), ROOT / "tests/device/in_a_group.py", "cuda"])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_compiled_run_continues_with_the_same_bits(precision):
    def job(**more):
        torch.compiler.reset()
        settings = {"optimizer": "adam", "epochs": 2, "precision": precision, "compile": True}
        return fit(net(0.2), task=Classifier(), train_dataset=data(24), **settings, **more)

    same(job(continue_path=job(max_updates=3).output_path).model, job().model)


def test_a_tagger_trains_in_deterministic_mode(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    rows = list(zip(torch.randn(8, 5, 4), torch.randint(3, (8, 5)), strict=True))
    torch.use_deterministic_algorithms(True)
    try:
        assert fit(net(), task=Classifier(), train_dataset=rows).state.updates_done == 2
    finally:
        torch.use_deterministic_algorithms(False)


def test_really_running_out_of_memory():
    third = torch.cuda.mem_get_info()[0] // 3

    def step(batch, trainer):
        torch.empty(len(batch[0]), third, dtype=torch.uint8, device="cuda")
        return {"loss": loss_of(trainer.model, batch)}

    trainer = fit(net(), train_step=step, train_loader=chunks(data(16), 8))
    same(trainer.model, by_hand(net().cuda(), on_gpu(chunks(data(16), 8))), exact=False)
    assert trainer.history[0]["train"]["split_updates"] == 2


def test_nothing_waits_for_the_device_with_the_guard_off():
    def watch(trainer):
        torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.total_steps_done < 5 else "default")

    try:
        job = {"train_dataset": data(), "optimizer": "adam", "on_nonfinite": "off", "grad_clip": 1.0}
        assert fit(net(), task=Classifier(), **job, hooks=[LambdaHook(after_step=watch)]).total_steps_done == 6
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_recurrent_layers_dropout_survives_a_resume_and_an_evaluation():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x[:, :, None])[0][:, -1]

    def job(**more):
        torch.manual_seed(0)
        model = Recurrent(1, 3, num_layers=2, dropout=0.5, batch_first=True)
        return fit(model, task=Classifier(), train_dataset=data(), epochs=2, cudnn_deterministic=True, **more)

    continued = job(continue_path=job(max_updates=3).output_path, eval_dataset=data(), run_eval_steps=2)
    same(continued.model, job().model)
