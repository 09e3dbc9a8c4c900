"""Run by torchrun on two processes."""

import time

import pytest
import torch.distributed as dist

from tests.checkpoints.test_closing_save import schedule_that_runs_out
from tests.distributed.checks import everyones
from tests.distributed.harness import main
from tests.kit import at_step, data, files, fit, loss_of, make, net, same
from tests.language.parts import batches_of, collate, collate_pairs, llama, lora, stream, t5, texts, trained_by_hand
from tests.language.test_evaluation import SETS, seq2seq_job
from tests.language.test_packing import pack
from tests.language.test_streams import seen
from trainer import Classifier, LanguageModel, Trainer
from trainer.hooks import LambdaHook, MainProcessHook

TEXT = {"task": LanguageModel(), "train_dataset": texts(), "data_collator": collate, "shuffle": False, "batch_size": 2}


def check_a_budget_in_tokens_with_an_adapter():
    job = {**TEXT, "epochs": 9, "train_for": "150 tokens", "save_frozen": False, "evaluate_every": "50 tokens"}
    job |= {"eval_dataset": texts(5)}
    stopped = fit(lora(llama()), **job, hooks=[at_step(2, Trainer.request_stop)])
    trainer = fit(lora(llama()), **job, continue_path=str(stopped.output_path))
    same(trainer.model, fit(lora(llama()), **job).model)
    batches = (batches_of(texts(), 4) * 2)[: trainer.state.updates_done]
    tokens = [int(each["attention_mask"].sum()) for each in batches]
    assert sum(tokens[:-1]) < 150 <= sum(tokens) == trainer.state.tokens_seen
    same(trainer.model, trained_by_hand(lora(llama()), batches), exact=False)


def check_packed_rows_equal_padded_ones():
    trainer = fit(llama(), **{**TEXT, "data_collator": pack})
    same(trainer.model, trained_by_hand(llama(), batches_of(texts(), 4)), exact=False)


def check_time_is_the_main_processs():
    real = time.perf_counter
    time.perf_counter = lambda: real() * (1 + 1000 * dist.get_rank())
    trainer = fit(
        net(), task=Classifier(), train_dataset=data(), epochs=999, train_for="0.3 s", checkpoint_every="0.1 s"
    )
    time.perf_counter = real
    assert everyones(trainer.total_steps_done) == [trainer.total_steps_done] * 2


def check_sets_limits_and_requests():
    class Scoring(MainProcessHook):
        def after_valid(self, trainer):
            trainer.result["error"] = -trainer.total_steps_done

    asking = LambdaHook(after_update=lambda t: not t.is_main and t.total_steps_done == 1 and t.request_evaluation())
    job = {"eval_dataset": SETS, "eval_batch_size": 2, "max_eval_batches": 3, "target_loss": "error", "save_n_best": 2}
    trainer = fit(net(), task=Classifier(), train_dataset=data(), **job, hooks=[Scoring(), asking])
    assert files(trainer, "best_model_*") == [1, 3] and trainer.best["value"] == -3
    for name, samples in SETS.items():
        assert trainer.history[0]["eval"][f"{name}/loss"] == pytest.approx(loss_of(trainer.model, samples[:6]).item())


def check_an_error_after_the_last_update_finds_its_checkpoint_written():
    model = net()
    trainer = make(model, task=Classifier(), train_dataset=data(24), save_step=3, **schedule_that_runs_out(model))
    with pytest.raises(IndexError):
        trainer.fit()
    dist.barrier()
    assert files(trainer) == [3]


def check_seq2seq():
    from torchmetrics.text import WordErrorRate

    trainer, metric = fit(t5(), **seq2seq_job(batch_size=2)), WordErrorRate(sync_on_compute=False)
    expected = trained_by_hand(t5(), batches_of(texts(), 4, collate_pairs), lambda model, batch: model(**batch).loss)
    same(trainer.model, expected, exact=False)
    batch = collate_pairs(texts(7, seed=1))
    made = expected.eval().generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=5)
    metric.update(trainer.task.decode(made), trainer.task.decode(batch["labels"]))
    assert trainer.best["value"] == pytest.approx(metric.compute().item())


def check_streams():
    from datasets.distributed import split_dataset_by_node

    def shared_out():
        return split_dataset_by_node(stream("plain"), dist.get_rank(), 2)

    for make_stream in (lambda: stream("shuffled"), lambda: stream("interleaved"), shared_out):
        for workers in (0, 2):
            stopped, first = seen(make_stream(), 2, num_loader_workers=workers)
            _, rest = seen(make_stream(), num_loader_workers=workers, continue_path=str(stopped.output_path))
            assert first + rest == seen(make_stream(), num_loader_workers=workers)[1]
    _, batches = seen(stream("shuffled"), epochs=1, num_loader_workers=2)
    assert sorted(i for own in everyones(batches) for batch in own for i in batch) == list(range(48))


if __name__ == "__main__":
    main(globals())
