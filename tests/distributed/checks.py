"""Run by torchrun: each check here runs on every process, and compares with a loop on one."""

import contextlib
import copy
import logging
import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from tests.distributed.harness import main
from tests.kit import (
    STILL,
    WAYS,
    Gan,
    Noisy,
    Recorder,
    at_step,
    by_hand,
    chunks,
    data,
    files,
    fit,
    loss_of,
    make,
    net,
    outcome,
    same,
    send,
    written_as,
)
from trainer import Classifier, LanguageModel, Trainer
from trainer.hooks import EarlyStoppingHook, EMAHook, LambdaHook, MainProcessHook

RANK, COUNT = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TASK = {"task": Classifier(), "shuffle": False}


def everyones(value):
    values = [None] * COUNT
    dist.all_gather_object(values, value)
    return values


def full(model):
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values()]


def check(model, expected):
    same(full(model), full(expected), exact=False)
    same(everyones(full(model))[0], full(model))


def raises(kind, work):
    try:
        work()
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind}")


def check_every_way_equals_the_large_batch():
    for way in WAYS if COUNT == 2 else ("task", "optimize"):  # on three, one way for each style of update
        for size, accumulation in ((22, 1), (19, 1), (19, 2), (5, 1)):
            if way != "optimize" or accumulation == 1:
                model = net()
                model[0].weight.data += RANK  # the main process's weights count
                job = {"train_dataset": data(size), "eval_dataset": data(5), "eval_batch_size": 2, "grad_clip": 0.5}
                trainer = written_as(way, model, **job, shuffle=False, grad_accum_steps=accumulation, epochs=2)
                trainer.fit()
                expected = by_hand(net(), chunks(data(size), 4 * COUNT * accumulation), epochs=2, clip=0.5)
                check(model, expected)
                assert math.isclose(
                    trainer.history[1]["eval"]["loss"], loss_of(expected, data(5).tensors).item(), rel_tol=1e-5
                )
                assert trainer.state.samples_seen == 2 * size
                assert len(set(everyones((str(trainer.output_path), trainer.total_steps_done)))) == 1


def check_token_weights():
    torch.manual_seed(0)
    tokens = torch.randint(7, (9, 6))
    labels = tokens.masked_fill(torch.arange(6) >= torch.tensor([6, 2, 1, 1, 5, 3, 6, 2, 4])[:, None], -100)
    start = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7))
    expected = copy.deepcopy(start)
    for x, y in chunks(TensorDataset(tokens, labels), 2 * COUNT):
        F.cross_entropy(expected(x)[:, :-1].flatten(0, 1), y[:, 1:].flatten()).backward()
        torch.optim.SGD(expected.parameters(), lr=0.1).step()
        expected.zero_grad()
    for sharding, sparse in (("none", False), ("none", True), ("fsdp", False)):
        model = copy.deepcopy(start)
        model[0].sparse = sparse
        fit(
            model,
            task=LanguageModel(),
            train_dataset=TensorDataset(tokens, labels),
            batch_size=2,
            shuffle=False,
            sharding=sharding,
        )
        check(model, expected)


def check_each_sample_once_and_numbers_without_padding():
    from torchmetrics.classification import MulticlassAUROC

    dataset, (x, y) = Noisy(23), data(5).tensors
    for loader in (
        DataLoader(data(5), 2),
        DataLoader(data(5), 2, sampler=DistributedSampler(data(5))),
        DataLoader(data(5), 9),
    ):
        dataset.loaded.clear()
        trainer = fit(
            net(norm=True),
            task=Classifier(),
            train_dataset=dataset,
            batch_size=6,
            eval_loader=loader,
            metrics={"auroc": MulticlassAUROC(3)},
        )
        assert sorted(index for part in everyones(dataset.loaded) for index in part) == list(range(23))
        check(trainer.model, trainer.model.eval())
        means = trainer.history[0]["eval"]
        assert math.isclose(means["loss"], F.cross_entropy(trainer.model(x), y).item(), rel_tol=1e-5)
        assert math.isclose(means["auroc"], MulticlassAUROC(3)(trainer.model(x), y).item(), rel_tol=1e-5)
    same(trainer.predict(data(37)), trainer.model(data(37).tensors[0]), exact=False)


