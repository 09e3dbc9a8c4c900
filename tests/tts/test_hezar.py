"""A real Hezar model, dataset and tokenizer, built small from configs."""

from pathlib import Path

import datasets
import pytest
import tokenizers
import torch
from sklearn.metrics import precision_recall_fscore_support

from tests.kit import ROOT, fit, outcome, same

pytestmark = pytest.mark.tts

WORDS = ["good", "fine", "bad", "poor", "film", "book"]
TEXTS = [f"{judgement} {thing} {thing * more}" for judgement in WORDS[:4] for thing in WORDS[4:] for more in (0, 1)]


@pytest.fixture
def hezar(monkeypatch):
    if not (ROOT / ".venv-hezar").exists():
        pytest.fail("Hezar is not installed. Run `make test-tts`, which does that.")
    monkeypatch.syspath_prepend(ROOT / ".venv-hezar")
    monkeypatch.setenv("HEZAR_CACHE_DIR", str(Path("cache").resolve()))
    import hezar.constants
    import hezar.data
    import hezar.models
    import hezar.preprocessors

    return hezar


@pytest.fixture
def tokenizer(hezar):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = {word: number for number, word in enumerate(special + WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.save("tokenizer.json")
    return hezar.preprocessors.WordPieceTokenizer(
        hezar.preprocessors.WordPieceConfig(), tokenizer_file="tokenizer.json"
    )


@pytest.fixture
def dataset(hezar, tokenizer):
    class Reviews(hezar.data.TextClassificationDataset):
        def _load(self, split):
            labels = ["liked" if text.split()[0] in WORDS[:2] else "disliked" for text in TEXTS]
            return datasets.Dataset.from_dict({"text": TEXTS, "label": labels}).class_encode_column("label")

    config = hezar.data.TextClassificationDatasetConfig(label_field="label", text_field="text")
    return Reviews(config, split="train", preprocessor=tokenizer)


def test_it_trains_continues_is_exported_and_loads_in_hezar(hezar, tokenizer, dataset, warnings_of):
    def job(**more):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = hezar.models.BertTextClassificationConfig(vocab_size=16, id2label=dataset.id2label, **sizes)
        model = hezar.models.BertTextClassification(config)
        model.preprocessor = tokenizer
        settings = {"optimizer": hezar.constants.OptimizerType.ADAMW, "lr": 0.01, "epochs": 12, "target_loss": "f1"}
        settings |= {"lr_scheduler": hezar.constants.LRSchedulerType.COSINE_ANEALING}
        settings |= {"lr_scheduler_params": {"T_max": 12}}
        metrics = ["f1", "precision", hezar.constants.MetricType.RECALL]
        return fit(model, train_dataset=dataset, eval_dataset=dataset, metrics=metrics, **settings, **more)

    unbroken, trainer = job(), job(continue_path=job(max_updates=6).output_path)
    assert outcome(trainer) == outcome(unbroken)
    assert (type(trainer.lr_scheduler).__name__, trainer.best["mode"]) == ("CosineAnnealingLR", "max")

    trainer.save("export")
    loaded = hezar.models.Model.load("export")
    same(loaded, trainer.model)
    predicted = [dataset.label2id[loaded.predict(text)[0][0]["label"]] for text in TEXTS]
    scores = precision_recall_fscore_support(list(dataset.data["label"]), predicted, average="macro")[:3]
    assert [trainer.history[-1]["eval"][name] for name in ("precision", "recall", "f1")] == pytest.approx(scores)
    assert (min(scores), warnings_of()) == (1, [])
