"""Each family of models gets the padded loop's update: with less work if that is safe, else with its very bits."""

import functools

import pytest
import torch
from torch.nn import functional as F

from tests.kit import same
from tests.padding import jobs
from tests.padding.jobs import Own, built, collate, job, masked_mean, padded_loop, rows_for
from trainer import Classifier, LanguageModel

SAFE = {
    "causal": [
        *("llama", "gpt2", "qwen2", "qwen3", "mistral", "mixtral", "gemma", "gemma2", "phi", "phi3", "opt", "bloom"),
        *("gpt_neox", "gptj", "falcon", "olmo2", "granite", "cohere", "starcoder2", "xglm", "bart"),
    ],
    "masked": ["bert", "roberta", "distilbert", "electra", "albert", "deberta-v2", "modernbert"],
    "classes": ["bert", "distilbert", "xlm-roberta", "deberta-v2", "mpnet", "gpt2", "llama", "bart"],
    "tags": ["bert", "roberta", "electra", "gpt2"],
    "seq2seq": ["t5", "mt5", "bart", "mbart", "pegasus", "m2m_100"],
}
ROPE = {"rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 32}
LONG_ROPE = ROPE | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
UNSAFE = {
    "fnet": ("classes", {}),
    "nystromformer": ("masked", {}),
    "xlnet": ("classes", {"d_head": 8}),
    "convbert": ("tags", {}),
    "mobilebert": ("classes", {"embedding_size": 8, "intra_bottleneck_size": 8}),
    "big_bird": ("masked", {"block_size": 4, "num_random_blocks": 1}),
    "funnel": ("classes", {"block_sizes": [2, 2], "d_head": 8}),
    "mixtral": ("causal", {"output_router_logits": True}),
    "llama": ("causal", {"max_position_embeddings": 32, "rope_parameters": ROPE | {"rope_type": "dynamic"}}),
    "phi3": ("causal", {"original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE}),
}


def keeps_largest(model, hidden, mask):
    model.largest.copy_(model.largest / 2 + hidden.detach().max())
    return masked_mean(model, hidden, mask)


def keeps_hidden(model, hidden, mask):
    model.hidden = hidden
    return masked_mean(model, hidden, mask)


POOLS = {
    "a mean without the mask": lambda model, hidden, mask: hidden.mean(1),
    "a masked sum over the width": lambda model, hidden, mask: (hidden * mask).mean(1),
    "a maximum without the mask": lambda model, hidden, mask: (hidden - 2).amax(1),
    "a bidirectional GRU": lambda model, hidden, mask: masked_mean(model, model.recurrent(hidden)[0], mask),
    "BatchNorm": lambda model, hidden, mask: model.norm(masked_mean(model, hidden, mask)),
    "the last position": lambda model, hidden, mask: hidden.cumsum(1)[:, -1],
    "a statistic in a buffer": keeps_largest,
    "a tensor that it keeps": keeps_hidden,
}
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.mark.parametrize(("kind", "family"), [(kind, family) for kind, each in SAFE.items() for family in each])
def test_a_safe_model_gets_the_same_update_for_less(kind, family, warnings_of):
    model, rows = built(family, kind), rows_for(kind)
    start, expected, seen = jobs.weights_of(model), padded_loop(model, rows), jobs.count_positions(model)
    job(model, rows).fit()
    assert jobs.gap(model, expected, start) < 1e-3
    assert max(seen) < 8 * 150 / 2 and warnings_of() == []


@pytest.mark.parametrize("family", SAFE["causal"])
def test_the_head_runs_only_at_targets(family):
    model, rows = built(family, "causal"), rows_for("causal")
    expected, given = copy_trained_padded(model, rows), []
    start = jobs.weights_of(model)
    model.get_output_embeddings().register_forward_hook(lambda _, inputs, __: given.append(inputs[0].shape[:2].numel()))
    job(model, rows, task=LanguageModel()).fit()
    assert jobs.gap(model, expected, start) < 1e-3
    assert (max(given) < 160) == (family != "bart")  # its own loss does not shift, so the task needs the logits


def copy_trained_padded(model, rows):
    trainer = job(jobs.copy.deepcopy(model), rows, task=LanguageModel(), skip_padding=False)
    trainer.fit()
    return trainer.model


@pytest.mark.parametrize("family", UNSAFE)
def test_an_unsafe_model_keeps_its_bits(family, caplog):
    kind, settings = UNSAFE[family]
    model, rows = built(family, kind, **settings), rows_for(kind)
    expected = padded_loop(model, rows)
    job(model, rows).fit()
    same(model, expected)
    assert "Skipped" not in caplog.text


@pytest.mark.parametrize("pool", POOLS)
def test_so_does_one_that_the_user_has_written(pool):
    model, rows = Own(POOLS[pool]), rows_for("classes")
    expected = padded_loop(model, rows)
    job(model, rows, task=Classifier()).fit()
    same(model, expected)


def test_a_safe_one_that_the_user_has_written_is_cut():
    model, rows = Own(masked_mean), rows_for("classes")
    expected, seen = padded_loop(model, rows), jobs.count_positions(model)
    job(model, rows, task=Classifier()).fit()
    same(model, expected, exact=False)
    assert max(seen) < 8 * 150 / 2


COLLATORS = {
    "padding on the left": functools.partial(collate, side="left"),
    "labels at the padding": functools.partial(collate, label_padding=0),
    "a field that is not understood": lambda rows: collate(rows) | {"extra": torch.zeros(len(rows))},
    "rows of equal length": lambda rows: collate(rows_for("causal", [100] * 8)),
}


@pytest.mark.parametrize("collator", COLLATORS)
def test_so_do_these_batches(collator):
    model, rows = built("llama", "causal"), rows_for("causal")
    expected = padded_loop(model, rows, collator=COLLATORS[collator])
    job(model, rows, task=LanguageModel(), data_collator=COLLATORS[collator]).fit()
    same(model, expected)


WEIGHTS = torch.tensor([1.0, 1.0, 5.0])
OTHER_LOSSES = {
    "class weights": lambda logits, labels: F.cross_entropy(logits, labels, WEIGHTS),
    "the same by hand": lambda x, y: (F.cross_entropy(x, y, reduction="none") * WEIGHTS[y]).sum() / WEIGHTS[y].sum(),
    "an ignored class": lambda logits, labels: F.cross_entropy(logits, labels, ignore_index=0),
}


@pytest.mark.parametrize("name", OTHER_LOSSES)
@pytest.mark.parametrize("first_label", [0, 1, 2])
def test_so_does_a_model_whose_loss_treats_its_classes_differently(name, first_label):
    class WithLoss(Own):
        def forward(self, input_ids, attention_mask, labels):
            logits = super().forward(input_ids, attention_mask)
            return {"logits": logits, "loss": OTHER_LOSSES[name](logits, labels)}

    rows = rows_for("classes")
    rows[1]["labels"] = torch.tensor(first_label)  # of the longest row, from which the test's rows are made
    trainers = [job(WithLoss(masked_mean), rows, skip_padding=each) for each in (True, False)]
    for each in trainers:
        each.fit()
    same(*(each.model for each in trainers))
