import copy
import random

import pytest
import torch
from torch import nn

from tests.kit import data, fit, make, net, same
from tests.language.parts import collate, llama, lora, on_meta, texts
from trainer import Classifier, LanguageModel, SettingError

JOB = {"task": Classifier(), "train_dataset": data()}
TEXT = {"task": LanguageModel(), "train_dataset": texts(), "data_collator": collate}


class Jitter(nn.Module):
    def forward(self, x):
        return x * (1 + random.random()) if self.training else x


def blocks():
    torch.manual_seed(0)
    block = [
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8)),
        nn.BatchNorm1d(8),
        Jitter(),
        nn.Dropout(0.3),
        nn.Tanh(),
    ]
    return nn.Sequential(nn.Sequential(*block), nn.Linear(8, 3))


def test_recomputing_gives_the_same_weights_with_dropout_and_buffers():
    model, calls = blocks(), []
    model[0][1].register_forward_hook(lambda *_: calls.append(1))
    same(fit(model, **JOB, activation_checkpointing=True).model, fit(blocks(), **JOB).model)
    assert len(calls) == 2 * 6
    twin = copy.deepcopy(model).eval()
    nn.init.zeros_(model[1].weight)
    assert not torch.equal(twin(torch.ones(1, 4)), model.eval()(torch.ones(1, 4)))


def test_and_on_a_transformer_which_then_keeps_less(warnings_of):
    def train(**settings):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes) or each, lambda each: each):
            return fit(llama(attention_dropout=0.1), **TEXT, **settings).model, sum(kept)

    (recomputed, little), (plain, much) = train(activation_checkpointing=True), train()
    same(recomputed, plain)
    assert little < much / 2 and warnings_of() == []


def test_settings_without_effect_are_warned_of(warnings_of):
    make(nn.Linear(4, 3), **JOB, activation_checkpointing=True, shard_size=2)
    assert [each.split()[0] for each in warnings_of()] == ["shard_size", "activation_checkpointing"]


def test_a_meta_model_needs_no_sharding_and_keeps_a_layer_that_has_values():
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0), nn.Linear(8, 3, device="cpu")
        )
    head = model[4].weight.clone()
    trainer = make(model, **JOB)
    assert (
        torch.equal(model[4].weight, head) and model[1].running_var.eq(1).all() and model[0].weight.abs().max() <= 0.5
    )
    trainer.fit()
    same(make(net(norm=True).to("meta"), **JOB, continue_path=trainer.last_checkpoint).model, model)


@pytest.mark.parametrize("kind", ["parameter", "buffer", "mask", "attribute"])
def test_a_tensor_that_nothing_fills_is_an_error(kind):
    model = net().to("meta")
    value = torch.ones(3, device="meta", dtype=torch.bool if kind == "mask" else None)
    if kind in ("buffer", "mask"):
        model[0].register_buffer("extra", value, persistent=False)
    else:
        model[0].extra = nn.Parameter(value) if kind == "parameter" else value
    with pytest.raises(SettingError, match=r"nothing gave a value to 0\.extra\."):
        make(model, **JOB)


@pytest.mark.parametrize("in_a_method", [False, True])
def test_an_initialisation_in_the_constructor_is_made_again_or_warned_of(in_a_method, warnings_of):
    class Constructed(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(4, 8), nn.Linear(8, 3))
            nn.init.zeros_(self[1].bias)

    class WithMethod(Constructed):
        def reset_parameters(self):
            nn.init.zeros_(self[1].bias)

    with torch.device("meta"):
        model = WithMethod() if in_a_method else Constructed()
    make(model, **JOB)
    assert bool(model[1].bias.any()) != in_a_method
    assert [each.split(" on ")[0] for each in warnings_of()] == ["The model's constructor set 1.bias"] * (
        not in_a_method
    )


def test_a_tie_that_the_file_does_not_have_is_told(warnings_of):
    llama().save_pretrained("untied")
    with pytest.raises(SettingError, match=r"ties lm_head\.weight to model\.embed_tokens\.weight"):
        make(on_meta(llama, tie_word_embeddings=True), **TEXT, restore_path="untied")
    make(llama(tie_word_embeddings=True), **TEXT, restore_path="untied")
    assert ["Give lm_head.weight a parameter of its own" in each for each in warnings_of()] == [True]


def test_weights_that_transformers_renames_load_by_the_errors_advice():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
    MixtralForCausalLM(config).save_pretrained("older")
    with pytest.raises(SettingError, match="save_original_format=False"):
        make(on_meta(MixtralForCausalLM, config), **TEXT, restore_path="older")
    (expected := MixtralForCausalLM.from_pretrained("older")).save_pretrained("newer", save_original_format=False)
    same(make(on_meta(MixtralForCausalLM, config), **TEXT, restore_path="newer").model, expected)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "olora"}])
def test_adapters_that_need_the_bases_values_are_refused(settings):
    with pytest.raises(SettingError, match="only plain LoRA"):
        make(on_meta(lambda: lora(llama(), **settings)), **TEXT)


def test_an_adapter_alone_cannot_fill_a_meta_model():
    trainer = fit(lora(llama()), **TEXT, save_frozen=False)
    trainer.save("adapter")
    for path in ("adapter", str(trainer.output_path)):
        with pytest.raises(SettingError, match="has the trained weights only"):
            make(lora(on_meta(llama)), **TEXT, restore_path=path)
