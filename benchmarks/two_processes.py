"""Run by torchrun: the small transformer on two processes, against DDP written by hand. Prints the ratios last."""

import json
import sys

import torch
import torch.distributed as dist
from contestants import plain, steady, timed
from torch.utils.data import DistributedSampler
from workloads import make_job


def by_hand(job, folder):
    job.model = torch.nn.parallel.DistributedDataParallel(job.model)
    loader = job.loader(sampler=DistributedSampler(job.data))
    job.loader = lambda: loader
    plain(job, folder)


def seconds(contestant, scale=4.0):
    job = make_job("transformer", scale=scale)
    dist.barrier()
    return timed(contestant, job)


torch.set_num_threads(1)
dist.init_process_group("gloo")
for each in (by_hand, steady):
    seconds(each, 0.2)
ratios = [seconds(steady) / seconds(by_hand) for _ in range(int(sys.argv[1]))]
if dist.get_rank() == 0:
    print(json.dumps(ratios))
dist.destroy_process_group()