def check_a_loader_that_shards_itself_is_left_alone():
    dataset = Noisy(24)
    sampler = DistributedSampler(dataset)
    fit(net(), task=Classifier(), train_loader=DataLoader(dataset, 4, sampler=sampler), epochs=2)
    second = list(sampler)
    sampler.set_epoch(0)
    assert dataset.loaded == list(sampler) + second != second * 2


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def check_streams():
    batches = chunks(data(32), 4)
    shares = [batches[:3], batches[3:], []][:COUNT]
    merged = [[torch.cat(each) for each in zip(*(s[i] for s in shares if i < len(s)), strict=True)] for i in range(5)]
    for way in ("task", "optimize"):
        trainer = written_as(way, net(), train_loader=Stream(shares[RANK]), eval_loader=Stream(shares[RANK]))
        trainer.fit()
        check(trainer.model, by_hand(net(), merged))
        assert math.isclose(
            trainer.history[0]["eval"]["loss"], loss_of(trainer.model, data(32).tensors).item(), rel_tol=1e-5
        )
    trainer = fit(net(), **TASK, train_loader=Stream(batches))  # the same everywhere, so it is shared out
    check(trainer.model, by_hand(net(), chunks(data(32), 4 * COUNT)))


def check_two_optimizers():
    expected = Gan()
    optimizers = expected.get_optimizer()
    for batch in chunks(data(19), 4 * COUNT):
        for index, optimizer in enumerate(optimizers):
            optimizer.zero_grad()
            expected.train_step(batch, None, index)[1]["loss"].backward()
            optimizer.step()
    check(fit(Gan(), train_dataset=data(19), shuffle=False).model, expected)


def check_parameters_that_are_unused_frozen_or_used_by_one_process():
    def build():
        model = net()
        model.rare, model.never = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        model[3].bias.requires_grad_(False)
        return model

    def swap_frozen(model):
        model[0].weight.requires_grad_(False)
        model[3].bias.requires_grad_(True)

    def step(batch, trainer):
        return {"loss": loss_of(trainer.model, batch) + (trainer.model.rare.sum() if RANK == 1 else 0)}

    expected = build()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, weight_decay=0.1)
    for place, batch in enumerate(chunks(data(12 * COUNT), 4 * COUNT)):
        (loss_of(expected, batch) + expected.rare.sum() / COUNT).backward()
        optimizer.step()
        optimizer.zero_grad()
        place or swap_frozen(expected)
    job = {"train_dataset": data(12 * COUNT), "shuffle": False, "optimizer_params": {"weight_decay": 0.1}}
    check(fit(build(), train_step=step, **job, hooks=[at_step(1, lambda t: swap_frozen(t.model))]).model, expected)


def check_gradients_travel_once_per_update_and_during_backward():
    arrived = []

    def look(trainer):
        own = trainer.model[0].weight.grad.tolist()
        arrived.append(all(each == own for each in everyones(own)))

    fit(net(), **TASK, train_dataset=data(24 * COUNT), grad_accum_steps=3, hooks=[LambdaHook(after_backward=look)])
    assert arrived == [False, False, True] * 2


def check_the_schedule_counts_updates():
    seen = Recorder()
    schedule = {"lr_scheduler": "StepLR", "lr_scheduler_params": {"step_size": 2}, "scheduler_after_epoch": False}
    fit(net(), **TASK, train_dataset=data(16 * COUNT), lr=1.0, **schedule, hooks=[seen])
    assert seen.rates == [1, 1, 0.1, 0.1]


