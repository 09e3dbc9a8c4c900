"""Documents packed into one row train as they do in rows of their own."""

import pytest
import torch
from torch import nn

from tests.kit import fit, make, same
from tests.language.parts import batches_of, collate, llama, lora, next_token_loss, padded, texts, trained_by_hand
from trainer import LanguageModel, Trainer


def pack(rows, **options):
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening(**options)([{"input_ids": row} for row in rows])


PACKED = {"train_dataset": texts(), "data_collator": pack, "shuffle": False}
EVALUATED_FIRST = {"eval_dataset": texts(4), "start_with_eval": True}
MODELS = {"whole": llama, "adapter": lambda: lora(llama())}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("cut", [{}, {"batch_size": 2, "grad_accum_steps": 2}], ids=["whole batches", "accumulated"])
def test_packed_rows_equal_padded_ones(kind, cut, warnings_of):
    stopped = fit(MODELS[kind](), task=LanguageModel(), **PACKED, **cut, max_updates=2)
    given = {"max_updates": 9, "continue_path": str(stopped.output_path)}
    trainer = fit(MODELS[kind](), task=LanguageModel(), **PACKED, **cut, **given)
    same(trainer.model, trained_by_hand(MODELS[kind](), batches_of(texts(), 4)), exact=False)
    assert trainer.model.config.use_cache and warnings_of() == []


def test_packed_rows_equal_padded_ones_with_two_optimizers(warnings_of):
    def optimizers(model):
        return [torch.optim.SGD(model.model.parameters(), lr=0.1), torch.optim.SGD(model.lm_head.parameters(), lr=0.3)]

    model, expected = llama(), llama()
    fit(model, task=LanguageModel(), **PACKED, optimizer=optimizers(model))
    for batch in batches_of(texts(), 4):
        next_token_loss(expected, batch).backward()
        for each in optimizers(expected):
            each.step()
            each.zero_grad()
    same(model, expected, exact=False)
    assert warnings_of() == []


def test_positions_need_not_start_at_zero():
    trainer = fit(llama(), task=LanguageModel(), **{**PACKED, "data_collator": lambda x: pack(x, position_ids_start=2)})
    same(trainer.model, trained_by_hand(llama(), batches_of(texts(), 4)), exact=False)


def test_an_evaluation_of_packed_rows_is_that_of_the_whole_set():
    loss = make(llama(), task=LanguageModel(), data_collator=pack).evaluate(texts())["loss"]
    assert loss == pytest.approx(next_token_loss(llama(), collate(texts())).item(), rel=1e-6)


@pytest.mark.parametrize(("collator", "entries"), [(pack, 2), (collate, 8)])
def test_a_prediction_by_rows_and_not_by_documents_is_told(collator, entries, warnings_of):
    trainer = make(llama(), task=LanguageModel(), data_collator=collator, eval_batch_size=4)
    assert len(trainer.predict(texts(8))["logits"]) == entries
    assert ["an entry per row" in each for each in warnings_of()] == [True] * (entries < 8)


def test_pairs_whose_positions_start_again_are_predicted_without_a_warning(warnings_of):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(vocab_size=16, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    pairs = [{"input_ids": torch.arange(6) + each, "position_ids": torch.arange(6) % 3} for each in range(7)]
    trainer = make(BertForSequenceClassification(config), eval_batch_size=4)
    assert len(trainer.predict(pairs)["logits"]) == 7 and warnings_of() == []


def test_other_batches_keep_their_cache():
    trainer = make(llama(), task=LanguageModel())
    assert trainer.forward(collate(texts(2))).past_key_values is not None
    with_a_gap = {"input_ids": torch.tensor([[2, 3, 4]]), "position_ids": torch.tensor([[0, 1, 7]])}
    assert trainer.forward(with_a_gap).past_key_values is not None
    assert trainer.forward({**pack(texts(2)), "use_cache": True}).past_key_values is not None


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, position_ids, labels):
        return self.inner(input_ids, position_ids=position_ids, labels=labels)


class Calling(Trainer):
    def forward(self, input_batch):
        return self.model(**input_batch)


