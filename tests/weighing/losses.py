"""Losses as people write them, each a function of a model and a batch of ragged rows."""

import torch
from torch import nn
from torch.nn import functional as F

CLASS_WEIGHTS = torch.tensor([1.0, 4.0, 0.5], dtype=torch.float64)
LENGTHS = [7, 6, 1, 2, 5, 7, 3, 1, 2, 6, 4]


def model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    network.log_variance = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
    return network


def rows():
    generator = torch.Generator().manual_seed(1)
    size = len(LENGTHS)
    mask = torch.arange(7) < torch.tensor(LENGTHS)[:, None]
    whole = {
        "x": torch.randn(size, 7, 5, generator=generator, dtype=torch.float64),
        "y": torch.randn(size, 7, 3, generator=generator, dtype=torch.float64),
        "tags": torch.randint(3, (size, 7), generator=generator).masked_fill(~mask, -100),
        "kind": torch.randint(3, (size,), generator=generator),
        "rare": torch.tensor([2, -100, -100, -100, -100, -100, 0, 1, -100, -100, 1]),  # some batches have none
        "mask": mask.double(),
    }
    return [{name: each[row] for name, each in whole.items()} for row in range(size)]


def errors(m, b):
    return (m(b["x"]) - b["y"]).square().mean(-1)


def masked(m, b):
    return (errors(m, b) * b["mask"]).sum() / b["mask"].sum()


def tags(m, b, **options):
    return F.cross_entropy(m(b["x"]).flatten(0, 1), b["tags"].flatten(), **options)


def kind(m, b, key="kind"):
    return F.cross_entropy(m(b["x"][:, 0]), b[key])


def in_place(m, b):
    loss = tags(m, b)
    loss += 0.5 * masked(m, b)
    loss /= 3
    return loss


def by_sample(m, b):
    return [F.cross_entropy(m(x), y) for x, y in zip(b["x"], b["tags"], strict=True)]


def by_row(m, b):
    logits = m(b["x"])
    return [F.cross_entropy(logits[row], b["tags"][row]) for row in range(len(logits))]


def penalty(m):
    return sum(each.square().sum() for each in m.parameters())


def focal(m, b):
    each = tags(m, b, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each)[b["tags"].flatten() >= 0].mean()