def check_one_process_spoils_an_update():
    def short(loss):
        raise torch.OutOfMemoryError("out of memory")

    def sit_out(loss):
        return None

    batches = chunks(data(20 * COUNT), 4 * COUNT)
    for spoil in (lambda loss: loss * math.nan, lambda loss: loss + math.inf, sit_out, short):

        def step(batch, trainer, spoil=spoil):
            loss = loss_of(trainer.model, batch)
            return {"loss": spoil(loss) if (RANK, trainer.total_steps_done) == (1, 3) else loss}

        trainer = fit(net(), train_step=step, train_dataset=data(20 * COUNT), shuffle=False, on_oom="skip")
        left = [[each[:4] for each in batches[3]]] if spoil is sit_out else []  # the other process's batch
        check(trainer.model, by_hand(net(), batches[:3] + left + batches[4:]))
        assert trainer.history[0]["train"].get("skipped_updates", 0) == (spoil is not sit_out)


def check_one_process_runs_out_of_memory():
    def step(batch, trainer):
        if RANK == 1 and len(batch[0]) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return {"loss": loss_of(trainer.model, batch)}

    job = {"train_step": step, "train_dataset": data(16 * COUNT), "shuffle": False}
    trainer = fit(net(), **job, grad_accum_steps=2)
    check(trainer.model, by_hand(net(), chunks(data(16 * COUNT), 8 * COUNT)))
    assert trainer.history[0]["train"]["split_updates"] == 2
    trainer = make(net(), **job)
    trainer.fit_with_largest_batch_size(8)
    check(trainer.model, by_hand(net(), chunks(data(16 * COUNT), 2 * COUNT)))


def check_decisions_are_shared():
    class OnMain(MainProcessHook):
        def after_step(self, trainer):
            assert RANK == 0
            if trainer.total_steps_done == 1:
                trainer.save_checkpoint()

    stop = at_step(3, lambda trainer: RANK == 1 and trainer.request_stop())
    trainer = fit(net(), **TASK, train_dataset=data(99), hooks=[stop, OnMain()])
    assert (trainer.total_steps_done, files(trainer)) == (3, [1, 3])
    trainer = fit(net(), **TASK, train_dataset=data(12 * COUNT), save_minutes=1e-9 if RANK == 1 else 30)
    assert {1, 2, 3} <= set(files(trainer))
    trainer = fit(
        net(), **TASK, train_dataset=data(), eval_dataset=data(), lr=STILL, epochs=9, hooks=[EarlyStoppingHook(2)]
    )
    assert len(trainer.history) == 3


def check_a_stop_is_heard_at_once_from_anywhere():
    def stop(trainer, step):
        if RANK == 0 and trainer.total_steps_done == step:
            trainer.request_stop()

    def stopping_step(batch, trainer):
        stop(trainer, 2)
        return {"loss": loss_of(trainer.model, batch)}

    class FromLog(Trainer):
        def log(self, logs, step):
            stop(self, 3)

    class AfterOptimizer(Trainer):
        def optimization_step(self):
            super().optimization_step()
            stop(self, 2)

    after_update = LambdaHook(after_update=lambda trainer: stop(trainer, 3))
    for way in (
        {"train_step": stopping_step},
        {"cls": FromLog, "plot_step": 3, **TASK},
        {"cls": AfterOptimizer, **TASK},
        {"hooks": [after_update], **TASK},
    ):
        assert fit(net(), train_dataset=data(99), **way).total_steps_done == 3, way


def check_resume_is_exact():
    def job(name, way, *hooks, **more):
        settings = {"train_dataset": Noisy(64), "eval_dataset": Noisy(9), "optimizer": "adam", "lr": 0.01, "epochs": 2}
        settings |= {
            "run_name": f"{name} {way} {len(more)}",
            "auto_resume": True,
            "plot_step": 2,
            "grad_accum_steps": 2,
        }
        return written_as(way, net(0.2, norm=True), **settings, **more, hooks=[EMAHook(0.9), *hooks])

    for way, more in (("task", {}), ("optimize", {"mixed_precision": True, "num_loader_workers": 1})):
        unbroken = job("unbroken", way, **more)
        unbroken.fit()
        in_evaluation = LambdaHook(before_valid=lambda trainer: RANK == 1 and send()(trainer))
        for hook in (at_step(3, lambda trainer: RANK == 1 and send()(trainer)), in_evaluation, at_step(9, send())):
            assert raises(SystemExit, job("broken", way, hook, **more).fit) == "143"
        continued = job("broken", way, **more)
        continued.fit()
        assert outcome(continued) == outcome(unbroken)