class Stepping(Trainer):
    def training_step(self, input_batch):
        loss = self.model(**input_batch).loss
        self.backward(loss)
        return {"loss": loss}


WAYS = {
    "function": lambda model: {"model": model, "train_step": lambda batch, _: {"loss": model(**batch).loss}},
    "wrapper": lambda model: {"model": Wrapper(model), "task": LanguageModel()},
    "override": lambda model: {"model": model, "cls": Calling, "task": LanguageModel()},
    "training only": lambda model: {"model": model, "cls": Stepping, "task": LanguageModel(), **EVALUATED_FIRST},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_call_of_the_users_own_is_warned_of_if_it_mixes_the_documents(way, use_cache, warnings_of):
    model = llama(use_cache=use_cache)
    fit(**WAYS[way](model), **PACKED)
    apart = trained_by_hand(llama(), batches_of(texts(), 4))
    assert torch.allclose(model.lm_head.weight, apart.lm_head.weight, atol=1e-6) != use_cache
    assert sum("use_cache = False" in each for each in warnings_of()) == use_cache


def with_a_prompt():
    from peft import PromptTuningConfig, get_peft_model

    return get_peft_model(llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def built(kind, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **settings))


def with_a_convolution():
    return built("lfm2", num_key_value_heads=2, layer_types=["conv", "full_attention"], initializer_range=0.5)


def with_hybrid_layers():
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4, "mamba_d_ssm": 32}
    return built("falcon_h1", num_key_value_heads=2, intermediate_size=16, initializer_range=0.5, **sizes)


def with_an_indexer():
    ranks = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
    sizes = {"index_head_dim": 16, "index_n_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    return built("deepseek_v32", initializer_range=0.5, **ranks, **sizes)


def deaf_to_seq_idx():
    return built("recurrent_gemma", num_key_value_heads=2, intermediate_size=16, block_types=["recurrent", "attention"])


def pack_with_a_mask(rows):
    return (batch := pack(rows)) | {"attention_mask": torch.ones_like(batch["input_ids"])}


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    ("build", "collator", "words"),
    [
        (with_a_prompt, pack, "prompt"),
        (lambda: built("bloom"), pack, "no position_ids"),
        (with_a_convolution, pack, "'conv' layers"),
        (with_hybrid_layers, pack, "'hybrid' layers"),
        (with_an_indexer, pack, "'indexed_attention' layers"),
        (deaf_to_seq_idx, lambda rows: pack(rows, return_seq_idx=True), "'linear_attention' layers"),
        (llama, pack_with_a_mask, "attention_mask"),
    ],
)
def test_what_cannot_keep_documents_apart_is_named(build, collator, words, warnings_of):
    trainer = fit(build(), task=LanguageModel(), **{**PACKED, "data_collator": collator}, max_updates=2)
    one, other = (trainer.forward(collator([first, [5, 6]])).logits[0, -2:] for first in ([2, 3], [8, 9]))
    assert not torch.equal(one, other)
    assert [words in each for each in warnings_of()] == [True]


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(("build", "is_mixed"), [(llama, False), (with_hybrid_layers, True), (with_a_prompt, True)])
def test_an_evaluation_without_training_is_warned_of_too(build, is_mixed, warnings_of):
    model = build()
    packed, apart = (
        make(model, task=LanguageModel(), data_collator=each).evaluate(texts()) for each in (pack, collate)
    )
    assert (packed["loss"] != pytest.approx(apart["loss"], rel=1e-6)) == is_mixed
    assert ["see each other" in each for each in warnings_of()] == [True] * is_mixed


def padded_on_the_right(rows):
    positions = padded([list(range(len(row))) for row in rows])
    return {"input_ids": padded(rows), "labels": padded(rows, -100), "position_ids": positions}


def padded_on_the_left(rows):
    batch = {name: each.flip(1) for name, each in collate(rows).items()}
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(0)}


@pytest.mark.parametrize("collator", [lambda rows: pack(rows[:1]), padded_on_the_right, padded_on_the_left])
def test_one_document_to_a_row_gives_no_warning(collator, warnings_of):
    fit(**WAYS["override"](llama()), **{**PACKED, "data_collator": collator})
    assert warnings_of() == []
