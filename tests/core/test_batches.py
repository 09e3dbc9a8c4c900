import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from tests.kit import same
from trainer.core import batches, samples
from trainer.core.joining import Joiner

X = torch.arange(10.0).view(5, 2)
RAGGED = [torch.ones(n, 2) for n in (9, 1, 2, 3, 4)]
DETECTION = ([torch.ones(3, 4, 4)] * 5, [{"boxes": torch.ones(n, 4)} for n in range(5)])


@pytest.mark.parametrize(
    ("batch", "hint"),
    [
        ({"scale": torch.tensor(1.0), "x": X.numpy()}, None),
        ({"names": list("abcde")}, None),
        (list("abcde"), None),
        ([(X, X), (X, X)], None),
        (DETECTION, None),
        ((RAGGED, X), None),
        (RAGGED, None),
        ({"text": [torch.ones(7)] * 5, "x": X}, None),
        ({"patches": torch.ones(14, 2), "counts": X, "labels": X}, None),
        ((pack_sequence(RAGGED, enforce_sorted=False), X), None),
        ([{"image": torch.ones(3, 4, 4)}] * 5, 5),
        ({"patches": torch.ones(14, 2), "labels": X}, 5),
        ([X.T, X.T], 5),
        ([X, X[:, 0]], 8),
        (object(), 5),
    ],
)
def test_each_of_these_has_five_samples(batch, hint):
    assert samples.count(batch, hint) == (5, True)


@pytest.mark.parametrize("batch", [{"x": 1}, {"patches": torch.ones(14, 2), "labels": X}, object()])
def test_fields_that_settle_nothing(batch):
    assert not samples.count(batch).is_settled


def test_pieces_hold_each_sample_once():
    batch = {"x": X, "names": list("abcde"), "ragged": RAGGED, "table": torch.ones(7), "places": torch.ones(1, 2)}
    assert list(samples.other_fields(batch, 5)) == ["batch['table']"]
    pieces = samples.split(batch, 5, 2)
    assert [piece["names"] for piece in pieces] == [list("abc"), list("de")]
    assert [len(each) for each in pieces[1]["ragged"]] == [3, 4]
    same(torch.cat([piece["x"] for piece in pieces]), X)
    assert all(piece["table"] is batch["table"] for piece in pieces)


def test_a_pair_of_two_samples_is_cut_by_sample():
    first, second = samples.split([X[:2], ("a", "b")], 2, 2)
    assert (first[1], second[1]) == (("a",), ("b",))
    same(second[0], X[1:2])


def test_lists_with_an_entry_per_sample():
    pieces = samples.split(DETECTION, 5, 2)
    assert [(len(images), images[0].shape) for images, _ in pieces] == [(3, (3, 4, 4)), (2, (3, 4, 4))]


def test_outputs_of_different_lengths_are_listed_per_sample():
    joined = Joiner([2, 1]).join([(torch.ones(2, 3), ["a", "b"]), (torch.ones(1, 4), ["c"])])
    assert ([len(each) for each in joined[0]], joined[1]) == ([3, 3, 4], list("abc"))


def test_outputs_are_joined_along_the_axis_of_their_samples():
    joined = Joiner([2, 1]).join([{"a": np.ones((7, 2)), "b": [X[:2]] * 3}, {"a": np.ones((7, 1)), "b": [X[:1]] * 3}])
    assert (joined["a"].shape, [each.shape for each in joined["b"]]) == ((7, 3), [(3, 2)] * 3)


def test_a_fingerprint_goes_by_content_and_not_by_address():
    one, other = object(), object()
    assert batches.fingerprint([X, one]) == batches.fingerprint([X.clone(), other]) != batches.fingerprint([X + 1, one])
