from pathlib import Path

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from tests.kit import at_step, chunks, data, files, fit, loss_of, make, net, outcome, same
from tests.language.parts import batches_of, collate_pairs, llama, t5, texts, tokenizer, trained_by_hand
from trainer import Classifier, Seq2Seq, SettingError, Trainer
from trainer.hooks import EarlyStoppingHook, LambdaHook

JOB = {"task": Classifier(), "train_dataset": data(), "shuffle": False}
SETS = {"news": data(9, seed=2), "code": data(20, seed=3)}


@pytest.mark.parametrize("form", ["eval_dataset", "eval_loader"])
def test_each_set_has_its_own_means_and_the_plain_ones_cover_all(form, warnings_of):
    from torchmetrics.classification import MulticlassF1Score
    from torchmetrics.functional.classification import multiclass_f1_score

    given = SETS if form == "eval_dataset" else {name: DataLoader(each, 4) for name, each in SETS.items()}
    trainer = fit(net(), **JOB, **{form: given}, metrics={"f1": MulticlassF1Score(3)}, target_loss="code/f1")
    means, whole = trainer.history[0]["eval"], ConcatDataset(SETS.values())
    for prefix, samples in {"news/": SETS["news"], "code/": SETS["code"], "": whole}.items():
        x, y = next(iter(DataLoader(samples, 99)))
        assert means[f"{prefix}loss"] == pytest.approx(loss_of(trainer.model, (x, y)).item())
        assert means[f"{prefix}f1"] == pytest.approx(multiclass_f1_score(trainer.model(x), y, 3).item())
    assert (trainer.best["mode"], trainer.best["value"]) == ("max", means["code/f1"])
    assert trainer.load_csv_logs()["eval/news/accuracy"][-1] == means["news/accuracy"]
    assert trainer.evaluate() == means == pytest.approx(trainer.evaluate(SETS))
    assert warnings_of() == []


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"eval_dataset": SETS, "target_loss": "new/loss"}, "Did you mean 'news/loss'"),
        ({"eval_dataset": {}}, "several by name"),
        ({"eval_dataset": {"input_ids": [1], "labels": [1]}}, "several by name"),
        ({"eval_dataset": {"news": []}}, "'news'.* is empty"),
        ({"eval_loader": [DataLoader(each) for each in SETS.values()]}, "as a dict"),
    ],
)
def test_mistakes_with_sets_are_refused_before_training(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make(net(), **JOB, **given)


def test_max_eval_batches_holds_for_each_set_and_for_an_endless_stream():
    class Endless:
        def __iter__(self):
            while True:
                yield from SETS["news"]

    sets = {"code": SETS["code"], "endless": Endless()}
    trainer = fit(net(), **JOB, eval_dataset=sets, eval_batch_size=4, max_eval_batches=2)
    for name, samples in {"code": SETS["code"], "endless": SETS["news"]}.items():
        assert trainer.evaluate()[f"{name}/loss"] == pytest.approx(loss_of(trainer.model, samples[:8]).item())
    assert trainer.evaluate(SETS["code"])["loss"] == pytest.approx(loss_of(trainer.model, SETS["code"][:]).item())


def test_a_requested_evaluation_comes_after_the_update_and_is_part_of_the_run():
    steps = []
    hooks = [
        at_step(2, Trainer.request_evaluation, "before_step"),
        LambdaHook(after_valid=lambda t: steps.append(t.total_steps_done)),
    ]
    trainer = fit(net(), **JOB, eval_dataset=data(8), grad_accum_steps=2, hooks=hooks, save_all_best=True)
    assert steps == [4, 6] and files(trainer, "best_model_*")[0] == 4
    with pytest.raises(ValueError, match="no data to evaluate"):
        make(net(), **JOB).request_evaluation()


SCORES = [5, 3, 4, 9, 1, 3.5, 2, 8]


def scored(**given):
    def score(trainer):
        trainer.result["error"] = torch.tensor(SCORES[trainer.epochs_done])

    job = {**JOB, "eval_dataset": data(4), "target_loss": "error", "epochs": 8, "save_n_best": 3, **given}
    return fit(net(), **{**job, "hooks": [LambdaHook(after_valid=score), *job.get("hooks", ())]})


def test_the_n_best_are_kept_by_a_number_that_a_hook_adds():
    trainer = scored()
    assert files(trainer, "best_model_*") == [12, 30, 42]
    assert torch.load(trainer.output_path / "best_model.pth")["step"] == trainer.best["step"] == 30
    assert trainer.load_csv_logs()["eval/error"] == SCORES
    assert scored(hooks=[EarlyStoppingHook(2)]).epochs_done == 4


@pytest.mark.parametrize("step", [15, 24, 33])
def test_the_n_best_continue_exactly(step):
    stopped = scored(max_updates=step)
    continued = scored(continue_path=str(stopped.output_path))
    assert outcome(continued) == outcome(scored())
    assert files(continued, "best_model_*") == [12, 30, 42]


def seq2seq_job(**given):
    from torchmetrics.text import WordErrorRate

    job = {"train_dataset": texts(), "eval_dataset": texts(7, seed=1), "data_collator": collate_pairs, "shuffle": False}
    task = Seq2Seq(tokenizer(), max_new_tokens=5)
    return {
        **job,
        "task": task,
        "metrics": {"wer": WordErrorRate()},
        "target_loss": "wer",
        "eval_batch_size": 3,
        **given,
    }


def test_seq2seq_equals_a_hand_written_loop_and_scores_what_it_generates(warnings_of):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torchmetrics.functional.text import word_error_rate

    trainer = fit(t5(), **seq2seq_job(batch_size=2, grad_accum_steps=2, epochs=2, dashboard_logger="tensorboard"))
    expected = trained_by_hand(
        t5(), batches_of(texts(), 4, collate_pairs) * 2, lambda model, batch: model(**batch).loss
    )
    same(trainer.model, expected, exact=False)
    batch = collate_pairs(texts(7, seed=1))
    made = expected.eval().generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=5)
    made, wanted = (
        tokenizer().batch_decode(each.clamp(min=0), skip_special_tokens=True) for each in (made, batch["labels"])
    )
    assert trainer.history[-1]["eval"]["wer"] == pytest.approx(word_error_rate(made, wanted).item())
    assert trainer.history[-1]["eval"]["loss"] == pytest.approx(expected(**batch).loss.item(), rel=1e-5)
    assert trainer.best["mode"] == "min" and warnings_of() == []
    shown = EventAccumulator(str(trainer.output_path)).Reload().Tensors("eval/generations/text_summary")
    assert f"reference: {wanted[0]}" in shown[-1].tensor_proto.string_val[0].decode()
    trainer.save("export")
    assert Path("export/tokenizer.json").exists()


