import torch

from tests.kit import same
from trainer.core import batches

X = torch.arange(10.0).view(5, 2)


def test_sizes():
    assert batches.size_of({"scale": torch.tensor(1.0), "names": ["a"], "x": X.numpy()}) == 5
    assert batches.size_of({"names": ["a", "b"]}) == batches.size_of(["a", "b"]) == 2
    assert batches.size_of({"x": 1}) is None


def test_pieces_hold_each_sample_once():
    batch = {"x": X, "names": list("abcde"), "ragged": [torch.ones(n) for n in range(1, 6)], "table": torch.ones(7)}
    pieces = batches.split(batch, 2)
    assert [piece["names"] for piece in pieces] == [list("abc"), list("de")]
    assert [len(each) for each in pieces[1]["ragged"]] == [4, 5]
    same(torch.cat([piece["x"] for piece in pieces]), X)
    assert all(piece["table"] is batch["table"] for piece in pieces)


def test_a_pair_of_two_samples_is_cut_by_sample():
    first, second = batches.split([X[:2], ("a", "b")], 9)
    assert (first[1], second[1]) == (("a",), ("b",))
    same(second[0], X[1:2])


def test_outputs_of_different_lengths_are_listed_per_sample():
    joined = batches.concatenate([(torch.ones(2, 3), ["a", "b"]), (torch.ones(1, 4), ["c"])])
    assert ([len(each) for each in joined[0]], joined[1]) == ([3, 3, 4], list("abc"))


def test_lists_with_an_entry_per_sample():
    batch = ([torch.ones(3, 4, 4)] * 5, [{"boxes": torch.ones(n, 4)} for n in range(5)])
    assert batches.size_of(batch) == 5
    assert [(len(images), images[0].shape) for images, _ in batches.split(batch, 2)] == [(3, (3, 4, 4)), (2, (3, 4, 4))]
    assert batches.size_of([(X, X), (X, X)]) == 5


def test_a_fingerprint_goes_by_content_and_not_by_address():
    one, other = object(), object()
    assert batches.fingerprint([X, one]) == batches.fingerprint([X.clone(), other]) != batches.fingerprint([X + 1, one])
