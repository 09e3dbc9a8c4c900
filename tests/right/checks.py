"""Run by torchrun on two processes, which must come to the same decisions from different batches."""

import copy
import os

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from tests.distributed.harness import main
from tests.kit import by_hand, chunks, data, fit, loss_of, net, same
from trainer import Classifier
from trainer.hooks import LambdaHook

RANK = int(os.environ["RANK"])


def check_a_loss_on_one_process_only():
    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, batch) if trainer.total_steps_done % 2 == RANK else None}

    batches = chunks(data(16), 4)
    for hooks in ([], [LambdaHook(before_update=lambda trainer: None)]):
        trainer = fit(net(), train_step=step, train_dataset=data(16), shuffle=False, grad_clip=0.5, hooks=hooks)
        same(trainer.model, by_hand(net(), [batches[0], batches[3]], clip=0.5), exact=False)


def check_tags_that_only_one_process_sees():
    torch.manual_seed(0)
    inputs, labels, model = torch.randn(4, 4), torch.eye(3)[[0, 1, 2, 0]], nn.Linear(4, 3)
    labels[3, 1] = 1
    plain = copy.deepcopy(model)
    F.binary_cross_entropy_with_logits(plain(inputs), labels).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    fit(model, task=Classifier(), train_dataset=TensorDataset(inputs, labels), batch_size=2, shuffle=False)
    same(model, plain, exact=False)


def check_a_buffer_that_overflows_on_one_process():
    samples = data(24)
    samples.tensors[0][13] = 1e25
    trainer = fit(net(norm=True), task=Classifier(), train_dataset=samples, shuffle=False)
    assert trainer.state.updates_done == 2 and trainer.model[1].running_var.isfinite().all()


def check_master_weights_replicated_and_sharded():
    for sharding in ("none", "fsdp"):
        job = {"task": Classifier(), "train_dataset": data(16, dtype=torch.bfloat16), "sharding": sharding}
        job |= {"optimizer": "adamw", "lr": 1e-4, "epochs": 15, "save_step": 9}
        trainer = fit(net(dtype=torch.bfloat16), **job)
        continued = fit(net(dtype=torch.bfloat16), **job, continue_path=str(trainer.output_path / "checkpoint_9.pth"))
        first, second = (
            [state["master_weights"] for state in each.optimizer.state.values()] for each in (trainer, continued)
        )
        same(*([each.to_local() if sharding == "fsdp" else each for each in own] for own in (first, second)))
        assert {each.dtype for each in second} == {torch.float32} and trainer.history == continued.history


if __name__ == "__main__":
    main(globals())
