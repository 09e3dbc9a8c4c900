"""An export takes the place of an earlier one, and an adapter's export names the base that it was trained on."""

import itertools
import json
import os
import signal
from pathlib import Path

import pytest
import torch

from tests.kit import data, fit, make, net, run, same, script
from tests.language.parts import collate, llama, lora, texts
from trainer import CheckpointError, Classifier, LanguageModel, cli
from trainer.core import storage

JOB = {"task": Classifier(), "train_dataset": data()}
TEXT = {"task": LanguageModel(), "train_dataset": texts(8), "data_collator": collate}
MINE = {"notes.txt": b"a", "train/plot.png": b"b", "other.onnx": b"c"}


def two_adapters():
    from peft import LoraConfig

    model = lora(llama())
    model.add_adapter("reference", LoraConfig(r=2, target_modules=["k_proj"]))
    return make(model, **TEXT), {}


KINDS = {
    "adapters": two_adapters,
    "whole": lambda: (make(llama(), **TEXT, lr_scheduler="WarmupCosine", preprocessor={"audio": {"rate": 1}}), {}),
    "renamed": lambda: (make(net(), **JOB), {"model_filename": "m.pt", "subfolder": "run"}),
}


def listing(folder):
    inner = (storage.join(folder, name) for name in storage.names(folder))
    return {name for each in inner for name in ([each] if storage.is_file(each) else listing(each))}


@pytest.mark.parametrize("place", ["disk", "url", "hub"])
def test_nothing_of_an_earlier_export_stays_and_all_of_the_users_does(place, hub, tmp_path):
    jobs = {kind: build() for kind, build in KINDS.items()}

    def export(kind, name, adding=None):
        trainer, names = jobs[kind]
        if place == "hub":
            trainer.push_to_hub(name, **names)
            hub.repositories[f"tester/{name}"].files.update(adding or {})
            return set(hub.repositories[f"tester/{name}"].files)
        target = storage.normalise(name if place == "disk" else f"memory://{tmp_path.name}/{name}")
        trainer.save(target, **names)
        for file, content in (adding or {}).items():
            storage.write_bytes(storage.join(target, file), content)
        return {each.removeprefix(f"{target}/") for each in listing(target)}

    alone = {kind: export(kind, kind) for kind in KINDS}
    for first, second in itertools.permutations(KINDS, 2):
        export(first, f"{first}-{second}", adding=MINE)
        assert export(second, f"{first}-{second}") == alone[second] | set(MINE)


def test_a_push_without_the_model_removes_nothing_and_one_with_it_leaves_no_stale_optimizer(hub):
    trainer = fit(net(), **JOB)
    trainer.push_to_hub("m")
    files = hub.repositories["tester/m"].files
    whole = set(files)
    trainer.push_to_hub("m", push_model=False, push_optimizer=False)
    assert set(files) == whole
    trainer.push_to_hub("m", push_optimizer=False)
    assert set(files) == whole - {"train/optimizer.pt"}


def test_an_export_of_an_earlier_release_is_replaced_but_an_adapter_of_the_users_is_not():
    make(lora(llama()), **TEXT).save("earlier")
    os.remove("earlier/.exported.json")
    lora(llama()).save_pretrained("mine")
    trainer, before = make(llama(), **TEXT), listing("mine")
    trainer.save("earlier")
    assert not list(Path("earlier").glob("adapter*"))
    with pytest.raises(CheckpointError, match=r"adapter_config\.json that no export wrote"):
        trainer.save("mine")
    assert listing("mine") == before


def test_the_list_of_files_reaches_nothing_outside_the_export():
    trainer = make(net(), **JOB)
    trainer.save("out")
    Path("kept.txt").write_text("a")
    Path("out/.exported.json").write_text(json.dumps({"files": ["../kept.txt", os.path.abspath("kept.txt")]}))
    trainer.save("out")
    assert Path("kept.txt").exists()


@pytest.mark.slow
@pytest.mark.preloaded
@pytest.mark.parametrize("renames", [0, 1, 3])
def test_the_next_export_removes_what_a_killed_one_left(renames):
    trainer = make(net(), **JOB)
    trainer.save("out")
    expected = listing("out")
    command = script(f"""
        trainer, replace, done = make(net(), task=Classifier(), train_dataset=data()), os.replace, []

        def dying(source, target):
            if Path(source).is_relative_to(Path("out").absolute()) and ".partial" not in str(target):
                if len(done) == {renames}:
                    os.kill(os.getpid(), signal.SIGKILL)
                done.append(target)
            replace(source, target)

        os.replace = dying
        trainer.save("out", model_filename="m.pt", subfolder="run")
    """)
    run(command, status=-signal.SIGKILL)
    assert listing("out") != expected
    trainer.save("out")
    assert listing("out") == expected


