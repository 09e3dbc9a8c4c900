"""Skipped padding beside the trainer's other features."""

import copy
import json
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from tests.kit import fit, outcome, run, same, script, torchrun
from tests.language.parts import lora
from tests.padding import jobs
from tests.padding.jobs import Own, built, collate, job, masked_mean, padded_loop, rows_for
from trainer import Classifier, LanguageModel, Trainer
from trainer.hooks import EarlyStoppingHook, EMAHook, LambdaHook

JOBS = {
    "causal": ("llama", LanguageModel),
    "masked": ("bert", LanguageModel),
    "classes": ("bert", Classifier),
    "tags": ("bert", lambda: Classifier(0.1)),
    "seq2seq": ("t5", lambda: None),
}


def both_ways(kind, model=None, **given):
    """The trainers with skipping and without."""
    family, task = JOBS[kind]
    model, given = model or built(family, kind), {"task": task(), "eval_dataset": rows_for(kind)} | given
    trainers = [job(copy.deepcopy(model), rows_for(kind), skip_padding=each, **given) for each in (True, False)]
    for each in trainers:
        each.fit()
    return trainers


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize("more", [{}, {"task": None}, {"metrics": ["accuracy"]}], ids=["task", "no task", "a metric"])
def test_under_accumulation_the_weights_means_and_counters_are_the_padded_runs(kind, more, caplog):
    skipping, padded = both_ways(kind, batch_size=6, grad_accum_steps=2, **more)
    same(skipping.model, padded.model, exact=False)
    for part in ("train", "eval"):
        assert skipping.history[0][part] == pytest.approx(padded.history[0][part], rel=1e-5)
    assert (skipping.state.tokens_seen, skipping.total_steps_done) == (padded.state.tokens_seen, 3)
    assert len(re.findall(r"Skipped: +padding", caplog.text)) == len(re.findall(r"\d\d% of the posi", caplog.text)) == 1
    assert "first forward" not in caplog.text


@pytest.mark.parametrize("kind", JOBS)
def test_a_prediction_has_the_padded_batches_values_in_their_order(kind):
    model = built(JOBS[kind][0], kind)
    seen, rows = jobs.count_positions(model), rows_for(kind)[:8]
    predicted = job(model, rows).predict(rows)["logits"]
    assert (max(seen) < 8 * 160) == (kind == "classes")  # the caller gets the logits at the padding too
    same(predicted, model.eval()(**collate(rows)).logits, exact=False)


def test_a_loss_and_a_metric_of_the_users_get_the_whole_batch():
    class Collecting:
        def update(self, logits, labels):
            fed.append(logits)

        def compute(self):
            return 0.0

        def reset(self):
            pass

    def across_rows(logits, labels):
        return F.cross_entropy(logits - logits.mean(0), labels)

    for kind, criterion in [("classes", across_rows), ("tags", lambda logits, labels: logits.square().mean())]:
        fed = []
        skipping, padded = both_ways(kind, task=None, criterion=criterion, metrics={"own": Collecting()})
        same(skipping.model, padded.model, exact=kind == "tags")
        same(fed[:2], fed[2:], exact=kind == "tags")


def test_a_metric_of_torchmetrics_gets_a_taggers_classes_where_it_takes_them():
    from torchmetrics import Accuracy

    trainer, _ = both_ways("tags", metrics={"theirs": Accuracy("multiclass", num_classes=3, ignore_index=-100)})
    assert trainer.history[0]["eval"]["theirs"] == pytest.approx(trainer.history[0]["eval"]["accuracy"])


class Overriding(Trainer):
    def compute_loss(self, model_outputs, labels, **kwargs):
        return model_outputs.loss + model_outputs.logits.square().mean()


