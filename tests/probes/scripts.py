"""Small scripts as users write them, and the `trainer` command as a function."""

import contextlib
import io
import json
import textwrap
from pathlib import Path

from trainer import cli

TEMPLATE = """
import torch
from torch import nn
from torch.nn import functional as F
from trainer import *
from trainer.hooks import *


def rows(count, seed):
    source = torch.Generator().manual_seed(seed)
    return [(torch.randn(4, generator=source), index % 3) for index in range(count)]


args = TrainerArgs()
config = TrainerConfig(run_name="job", epochs=2, batch_size=4, lr=0.01, dashboard_logger="none")
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
job = dict(task=Classifier(), train_dataset=rows(64, 0), eval_dataset=rows(8, 1))
{changes}
trainer = Trainer(args, config, model=model, **job)
try:
    trainer.fit()
finally:
    open("after_fit", "w").close()
"""


def write_script(changes="", seeded=False):
    text = TEMPLATE.format(changes=textwrap.dedent(changes))
    Path("train.py").write_text(text.replace("args = ", "torch.manual_seed(0)\nargs = ", 1) if seeded else text)
    return "train.py"


def command(*words):
    """The exit status, what was printed, and what was complained of."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main([str(word) for word in words])
    return status, out.getvalue(), errors.getvalue()


def answer(name, *words, status=0):
    actual, out, errors = command(name, "--json", *words)
    assert actual == status, (out, errors)
    return json.loads(out)


def check(*words, status=0):
    return {each["name"]: each for each in answer("check", *words, status=status)["checks"]}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