def check_one_process_takes_all_back_to_a_checkpoint():
    for sharding in ("none", "fsdp"):
        job = {"train_dataset": data(40), "eval_dataset": data(9), "optimizer": "adam", "lr": 0.01, "epochs": 2}
        job |= {"task": Classifier(), "save_step": 3, "sharding": sharding}
        steps = []

        def go_back(trainer, steps=steps):
            steps.append(trainer.total_steps_done)
            if RANK == 1 and len(steps) == 8:
                trainer.load_checkpoint(trainer.output_path / "checkpoint_3.pth")

        unbroken = fit(net(0.2, norm=True), **job, hooks=[EMAHook(0.5)])
        rewound = fit(net(0.2, norm=True), **job, hooks=[EMAHook(0.5), LambdaHook(on_train_step_end=go_back)])
        assert steps == [*range(1, 9), *range(4, 11)]
        same(full(rewound.model), full(unbroken.model))
        assert rewound.history == unbroken.history


def check_fsdp():
    job = {"train_dataset": data(19), "eval_dataset": data(5), "shuffle": False, "grad_clip": 0.5, "epochs": 2}
    job |= {"sharding": "fsdp", "optimizer_params": {"momentum": 0.9}, "grad_accum_steps": 2, "eval_batch_size": 4}
    expected = net()
    by_hand(expected, chunks(data(19), 8 * COUNT), 2, torch.optim.SGD(expected.parameters(), 0.1, 0.9), clip=0.5)
    for way in ("task", "function", "subclass", "model"):
        trainer = written_as(way, net(), **job)
        trainer.fit()
        assert next(trainer.model.parameters()).to_local().shape[0] < 8
        check(trainer.model, expected)
        assert math.isclose(trainer.history[1]["eval"]["loss"], loss_of(expected, data(5).tensors).item(), rel_tol=1e-5)
    same(trainer.predict(data(9)), expected(data(9).tensors[0]), exact=False)

    job |= {"task": Classifier(), "optimizer": "adam", "optimizer_params": {}, "grad_accum_steps": 1, "epochs": 3}
    unbroken = fit(net(0.2), **job, hooks=[EMAHook(0.5)], save_step=1, save_n_checkpoints=2)
    assert len(list(unbroken.output_path.glob("shards_*"))) == 3, "two checkpoints and the best model"
    first = fit(net(0.2), **job, hooks=[EMAHook(0.5)], max_updates=3)
    continued = fit(net(0.2), **job, hooks=[EMAHook(0.5)], continue_path=first.output_path)
    same(full(continued.model), full(unbroken.model))
    assert continued.history == unbroken.history
    continued.restore_best()
    assert continued.evaluate()["loss"] == continued.best["value"]
    continued.save("export")
    same(full(make(net(), restore_path="export").model), full(continued.model))
    assert "several optimizers" in raises(ValueError, lambda: make(Gan(), sharding="fsdp"))
    assert "fp16" in raises(ValueError, lambda: make(net(), sharding="fsdp", mixed_precision=True))


