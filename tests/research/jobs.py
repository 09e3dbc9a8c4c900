"""A job with a momentum teacher, a replay buffer, timm's schedule and an evaluation of its own, and two optimizers.

As a script, it tries them on two processes.
"""

import copy

import torch
from torch.nn import functional as F

from tests import stand_ins
from tests.kit import Gan, chunks, data, files, fit, net, same
from trainer import Classifier
from trainer.hooks import EMAHook, LambdaHook


class Memory:
    def __init__(self):
        self.last = torch.zeros(4)

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last = state["last"]


def everything(**more):
    model, memory = net(0.2, norm=True), Memory()
    teacher = copy.deepcopy(model).requires_grad_(False)

    def step(batch, trainer):
        inputs = batch[0] + memory.last
        memory.last = batch[0].mean(0) if trainer.training else memory.last
        return {
            "loss": F.mse_loss(logits := model(inputs), teacher(inputs)) + F.cross_entropy(logits, batch[1]),
            "logits": logits,
        }

    def follow(trainer):
        for own, students in zip(teacher.parameters(), model.parameters(), strict=True):
            own.lerp_(students.detach(), 0.1)

    def measure(trainer):
        trainer.log_images("weights", model[0].weight)
        trainer.dashboard_logger.writer.add_text("note", "text", 0)
        return {"size": model[0].weight.norm(), "spread": trainer.predict(data()).std() + torch.rand(())}

    optimizer = torch.optim.SGD(stand_ins.layer_groups(model, 0.5), lr=0.1)
    given = {"train_step": step, "train_dataset": data(24), "eval_dataset": data(), "evaluate_fn": measure}
    given |= {"optimizer": optimizer, "lr_scheduler": stand_ins.CosineLRScheduler(optimizer, 12, 2, 0.01, False)}
    given |= {"stateful": {"teacher": teacher, "memory": memory}, "metrics": {"rows": lambda x, y: len(x)}}
    hooks = [LambdaHook(after_update=follow), EMAHook(0.5, module=model[0])]
    trainer = fit(model, **given, hooks=hooks, epochs=2, target_loss="size", target_mode="min", **more)
    return trainer, teacher


def continues_exactly():
    unbroken, its_teacher = everything(save_step=1, save_n_checkpoints=0)
    for step in files(unbroken)[:-1:2]:
        continued, teacher = everything(continue_path=str(unbroken.output_path / f"checkpoint_{step}.pth"), branch=True)
        same(
            [continued.model.state_dict(), teacher.state_dict()],
            [unbroken.model.state_dict(), its_teacher.state_dict()],
        )
        assert continued.history == unbroken.history
    assert unbroken.history[-1]["eval"]["rows"] == 22


def gan_by_hand(every, size, accumulation, epochs=2):
    """The critic steps before the generator's loss on an update's last batch is computed."""
    model = Gan()
    optimizers, parts = model.get_optimizer(), [model.critic, model.generator]
    batches = chunks(data(24), size) * epochs
    for updates, first in enumerate(range(0, len(batches), accumulation), 1):
        for place, batch in enumerate(batches[first : first + accumulation]):
            for index in (each for each in (0, 1) if updates % every[each] == 0):
                loss = model.train_step(batch, None, index)[1]["loss"] / accumulation
                loss.backward(inputs=list(parts[index].parameters()))
                if place == accumulation - 1:
                    optimizers[index].step()
                    optimizers[index].zero_grad()
    return model


def gan(**more):
    return fit(Gan(), **{"train_dataset": data(24), "shuffle": False, "epochs": 2, "optimizer_every": [1, 3]} | more)


def two_on_one_task(**more):
    model = net()
    optimizers = [torch.optim.SGD(model[place].parameters(), lr=0.1) for place in (0, -1)]
    given = {"task": Classifier(), "optimizer": optimizers, "train_dataset": data(24), "shuffle": False}
    return fit(model, **given, **more).model


def two_by_hand(every, size):
    model = net()
    for update, batch in enumerate(chunks(data(24), size), 1):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        for layer in (layer for layer, gap in zip((model[0], model[-1]), every, strict=True) if update % gap == 0):
            torch.optim.SGD(layer.parameters(), lr=0.1).step()
        model.zero_grad()
    return model


if __name__ == "__main__":
    continues_exactly()
    same(gan().model, gan_by_hand([1, 3], 8, 1), exact=False)
    for gaps in ([1, 2], [2, 1]):
        same(two_on_one_task(optimizer_every=gaps), two_by_hand(gaps, 8), exact=False)
