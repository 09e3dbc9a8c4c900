import logging
import os
import random
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tests.kit import Recorder, at_step, fit, make, same
from tests.language.parts import Numbered, stream
from trainer import DataError, Trainer
from trainer.data import stream_replay
from trainer.hooks import LambdaHook

KINDS = ["plain", "mapped", "batched map", "shuffled", "shuffled and mapped", "interleaved"]


def seen(samples, stop=None, **given):
    recorder = Recorder()
    hooks = [recorder, at_step(stop, Trainer.request_stop)]
    trainer = fit(Numbered(), **{"train_dataset": samples, "hooks": hooks, "epochs": 2, "batch_size": 5, **given})
    return trainer, [batch["i"].tolist() for batch in recorder.batches]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_datasets_stream_continues_exactly(kind, workers, caplog, warnings_of):
    caplog.set_level(logging.INFO, "trainer")
    unbroken, expected = seen(stream(kind), num_loader_workers=workers)
    per_epoch = unbroken.state.steps_before_epoch
    start, batches = {}, []
    for stop in (3, 4, 5, per_epoch - 1, per_epoch, per_epoch + 2, None):
        trainer, more = seen(stream(kind), stop, num_loader_workers=workers, **start)
        start, batches = {"continue_path": str(trainer.output_path)}, batches + more
    assert batches == expected
    same(trainer.model, unbroken.model)
    assert ("Replaying" in caplog.text) == ("shuffled" in kind)
    assert warnings_of() == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_launch_that_saves_before_it_trains_keeps_its_place(workers):
    job = {"num_loader_workers": workers, "epochs": 1}
    stopped, first = seen(stream("plain"), 3, **job)
    start = {"continue_path": str(stopped.output_path)}
    hook = LambdaHook(before_epoch=Trainer.request_stop)
    idle = fit(Numbered(), train_dataset=stream("plain"), batch_size=5, hooks=[hook], **job, **start)
    assert idle.total_steps_done == 3
    assert first + seen(stream("plain"), **job, **start)[1] == seen(stream("plain"), **job)[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_samples_that_a_collator_packs_into_one_row_are_counted(workers):
    def pack(rows):
        return {"i": torch.tensor([[row["i"] for row in rows for _ in range(3)]])}

    job = {"data_collator": pack, "num_loader_workers": workers, "epochs": 1}
    unbroken, expected = seen(stream("plain"), **job)
    stopped, first = seen(stream("plain"), 3, **job)
    continued, rest = seen(stream("plain"), **job, continue_path=str(stopped.output_path))
    assert first + rest == expected and unbroken.state.samples_seen == continued.state.samples_seen == 48


def noted(row):
    with open("reads", "a") as file:
        file.write("x")
    return row


def test_workers_do_not_read_the_epoch_again():
    job = {"num_loader_workers": 2, "epochs": 1}
    stopped, _ = seen(stream("plain", 1000).map(noted), 150, **job)
    Path("reads").unlink()
    seen(stream("plain", 1000).map(noted), 152, **job, continue_path=str(stopped.output_path))
    assert 10 <= len(Path("reads").read_text()) < 60


class Wrapping(IterableDataset):
    """As one that packs documents would."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def test_a_shuffle_buffer_is_found_inside_a_users_dataset():
    job = {"epochs": 1}
    stopped, first = seen(Wrapping(stream("shuffled")), 3, **job)
    _, rest = seen(Wrapping(stream("shuffled")), **job, continue_path=str(stopped.output_path))
    assert first + rest == seen(Wrapping(stream("shuffled")), **job)[1]


def test_a_replay_shows_progress_and_answers_a_signal_at_once(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "trainer")
    monkeypatch.setattr(stream_replay, "_SECONDS_BETWEEN_LINES", 0)
    read = []

    class Signalling:
        at = None

        def __iter__(self):
            for number in range(100):
                read.append(number)
                if number == self.at:
                    os.kill(os.getpid(), signal.SIGTERM)
                yield {"i": number}

    stopped, first = seen(Signalling(), 15, epochs=1)
    samples, start = Signalling(), {"continue_path": str(stopped.output_path)}
    samples.at = 21
    with pytest.raises(SystemExit):
        make(Numbered(), train_dataset=samples, batch_size=5, **start).fit()
    assert read[-1] == 24 and "Replayed 20 of 75 samples" in caplog.text
    assert first + seen(Signalling(), epochs=1, **start)[1] == seen(Signalling(), epochs=1)[1]


class Listed(IterableDataset):
    """Its workers share blocks of ten out."""

    def __init__(self, numbers, root="data"):
        self.numbers, self.root = numbers, root

    def __iter__(self):
        worker = get_worker_info()
        for place, number in enumerate(self.numbers):
            if worker is None or place // 10 % worker.num_workers == worker.id:
                yield {"i": number, "file": f"{self.root}/{number}.png"}


@pytest.mark.parametrize("seed", range(8))
def test_a_replay_is_refused_if_it_differs_anywhere_before_the_checkpoint(seed):
    draw, numbers = random.Random(seed), list(range(60))
    stop, place = draw.randrange(2, 12), draw.randrange(60)
    job = {"epochs": 1, "run_name": "a", "auto_resume": True}
    first = seen(Listed(numbers), 1, **job)[1] + seen(Listed(numbers), stop, **job)[1]
    changed = [*numbers[:place], 99, *numbers[place + 1 :]]
    if place < 5 * stop:
        refused = make(Numbered(), train_dataset=Listed(changed), batch_size=5, **job)
        for _ in range(2):
            with pytest.raises(DataError, match="state_dict"):
                refused.fit()
    rest = seen(Listed(changed, root="/scratch"), **job, accept_changed_data=place < 5 * stop)[1]
    assert [each for batch in first + rest for each in batch] == (numbers if place < 5 * stop else changed)


@pytest.mark.parametrize(
    ("workers", "size", "is_refused"), [(2, 5, True), (2, 10, True), (1, 5, False), (0, 10, False)]
)
def test_other_workers_or_batches_are_refused_where_they_change_the_order(workers, size, is_refused):
    job = {"epochs": 1, "run_name": "a", "auto_resume": True}
    first = seen(Listed(range(60)), 6, **job)[1]
    job |= {"num_loader_workers": workers, "batch_size": size}
    if is_refused:
        with pytest.raises(DataError, match="workers"):
            seen(Listed(range(60)), **job)
    else:
        assert [each for batch in first + seen(Listed(range(60)), **job)[1] for each in batch] == list(range(60))


def test_the_batches_before_a_jump_count_in_a_later_replay():
    job = {"epochs": 1, "run_name": "a", "auto_resume": True}
    batches = [each for stop in (2, 4) for each in seen(stream("plain"), stop, **job)[1]]
    assert batches + seen(stream("plain"), **job, num_loader_workers=1)[1] == seen(stream("plain"), epochs=1)[1]