def check_damaged_shards_are_noticed():
    job = {**TASK, "train_dataset": data(32), "sharding": "fsdp", "save_step": 2, "save_best_after": 99}
    first = fit(net(), **job)
    weight = first.model[0].weight.to_local().detach().numpy().tobytes()
    if RANK:
        (shard,) = [path for path in first.output_path.glob("shards_4_*/*") if weight in path.read_bytes()]
        shard.write_bytes(shard.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    dist.barrier()
    assert "is damaged" in raises(OSError, lambda: make(net(), restore_path=first.last_checkpoint))
    assert "is damaged" in raises(OSError, lambda: first.load_checkpoint(first.last_checkpoint))
    branch = make(net(), **job, continue_path=first.output_path, branch=True)
    assert branch.total_steps_done == 2
    same(full(fit(net(), **job, continue_path=branch.output_path).model), full(first.model))


def check_a_ruined_shard_is_never_saved():
    ruin = at_step(3, lambda trainer: RANK and trainer.model[0].weight.to_local().data.fill_(math.nan))
    job = {**TASK, "train_dataset": data(32), "sharding": "fsdp", "save_step": 1, "save_n_checkpoints": 1}
    trainer = make(net(), **job, hooks=[ruin])
    assert "non-finite" in raises(OSError, trainer.fit)
    assert files(trainer) == [2]


def check_a_save_from_the_last_event_is_carried_out():
    hook = LambdaHook(after_fit=lambda trainer: trainer.is_main or trainer.save_checkpoint())
    assert files(fit(net(), **TASK, train_dataset=data(16), save_checkpoints=False, hooks=[hook])) == [2]


def check_a_signal_is_answered_while_one_loader_hangs():
    from tests.checkpoints.test_signals import Files, Mount, Shuffling, streamed

    jobs = [
        (lambda mount: {"train_dataset": Files(mount)}, 6, 1),
        (lambda mount: {"train_dataset": streamed(Shuffling, mount)}, 23, 3),
        (lambda mount: {"train_dataset": Noisy(), "eval_dataset": Files(mount)}, 2, 3),
    ]
    for job, uses, step in jobs:
        broken = make(net(0.2), **TASK, **job(Mount(uses if RANK else None)), epochs=2)
        assert raises(SystemExit, broken.fit) == "143"
        assert files(broken) == [step]
        continued = fit(net(0.2), **TASK, **job(Mount()), epochs=2, continue_path=broken.output_path)
        same(continued.model, fit(net(0.2), **TASK, **job(Mount()), epochs=2).model)


def check_step_hooks_reach_a_process_without_a_batch():
    def warm_up(trainer):
        trainer.optimizer.param_groups[0]["lr"] = 0.1 * (trainer.total_steps_done + 1)

    def clamp(model):
        model[0].weight.data.clamp_(-0.3, 0.3)

    expected = net()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, 0.9)
    for place, batch in enumerate(chunks(data(20), 4 * COUNT) * 2):
        optimizer.param_groups[0]["lr"] = 0.1 * (place + 1)
        clamp(by_hand(expected, [batch], optimizer=optimizer))
    for way in ("task", "optimize"):
        hooks = [LambdaHook(before_step=warm_up, after_step=lambda t: clamp(getattr(t.model, "inner", t.model)))]
        job = {"train_dataset": data(20), "shuffle": False, "epochs": 2, "optimizer_params": {"momentum": 0.9}}
        trainer = written_as(way, net(), **job, hooks=hooks)
        trainer.fit()
        check(trainer.model, expected)


@contextlib.contextmanager
def warnings_heard():
    heard, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("trainer").addHandler(handler)
    yield heard
    logging.getLogger("trainer").removeHandler(handler)


def check_a_step_with_collectives_runs_on_an_odd_number_of_batches():
    padded = []

    def step(batch, trainer):
        padded.append(trainer.is_padding)
        count = torch.tensor(0 if trainer.is_padding else len(batch[0]))
        dist.all_reduce(count)
        return {"loss": loss_of(trainer.model, batch), "global_size": count}

    job = {"train_dataset": data(4 * COUNT + 4), "eval_dataset": data(4 * COUNT + 4), "eval_batch_size": 4}
    with warnings_heard() as heard:
        trainer = fit(net(), train_step=step, **job, shuffle=False)
    check(trainer.model, by_hand(net(), chunks(job["train_dataset"], 4 * COUNT)))
    assert (padded, heard) == ([False, RANK > 0] * 2, [])
    for kind in ("train", "eval"):
        assert math.isclose(trainer.history[0][kind]["global_size"], (4 * COUNT * COUNT + 4) / (COUNT + 1))


def check_padding_leaves_no_trace():
    def note(trainer):
        seen.append((torch.get_rng_state(), [each.clone() for each in trainer.model.buffers()]))

    seen = []
    trainer = fit(net(0.5, norm=True), **TASK, train_dataset=data(4 * COUNT + 4), hooks=[LambdaHook(after_step=note)])
    assert trainer.state.samples_seen == 4 * COUNT + 4
    if RANK:
        same(seen[1], seen[0])
    else:
        assert not torch.equal(seen[1][0], seen[0][0])


