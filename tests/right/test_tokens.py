"""Which label each position of a language model is trained and measured on."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.kit import fit, make, same
from trainer import LanguageModel, SettingError

TEXT = torch.randint(2, 11, (4, 9), generator=torch.Generator().manual_seed(0))
INPUTS, NEXT = TEXT[:, :-1], TEXT[:, 1:]
HIDDEN = torch.arange(8).expand(4, 8) % 3 == 1
ANSWER = (torch.arange(8) >= torch.tensor([[2], [5], [6], [3]])).long()
FOLLOWING = F.pad(INPUTS[:, 1:], (0, 1), value=-100)
ANSWERED = F.pad(INPUTS.masked_fill(ANSWER == 0, -100)[:, 1:], (0, 1), value=-100)

# The batch, and what each position is to predict
FORMS = {
    "the inputs": ({"input_ids": INPUTS, "labels": INPUTS}, FOLLOWING),
    "none": ({"input_ids": INPUTS}, FOLLOWING),
    "a masked prompt": ({"input_ids": INPUTS, "labels": INPUTS.masked_fill(ANSWER == 0, -100)}, ANSWERED),
    "assistant_masks": ({"input_ids": INPUTS, "assistant_masks": ANSWER}, ANSWERED),
    "completion_mask beside labels": ({"input_ids": INPUTS, "labels": INPUTS, "completion_mask": ANSWER}, ANSWERED),
    "shifted": ({"input_ids": INPUTS, "labels": NEXT}, NEXT),
    "shifted and padded": ({"input_ids": INPUTS, "labels": FOLLOWING}, FOLLOWING),
    "masked": (
        {"input_ids": INPUTS.masked_fill(HIDDEN, 1), "labels": INPUTS.masked_fill(~HIDDEN, -100)},
        INPUTS.masked_fill(~HIDDEN, -100),
    ),
    "tags": ({"input_ids": INPUTS, "labels": INPUTS % 2}, INPUTS % 2),
}
CAUSAL = [name for name in FORMS if name not in ("masked", "tags")]


class Bigram(nn.Embedding):
    def forward(self, input_ids):
        return super().forward(input_ids)


def of_transformers(name):
    import transformers

    sizes = {
        "vocab_size": 11,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    if name == "LlamaForCausalLM":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return getattr(transformers, name)(config)


def check(model, form, **given):
    batch, targets = FORMS[form]
    plain = copy.deepcopy(model)
    outputs = plain(batch["input_ids"])
    logits = getattr(outputs, "logits", outputs)
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    rows = [{key: value[row] for key, value in batch.items()} for row in range(4)]
    trainer = make(model, **given, train_dataset=rows, batch_size=1, grad_accum_steps=4, metrics=["accuracy"])
    accuracy = (logits.argmax(-1) == targets)[targets != -100].float().mean()
    before = trainer.evaluate(rows)
    trainer.fit()
    same(model, plain, exact=False)
    for means in (before, trainer.history[0]["train"]):
        assert (means["loss"], means["accuracy"]) == pytest.approx((loss.item(), accuracy.item()), abs=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_a_plain_model(form, warnings_of):
    check(Bigram(11, 11), form, task=LanguageModel())
    assert warnings_of() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("LlamaForCausalLM", each) for each in CAUSAL),
        ("BertForMaskedLM", "masked"),
        ("BertForTokenClassification", "tags"),
    ],
)
def test_a_model_of_transformers(name, form):
    check(of_transformers(name), form, task=LanguageModel())


@pytest.mark.slow
@pytest.mark.parametrize("form", ["the inputs", "a masked prompt", "shifted"])
def test_a_criterion_on_a_causal_model_gets_the_next_tokens(form):
    check(of_transformers("LlamaForCausalLM"), form, criterion=nn.CrossEntropyLoss())


def test_labels_that_mostly_equal_the_inputs_need_a_statement():
    batch, model = (INPUTS.masked_fill(HIDDEN, 1), INPUTS), Bigram(11, 11)
    with pytest.raises(SettingError, match="shifted=False"):
        fit(model, task=LanguageModel(), train_loader=[batch])
    for shifted, targets in ((True, INPUTS), (False, FOLLOWING)):
        loss = make(model, task=LanguageModel(shifted=shifted), eval_loader=[batch]).evaluate()["loss"]
        assert loss == pytest.approx(F.cross_entropy(model(batch[0]).flatten(0, 1), targets.flatten()).item())


@pytest.mark.parametrize("pairs_them", [False, True])
def test_a_metric_object_sees_each_prediction_with_its_label_whoever_shifts(pairs_them):
    from torchmetrics.text import Perplexity

    def step(batch, trainer):
        logits = trainer.model(batch)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())
        return {
            "loss": loss,
            **({"logits": logits[:, :-1], "labels": batch[:, 1:]} if pairs_them else {"logits": logits}),
        }

    for how in ({}, {"eval_step": step}):
        means = make(
            Bigram(11, 11), task=LanguageModel(), metrics={"own": Perplexity()}, eval_loader=[INPUTS], **how
        ).evaluate()
        assert means["own"] == pytest.approx(means["perplexity"], rel=1e-4)
