"""Documents packed into one row train as they do in rows of their own."""

import copy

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
def test_documents_stay_apart_whoever_calls_the_model(way, use_cache, warnings_of, caplog):
    model = llama(use_cache=use_cache)
    fit(**WAYS[way](model), **PACKED, batch_size=2, grad_accum_steps=2)
    same(model, trained_by_hand(llama(), batches_of(texts(), 4)), exact=False)
    assert model.config.use_cache == use_cache
    assert warnings_of() == [] and "padded rows" not in caplog.text


def test_a_call_that_leaves_the_positions_out_gets_padded_rows():
    def step(batch, trainer):
        return {"loss": trainer.model(batch["input_ids"], labels=batch["labels"]).loss}

    same(fit(llama(), train_step=step, **PACKED).model, trained_by_hand(llama(), batches_of(texts(), 4)), exact=False)


def test_a_packed_row_is_packed_anew_when_memory_runs_out():
    def refuse(module, inputs):
        if inputs[0].numel() > 14:
            raise torch.OutOfMemoryError("planted")

    model = llama()
    model.get_input_embeddings().register_forward_pre_hook(refuse)
    trainer = fit(model, task=LanguageModel(), **PACKED)
    assert trainer.history[0]["train"]["split_updates"]
    same(model, trained_by_hand(llama(), batches_of(texts(), 4)), exact=False)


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


def in_rows(rows):
    """With the labels that `pack` gives: none at a document's first token, which a prompt would predict."""
    return collate(rows) | {"labels": padded([[-100, *row[1:]] for row in rows], -100)}


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize(
    ("build", "collator"),
    [
        (with_a_prompt, pack),
        (lambda: built("bloom"), pack),
        (with_a_convolution, pack),
        (with_hybrid_layers, pack),
        (with_an_indexer, pack),
        (deaf_to_seq_idx, lambda rows: pack(rows, return_seq_idx=True)),
        (llama, pack_with_a_mask),
    ],
)
def test_what_cannot_keep_documents_apart_gets_them_as_padded_rows(build, collator, warnings_of, caplog):
    model = build()
    with torch.no_grad():
        one, other = (model.eval()(**collator([first, [5, 6]])).logits[0, -2:] for first in ([2, 3], [8, 9]))
    assert not torch.equal(one, other)
    job = {"task": LanguageModel(), "max_updates": 2, "eval_dataset": texts(4)}
    packed, apart = (
        fit(copy.deepcopy(model), **job, **PACKED | {"data_collator": each}) for each in (collator, in_rows)
    )
    same(packed.model, apart.model, exact=False)
    assert packed.history[0]["eval"]["loss"] == pytest.approx(apart.history[0]["eval"]["loss"])
    assert warnings_of() == [] and caplog.text.count("padded rows") == 1


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("build", [llama, with_hybrid_layers, with_a_prompt])
def test_so_it_is_in_an_evaluation_without_training(build):
    model = build()
    packed, apart = (
        make(model, task=LanguageModel(), data_collator=each).evaluate(texts()) for each in (pack, in_rows)
    )
    assert packed["loss"] == pytest.approx(apart["loss"], rel=1e-6)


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