def check_batches_without_weight_or_content():
    batches = chunks(data(16 * COUNT), 4)
    ignored = [(x, torch.full_like(y, -100)) for x, y in batches]
    given = [*ignored[:COUNT], batches[0], *ignored[1:COUNT], *[None] * (2 * COUNT - 1), batches[1]]
    for sharding in ("none", "fsdp"):
        with warnings_heard() as heard:
            trainer = fit(net(), **TASK, train_loader=given, optimizer_params={"weight_decay": 0.1}, sharding=sharding)
        expected = net()
        check(
            trainer.model,
            by_hand(expected, batches[:2], 1, torch.optim.SGD(expected.parameters(), 0.1, weight_decay=0.1)),
        )
        assert heard == []


def check_a_batch_that_one_process_shortens():
    shorten = at_step(0, lambda t: RANK == 1 and setattr(t, "batch", [each[:1] for each in t.batch]), "before_step")
    trainer = fit(net(), **TASK, train_dataset=data(8 * COUNT), grad_accum_steps=2, hooks=[shorten])
    check(trainer.model, by_hand(net(), [data(8 * COUNT)[[i for i in range(8 * COUNT) if i not in (5, 6, 7)]]]))


def check_a_summed_loss_and_two_optimizers_on_it():
    def optimizers(model):
        return [torch.optim.SGD(model[0].parameters(), lr=0.01), torch.optim.SGD(model[3].parameters(), lr=0.03)]

    model, expected, criterion = net(), net(), nn.CrossEntropyLoss(reduction="sum")
    for x, y in chunks(data(19), 4 * COUNT):
        criterion(expected(x), y).backward()
        for each in optimizers(expected):
            each.step()
            each.zero_grad()
    fit(model, criterion=criterion, optimizer=optimizers(model), train_dataset=data(19), shuffle=False)
    check(model, expected)


def check_one_process_ends_the_run():
    class Ending(MainProcessHook):
        def ends_run(self, trainer):
            return trainer.total_steps_done >= 2

    assert fit(net(), **TASK, train_dataset=data(99), hooks=[Ending()]).total_steps_done == 2


def check_an_optimizer_with_spread_state_is_refused():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = net()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    assert "fsdp" in raises(ValueError, lambda: make(model, optimizer=optimizer))


def check_a_dataset_that_the_user_has_split_is_not_split_again():
    for own in (torch.utils.data.Subset(data(32), range(RANK, 32, COUNT)), list(data(32))[RANK::COUNT]):
        trainer = fit(net(), **TASK, train_dataset=own)
        check(trainer.model, by_hand(net(), chunks(data(32), 4 * COUNT)))


def check_the_main_process_can_predict_by_itself():
    class Sampling(MainProcessHook):
        def after_epoch(self, trainer):
            same(trainer.predict(data()), trainer.model(data().tensors[0]).detach(), exact=False)
            assert math.isclose(trainer.evaluate()["loss"], trainer.history[-1]["eval"]["loss"], rel_tol=1e-5)

    fit(net(), **TASK, train_dataset=data(), eval_dataset=data(40), epochs=2, hooks=[Sampling()])


def check_reentrant_checkpointing_a_cache_and_a_bare_tensor():
    from torch.utils.checkpoint import checkpoint

    def step(batch, trainer):
        trainer.model.cache = torch.ones(RANK + 1)
        hidden = checkpoint(trainer.model[1:], trainer.model[0](batch[0]), use_reentrant=True)
        return {"loss": F.cross_entropy(hidden, batch[1]) + scale.sum() * RANK}

    for bare in (False, True):
        model, scale = net(), torch.ones(1, requires_grad=bare)
        model.register_buffer("cache", torch.ones(1), persistent=False)
        optimizer = torch.optim.SGD([*model.parameters(), *[scale] * bare], lr=0.1)
        fit(model, train_step=step, optimizer=optimizer, train_dataset=data(24), shuffle=False)
        check(model, by_hand(net(), chunks(data(24), 4 * COUNT)))
        assert len(set(everyones(scale.item()))) == 1


