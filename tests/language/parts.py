"""Tiny models of Transformers and PEFT, their data, and a hand-written loop for them."""

import random

import torch
from torch.nn import functional as F

LIBRARIES = (  # for the mark `preloaded`
    "datasets",
    "peft",
    "torchmetrics",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
)
WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]


def llama(seed=0, **sizes):
    from transformers import LlamaConfig, LlamaForCausalLM

    usual = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return LlamaForCausalLM(LlamaConfig(**{**usual, "num_attention_heads": 2, **sizes}))


def lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **settings)
        return get_peft_model(model, config)


def on_meta(build, *arguments, **settings):
    with torch.device("meta"):
        return build(*arguments, **settings)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 16, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def tokenizer():
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<end>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>")


def texts(count=22, seed=0):
    """Lists of 2 to 9 tokens."""
    choose = random.Random(seed)
    return [choose.choices(range(2, 16), k=choose.randint(2, 9)) for _ in range(count)]


def padded(rows, value=0):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)


def collate(rows):
    return {"input_ids": padded(rows), "attention_mask": padded(rows).ne(0).long()}


def collate_pairs(rows):
    return {**collate(rows), "labels": padded([[*row[:3], 1] for row in rows], -100)}


def batches_of(rows, size, collator=collate):
    return [collator(rows[first : first + size]) for first in range(0, len(rows), size)]


def next_token_loss(model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return F.cross_entropy(model(**batch).logits[:, :-1].transpose(1, 2), labels[:, 1:])


def trained_by_hand(model, batches, loss=next_token_loss, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def stream(kind, count=48):
    """A `datasets` stream of numbered samples."""
    import datasets

    def numbers(first):
        return datasets.Dataset.from_dict({"i": list(range(first, first + count))}).to_iterable_dataset(num_shards=4)

    kinds = {
        "plain": lambda: numbers(0),
        "mapped": lambda: numbers(0).map(lambda row: {"i": row["i"] + 1000 * random.randrange(100)}),
        "batched map": lambda: numbers(0).map(lambda rows: {"i": rows["i"][1:]}, batched=True, batch_size=5),
        "shuffled": lambda: numbers(0).shuffle(seed=0, buffer_size=10),
        "shuffled and mapped": lambda: numbers(0).shuffle(seed=0, buffer_size=10).map(lambda row: row),
        "interleaved": lambda: datasets.interleave_datasets([numbers(0), numbers(100)], [0.7, 0.3], seed=0),
    }
    return kinds[kind]()


class Numbered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, i):
        return {"loss": (self.weight - i.float().sin()).square().mean()}
