"""Run by torchrun on two and on four processes, with a small Llama. The test has saved the folder "base"."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.distributed.checks import everyones, full
from tests.distributed.harness import main
from tests.kit import at_step, data, files, fit, make, same
from tests.language.parts import batches_of, collate, llama, lora, on_meta, t5, texts, trained_by_hand
from tests.language.test_evaluation import seq2seq_job
from trainer import Classifier, LanguageModel, SettingError, Trainer, cli
from trainer.checkpoints import shards
from trainer.hooks import EMAHook, LambdaHook

RANK, COUNT = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TEXT = {"task": LanguageModel(), "train_dataset": texts(), "data_collator": collate, "shuffle": False}
JOB = {**TEXT, "batch_size": 4 // COUNT, "sharding": "fsdp"}
HSDP = {"sharding": "hsdp", "shard_size": COUNT // 2}
# Four processes are there for HSDP's grid of two by two. `check_another_layout...` gives them plain FSDP too.
LAYOUTS = [HSDP] if COUNT == 4 else [{}, HSDP]


def by_hand(model, **settings):
    return full(trained_by_hand(model, batches_of(texts(), 4), **settings))


def check_a_meta_model_filled_from_files_equals_one_process():
    for layout in (*LAYOUTS, {"activation_checkpointing": True}):
        trainer = fit(on_meta(llama), **{**JOB, **layout}, restore_path="base")
        same(full(trainer.model), by_hand(llama()), exact=False)
        weight = trainer.model.lm_head.weight
        assert weight.to_local().numel() * layout.get("shard_size", COUNT) == weight.numel()


def check_its_own_initialisation_differs_between_shards_and_not_between_layouts():
    models = [make(on_meta(llama), **{**JOB, **layout}).model for layout in ({}, HSDP, {"sharding": "none"})]
    shards_of_one = everyones(models[0].model.layers[0].mlp.up_proj.weight.to_local().detach())
    assert not torch.equal(*shards_of_one[:2]) and 0.015 < torch.cat(shards_of_one).std() < 0.025
    for other in models[1:]:
        same(full(other), full(models[0]))
    same(models[0].model.rotary_emb.inv_freq, llama().model.rotary_emb.inv_freq)


def check_a_rule_of_the_whole_model_gives_each_shard_its_own_values():
    class Ruled(nn.Sequential):
        def init_weights(self):
            nn.init.uniform_(self[0].weight, 5, 6)

    model = on_meta(lambda: Ruled(nn.Linear(4, 8), nn.Linear(8, 3)))
    weight = make(model, task=Classifier(), train_dataset=data(), sharding="fsdp").model[0].weight.full_tensor()
    assert weight.min() >= 5 and len(weight.unique()) == weight.numel()


def check_a_resume_is_bit_for_bit():
    for layout in LAYOUTS:
        job = {**JOB, **layout, "optimizer": "adamw", "lr": 0.01, "weight_decay_on": "matrices", "epochs": 2}
        job |= {"eval_dataset": texts(5), "restore_path": "base"}
        stopped = fit(on_meta(llama), **job, hooks=[EMAHook(0.5), at_step(4, Trainer.request_stop)])
        continued = fit(on_meta(llama), **job, hooks=[EMAHook(0.5)], continue_path=str(stopped.output_path))
        unbroken = fit(on_meta(llama), **job, hooks=[EMAHook(0.5)])
        same(full(continued.model), full(unbroken.model))
        assert continued.history == unbroken.history
        continued.restore_best()
        best = make(on_meta(llama), **JOB, restore_path=str(unbroken.output_path / "best_model.pth"))
        same(full(continued.model), full(best.model))


def check_another_layout_goes_on_with_the_remaining_samples():
    def with_momentum(model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    start = {"restore_path": "base"}
    for updates, layout in ((2, {"sharding": "none"}), (4, HSDP), (9, {})):
        trainer = fit(on_meta(llama), **{**JOB, **layout}, optimizer=with_momentum, max_updates=updates, **start)
        start = {"continue_path": str(trainer.output_path)}
    expected = llama()
    same(full(trainer.model), by_hand(expected, optimizer=with_momentum(expected)), exact=False)
    assert trainer.state.samples_seen == 22


def check_bf16_over_fp32_master_weights():
    model, seen = on_meta(llama), set()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda own, _, out: seen.add((own.weight.dtype, out.dtype)))
    trainer = fit(model, **JOB, restore_path="base", mixed_precision=True, precision="bf16")
    assert seen == {(torch.bfloat16, torch.bfloat16)} and {each.dtype for each in full(trainer.model)} == {
        torch.float32
    }
    torch.testing.assert_close(full(trainer.model), by_hand(llama()), atol=5e-3, rtol=0)


def check_an_adapter_on_a_meta_base():
    from peft import PeftModel

    job = {**JOB, "restore_path": "base", "save_frozen": False, "lr": 1.0}
    start = lora(llama())
    start.load_state_dict(dict(zip(start.state_dict(), full(make(lora(on_meta(llama)), **job).model), strict=True)))
    batch = collate(texts(3))
    same(start(**batch).logits, llama()(**batch).logits)
    stopped = fit(lora(on_meta(llama)), **job, max_updates=2)
    assert all("lora_" in name for name in torch.load(stopped.last_checkpoint)["model"])
    trainer = fit(
        lora(on_meta(llama)), **{**job, "restore_path": ""}, max_updates=9, continue_path=stopped.last_checkpoint
    )
    same(full(trainer.model), by_hand(start, optimizer=torch.optim.SGD(start.parameters(), lr=1.0)), exact=False)
    trainer.save("adapter")
    cli.main(["export", str(trainer.output_path), f"adapter{RANK}"])
    for folder in ("adapter", f"adapter{RANK}"):
        same(PeftModel.from_pretrained(llama(), folder)(**batch).logits, start(**batch).logits, exact=False)
    same(full(make(lora(llama()), **JOB, restore_path="adapter").model), full(trainer.model))


def check_an_export_has_several_files_and_an_index():
    from transformers import AutoModelForCausalLM

    trainer = fit(on_meta(llama, tie_word_embeddings=True), **JOB, hooks=[EMAHook(0.5)])
    trainer.save("export")
    cli.main(["export", str(trainer.output_path), f"export{RANK}"])
    trainer.restore_best()
    for folder in ("export", f"export{RANK}"):
        assert len(set(json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"].values())) > 2
        same(full(AutoModelForCausalLM.from_pretrained(folder)), full(trainer.model))
    assert not list(trainer.output_path.glob(".export*"))


def check_shards_are_written_in_the_background_and_show_only_when_all_are_done():
    may_write, save, seen = threading.Event(), shards.save, []
    shards.save = lambda *arguments: (RANK != 1 or may_write.wait(60)) and save(*arguments)

    def look(trainer):
        seen.extend([files(trainer)] if trainer.total_steps_done == 5 else [])
        dist.barrier()
        may_write.set() if trainer.total_steps_done == 5 else None

    trainer = fit(llama(), **JOB, save_step=3, hooks=[LambdaHook(after_update=look)])
    shards.save = save
    assert seen == [[]] and files(trainer) == [3, 6]
    at_three = make(llama(), **JOB, restore_path=str(trainer.output_path / "checkpoint_3.pth"))
    same(full(at_three.model), full(fit(llama(), **JOB, max_updates=3).model))


def check_a_blocks_output_may_be_changed_in_place():
    def build():
        torch.manual_seed(0)
        layers = nn.Linear(2, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Flatten()
        return nn.Sequential(nn.Unflatten(1, (2, 2)), *layers, nn.Linear(16, 3))

    job = {"task": Classifier(), "train_dataset": data()}
    same(full(fit(build(), **job, sharding="fsdp").model), full(fit(build(), **job).model), exact=False)


def check_generation():
    job = seq2seq_job(batch_size=4 // COUNT)
    assert (
        fit(t5(), **job, sharding="fsdp").best["value"] == fit(t5(), **seq2seq_job(batch_size=4 // COUNT)).best["value"]
    )


def check_compile():
    compiled, real = [], torch.compile
    torch.compile = lambda function, **settings: real(
        function, backend=lambda graph, _: compiled.append(1) or graph, **settings
    )
    trainer = fit(
        on_meta(llama), **JOB, restore_path="base", compile=True, activation_checkpointing=True, max_updates=2
    )
    torch.compile = real
    same(full(trainer.model), full(trained_by_hand(llama(), batches_of(texts(), 4)[:2])), exact=False)
    assert compiled


def check_refusals():
    with pytest.raises(SettingError, match="shard_size=3 does not divide"):
        make(llama(), **{**JOB, "sharding": "hsdp"}, shard_size=3)
    with pytest.raises(SettingError, match=r"no value for model\.layers\.2"):
        make(on_meta(llama, num_hidden_layers=3), **JOB, restore_path="base")


if __name__ == "__main__":
    main(globals())
