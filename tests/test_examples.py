"""The examples, the wheel, a notebook and Hydra, as a new user would run them."""

import copy
import gzip
import os
import random
import runpy
import signal
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.kit import ROOT, run, same, script
from tests.language.parts import t5, tokenizer
from trainer import Trainer

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch, warnings_of):
    def start(name, *flags):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr("sys.argv", [name, *map(str, flags)])
        names = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        assert warnings_of() == []
        return names

    return start


def test_the_wheel_runs_the_quickstart_outside_the_checkout():
    run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT])
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert Path("site/trainer/py.typed").exists()
    code = (ROOT / "examples/quickstart.py").read_text() + "import trainer; assert 'site/trainer' in trainer.__file__"
    out = run([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": "site"}).stdout
    assert float(out.split()[-1].rstrip("%")) >= 97


def test_mnist_reads_idx_files(example):
    labels = np.arange(200, dtype=np.uint8) % 10
    images = np.eye(28, dtype=np.uint8)[labels * 2][:, None].repeat(28, 1) * 255  # a stripe whose place is the class
    for split in ("train", "t10k"):
        Path(f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">II", 0x801, 200) + labels.tobytes())
        packed = gzip.compress(struct.pack(">IIII", 0x803, 200, 28, 28) + images.tobytes())
        Path(f"{split}-images-idx3-ubyte.gz").write_bytes(packed)
    trainer = example("train_mnist", "--data", ".", "--config.batch_size", 20, "--config.epochs", 4)["trainer"]
    assert trainer.history[-1]["eval"]["accuracy"] == 1


def test_the_gan_logs_sample_images(example):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    example("train_simple_gan", "--config.epochs", 2, "--config.log_model_step", 50)
    events = EventAccumulator(str(next(Path("output").iterdir()))).Reload()
    assert [image.step for image in events.Images("train/samples")] == [0, 50, 100]


def test_the_custom_trainer(example):
    names = example("custom_trainer", "--config.epochs", 5)
    x, y = names["held_out"][:]
    assert (names["student"](x).argmax(1) == y).float().mean() > 0.85
    assert max(each.abs().max() for each in names["student"].parameters()) <= 2


def write_text(name="text.txt", count=45):
    choose = random.Random(0)
    Path(name).write_text("\n".join(" ".join(choose.choices("abcdefg", k=choose.randint(1, 9))) for _ in range(count)))
    return name


def tiny_gpt2():
    """Saved as the folder "tiny"."""
    import tokenizers
    import transformers

    words = ["<end>", *"abcdefg"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<end>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained("tiny")
    sizes = {"vocab_size": 8, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    expected = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    copy.deepcopy(expected).save_pretrained("tiny")
    return expected


def test_the_adapter_learns_and_is_all_that_is_saved(example):
    tiny_gpt2()
    trainer = example("finetune_lora", write_text(), write_text("code.txt", 5), "--model", "tiny")["trainer"]
    assert trainer.best["value"] == min(each["eval"]["prose/perplexity"] for each in trainer.history)
    assert all("lora" in name for name in torch.load(trainer.last_checkpoint)["model"])


def test_a_model_on_the_meta_device_starts_from_its_pretrained_weights(example):
    import transformers

    expected = tiny_gpt2()
    example("finetune_sharded", write_text(), "--model", "tiny", "--config.lr=1e-12")
    same(transformers.AutoModelForCausalLM.from_pretrained("output/sharded-model"), expected, exact=False)


def test_the_encoder_decoder_is_judged_by_what_it_generates(example):
    t5().save_pretrained("tiny")
    tokenizer().save_pretrained("tiny")
    trainer = example("finetune_seq2seq", write_text(), "--model", "tiny")["trainer"]
    assert trainer.best["value"] == min(each["eval"]["wer"] for each in trainer.history)


def test_pre_training_on_a_stream_is_the_same_after_a_signal(example, monkeypatch):
    flags = [write_text("held_out.txt"), write_text(count=2000), "--config.train_for=6ktokens", "--config.plot_step=2"]
    unbroken = example("pretrain_on_a_stream", *flags, "--config.run_name=unbroken")["trainer"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "log", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        example("pretrain_on_a_stream", *flags)
    same(example("pretrain_on_a_stream", *flags)["trainer"].model, unbroken.model)
    assert unbroken.state.tokens_seen == 6 * 1024


def test_the_language_model_equals_a_hand_written_loop_and_exports(example, monkeypatch):
    import transformers

    expected = tiny_gpt2()
    flags = [write_text(), "--model", "tiny", "--export", "export", "--config.epochs=1", "--config.shuffle=false"]
    flags += [
        "--config.optimizer=sgd",
        "--config.lr=0.5",
        "--config.lr_scheduler=none",
        "--config.lr_scheduler_params={}",
    ]

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "log", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        example("finetune_language_model", *flags, "--config.plot_step=4")
    names = example("finetune_language_model", *flags)

    train = names["trainer"].train_dataset
    for first in range(0, len(train), 16):
        batch = names["trainer"].data_collator(train[first : first + 16])
        expected(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        torch.optim.SGD(expected.parameters(), lr=0.5).step()
        expected.zero_grad()
    same(transformers.AutoModelForCausalLM.from_pretrained("export"), expected, exact=False)
    assert transformers.AutoTokenizer.from_pretrained("export")("a b")["input_ids"] == [1, 2]


@pytest.mark.parametrize("epochs", [1, 2])
def test_the_image_classifier_trains_its_head_first(example, epochs):
    import transformers
    from PIL import Image

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    start = transformers.ResNetForImageClassification(config)
    start.save_pretrained("tiny")
    for colour in ("red", "green", "blue"):
        Path("images", colour).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (9, 9), colour).save(f"images/{colour}/{number}.png")
    flags = ["images", "--model", "tiny", "--size", 16, "--export", "export", "--config.epochs", epochs]
    trainer = example("finetune_image_classifier", *flags)["trainer"]
    name, before = next(start.named_parameters())
    assert torch.equal(torch.load(trainer.last_checkpoint, weights_only=True)["model"][name], before) == (epochs == 1)
    assert trainer.best["value"] == max(entry["eval"]["f1"] for entry in trainer.history)
    assert transformers.AutoModelForImageClassification.from_pretrained("export").config.id2label[2] == "red"


def test_a_real_notebook_kernel_runs_twice_and_goes_on_after_an_interrupt(tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(120)

    def cell(code, interrupt_at=None):
        shown = []

        def show(message):
            shown.append(text := message["content"].get("text", ""))
            if interrupt_at and interrupt_at in text:
                manager.interrupt_kernel()

        return client.execute_interactive(code, output_hook=show, timeout=200)["content"].get("ename"), "".join(shown)

    try:
        quickstart = (ROOT / "examples/quickstart.py").read_text().replace("epochs=20", "epochs=40")
        error, shown = cell(quickstart + "expected = trainer.history")
        assert (error, shown.count("Epoch 3/40\n"), "\r" in shown) == (None, 1, True)
        assert cell(quickstart, interrupt_at="Epoch 2/40\n")[0] == "KeyboardInterrupt"
        error, shown = cell(quickstart.replace("TrainerArgs()", "TrainerArgs(auto_resume=True)"))
        assert (error, "Continuing from" in shown) == (None, True)
        assert cell("assert trainer.history == expected")[0] is None
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.preloaded
def test_a_hydra_app():
    Path("settings.yaml").write_text("trainer:\n  lr: 1e-2\n  epochs: 1\n")
    command = script("""
        import hydra

        @hydra.main(version_base=None, config_path=".", config_name="settings")
        def main(settings):
            config = TrainerConfig.load(settings.trainer)
            Trainer(None, config, model=net(), task=Classifier(), train_dataset=data()).fit()

        main()
        """)
    out = run([*command, "trainer.epochs=2"]).stdout
    assert (out.count("Epoch 2/2"), "lr 0.01" in out) == (1, True)
