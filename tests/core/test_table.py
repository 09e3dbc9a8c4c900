"""A new piece of state takes one class and one line in the table."""

import pytest

from tests.kit import data, make, net
from trainer import Classifier, build
from trainer.core.state import RunState
from trainer.core.table import Part, Scope, Stateful, StateTable


class Tally(Stateful):
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


@pytest.mark.parametrize("per_rank", [False, True])
def test_a_part_in_the_table_is_saved_continued_and_kept_from_trials(per_rank, monkeypatch):
    def job(**more):
        tally = Tally()
        line = Part("tally", tally, Scope.LEARNED, per_rank)
        monkeypatch.setattr(build.run, "StateTable", lambda parts, *place: StateTable([*parts, line], *place))
        model = net()
        model.register_forward_hook(lambda *_: setattr(tally, "count", tally.count + 1))
        return make(model, task=Classifier(), train_dataset=data(), **more), tally

    first, tally = job(max_updates=4)
    assert first.find_lr().lrs
    assert tally.count == 0
    first.fit()
    assert job(continue_path=first.output_path)[1].count == 4


def test_the_stored_keys_of_the_run_state_stay():
    assert " ".join(sorted(RunState().state_dict())) == (
        "batch_idx before_closing epoch eval_means evaluated_at evaluation_due evaluations_done fired history phase "
        "samples_seen skipped_in_epoch split_in_epoch steps_before_epoch steps_done target_value tokens_seen "
        "train_means updates_done"
    )
