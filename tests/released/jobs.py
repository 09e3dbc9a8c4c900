"""Small jobs that use public names only, so that any release can run them. Run as a script, on one or two processes.

jobs.py trace FILE      run each job of TRACED, and write what it did
jobs.py stop            leave each job of STORED in `output`, stopped in its second epoch
jobs.py finish FILE     run or continue each job of STORED in `output`, and write its outcome
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from tests.kit import Gan, Noisy, Optimizing, Stepping, at_step, data, loss_of, make, net, send, written_as
from trainer import Classifier, Trainer
from trainer.callbacks import CALLBACK_NAMES, EVENTS
from trainer.hooks import EarlyStoppingHook, EMAHook, LambdaHook

PROCESSES = int(os.environ.get("WORLD_SIZE", "1"))
SCHEDULE = {"lr_scheduler": "ExponentialLR", "lr_scheduler_params": {"gamma": 0.5}}


def common(name):
    settings = {"train_dataset": Noisy(22 * PROCESSES), "eval_dataset": data(7), "eval_batch_size": 4, "epochs": 3}
    return {**settings, **SCHEDULE, "optimizer_params": {"momentum": 0.5}, "run_name": name, "auto_resume": True}


def averaged(name, *hooks, **more):
    hooks = [EMAHook(0.8), EarlyStoppingHook(5), *hooks]
    return make(net(0.2, norm=True), task=Classifier(), hooks=hooks, **{**common(name), **more})


def manual(name, *hooks):
    """Stopped at an odd step, it has gradients pending."""
    return make(Optimizing(net(0.2)), **common(name), hooks=hooks, grad_accum_steps=2, use_grad_scaler=True)


def sharded(name, *hooks):
    return make(Stepping(net(0.2)), **common(name), hooks=[EMAHook(0.8), *hooks], sharding="fsdp")


def accumulating(name, *hooks):
    return averaged(
        name, *hooks, grad_accum_steps=4, run_eval_steps=4, save_step=5, plot_step=3, grad_clip=0.5, epochs=2
    )


def adversarial(name, *hooks):
    return make(Gan(), **{**common(name), "epochs": 1}, hooks=hooks, grad_accum_steps=2, start_with_eval=True)


def limited(name, *hooks):
    return written_as("subclass", net(), **common(name), hooks=hooks, max_updates=8)


def short_of_memory(name, *hooks):
    def step(batch, trainer):
        if trainer.training and trainer.total_steps_done == 2 and len(batch[0]) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return {"loss": loss_of(trainer.model, batch) * (torch.nan if trainer.total_steps_done == 4 else 1)}

    return make(net(), train_step=step, **{**common(name), "epochs": 1}, hooks=hooks, grad_accum_steps=2)


class FromScratch(Trainer):
    def inner_training_loop(self, epoch_num):
        for batch in self.train_loader:
            result = self.training_step(self.prepare_input_batch(batch))
            self.optimization_step()
        return {"loss": result["loss"]}


def from_scratch(name, *hooks):
    return make(net(), cls=FromScratch, task=Classifier(), **{**common(name), "epochs": 1}, hooks=hooks, shuffle=False)


STORED = {1: [averaged, manual], 2: [averaged, sharded]}
TRACED = {
    1: [accumulating, manual, adversarial, limited, short_of_memory, from_scratch],
    2: [accumulating, manual, adversarial, short_of_memory, sharded],
}


def name_of(job, processes=PROCESSES):
    return f"{job.__name__}_{processes}"


def fit_until_signalled(trainer):
    try:
        trainer.fit()
    except SystemExit as stopped:
        assert stopped.code == 128 + signal.SIGTERM
        return True
    return False


def outcome(trainer):
    tensors = [
        each.full_tensor() if hasattr(each, "full_tensor") else each for each in trainer.model.state_dict().values()
    ]
    return {
        "counts": [trainer.total_steps_done, trainer.state.updates_done, trainer.state.samples_seen],
        "weights": torch.cat([each.flatten().double() for each in tensors]).tolist(),
        "losses": [entry[kind]["loss"] for entry in trainer.history for kind in ("train", "eval")],
    }


def keys_of(checkpoint):
    """The names that the trainer chose, without those of the model, the settings and torch."""
    nested = ("about_model", "hooks", "keeper", "launch", "optimization", "state")
    keys = [*checkpoint, *(f"{key}.{inner}" for key in nested for inner in checkpoint[key])]
    for rank, own in enumerate(checkpoint["processes"]):
        keys += [f"processes.{rank}.{key}" for key in own]
        keys += [
            f"processes.{rank}.{key}.{inner}" for key in ("rng", "data", "averages", "pieces") for inner in own[key]
        ]
    return sorted(keys)


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group() if PROCESSES > 1 else 0


def trace(job):
    """Each event is noted as name@step/batch_idx/updates, with a star in evaluation."""
    events, before = [], collectives_so_far()

    def listener(name):
        def note(trainer):
            state, star = trainer.state, "" if trainer.training else "*"
            events.append(f"{name}{star}@{trainer.total_steps_done}/{state.batch_idx}/{state.updates_done}")

        return note

    own_events = [name for name in CALLBACK_NAMES if name.startswith(("on_init", "on_train_epoch"))]
    hook = LambdaHook(**{name: listener(name) for name in (*EVENTS, *own_events)})
    trainer = job(name_of(job), hook, at_step(7, send()))
    if fit_until_signalled(trainer):
        trainer = job(name_of(job), hook)
        trainer.fit()
    collectives = collectives_so_far() - before
    keys = keys_of(torch.load(trainer.last_checkpoint, weights_only=True))
    return {"events": " ".join(events), "keys": " ".join(keys), "collectives": collectives, **outcome(trainer)}


def write_in_the_foreground():
    """Or `after_save` would fire at a step that depends on the disk."""
    start = threading.Thread.start

    def start_and_wait(thread):
        start(thread)
        if thread.name == "checkpoint-writer":
            thread.join()

    threading.Thread.start = start_and_wait


def finish(job):
    trainer = job(name_of(job))
    start = trainer.total_steps_done
    trainer.fit()
    return {"from": start, **outcome(trainer)}


def main(command, file=None):
    if PROCESSES > 1:
        dist.init_process_group("gloo")
    if command == "stop":
        for job in STORED[PROCESSES]:
            assert fit_until_signalled(job(name_of(job), at_step(7, send())))
        return
    write_in_the_foreground()
    work, jobs = (trace, TRACED) if command == "trace" else (finish, STORED)
    results = {name_of(job): work(job) for job in jobs[PROCESSES]}
    if os.environ.get("RANK", "0") == "0":
        lines = [
            f' "{name}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in result.items()) + "\n }"
            for name, result in results.items()
        ]
        Path(file).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    arguments, sys.argv[1:] = sys.argv[1:], []
    main(*arguments)
