"""Labels, and what a loss is divided by."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from tests.kit import data, fit, make, net, same
from trainer import Classifier, LanguageModel
from trainer.tasks import count_labels

X = data(16).tensors[0]
UNEVEN = torch.tensor([2] * 4 + [0, 1] * 6)
WEIGHT = torch.tensor([1.0, 2.0, 20.0])


def stepped(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


@pytest.mark.parametrize(
    ("criterion", "labels"),
    [
        (nn.CrossEntropyLoss(weight=WEIGHT), UNEVEN),
        (nn.CrossEntropyLoss(weight=WEIGHT, ignore_index=1, label_smoothing=0.1), UNEVEN),
        (nn.CrossEntropyLoss(ignore_index=255), UNEVEN.index_fill(0, torch.arange(1, 8), 255)),
        (nn.NLLLoss(ignore_index=0), UNEVEN),
        (F.cross_entropy, UNEVEN.index_fill(0, torch.arange(3), -100)),
        (functools.partial(F.cross_entropy, weight=WEIGHT), UNEVEN),
        (nn.CrossEntropyLoss(reduction="sum"), UNEVEN),
        (nn.MSELoss(reduction="sum"), X[:, :3]),
    ],
)
def test_torchs_criteria_accumulate_to_the_large_batch(criterion, labels, warnings_of):
    samples, expected = TensorDataset(X, labels), net()
    loss = criterion(expected(X), labels)
    trainer = make(
        net(), criterion=criterion, train_dataset=samples, shuffle=False, grad_accum_steps=4, eval_batch_size=3
    )
    assert trainer.evaluate(samples)["loss"] == pytest.approx(loss.item())
    trainer.fit()
    same(trainer.model, stepped(expected, loss), exact=False)
    assert (trainer.history[0]["train"]["loss"], warnings_of()) == (pytest.approx(loss.item()), [])


def test_class_weights_behind_a_step_of_the_users_count_too():
    step = {"train_step": lambda batch, trainer: {"loss": trainer.criterion(trainer.model(batch[0]), batch[1])}}
    job = {"criterion": nn.CrossEntropyLoss(weight=WEIGHT), "train_dataset": data(), "shuffle": False}
    same(fit(net(), **step, **job, grad_accum_steps=3).model, fit(net(), **job, batch_size=12).model, exact=False)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_one_logit_ignores_the_label_too(dtype):
    labels = (UNEVEN % 2).index_fill(0, torch.arange(1, 6), -100).to(dtype)
    model, kept = nn.Linear(4, 1), labels >= 0
    expected = copy.deepcopy(model)
    logits = expected(X[kept])[:, 0]
    loss = F.binary_cross_entropy_with_logits(logits, labels[kept].float())
    means = fit(model, task=Classifier(), train_dataset=TensorDataset(X, labels), grad_accum_steps=4).history[0][
        "train"
    ]
    same(model, stepped(expected, loss), exact=False)
    accuracy = ((logits > 0) == labels[kept]).float().mean()
    assert (means["loss"], means["accuracy"]) == pytest.approx((loss.item(), accuracy.item()))


class TwoInputs(nn.Linear):
    def forward(self, x, scale):
        return super().forward(x) * scale[:, None]


def test_labels_after_several_inputs_serve_the_loss_the_weight_and_the_metrics():
    labels, model = UNEVEN.index_fill(0, torch.arange(3), -100), TwoInputs(4, 3)
    logits = model(X, X[:, 0])
    expected = {
        "loss": F.cross_entropy(logits, labels).item(),
        "accuracy": (logits.argmax(1) == labels).sum().item() / 13,
    }
    step = {"eval_step": lambda batch, _: {"loss": F.cross_entropy(y := model(*batch[:2]), batch[2]), "logits": y}}
    for how in ({}, step):
        trainer = make(model, task=Classifier(), eval_batch_size=4, **how)
        assert trainer.evaluate(TensorDataset(X, X[:, 0], labels)) == pytest.approx(expected)


class Margin(nn.Linear):
    """Uses the labels for its logits, and adds a term of its own to the loss."""

    def forward(self, x, labels=None):
        logits = super().forward(x) - (0 if labels is None else F.one_hot(labels, 3))
        penalty = self.weight.square().mean()
        return {
            "logits": logits,
            "penalty": penalty,
            "loss": None if labels is None else F.cross_entropy(logits, labels) + penalty,
        }


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_a_task_leaves_the_model_its_labels_and_its_loss(smoothing, warnings_of):
    model = Margin(4, 3)
    expected, batch = copy.deepcopy(model), {"x": X, "labels": UNEVEN}
    trainer = fit(model, task=Classifier(smoothing), train_loader=[batch])
    outputs = expected(**batch)
    loss = F.cross_entropy(outputs["logits"], UNEVEN, label_smoothing=smoothing) + outputs["penalty"]
    same(model, stepped(expected, loss), exact=False)
    assert trainer.history[0]["train"]["penalty"] == outputs["penalty"].item()
    same(
        trainer.predict([{"x": x, "labels": y} for x, y in zip(X, UNEVEN, strict=True)])["logits"],
        model(X)["logits"].detach(),
    )
    assert warnings_of() == []


TOKENS = torch.arange(24).view(4, 6) % 11


@pytest.mark.slow
@pytest.mark.parametrize("form", ["labels", "no labels", "bare", "lora"])
def test_a_mixture_of_experts_keeps_its_auxiliary_loss(form, warnings_of):
    from peft import LoraConfig, get_peft_model
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_local_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, output_router_logits=True, router_aux_loss_coef=1.0))
    if form == "lora":
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM"))
    expected = copy.deepcopy(model)
    batch = {"labels": {"input_ids": TOKENS, "labels": TOKENS}, "bare": TOKENS}.get(form, {"input_ids": TOKENS})
    trainer, outputs = fit(model, task=LanguageModel(), train_loader=[batch]), expected(TOKENS, labels=TOKENS)
    same(model, stepped(expected, outputs.loss))
    assert (trainer.history[0]["train"]["aux_loss"], warnings_of()) == (outputs.aux_loss.item(), [])


@pytest.mark.slow
def test_an_encoder_decoder_gets_its_labels_and_counts_them_all():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 11, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))
    expected, labels = (
        copy.deepcopy(model),
        TOKENS.masked_fill(torch.arange(6) > torch.tensor([[0], [1], [5], [4]]), -100),
    )
    rows = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, labels, strict=True)]
    fit(model, task=LanguageModel(), train_dataset=rows, batch_size=2, grad_accum_steps=2, shuffle=False)
    same(model, stepped(expected, expected(input_ids=TOKENS, labels=labels).loss), exact=False)


@pytest.mark.slow
def test_one_logit_of_a_transformers_classifier_is_no_regression(warnings_of):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {
        "vocab_size": 11,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model, labels = BertForSequenceClassification(BertConfig(**sizes, num_labels=1)).eval(), torch.tensor([0, 1, 1, 0])
    loss = make(model, task=Classifier(), eval_loader=[{"input_ids": TOKENS, "labels": labels}]).evaluate()["loss"]
    assert loss == pytest.approx(F.binary_cross_entropy_with_logits(model(TOKENS).logits[:, 0], labels.float()).item())
    assert warnings_of() == []


class Tokens(nn.Module):
    def __init__(self, shifts, penalty):
        super().__init__()
        self.table, self.shifts, self.penalty = nn.Embedding(11, 11), shifts, penalty

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        pair = (logits[:, :-1], labels[:, 1:]) if self.shifts else (logits, labels)
        own = F.cross_entropy(pair[0].flatten(0, 1), pair[1].flatten())
        return {"logits": logits, "loss": own + self.penalty * self.table.weight.square().mean()}


@pytest.mark.parametrize("shifts", [False, True])
@pytest.mark.parametrize("penalty", [0.0, 0.5])
def test_a_language_model_learns_the_next_token_whether_or_not_it_shifts(shifts, penalty, warnings_of):
    model = Tokens(shifts, penalty)
    expected = copy.deepcopy(model)
    expected.shifts = True
    fit(model, task=LanguageModel(), train_loader=[{"input_ids": TOKENS}])
    same(model, stepped(expected, expected(TOKENS, TOKENS)["loss"]), exact=False)
    assert warnings_of() == []


@pytest.mark.slow
def test_barts_decoder_learns_the_next_token():
    from transformers import BartConfig, BartForCausalLM

    sizes = {"vocab_size": 11, "d_model": 8, "decoder_layers": 1, "decoder_ffn_dim": 8, "decoder_attention_heads": 2}
    model = BartForCausalLM(BartConfig(**sizes, dropout=0.0))
    expected = copy.deepcopy(model)
    fit(model, task=LanguageModel(), train_loader=[{"input_ids": TOKENS}])
    loss = F.cross_entropy(expected(TOKENS).logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten())
    same(model, stepped(expected, loss), exact=False)


@pytest.mark.parametrize("settings", [{"weight": WEIGHT}, {"reduction": "sum"}])
def test_the_settings_of_a_subclass_of_a_criterion_count_too(settings):
    class Tempered(nn.CrossEntropyLoss):
        def forward(self, logits, labels):
            return super().forward(logits / 2, labels)

    job = {"criterion": Tempered(**settings), "train_dataset": data(), "shuffle": False}
    same(fit(net(), **job, grad_accum_steps=2).model, fit(net(), **job, batch_size=8).model, exact=False)


@pytest.mark.parametrize("ignored", [-100, 0, 256])
@pytest.mark.parametrize("values", [[], [1, 2], [0, -100, 256, 1], [1 << 56, 1 << 40], [-100, 1] * 400])
def test_labels_are_counted_however_they_lie_in_memory(values, ignored):
    labels = torch.tensor(values, dtype=torch.int64)
    for view in (labels, labels[1:], labels[::2], labels[:1].expand(3, -1)):
        assert count_labels(view, ignored) == (view != ignored).sum()
