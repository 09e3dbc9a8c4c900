"""Costs that must not grow faster than the job."""

import itertools
import statistics
import time

import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainer import Regressor, Trainer, TrainerConfig
from trainer.hooks import LambdaHook


def small_trainer(folder, samples, model=None, hooks=(), **settings):
    config = TrainerConfig(**{"epochs": 1, "batch_size": 8, "dashboard_logger": "none", "device": "cpu", **settings})
    given = {"task": Regressor(), "train_dataset": TensorDataset(*samples), "parse_command_line_args": False}
    return Trainer(None, config, folder, model=model or nn.Linear(4, 1), hooks=hooks, **given)


def random_samples(count):
    inputs = torch.rand(count, 4)
    return inputs, inputs.sum(1)


def median_ms(marks):
    return 1000 * statistics.median(later - earlier for earlier, later in itertools.pairwise(marks))


def long_history(folder):
    """Processor time, since the file is written by a thread."""
    marks = []

    def after_epoch(trainer):
        marks.append(time.process_time())
        trainer.config.save_best_after = 0 if len(marks) < 30 else 2970

    hook = LambdaHook(after_epoch=after_epoch)
    small_trainer(folder, random_samples(8), hooks=[hook], epochs=3000, optimizer="sgd", lr=1e-4).fit()
    return f"{median_ms(marks[:20]):.1f} ms at epoch 10, {median_ms(marks[-20:]):.1f} ms at epoch 3,000"


def many_names(folder):
    def seconds(count):
        hook = LambdaHook(after_step=lambda t: t.log({f"name_{t.total_steps_done}": 1.0}, t.total_steps_done))
        trainer = small_trainer(folder, random_samples(8 * count), hooks=[hook])
        began = time.perf_counter()
        trainer.fit()
        return time.perf_counter() - began

    few, many = (statistics.median(seconds(count) for _ in range(5)) for count in (50, 500))
    return f"{few:.2f} s for 50, {many:.2f} s for 500 ({many / few:.0f} times)"


def constant_buffer(folder):
    def update_ms(megabytes):
        model, marks = nn.Linear(4, 1), []
        model.register_buffer("table", torch.ones(megabytes << 18))
        hook = LambdaHook(after_step=lambda _: marks.append(time.perf_counter()))
        small_trainer(folder, random_samples(8 * 2000), model, [hook]).fit()
        return 1000 * (marks[-1] - marks[0]) / (len(marks) - 1)

    return f"{update_ms(256):.2f} ms with 256 MB, {update_ms(0):.2f} ms with none"


def epoch_order(folder):
    samples = torch.zeros(1, 4).expand(10**7, 4), torch.zeros(1).expand(10**7)

    def gained_mb(shuffle):
        memory = [psutil.Process().memory_info().rss]
        hook = LambdaHook(after_step=lambda _: memory.append(psutil.Process().memory_info().rss))
        small_trainer(folder, samples, hooks=[hook], batch_size=32, max_updates=1, shuffle=shuffle).fit()
        return (memory[1] - memory[0]) / 2**20

    return f"{gained_mb(False):+.0f} MB in order, {gained_mb(True):+.0f} MB shuffled"


MEASURES = {
    "An epoch that saves a best model": long_history,
    "A run with a new metric name at each step": many_names,
    "An update beside a constant buffer": constant_buffer,
    "The order of 10,000,000 samples": epoch_order,
}
