import csv
import io
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import yaml
from markdown_it import MarkdownIt

from tests.kit import Stepping, data, fit, loss_of, make, net, read_weights, same
from tests.language.parts import collate, llama, lora, texts
from tests.sharing.local_hub import Repository
from trainer import CheckpointError, Classifier, LanguageModel, Trainer, TrainerConfig
from trainer.export.privacy import REMOVED, Redactor
from trainer.hooks import EMAHook
from trainer.hub import HubError

JOB = {"task": Classifier(), "train_dataset": data(), "eval_dataset": data(8)}


def trained(**given):
    return fit(net(), **JOB | given)


def test_a_pushed_model_gives_the_same_outputs_when_downloaded(hub):
    trainer = trained(epochs=2)
    url = trainer.push_to_hub("digits", commit_message="First try")

    repository = hub.repositories["tester/digits"]
    assert url == f"{hub.url}/tester/digits/commit/{repository.head}"
    assert (repository.messages, repository.private) == (["First try"], True)
    assert set(repository.files) == {
        *(".exported.json", "README.md", "model.safetensors", "train/curves.svg", "train/train_config.yaml"),
        *("train/optimizer.pt", "train/trainer_state.yaml", "train/training_logs.csv"),
    }
    for address in ("hf://tester/digits", "hf://tester/digits@main/model.safetensors"):
        same(make(net(), **JOB, restore_path=address).predict(data()), trainer.predict(data()))
    card = repository.files["README.md"].decode()
    last = trainer.history[-1]
    assert f"| loss | {last['train']['loss']:.5g} | {last['eval']['loss']:.5g} |" in card
    assert "| lr | 0.1 |" in card
    assert "](train/curves.svg)" in card
    lines = ElementTree.fromstring(repository.files["train/curves.svg"]).findall(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [2, 2]


def test_parts_can_be_left_out_and_renamed(hub):
    trainer = trained(lr_scheduler="WarmupCosine")
    trainer.push_to_hub("tester/a", push_optimizer=False, push_logs=False, private=True, model_filename="m.pt")
    trainer.push_to_hub(
        "tester/b", push_model=False, subfolder="run", optimizer_filename="o.pt", config_filename="c.yaml"
    )

    a, b = hub.repositories.values()
    assert a.private
    assert set(a.files) == {
        ".exported.json",
        "README.md",
        "m.pt",
        "train/curves.svg",
        "train/train_config.yaml",
        "train/trainer_state.yaml",
    }
    assert {name for name in b.files if name.endswith((".pt", ".safetensors"))} == {"run/o.pt", "run/lr_scheduler.pt"}
    assert "run/c.yaml" in b.files
    same(read_weights("hf://tester/a"), dict(trainer.model.state_dict()))
    with pytest.raises(HubError, match="no weights"):
        read_weights("hf://tester/b")


def test_our_card_is_renewed_until_a_person_edits_it(hub):
    trained().push_to_hub("m")
    trained(epochs=2).push_to_hub("m")
    repository = hub.repositories["tester/m"]
    assert b"2 epoch(s)" in repository.files["README.md"]

    edited = repository.files["README.md"].replace(b"## Settings", b"Not for medical use.\n\n## Settings")
    repository.edit("README.md", edited)
    third = trained(epochs=3)
    third.push_to_hub("m")
    assert repository.files["README.md"] == edited
    same(read_weights("hf://tester/m"), dict(third.model.state_dict()))


def test_an_edit_during_the_upload_is_not_overwritten(hub):
    hub.before_commit = lambda: hub.repositories["tester/m"].edit("README.md", b"Mine")
    with pytest.raises(HubError, match="Push again"):
        trained().push_to_hub("m")
    assert hub.repositories["tester/m"].files == {"README.md": b"Mine"}


@pytest.mark.parametrize(("given", "is_private"), [({}, True), ({"private": True}, True), ({"private": False}, False)])
def test_a_new_repository_is_private_unless_the_caller_says_otherwise(hub, given, is_private):
    trained().push_to_hub("m", **given)
    assert hub.repositories["tester/m"].private is is_private


@pytest.mark.parametrize(("given", "is_private"), [({}, True), ({}, False), ({"private": False}, True)])
def test_an_existing_repository_keeps_its_visibility(hub, given, is_private):
    repository = hub.repositories["tester/m"] = Repository(private=is_private)
    trained().push_to_hub("m", **given)
    assert repository.private is is_private and "model.safetensors" in repository.files


def test_a_private_push_does_not_go_to_a_public_repository(hub):
    hub.repositories["tester/m"] = Repository(private=False)
    with pytest.raises(HubError, match="is public"):
        trained().push_to_hub("m", private=True)
    assert not hub.repositories["tester/m"].files and not hub.large_files


@pytest.mark.parametrize(
    ("token", "status", "message"),
    [("", None, "needs a Hugging Face token"), ("stale", None, r"refused \(401\)"), (None, 500, "unwell")],
)
def test_a_failed_push_says_why_and_keeps_the_files(hub, monkeypatch, token, status, message):
    trainer = trained()
    hub.before_commit = lambda: status
    with monkeypatch.context() as patch, pytest.raises(HubError, match=message) as caught:
        if token is not None:
            patch.setenv("HF_TOKEN", token)
        trainer.push_to_hub("m")
    assert not any(each.files for each in hub.repositories.values())
    same(read_weights(str(caught.value).rpartition("kept in ")[2]), dict(trainer.model.state_dict()))

    hub.before_commit = lambda: None
    trainer.push_to_hub("m")
    assert len(hub.repositories["tester/m"].messages) == 1


@pytest.mark.parametrize(("address", "message"), [("hf://tester/absent", "no such"), ("hf://alone", "hf://user/repo")])
def test_a_wrong_address_is_explained(hub, address, message):
    with pytest.raises(CheckpointError, match=message):
        read_weights(address)


def test_nothing_private_is_published(hub, monkeypatch, tmp_path):
    @dataclass
    class Config(TrainerConfig):
        sources: list[dict] = field(default_factory=list)
        api_key: str = "sesame"

    monkeypatch.setattr("platform.node", lambda: "gpubox7.corp.example")
    monkeypatch.setenv("LOGNAME", "zelda")
    monkeypatch.setattr("sys.argv", ["train.py", "--my-flag", "xyzzy"])
    config = Config(epochs=1, run_name="zelda_run", dashboard_logger="none", output_path=str(tmp_path / "runs"))
    config.run_description = f"On gpubox7 from {tmp_path}/set, by train.py --my-flag xyzzy"
    config.logger_uri = "http://zelda:hunter2@tracking.corp.example"
    config.sources = [{"url": "s3://key:hunter2@bucket/set?sig=sesame", "path": "My Corpus/part/one"}]
    dataset, model = data(), Stepping(net())
    model.inference_state.update(source=tmp_path, speaker_file=f"{tmp_path}/s.json", labels=["/m/09x0r"])
    dataset.config = {"root": tmp_path, "cache": r"C:\Users\zelda\My Corpus", "name": "owner/set", "size": 22}
    model.config = {"_name_or_path": str(tmp_path), "width": 8}
    trainer = Trainer(config=config, model=model, train_dataset=dataset, preprocessor={"audio": {"stats": tmp_path}})
    trainer.fit()
    trainer.log({"sample": f"{tmp_path}/a.wav on gpubox7.corp.example"}, trainer.total_steps_done)
    trainer.optimizer.param_groups[0]["source"] = str(tmp_path)
    trainer.push_to_hub("m")

    files = hub.repositories["tester/m"].files
    secrets = ["gpubox7", "corp.example", "zelda", "xyzzy", "hunter2", "sesame", "Corpus", tmp_path.name]
    assert [(name, each) for name, content in files.items() for each in secrets if each.encode() in content] == []
    assert yaml.safe_load(files["train/dataset_config.yaml"]) == {"size": 22}
    assert torch.load(io.BytesIO(files["inference_state.pt"]), weights_only=True)["labels"] == ["/m/09x0r"]
    assert json.loads(files["config.json"])["width"] == 8
    assert Config.load(yaml.safe_load(files["train/train_config.yaml"])).epochs == 1


def test_what_only_looks_private_is_published(monkeypatch):
    monkeypatch.setenv("LOGNAME", "zelda")
    Path("local-model").mkdir()
    kept = {
        "eos_token": "</s>",
        "id2label": {"0": "/m/09x0r", "1": "zelda"},
        "base_model_name_or_path": "zelda/bert-1.5b",
        "target": "eval/loss",
        "note": "and/or 1/2/3 in https://example.org/a/b/c, </a/b>",
        "max_length": 3,
    }
    assert Redactor([])(kept) == kept
    assert Redactor([{"host": "earlier-node"}])(["was on earlier-node"]) == [f"was on {REMOVED}"]
    assert Redactor([])({"_name_or_path": "local-model"}) == {"_name_or_path": REMOVED}


def test_user_text_stays_text(hub):
    name = "<img src=x onerror=alert(1)> *a* [b](https://c.example) | `d` $e$ _f_ &amp; www.g.example"
    metric = "=1+1 </text><script>|"

    def step(batch, trainer):
        return dict.fromkeys(("loss", metric), loss_of(trainer.model, batch))

    target = {"target_loss": metric, "target_mode": "min"}
    trainer = trained(task=None, train_step=step, run_name=name, run_description="1. a\n---\n# b", **target)
    trainer.log({"=cell": "=HYPERLINK(1)"}, trainer.total_steps_done)
    trainer.push_to_hub("m")

    files = hub.repositories["tester/m"].files
    _, front, body = files["README.md"].decode().split("---\n", 2)
    assert yaml.safe_load(front) == {"library_name": "pytorch", "tags": ["steady-trainer"]}
    tokens = MarkdownIt().enable("table").parse(body)
    inline = [child for token in tokens for child in token.children or ()]
    assert sorted({each.type for each in inline}) == ["image", "text"]
    assert {name, metric, "1. a --- # b"} <= {each.content for each in inline}
    assert sum(token.type == "html_block" for token in tokens) == 1  # our own mark
    assert metric in [each.text for each in ElementTree.fromstring(files["train/curves.svg"]).findall(".//{*}text")]
    cells = [cell for row in csv.reader(io.StringIO(files["train/training_logs.csv"].decode())) for cell in row]
    assert "'=HYPERLINK(1)" in cells
    assert not any(re.match("[=@+]", cell) for cell in cells)


@pytest.mark.slow
@pytest.mark.parametrize(("base", "is_named"), [("maker/small-1.5", True), ("base", False), ("/models/base", False)])
def test_an_adapters_card_names_peft_and_a_base_that_is_on_the_hub(hub, base, is_named):
    model = llama()
    model.save_pretrained("base")
    model.name_or_path = base
    fit(lora(model), task=LanguageModel(), train_dataset=texts(4), data_collator=collate).push_to_hub("adapter")
    front = yaml.safe_load(hub.repositories["tester/adapter"].files["README.md"].decode().split("---\n")[1])
    assert (front["library_name"], front.get("base_model")) == ("peft", base if is_named else None)


@pytest.mark.slow
def test_a_transformers_model_opens_with_from_pretrained(hub, tmp_path, capsys):
    import transformers
    from huggingface_hub import HfApi
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"</s>": 0, "/usr/bin": 1, "b": 2}, unk_token="</s>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained("base")
    sizes = {"vocab_size": 9, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(
        "base"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "base", source_file=f"{tmp_path}/words")
    ema, rows = EMAHook(0.5), [{"input_ids": ids, "labels": ids} for ids in torch.randint(9, (8, 5))]
    job = {"task": LanguageModel(), "train_dataset": rows}
    trainer = fit(model, **job, hooks=[ema], preprocessor={"tokenizer": tokenizer})
    trainer.save("out")
    trainer.push_to_hub("lm")

    for folder in ("out", HfApi().snapshot_download("tester/lm")):
        again = transformers.AutoModelForCausalLM.from_pretrained(folder)
        same({name: each.detach() for name, each in again.named_parameters()}, dict(ema.averaged_weights()))
        assert again.lm_head.weight is again.transformer.wte.weight
        assert transformers.PreTrainedTokenizerFast.from_pretrained(folder).get_vocab() == tokenizer.get_vocab()
    files = hub.repositories["tester/lm"].files
    assert [name for name, content in files.items() if tmp_path.name.encode() in content] == []
    assert b"library_name: transformers" in files["README.md"]
    same(make(transformers.GPT2LMHeadModel(model.config), **job, restore_path="hf://tester/lm").model, again)
    assert "Skipped" not in "".join(capsys.readouterr())