def test_seq2seq_is_not_cut_off_at_twenty_tokens_by_default():
    model, lengths = t5(), []
    model.generation_config.eos_token_id = None
    model.generation_config.suppress_tokens = [0, 1]
    hook = LambdaHook(after_step=lambda trainer: lengths.append(len(trainer.result["predictions"][0].split())))
    make(model, **seq2seq_job(task=Seq2Seq(tokenizer()), eval_dataset=texts(1), hooks=[hook])).evaluate()
    assert lengths == [256]


def test_the_wrong_task_for_a_model_points_to_the_right_one():
    with pytest.raises(SettingError, match="LanguageModel"):
        make(llama(), task=Seq2Seq(tokenizer()), train_dataset=chunks(data(), 4))


def test_text_metrics_get_their_references_in_the_form_that_they_take(warnings_of):
    from torchmetrics.functional.text import bleu_score
    from torchmetrics.text import BLEUScore, ROUGEScore

    seen = []
    metrics = {"bleu": BLEUScore(n_gram=1), "rouge": ROUGEScore(rouge_keys="rouge1")}
    hook = LambdaHook(after_step=lambda t: t.training or seen.append(t.result))
    task = Seq2Seq(tokenizer(), max_new_tokens=3, num_beams=2, num_return_sequences=2, suppress_tokens=[0, 1])
    trainer = fit(t5(), **seq2seq_job(task=task, metrics=metrics, target_loss="rouge_rouge1_fmeasure", hooks=[hook]))
    made, wanted = ([text for each in seen for text in each[key]] for key in ("predictions", "references"))
    assert len(made) == len(wanted) == 7
    expected = bleu_score(made, [[each] for each in wanted], n_gram=1).item()
    assert 0 < trainer.history[-1]["eval"]["bleu"] == pytest.approx(expected)
    assert trainer.best["mode"] == "max" and warnings_of() == []


def test_a_misspelt_generate_argument_is_refused_before_training():
    with pytest.raises(SettingError, match="Did you mean 'num_beams'"):
        make(t5(), **seq2seq_job(task=Seq2Seq(tokenizer(), num_beam=2)))


def test_a_warm_up_with_a_unit_is_refused():
    with pytest.raises(SettingError, match="without a unit"):
        fit(net(), **JOB, lr_scheduler="WarmupCosine", lr_scheduler_params={"warmup_steps": "1k tokens"})


def test_a_run_that_ends_before_its_first_evaluation_says_so(warnings_of):
    fit(net(), **JOB, eval_dataset=data(4), run_eval=False, evaluate_every="50 updates")
    assert ["never evaluated" in each for each in warnings_of()] == [True]