# The base of an adapter


def adapted(folder="pretrained"):
    return lora(type(llama()).from_pretrained(os.path.abspath(folder)))


def assert_opens_as(folder, model):
    from peft import AutoPeftModelForCausalLM

    batch = collate(texts(3))
    same(AutoPeftModelForCausalLM.from_pretrained(folder)(**batch).logits, model.eval()(**batch).logits)


@pytest.fixture
def bases():
    llama(0).save_pretrained("pretrained")
    llama(1).save_pretrained("tuned")
    for seed, name in enumerate(("pretrained.pt", "tuned.pt")):
        torch.save(llama(seed).state_dict(), name)


@pytest.mark.parametrize("save_frozen", [True, False])
@pytest.mark.parametrize("source", ["tuned", "tuned/model.safetensors", "pretrained.pt"])
def test_an_adapter_names_the_base_that_was_restored(bases, source, save_frozen):
    job = TEXT | {"save_frozen": save_frozen}
    first = fit(adapted(), **job, restore_path=source)
    continued = fit(adapted(), **job, continue_path=str(first.output_path), epochs=2)
    for trainer in (first, continued):
        trainer.save("saved")
        assert_opens_as("saved", trainer.model)
    assert cli.main(["export", str(first.output_path), "by-command"]) == 0
    assert_opens_as("by-command", continued.model)


@pytest.mark.parametrize("save_frozen", [True, False])
@pytest.mark.parametrize("start", [{"restore_path": "tuned.pt"}, {"restore_path": "tuned", "restore_skip": ["*norm"]}])
def test_a_base_that_has_no_name_is_refused_until_it_gets_one(bases, start, save_frozen, capsys):
    job = TEXT | start | {"save_frozen": save_frozen}
    first = fit(adapted(), **job)
    continued = fit(adapted(), **job, continue_path=str(first.output_path), epochs=2)
    for trainer in (first, continued):
        with pytest.raises(CheckpointError, match="base_model_name_or_path"):
            trainer.save("saved")
    assert cli.main(["export", str(first.output_path), "saved"]) == 1 and "base" in capsys.readouterr().err
    assert not Path("saved").exists()
    continued.model.peft_config["default"].base_model_name_or_path = "tuned"
    continued.save("saved")
    assert_opens_as("saved", continued.model)


def test_a_base_that_the_script_has_changed_is_refused(bases):
    trainer = fit(lora(fit(adapted(), **TEXT).model.merge_and_unload()), **TEXT)
    with pytest.raises(CheckpointError, match=r"not trained on the base .*pretrained: .*q_proj"):
        trainer.save("saved")
    assert cli.main(["export", str(trainer.output_path), "saved"]) == 1


def test_a_base_in_another_type_or_with_trained_parts_is_still_the_base(bases):
    fit(adapted().bfloat16().float(), **TEXT).save("widened")
    model = adapted()
    model.base_model.model.model.layers[0].mlp.requires_grad_()
    fit(model, **TEXT).save("saved")
    assert_opens_as("saved", model)


def test_an_adapter_that_is_exported_to_its_own_base_leaves_that_whole():
    from transformers import AutoModelForCausalLM

    make(llama(), **TEXT).save("out")
    trainer = fit(lora(AutoModelForCausalLM.from_pretrained("out")), **TEXT)
    for _ in range(2):
        trainer.save("out")
    tokens = torch.arange(6)[None]
    same(AutoModelForCausalLM.from_pretrained("out")(tokens).logits, trainer.model.eval()(tokens).logits, exact=False)


def test_an_adapter_takes_along_a_frozen_part_that_its_base_lacks():
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=9, **sizes)).save_pretrained("base")
    base = transformers.BertForSequenceClassification.from_pretrained("base")  # its pooler is random
    model, tokens = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")), torch.arange(6)[None]
    fit(model, task=Classifier(), train_loader=[{"input_ids": tokens, "labels": torch.tensor([1])}]).save("out")
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained("out")
    same(loaded(tokens).logits, model.eval()(tokens).logits)