class Formatting(Trainer):
    def format_batch(self, batch):
        return batch | {"input_ids": batch["input_ids"] // 2}


def read_logits(trainer):
    assert trainer.result["logits"].shape[:2] == trainer.batch["input_ids"].shape


@pytest.mark.parametrize(
    "given",
    [
        {"cls": Overriding},
        {"cls": Formatting},
        {"task": None, "train_step": lambda batch, trainer: {"loss": trainer.forward(batch).loss}},
        {"hooks": [LambdaHook(after_step=read_logits)]},
        {"callbacks": {"on_train_step_end": read_logits}},
    ],
)
def test_code_of_the_users_in_the_step_gets_all_as_it_was(given, caplog):
    skipping, padded = both_ways("causal", **given)
    same(skipping.model, padded.model)
    assert "Skipped" not in caplog.text


def test_a_script_that_calls_train_step_gets_the_outputs():
    batch = collate(rows_for("causal"))
    outputs, _ = job(built("llama", "causal"), rows_for("causal"), task=LanguageModel()).train_step(batch, 1, 0)
    assert outputs.logits.shape[:2] == batch["input_ids"].shape


def test_built_in_hooks_and_those_outside_the_step_leave_it_on(caplog):
    hooks = [EMAHook(0.5), EarlyStoppingHook(2), LambdaHook(after_epoch=lambda trainer: None)]
    job(built("bert", "classes"), rows_for("classes"), hooks=hooks).fit()
    assert "Skipped" in caplog.text


def test_a_lone_row_still_spares_the_head(caplog):
    skipping, padded = both_ways("causal", batch_size=1)
    same(skipping.model, padded.model, exact=False)
    assert re.search(r"0% of the positions, and \d\d% at the head", caplog.text)


@pytest.mark.parametrize("kind", JOBS)
def test_a_continued_run_has_the_same_bits_with_dropout(kind):
    def trained(**more):
        family, task = JOBS[kind]
        given = {"task": task(), "eval_dataset": rows_for(kind), "epochs": 2, "shuffle": True}
        trainer = job(built(family, kind, dropout=0.1), rows_for(kind), **given, **more)
        trainer.fit()
        return trainer

    unbroken = trained()
    same(trained(continue_path=trained(max_updates=3).output_path, max_updates=9).model, unbroken.model)
    same(trained(start_with_eval=True).model, unbroken.model)


def test_the_test_leaves_no_trace_in_a_model_that_fails_it():
    def trained(skip_padding):
        model = built("convbert", "classes", dropout=0.1)
        seen = jobs.count_positions(model)
        trainer = job(model, rows_for("classes"), skip_padding=skip_padding)
        trainer.fit()
        return outcome(trainer)["model"], len(seen)

    (tested, calls), (untested, fewer) = trained(True), trained(False)
    assert tested == untested and calls > fewer


def test_a_run_from_before_the_setting_goes_on_padded(caplog):
    given = {"task": LanguageModel(), "epochs": 2}
    first = job(built("llama", "causal"), rows_for("causal"), **given, max_updates=1)
    first.fit()
    folder = Path(first.output_path)
    config, launch = (json.loads((folder / name).read_text()) for name in ("config.json", "launch.json"))
    del config["skip_padding"], launch["script"]["config"]["skip_padding"], launch["maths"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "launch.json").write_text(json.dumps(launch))
    caplog.clear()
    job(built("llama", "causal"), rows_for("causal"), **given, continue_path=folder, max_updates=3).fit()
    assert "3 updates" in caplog.text and "Skipped" not in caplog.text


@pytest.mark.parametrize("how", ["lora", "checkpointing", "autocast", "bf16 weights"])
def test_with_adapters_and_other_precisions(how, caplog):
    model = built("llama", "causal")
    if how == "checkpointing":
        model.gradient_checkpointing_enable()
    model = lora(model, init_lora_weights=False) if how == "lora" else model.bfloat16() if "bf16" in how else model
    start = jobs.weights_of(model)
    skipping, padded = both_ways("causal", model, lr=1.0, **{"precision": "bf16"} if how == "autocast" else {})
    assert jobs.gap(skipping.model, padded.model, start) < (1e-3 if how in ("lora", "checkpointing") else 5e-2)
    assert "at the head" in caplog.text


def test_after_memory_has_run_out():
    def refuse(module, arguments, keywords):
        if keywords["input_ids"].numel() > 200:
            raise torch.OutOfMemoryError("planted")

    model, rows = built("llama", "causal"), rows_for("causal")
    expected = padded_loop(model, rows)
    model.register_forward_pre_hook(refuse, with_kwargs=True)
    trainer = job(model, rows, task=LanguageModel())
    trainer.fit()
    assert trainer.history[0]["train"]["split_updates"]
    same(model, expected, exact=False)


@pytest.mark.parametrize(("more", "is_held"), [({}, False), ({"hooks": [LambdaHook(after_step=id)]}, True)])
def test_logits_that_nothing_reads_are_freed_before_the_backward_pass(more, is_held):
    def watch(head, inputs, logits):
        reference = weakref.ref(logits)
        inputs[0].register_hook(lambda _: held.append(reference() is not None))

    model, held = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)), []
    model[1].register_forward_hook(watch)
    fit(model, task=LanguageModel(), train_dataset=list(torch.randint(9, (8, 5))), **more)
    assert held == [is_held] * 2


def test_the_peak_of_saved_activations_does_not_rise():
    def saved_bytes(skip_padding):
        sizes = []
        trainer = job(Own(masked_mean), rows_for("classes"), task=Classifier(), skip_padding=skip_padding)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.nbytes) or each, lambda each: each
        ):
            trainer.fit()
        return sum(sizes)

    assert saved_bytes(True) < saved_bytes(False) / 2


@pytest.mark.slow
def test_on_two_processes():
    run([*torchrun(2), jobs.__file__])


@pytest.mark.slow
@pytest.mark.preloaded
def test_check_and_replay():
    command = script("""
        from tests.padding.jobs import Own, job, masked_mean, rows_for
        job(Own(masked_mean), rows_for("classes") * 4, task=Classifier(), grad_accum_steps=2, plot_step=1).fit()
    """)
    assert "Skipped" in (done := run(command)).stdout + done.stderr
    trainer = [sys.executable, "-m", "trainer.cli"]
    assert all(
        each["holds"] is not False
        for each in json.loads(run([*trainer, "check", "--json", "train.py"]).stdout)["checks"]
    )
    replay = [*trainer, "replay", "--json", "--run", next(Path("output").iterdir()), "--step", 4, "train.py"]
    replayed = json.loads(run(replay).stdout)
    assert replayed["matches_record"] and len(replayed["samples"]) == 16
