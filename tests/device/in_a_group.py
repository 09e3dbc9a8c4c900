"""A sharded run in a real process group, stopped and continued. It takes any number of processes, even one."""

import os
import sys

import torch
import torch.distributed as dist

from tests.kit import Noisy, data, fit, net, same
from trainer import Classifier
from trainer.build import placing
from trainer.hooks import EMAHook, LambdaHook


def trained(device, **more):
    hooks = [EMAHook(0.5), LambdaHook(before_epoch=lambda trainer: None)]  # a continued run undoes that event
    given = {"task": Classifier(), "train_dataset": Noisy(), "eval_dataset": data(), "hooks": hooks, "epochs": 2}
    return fit(net(0.2), device=device, sharding="fsdp", optimizer="adamw", grad_clip=1.0, **given, **more)


def weights(trainer):
    return [each.full_tensor() for each in trainer.model.state_dict().values()]


def main(device):
    if os.environ["WORLD_SIZE"] == "1":  # for which the trainer would make no group, and shard nothing
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
        placing.FsdpAlone = placing.Fsdp
    for precision in ("fp32", "bf16"):
        unbroken = trained(device, precision=precision)
        stopped = trained(device, precision=precision, max_updates=2)
        continued = trained(device, precision=precision, continue_path=str(stopped.output_path))
        same(weights(continued), weights(unbroken))
        assert continued.history == unbroken.history
        assert continued.optimizer[0].param_groups[0]["fused"]
    assert dist.get_backend() == ("nccl" if device == "cuda" else "gloo")
    assert torch.isfinite(weights(unbroken)[0]).all()


if __name__ == "__main__":
    main(sys.argv.pop())