def ctc(m, b, reduction):
    lengths = b["mask"].sum(1).long()
    scores, targets = m(b["x"]).log_softmax(-1).transpose(0, 1), b["tags"].clamp(min=1)
    return F.ctc_loss(scores, targets, torch.full_like(lengths, 7), (lengths + 1) // 2, reduction=reduction)


def filled(m, b):
    terms = torch.zeros(5, dtype=torch.float64)
    terms[0], terms[1] = kind(m, b), errors(m, b).mean()
    return terms.sum()


def filled_by_sample(m, b):
    each = errors(m, b)
    terms = torch.zeros(len(each), dtype=torch.float64)
    for row in range(len(each)):
        terms[row] = each[row].sum()
    return terms.mean()


LOSSES = {
    "mean over samples": kind,
    "ignored labels": tags,
    "classes on axis 1": lambda m, b: F.cross_entropy(m(b["x"]).transpose(1, 2), b["tags"]),
    "class weights": lambda m, b: tags(m, b, weight=CLASS_WEIGHTS),
    "label smoothing": lambda m, b: tags(m, b, label_smoothing=0.1),
    "a module": lambda m, b: nn.NLLLoss()(m(b["x"]).log_softmax(-1).flatten(0, 1), b["tags"].flatten()),
    "batches without labels": lambda m, b: kind(m, b, "rare"),
    "masked": masked,
    "masked, by a number": lambda m, b: (errors(m, b) * b["mask"]).sum() / int(b["mask"].sum()),
    "masked, clamped": lambda m, b: -torch.sum(-errors(m, b) * b["mask"]) / b["mask"].sum().clamp(min=1),
    "masked, by two means": lambda m, b: (errors(m, b) * b["mask"]).mean() / b["mask"].mean(),
    "divided before the sum": lambda m, b: (errors(m, b) * b["mask"] / b["mask"].sum()).sum(),
    "selected": lambda m, b: F.l1_loss(m(b["x"])[b["mask"] > 0], b["y"][b["mask"] > 0]),
    "selected, Huber": lambda m, b: F.smooth_l1_loss(m(b["x"])[b["mask"] > 0], b["y"][b["mask"] > 0]),
    "selected, binary": lambda m, b: F.binary_cross_entropy_with_logits(
        m(b["x"])[b["mask"] > 0], b["y"][b["mask"] > 0].sigmoid()
    ),
    "focal": focal,
    "mean of each row's mean": lambda m, b: ((errors(m, b) * b["mask"]).sum(1) / b["mask"].sum(1)).mean(),
    "stacked samples": lambda m, b: torch.stack(by_sample(m, b)).mean(),
    "stacked rows": lambda m, b: torch.stack(by_row(m, b)).mean(),
    "added rows": lambda m, b: sum(by_row(m, b)) / len(b["x"]),
    "stacked terms": lambda m, b: torch.stack([tags(m, b), masked(m, b)]).mean(),
    "in place": in_place,
    "sum": lambda m, b: tags(m, b, reduction="sum"),
    "half a sum": lambda m, b: 0.5 * (errors(m, b) * b["mask"]).sum(),
    "sum over the batch's size": lambda m, b: errors(m, b).sum() / len(b["x"]),
    "mean over the batch, then a sum": lambda m, b: errors(m, b).mean(0).sum(),
    "batchmean": lambda m, b: F.kl_div(m(b["x"]).log_softmax(-1), b["y"].softmax(-1), reduction="batchmean"),
    "soft labels": lambda m, b: F.cross_entropy(m(b["x"][:, 0]), b["y"][:, 0].softmax(-1)),
    "CTC mean": lambda m, b: ctc(m, b, "mean"),
    "CTC sum": lambda m, b: ctc(m, b, "sum"),
    "with a penalty": lambda m, b: tags(m, b) + 0.01 * penalty(m),
    "a sum with a penalty": lambda m, b: tags(m, b, reduction="sum") + 0.01 * penalty(m),
    "with an orthogonality penalty": lambda m, b: (
        masked(m, b) + (m[2].weight @ m[2].weight.T - torch.eye(3)).square().sum()
    ),
    "a learnt weight": lambda m, b: torch.exp(-m.log_variance) * masked(m, b) + m.log_variance,
    "divisors in one ratio": lambda m, b: errors(m, b).mean() + 0.1 * kind(m, b),
    "tokens and sentences": lambda m, b: tags(m, b) + 0.5 * kind(m, b),
    "a term that some batches lack": lambda m, b: masked(m, b) + kind(m, b, "rare"),
    "a mean and a sum": lambda m, b: masked(m, b) + 0.1 * errors(m, b).sum(),
    "weighted terms in a stack": lambda m, b: (torch.stack([tags(m, b), kind(m, b)]) * CLASS_WEIGHTS[:2]).sum(),
    "a vector filled with terms": filled,
    "a vector filled for each sample": filled_by_sample,
    "a sum times a reciprocal": lambda m, b: 1 / b["mask"].numel() * errors(m, b).sum(),
    "divided, masked and summed": lambda m, b: (errors(m, b) / b["mask"].sum() * b["mask"]).sum(),
    "with a proximal term": lambda m, b: tags(m, b) + F.mse_loss(m[2].bias, CLASS_WEIGHTS, reduction="sum"),
    "with a group lasso": lambda m, b: tags(m, b) + m[0].weight.norm(dim=0).sum() + m[2].weight[:2].sigmoid().sum(),
    "learnt weights by index": lambda m, b: tags(m, b) * m[2].bias[0].exp() + kind(m, b) * m[2].bias[1].exp(),
    "in float32": lambda m, b: masked(m, b).float().reshape(1),
}