def check_coqui_scripts():
    class Scripted(Trainer):
        saves = 0

        def train_epoch(self):
            own = chunks(data(24), 4)[RANK::COUNT]
            for step, batch in enumerate(own):
                self.train_step(batch, len(own), step, 0.0)

        def save_best_model(self):
            self.saves += 1
            super().save_best_model()

    trainer = fit(net(), cls=Scripted, **TASK, train_dataset=data(24), eval_dataset=data(), grad_accum_steps=2)
    check(trainer.model, by_hand(net(), chunks(data(24), 8 * COUNT)))
    assert everyones(trainer.saves) == [1] + [0] * (COUNT - 1)
    assert everyones(trainer.best["value"]) == [trainer.keep_avg_eval["avg_loss"]] * COUNT


def check_a_usual_update_has_one_message_besides_its_gradients():
    real, messages = dist.all_reduce, []

    def count(*arguments, **keywords):
        messages.append(1)
        return real(*arguments, **keywords)

    def total(size):
        messages.clear()
        trainer = fit(net(), **TASK, train_dataset=data(4 * COUNT * size))
        assert trainer._parts.engine.reducer._ddp.reducer._get_local_used_map().all()  # or DDP waits for the device
        return len(messages)

    dist.all_reduce = count
    try:
        assert total(12) - total(2) == 10
    finally:
        dist.all_reduce = real


def check_a_loop_of_the_users_own_hears_of_a_save_and_has_no_message_for_it_otherwise():
    heard, messages, real = [], [], dist.broadcast_object_list

    def count(*arguments, **keywords):
        messages.append(trainer.total_steps_done)
        return real(*arguments, **keywords)

    hook = LambdaHook(after_save=lambda trainer: heard.append(os.path.basename(trainer.last_checkpoint)))
    trainer = make(net(), **TASK, train_dataset=data(), save_step=6, hooks=[hook])
    dist.broadcast_object_list = count
    try:
        for step, batch in enumerate(chunks(data(24), 4)):
            trainer.train_step(batch, 6, step, 0.0)
    finally:
        dist.broadcast_object_list = real
    assert heard == ["checkpoint_6.pth"]
    assert {step for step in messages if step > 1} == {6}


def check_a_bad_loss_with_good_gradients_on_one_process():
    def step(batch, trainer):
        is_bad = RANK == 1 and trainer.total_steps_done == 1
        return {"loss": loss_of(trainer.model, batch) + (math.inf if is_bad else 0)}

    trainer = fit(net(), train_step=step, train_dataset=data(12 * COUNT), shuffle=False)
    assert trainer.history[0]["train"]["skipped_updates"] == 1
    check(trainer.model, by_hand(net(), chunks(data(12 * COUNT), 4 * COUNT)[::2]))


def check_a_request_from_one_processs_step_rides_with_the_gradients():
    def step(batch, trainer):
        if RANK == 1 and trainer.total_steps_done == 1:
            trainer.request_stop()
        return {"loss": loss_of(trainer.model, batch)}

    assert everyones(fit(net(), train_step=step, train_dataset=data(80)).total_steps_done) == [2] * COUNT


def check_accelerate():
    from accelerate import Accelerator

    for given in ({"use_accelerate": True}, {"accelerator": Accelerator(cpu=True)}):
        trainer = fit(net(), **TASK, train_dataset=data(), **given)
        assert trainer.accelerator.num_processes == COUNT
        check(trainer.model, by_hand(net(), chunks(data(), 4 * COUNT)))


def check_going_on_with_another_number_of_processes():
    """The test has started these runs on one process, and finishes them on one."""
    for sharding in ("none", "fsdp"):
        job = {"train_dataset": data(61), "run_name": sharding, "auto_resume": True, "sharding": sharding}
        trainer = fit(
            net(), task=Classifier(), **job, optimizer_params={"momentum": 0.9}, batch_size=6 // COUNT, max_updates=5
        )
        assert trainer.state.samples_seen == 30


if __name__ == "__main__":
    main(globals())
