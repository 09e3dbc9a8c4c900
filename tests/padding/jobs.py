"""Tiny models with rows so ragged that skipping pays, and a padded loop to compare with."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

from tests.kit import make

LENGTHS = [9, 160, 21, 6, 131, 12, 30, 7, 14, 8, 150, 25, 11, 5, 19, 10]
VOCABULARY = 40
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "max_position_embeddings": 192, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"embedding_size": 16, "hidden_dim": 16, "n_inner": 16, "ffn_dim": 16, "word_embed_proj_dim": 16}
SIZES |= {"d_ff": 16, "d_kv": 8, "d_inner": 16, "rotary_dim": 4, "moe_intermediate_size": 16, "pooler_hidden_size": 16}
SIZES |= {"num_local_experts": 2, "num_experts_per_tok": 1, "num_decoder_layers": 1, "decoder_layers": 1}
SIZES |= {"decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
AUTO = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "classes": "AutoModelForSequenceClassification",
    "tags": "AutoModelForTokenClassification",
    "seq2seq": "AutoModelForSeq2SeqLM",
}


def built(family, kind, dropout=0.0, **settings):
    import transformers

    usual = transformers.AutoConfig.for_model(family)
    is_settable = lambda name: not isinstance(getattr(type(usual), name, None), property)  # noqa: E731
    sizes = {name: value for name, value in SIZES.items() if hasattr(usual, name) and is_settable(name)}
    rates = {name: dropout for name, value in vars(usual).items() if "drop" in name and isinstance(value, float)}
    config = transformers.AutoConfig.for_model(
        family, **(sizes | rates | {"num_labels": 3, "decoder_start_token_id": 1} | settings)
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, AUTO[kind]).from_config(config).train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = dropout
    return model


def rows_for(kind, lengths=LENGTHS):
    generator, rows = torch.Generator().manual_seed(0), []
    for length in lengths:
        tokens = torch.cat([torch.randint(3, VOCABULARY, (length - 1,), generator=generator), torch.tensor([2])])
        places = torch.arange(length)
        labels = {
            "causal": tokens.masked_fill(places < length // 2, -100),
            "masked": tokens.masked_fill(places % 4 != 1, -100),
            "classes": tokens[0] % 3,
            "tags": tokens % 3,
            "seq2seq": tokens[-2 - length // 4 :],
        }
        rows.append({"input_ids": tokens, "labels": labels[kind]})
    return rows


def collate(rows, side="right", label_padding=-100):
    tokens, labels = ([row[name] for row in rows] for name in ("input_ids", "labels"))
    tokens = pad_sequence(tokens, True, 0, side)
    labels = pad_sequence(labels, True, label_padding, side) if labels[0].ndim else torch.stack(labels)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


class Own(nn.Module):
    """A classifier as users write them. `pool` turns the hidden states and the mask into a vector for each row."""

    def __init__(self, pool):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.tokens, self.head = nn.Embedding(VOCABULARY, 8, padding_idx=0), nn.Linear(8, 3)
            self.norm = nn.BatchNorm1d(8)
            self.recurrent = nn.GRU(8, 4, batch_first=True, bidirectional=True)
        self.register_buffer("largest", torch.zeros(()))
        self.pool = pool

    def forward(self, input_ids, attention_mask):
        return self.head(self.pool(self, self.tokens(input_ids), attention_mask[..., None]))


def masked_mean(model, hidden, mask):
    return (hidden * mask).sum(1) / mask.sum(1)


def loss_of(model, batch):
    if isinstance(model, Own):
        return F.cross_entropy(model(batch["input_ids"], batch["attention_mask"]), batch["labels"])
    return model(**batch).loss


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach().cpu().float()


def padded_loop(model, rows, size=8, collator=collate):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for first in range(0, len(rows), size):
        loss_of(model, collator(rows[first : first + size])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def job(model, rows, **given):
    settings = {"batch_size": 8, "eval_batch_size": 8, "lr": 0.01, "shuffle": False, "data_collator": collate}
    return make(model, train_dataset=rows, **settings | given)


def count_positions(model):
    """A list that gets the number of tokens of each call of the model."""
    seen = []
    model.register_forward_pre_hook(functools.partial(_note, seen), with_kwargs=True)
    return seen


def _note(seen, module, arguments, keywords):
    seen.append((keywords["input_ids"] if keywords else arguments[0]).numel())


def gap(model, expected, start):
    """Relative to how far the weights have moved."""
    return float((weights_of(model) - weights_of(expected)).norm() / (weights_of(expected) - start).norm())


def main():
    """On two processes."""
    from trainer import Classifier, LanguageModel

    for family, kind, task in [
        ("llama", "causal", LanguageModel()),
        ("llama", "causal", None),
        ("bert", "classes", None),
    ]:
        for cut in ({"batch_size": 8}, {"batch_size": 4, "grad_accum_steps": 2}):
            model, rows = built(family, kind), rows_for(kind)
            start, expected = weights_of(model), padded_loop(model, rows, 16)
            trainer = job(model, rows, task=task or (Classifier() if kind == "classes" else None), **cut)
            trainer.fit()
            assert gap(model, expected, start) < 1e-3
            assert trainer._parts.run.processes.any(trainer._parts.skipper.describe_savings() is not None)


if __name__ == "__main__":
    main()
