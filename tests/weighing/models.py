"""Tiny models of Transformers that bring their own loss, each with ragged rows."""

import torch
import transformers as T

LENGTHS = torch.tensor([8, 7, 3, 4, 6, 8, 3, 3, 4, 7, 5])
ROWS = len(LENGTHS)
MASK = (torch.arange(8) < LENGTHS[:, None]).long()
BERT = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
LLAMA = BERT | {"num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0}
BART = {"vocab_size": 20, "d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8}
BART |= {"decoder_ffn_dim": 8, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
STARTS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SPEECH = BERT | {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [4], "num_conv_pos_embeddings": 4}
SPEECH |= {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0, "layerdrop": 0.0}
VIT = {key: value for key, value in BERT.items() if key != "vocab_size"} | {"image_size": 8, "patch_size": 4}


def text():
    return {"input_ids": torch.randint(3, 20, (ROWS, 8)) * MASK, "attention_mask": MASK}


def causal():
    batch = text()
    return batch | {"labels": batch["input_ids"].masked_fill(MASK == 0, -100)}


def targets(classes=20):
    return torch.randint(1, classes, (ROWS, 8)).masked_fill(MASK.flip(0) == 0, -100)


def masked():
    labels = torch.randint(3, 20, (ROWS, 8)).masked_fill((MASK == 0) | (torch.rand(ROWS, 8) < 0.6), -100)
    return text() | {"labels": labels}


def answers():
    starts = torch.randint(3, (ROWS,))
    return text() | {"start_positions": starts, "end_positions": starts + torch.tensor([0, 20, 1] * 4)[:ROWS]}


def choices():
    return {name: torch.stack([each, each.roll(1, 0)], 1) for name, each in text().items()} | classes(2)


def classes(count=3):
    return {"labels": torch.randint(count, (ROWS,))}


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 8, 8)}


def sound():
    return {"input_values": torch.randn(ROWS, 60), "labels": targets()}


def pixels():
    labels = torch.randint(3, (ROWS, 8, 8)).masked_fill(MASK[:, :, None] == 0, 255)
    return images() | {"labels": labels}


SEGFORMER = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "patch_sizes": [3]}
SEGFORMER |= {"strides": [2], "num_attention_heads": [2], "mlp_ratios": [1], "decoder_hidden_size": 8}
T5 = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, **STARTS}
WHISPER = BART | STARTS | {"num_mel_bins": 4, "max_source_positions": 5, "max_target_positions": 8}
WHISPER |= {"begin_suppress_tokens": None}

KINDS = {
    "GPT2LMHeadModel": ({"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 2, **STARTS}, causal),
    "LlamaForCausalLM": (LLAMA, causal),
    "Qwen2ForCausalLM": (LLAMA, causal),
    "Gemma2ForCausalLM": (LLAMA, causal),
    "MixtralForCausalLM": (LLAMA | {"num_local_experts": 2, "num_experts_per_tok": 1}, causal),
    "OPTForCausalLM": (BERT | {"ffn_dim": 8, "word_embed_proj_dim": 8}, causal),
    "BartForCausalLM": (BART, causal),
    "BertForMaskedLM": (BERT, masked),
    "RobertaForMaskedLM": (BERT, masked),
    "BertForPreTraining": (BERT, lambda: masked() | {"next_sentence_label": classes(2)["labels"]}),
    "ElectraForPreTraining": (BERT | {"embedding_size": 8}, lambda: text() | {"labels": torch.randint(2, (ROWS, 8))}),
    "BertForTokenClassification": (BERT | {"num_labels": 3}, lambda: text() | {"labels": targets(3)}),
    "LlamaForTokenClassification": (LLAMA | {"num_labels": 3}, lambda: text() | {"labels": targets(3)}),
    "BertForQuestionAnswering": (BERT, answers),
    "BertForMultipleChoice": (BERT, choices),
    "BertForSequenceClassification": (BERT | {"num_labels": 3}, lambda: text() | classes()),
    "RobertaForSequenceClassification": (BERT | {"num_labels": 1}, lambda: text() | {"labels": torch.randn(ROWS)}),
    "T5ForConditionalGeneration": (T5, lambda: text() | {"labels": targets()}),
    "BartForConditionalGeneration": (BART, lambda: text() | {"labels": targets()}),
    "WhisperForConditionalGeneration": (
        WHISPER,
        lambda: {"input_features": torch.randn(ROWS, 4, 10), "labels": targets()},
    ),
    "Wav2Vec2ForCTC": (SPEECH, sound),
    "HubertForCTC": (SPEECH | {"ctc_loss_reduction": "mean"}, sound),
    "ViTForImageClassification": (VIT | {"num_labels": 3}, lambda: images() | classes()),
    "ViTForMaskedImageModeling": (
        VIT | {"encoder_stride": 4},
        lambda: images() | {"bool_masked_pos": MASK[:, 2:6] > 0},
    ),
    "SegformerForSemanticSegmentation": (SEGFORMER | {"num_labels": 3}, pixels),
}


def build(name):
    """The model, without dropout or BatchNorm, and its rows."""
    settings, make_batch = KINDS[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        cls = getattr(T, name)
        config = cls.config_class(**settings)
        for key, value in vars(config).items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        model, batch = cls(config).train(), make_batch()
    for module in list(model.modules()):
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if hasattr(module, "batch_norm"):
            module.batch_norm = torch.nn.Identity()
    return model, [{key: each[row] for key, each in batch.items()} for row in range(ROWS)]
