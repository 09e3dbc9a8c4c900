import os

import pytest
import torch

from tests.kit import at_step, data, fit, make, net, outcome, same
from tests.language.parts import batches_of, collate, llama, lora, t5, texts, tokenizer, trained_by_hand
from tests.language.test_evaluation import seq2seq_job
from trainer import CheckpointError, Classifier, LanguageModel, Trainer, cli
from trainer.core.checksums import checksum, checksums_by_name
from trainer.hooks import EMAHook, LambdaHook

TEXT = {"task": LanguageModel(), "train_dataset": texts(), "data_collator": collate, "shuffle": False}
SMALL = {"task": Classifier(), "train_dataset": data(), "save_frozen": False, "epochs": 2}


def test_a_lora_checkpoint_is_small_and_so_are_its_best_file_and_spare_copy():
    model, held = lora(llama(hidden_size=256, intermediate_size=1024)), []
    hook = LambdaHook(after_save=lambda t: held.extend(t._parts.checkpointer.store.writer._buffers.values()))
    trainer = fit(model, **TEXT, save_frozen=False, optimizer="adamw", hooks=[EMAHook(0.9), hook])
    whole = sum(each.nbytes for each in model.parameters())
    assert max(os.path.getsize(each) for each in trainer.output_path.glob("*.pth")) < 0.05 * whole
    assert 0 < sum(each.nbytes for each in held) < 0.05 * whole


def test_it_continues_exactly_and_refuses_another_base():
    job = {**TEXT, "save_frozen": False, "epochs": 2, "eval_dataset": texts(5), "grad_accum_steps": 2, "batch_size": 2}
    stopped = fit(lora(llama()), **job, hooks=[EMAHook(0.5), at_step(4, Trainer.request_stop)])
    other = llama()
    other.model.layers[1].mlp.up_proj.weight.data[3, 3] += 1e-6
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj\.weight is not"):
        make(lora(other), **job, continue_path=str(stopped.output_path))
    continued = fit(lora(llama()), **job, hooks=[EMAHook(0.5)], continue_path=str(stopped.output_path))
    unbroken = fit(lora(llama()), **{**job, "save_frozen": True}, hooks=[EMAHook(0.5)])
    assert outcome(continued) == outcome(unbroken)
    same(continued.model, trained_by_hand(lora(llama()), batches_of(texts(), 4) * 2), exact=False)
    continued.restore_best()
    unbroken.restore_best()
    same(continued.model, unbroken.model)


def half_frozen():
    model = net()
    model[0].requires_grad_(False)
    return model


