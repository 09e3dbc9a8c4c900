"""Jobs on text of uneven length, as Transformers' models and a padding collator make them.

The lengths are log-normal, and spread as those of the functions, docstrings and paragraphs of the Python library.
"""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

NAMES = ("chat", "classes", "seq2seq")
RATE = 0.05


@dataclass
class PaddedJob:
    name: str
    model: nn.Module
    rows: list
    batch_size: int
    accumulation: int
    device: str


def collate(rows):
    def padded(name, value):
        return pad_sequence([torch.tensor(row[name]) for row in rows], True, value)

    has_sequences = isinstance(rows[0]["labels"], list)
    labels = padded("labels", -100) if has_sequences else torch.tensor([row["labels"] for row in rows])
    tokens = padded("input_ids", 0)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": labels}


def make_padded_job(name, device, scale):
    """On a GPU the models have about 100M parameters, and the batches four times the rows."""
    import peft
    import transformers

    is_large = device != "cpu"
    words, width, layers = (32000, 768, 12) if is_large else (4096, 256, 4)
    draw = random.Random(0)

    def text(median, spread, longest):
        length = min(max(round(draw.lognormvariate(0, spread) * median), 4), longest)
        return [draw.randrange(3, words) for _ in range(length)]

    def chat():
        prompt, answer = text(50, 0.8, 256), text(70, 1.0, 256)
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    sizes = {"vocab_size": words, "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // 64}
    if name == "chat":
        config = transformers.LlamaConfig(**sizes, intermediate_size=width * 11 // 4, use_cache=False)
        adapter = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)
        batch_size, accumulation, row = 4, 4, chat
    elif name == "classes":
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(**sizes, **no_dropout, intermediate_size=4 * width, num_labels=4)
        model = transformers.BertForSequenceClassification(config)
        batch_size, accumulation, row = 16, 1, lambda: {"input_ids": text(44, 0.78, 512), "labels": draw.randrange(4)}
    else:
        sizes = {
            "d_model": width,
            "d_ff": 4 * width,
            "num_layers": layers // 2 + (not is_large),
            "num_heads": width // 64,
        }
        config = transformers.T5Config(
            vocab_size=words, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False, **sizes
        )
        model = transformers.T5ForConditionalGeneration(config)
        batch_size, accumulation, row = 8, 1, lambda: {"input_ids": text(91, 0.98, 512), "labels": text(15, 0.58, 128)}
    batch_size *= 4 if is_large else 1
    updates = max(round((20 if is_large else 6) * scale), 1)
    rows = [row() for _ in range(batch_size * accumulation * updates)]
    return PaddedJob(name, model.to(device).train(), rows, batch_size, accumulation, device)
