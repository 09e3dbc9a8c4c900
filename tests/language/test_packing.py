"""Documents packed into one row train as they do in rows of their own."""

import pytest
import torch
from torch import nn

from tests.kit import fit, make, same
from tests.language.parts import batches_of, collate, llama, lora, next_token_loss, texts, trained_by_hand
from trainer import LanguageModel, Trainer


def pack(rows):
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening()([{"input_ids": row} for row in rows])


PACKED = {"train_dataset": texts(), "data_collator": pack, "shuffle": False}
MODELS = {"whole": llama, "adapter": lambda: lora(llama())}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("cut", [{}, {"batch_size": 2, "grad_accum_steps": 2}], ids=["whole batches", "accumulated"])
def test_packed_rows_equal_padded_ones(kind, cut, warnings_of):
    stopped = fit(MODELS[kind](), task=LanguageModel(), **PACKED, **cut, max_updates=2)
    given = {"max_updates": 9, "continue_path": str(stopped.output_path)}
    trainer = fit(MODELS[kind](), task=LanguageModel(), **PACKED, **cut, **given)
    same(trainer.model, trained_by_hand(MODELS[kind](), batches_of(texts(), 4)), exact=False)
    assert trainer.model.config.use_cache and warnings_of() == []


def test_an_evaluation_of_packed_rows_is_that_of_the_whole_set():
    loss = make(llama(), task=LanguageModel(), data_collator=pack).evaluate(texts())["loss"]
    assert loss == pytest.approx(next_token_loss(llama(), collate(texts())).item(), rel=1e-6)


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


WAYS = {
    "function": lambda model: {"model": model, "train_step": lambda batch, _: {"loss": model(**batch).loss}},
    "wrapper": lambda model: {"model": Wrapper(model), "task": LanguageModel()},
    "override": lambda model: {"model": model, "cls": Calling, "task": LanguageModel()},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_call_of_the_users_own_is_warned_of_if_it_mixes_the_documents(way, use_cache, warnings_of):
    model = llama(use_cache=use_cache)
    fit(**WAYS[way](model), **PACKED)
    apart = trained_by_hand(llama(), batches_of(texts(), 4))
    assert torch.allclose(model.lm_head.weight, apart.lm_head.weight, atol=1e-6) != use_cache
    assert sum("use_cache = False" in each for each in warnings_of()) == use_cache


def test_one_document_to_a_row_gives_no_warning(warnings_of):
    fit(**WAYS["wrapper"](llama()), **PACKED, batch_size=1)
    assert warnings_of() == []