CHANGES = {
    "thawed, then frozen again": LambdaHook(before_epoch=lambda t: t.model[0].requires_grad_(t.epochs_done == 0)),
    "changed through .data": LambdaHook(after_update=lambda t: t.model[0].weight.data.mul_(0.9)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_parameter_that_has_changed_is_stored(change):
    job = {**SMALL, "hooks": [CHANGES[change]]}
    stopped = fit(half_frozen(), **job, max_updates=8)
    assert not torch.equal(stopped.model[0].weight, net()[0].weight)
    same(fit(half_frozen(), **job, continue_path=str(stopped.output_path)).model, fit(half_frozen(), **job).model)


def test_a_base_from_restore_path_is_read_again():
    fit(net(), **SMALL).save("base")
    stopped = fit(half_frozen(), **SMALL, restore_path="base", max_updates=3)
    assert "0.weight" not in torch.load(stopped.last_checkpoint)["model"]
    continued = fit(half_frozen(), **SMALL, continue_path=str(stopped.output_path))
    same(continued.model, fit(half_frozen(), **SMALL, restore_path="base").model)
    assert "0.weight" not in torch.load(continued.last_checkpoint)["model"]


def test_such_a_checkpoint_starts_a_new_run_on_the_same_base_only(warnings_of, capsys):
    trained = fit(half_frozen(), **SMALL)
    same(make(net(), **SMALL, restore_path=trained.last_checkpoint).model, trained.model)
    assert warnings_of() == []
    with pytest.raises(CheckpointError, match=r"0\.weight"):
        make(net(dtype=torch.float64), **SMALL, restore_path=trained.last_checkpoint)
    assert cli.main(["export", trained.last_checkpoint, "export"]) == 1
    assert "save_frozen=False" in capsys.readouterr().err


def test_the_summary_points_to_the_setting(capsys):
    fit(lora(llama()), **TEXT)
    assert "save_frozen=False" in capsys.readouterr().out
    fit(llama(), **TEXT)
    assert "save_frozen" not in capsys.readouterr().out


def test_checksums_keep_the_values_that_checkpoints_hold():
    tensors = [torch.arange(count, dtype=torch.int32) * 7919 for count in (5, 3000, 1_000_003)]
    assert [checksum(each) for each in tensors] == [2526132181, 1113077180, 3460552095]


def test_a_checksum_sees_order_and_sign_and_not_the_layout():
    table = torch.randn(300, 512)
    others = [table.flip(0), table.flip(1), -table, table.view(512, 300), table.roll(2), table[[1, 0, *range(2, 300)]]]
    assert len({checksum(each) for each in (table, *others)}) == 7
    assert checksum(table.T.contiguous().T) == checksum(table)
    assert checksum(table.flatten()[1:]) == checksum(table.flatten()[1:].clone())


def test_tensors_that_share_memory_each_get_their_own_checksum():
    table = torch.randn(64, 64)
    views = {"own": table, "tied": table.detach(), "turned": table.T, "top": table[:8], "bits": table.view(torch.int32)}
    sums = checksums_by_name(views)
    assert sums == {name: checksum(each) for name, each in views.items()}
    assert len(set(sums.values())) == 4


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("save_frozen", [True, False])
def test_the_command_exports_an_adapter_that_peft_opens(settings, save_frozen):
    from peft import PeftModel
    from transformers import AutoTokenizer

    trainer = fit(
        lora(llama(), **settings), **TEXT, save_frozen=save_frozen, preprocessor=tokenizer(), hooks=[EMAHook(0.5)]
    )
    assert cli.main(["export", str(trainer.output_path), "export"]) == 0
    trainer.restore_best()
    batch = collate(texts(3))
    same(PeftModel.from_pretrained(llama(), "export")(**batch).logits, trainer.model.eval()(**batch).logits)
    assert AutoTokenizer.from_pretrained("export")("a b")["input_ids"] == [2, 3]


def exported_logits_match(trainer, base, *flags):
    from peft import PeftModel

    assert cli.main(["export", str(trainer.output_path), "export", *flags]) == 0
    batch = collate(texts(3))
    same(PeftModel.from_pretrained(base, "export")(**batch).logits, trainer.model.eval()(**batch).logits)


@pytest.mark.parametrize("tied", [True, False])
def test_embeddings_that_were_resized_belong_to_the_adapter(tied):
    def resized():
        model = type(llama()).from_pretrained(os.path.abspath("base"))
        model.resize_token_embeddings(20, mean_resizing=False)  # at random
        return model

    llama(tie_word_embeddings=tied).save_pretrained("base")
    job = {**TEXT, "save_frozen": False}
    stopped = fit(lora(resized()), **job, max_updates=2)
    exported_logits_match(fit(lora(resized()), **job, max_updates=4, continue_path=stopped.output_path), resized())


def test_a_base_that_is_saved_anew_under_its_name_is_read_anew():
    for size in (20, 24):
        base = llama()
        base.resize_token_embeddings(size, mean_resizing=False)
        base.save_pretrained("base")
        trainer = fit(lora(type(base).from_pretrained(os.path.abspath("base"))), **TEXT, save_frozen=False)
        assert all("lora" in name for name in torch.load(trainer.last_checkpoint)["model"])


def test_a_new_head_under_peft_needs_no_seed():
    def with_a_new_head():
        model = llama()
        torch.nn.init.normal_(model.lm_head.weight)
        return lora(model, modules_to_save=["lm_head"])

    stopped = fit(with_a_new_head(), **TEXT, save_frozen=False, max_updates=2)
    same(make(with_a_new_head(), **TEXT, continue_path=stopped.output_path).model, stopped.model)


def test_an_adapter_that_transformers_has_added_is_exported():
    from peft import LoraConfig

    model = llama()
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    exported_logits_match(fit(model, **TEXT, save_frozen=False), llama())


def test_each_of_several_adapters_is_exported():
    from peft import LoraConfig, PeftModel

    model = lora(llama())
    model.add_adapter("reference", LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False))
    exported_logits_match(fit(model, **TEXT, save_frozen=False), llama())
    model.set_adapter("reference")
    batch = collate(texts(3))
    same(PeftModel.from_pretrained(llama(), "export/reference")(**batch).logits, model(**batch).logits)


def test_an_adapter_that_peft_derives_is_exported_with_its_averages_or_not_at_all(capsys):
    from peft import PeftModel, PrefixTuningConfig, get_peft_model

    model = get_peft_model(llama(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    trainer = fit(model, **TEXT, hooks=[EMAHook(0.5)], lr=50.0)
    assert cli.main(["export", trainer.last_checkpoint, "export"]) == 1 and "--best" in capsys.readouterr().err
    trainer.save("saved")
    trainer.restore_best()
    exported_logits_match(trainer, llama(), "--best")
    same(*(PeftModel.from_pretrained(llama(), each) for each in ("saved", "export")))


def test_the_command_exports_a_whole_model_that_transformers_opens():
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    causal = fit(llama(tie_word_embeddings=True), **TEXT)
    assert cli.main(["export", causal.last_checkpoint, "causal"]) == 0
    same(AutoModelForCausalLM.from_pretrained("causal"), causal.model)
    model = t5()
    model.generation_config.num_beams = 3
    assert cli.main(["export", str(fit(model, **seq2seq_job()).output_path), "t5"]) == 0
    opened = AutoModelForSeq2SeqLM.from_pretrained("t5")
    same(opened, model)
    assert opened.generation_config.num_beams == 3 and AutoTokenizer.from_pretrained("t5").eos_token == "<end>"
