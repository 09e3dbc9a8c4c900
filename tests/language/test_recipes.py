"""The recipes for chat, preferences, rollouts, speech and mixtures, on tiny models."""

import copy
import json
import random
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.kit import ROOT, run, same
from tests.language.chats import conversation, tokenizer
from tests.language.parts import LIBRARIES, llama
from trainer import Rollouts, Trainer

pytestmark = pytest.mark.slow
BY_HAND = ["--config.optimizer=sgd", "--config.lr=0.1", "--config.epochs=1", "--config.dashboard_logger=none"]


def texts(count):
    choose = random.Random(count)
    return ["".join(choose.choices("abc ", k=choose.randint(1, 9))) + "." for _ in range(count)]


def with_rows(rows):
    llama(vocab_size=111, eos_token_id=4, pad_token_id=0).save_pretrained("tiny")
    tokenizer().save_pretrained("tiny")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["rows.jsonl"]


def recordings():
    import soundfile
    import tokenizers
    import transformers

    sizes = {"vocab_size": 111, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 50, "max_target_positions": 80}
    sizes |= {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 4}
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None)
    transformers.WhisperForConditionalGeneration(config).save_pretrained("tiny")
    transformers.WhisperFeatureExtractor(feature_size=4, chunk_length=1).save_pretrained("tiny")
    words = tokenizer()
    ends = [("<s>", 1), ("<|im_end|>", 4)]
    words.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A <|im_end|>", None, ends)
    words.save_pretrained("tiny")
    Path("sounds").mkdir()
    for number, text in enumerate(texts(22)):
        soundfile.write(f"sounds/{number}.wav", np.sin(np.arange(8000) * (number + 1) / 50), 16000)
        Path(f"sounds/{number}.txt").write_text(text)
    return ["sounds"]


def corpora():
    with_rows([])
    Path("prose.txt").write_text("\n".join(texts(14)))
    Path("code.txt").write_text("\n".join(texts(3)))
    return ["prose.txt", "code.txt", "--shares", "3", "1"]


def own_loss(model, batch):
    return model(**batch).loss


def preference_loss(model, batch):
    def scores():
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].log_softmax(-1)
        labels = batch["labels"][:, 1:]
        return (logits.gather(2, labels.clamp(0)[..., None])[..., 0] * (labels >= 0)).sum(1).view(2, -1)

    with torch.no_grad(), model.disable_adapter():
        reference = scores()
    chosen, rejected = scores() - reference
    return F.softplus(0.1 * (rejected - chosen)).mean()


def next_token_loss(model, batch):
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    return model(tokens, mask, labels=tokens.masked_fill(mask == 0, -100)).loss


RECIPES = {
    "finetune_chat": (lambda: with_rows(conversation("q", a, a, a * 2) for a in texts(22)), own_loss),
    "prefer_with_dpo": (
        lambda: with_rows({"prompt": a, "chosen": a, "rejected": "no"} for a in texts(22)),
        preference_loss,
    ),
    "reinforce_with_grpo": (lambda: with_rows({"question": a, "answer": a[0]} for a in texts(7)), None),
    "finetune_whisper": (recordings, own_loss),
    "train_on_a_mixture": (corpora, next_token_loss),
}


def cook(name, flags, monkeypatch):
    monkeypatch.setattr("sys.argv", [name, *flags, "--model", "tiny"])
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.fixture
def starts(monkeypatch):
    """The model as each `fit` has found it."""
    models, real = [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda trainer: (models.append(copy.deepcopy(trainer.model)), real(trainer)))
    return models


def descend(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


@pytest.mark.parametrize("name", [name for name, (_, loss) in RECIPES.items() if loss])
def test_it_equals_a_loop_on_whole_batches(name, monkeypatch, starts, warnings_of):
    prepare, loss_of = RECIPES[name]
    trainer = cook(name, [*prepare(), *BY_HAND, "--config.shuffle=false"], monkeypatch)["trainer"]
    expected, loader = starts[0].train(), trainer.train_loader
    rows = [loader.dataset[index] for index in range(len(loader.dataset))]
    for first in range(0, len(rows), 8):
        descend(expected, loss_of(expected, loader.collate_fn(rows[first : first + 8])))
    same(trainer.model, expected, exact=False)
    assert trainer.state.updates_done > 1 and warnings_of() == []
    if name == "train_on_a_mixture":
        assert {"prose_loss", "code_loss"} < trainer.history[0]["train"].keys()


def test_so_does_grpo_on_the_answers_that_it_has_drawn(monkeypatch, starts, warnings_of):
    def keeping(rollouts, prompts, generate, reuse):
        real(rollouts, prompts, lambda *given: (made.append(generate(*given)), made[-1])[1], reuse=reuse)

    made, real = [], Rollouts.__init__
    monkeypatch.setattr(Rollouts, "__init__", keeping)
    names = cook("reinforce_with_grpo", [*RECIPES["reinforce_with_grpo"][0](), *BY_HAND], monkeypatch)
    expected = starts[0]
    for window in (made[:2], made[2:]):
        for batch in window:  # so they were drawn from the latest weights
            same(names["log_probabilities"](expected, batch), batch["when_sampled"], exact=False)
        counts = [each["is_answer"].sum() for each in window]
        for _ in range(2):
            losses = [names["step"](each, SimpleNamespace(model=expected))["loss"] for each in window]
            descend(expected, sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts))
    same(names["trainer"].model, expected, exact=False)
    assert len(made) == 4 and any(each["advantages"].any() for each in made) and warnings_of() == []


@pytest.mark.preloaded(*LIBRARIES)
@pytest.mark.parametrize("name", RECIPES)
def test_it_is_the_same_after_a_kill_and_the_check_finds_nothing(name, monkeypatch):
    flags = [*RECIPES[name][0](), "--config.save_step=2", "--config.dashboard_logger=none"]
    path, unbroken = ROOT / "examples" / f"{name}.py", cook(name, [*flags, "--config.run_name=whole"], monkeypatch)
    killing = "import runpy, os, trainer; trainer.Trainer._at_safe_point = lambda self, source, real="
    killing += "trainer.Trainer._at_safe_point: (real(self, source), self.total_steps_done == 2 and "
    killing += f"(self.save_checkpoint(), os.kill(os.getpid(), 9)))[0]; runpy.run_path({str(path)!r})"
    run([sys.executable, "-c", killing, *flags, "--model", "tiny"], status=-signal.SIGKILL)
    continued = cook(name, flags, monkeypatch)["trainer"]
    same(continued.model, unbroken["trainer"].model)
    assert continued.history == unbroken["trainer"].history
    run([sys.executable, "-m", "trainer.cli", "check", "--updates", 3, path, *flags, "--model", "tiny"])
