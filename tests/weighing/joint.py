"""A contrastive job. Run as a script on two processes, it compares itself with one large batch."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from tests.kit import fit, same
from trainer import JointTask

GENERATOR = torch.Generator().manual_seed(0)
PAIRS = TensorDataset(*torch.randn(2, 22, 6, generator=GENERATOR), torch.arange(22) % 20)


class Contrast(JointTask):
    def __init__(self, model):
        self.model = model

    def encode(self, model, batch):
        return F.normalize(model(batch[0])), F.normalize(model(batch[1])), batch[2]

    def joint_loss(self, left, right, groups):
        scores = (left @ right.T * self.model.scale).log_softmax(1)
        return -scores[groups[:, None] == groups].mean()


def encoder(dropout=0.0, most_rows=None):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 4))
    model.scale = nn.Parameter(torch.tensor(3.0))

    def refuse(module, inputs):
        if torch.is_grad_enabled() and len(inputs[0]) > most_rows:
            raise torch.OutOfMemoryError("planted")

    if most_rows:
        model[0].register_forward_pre_hook(refuse)
    return model


def trained(model, **settings):
    return fit(model, task=Contrast(model), train_dataset=PAIRS, shuffle=False, **settings)


def by_hand(size):
    model, losses = encoder(), []
    task, optimizer = Contrast(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in zip(*(each.split(size) for each in PAIRS.tensors), strict=True):
        loss = task.joint_loss(*task.encode(model, batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses += [loss.item()] * len(batch[0])
    return model, sum(losses) / len(losses)


if __name__ == "__main__":
    for size, accumulation in [(10, 1), (5, 2), (3, 3)]:  # the first two end with a borrowed batch
        trainer = trained(encoder(), batch_size=size, grad_accum_steps=accumulation)
        expected, loss = by_hand(2 * size * accumulation)
        same(trainer.model, expected, exact=False)
        assert abs(trainer.history[0]["train"]["loss"] - loss) < 1e-5
