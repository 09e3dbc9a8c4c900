"""Reading a loss as a sum of terms, each a mean or a sum over the batch.

The last reduction of a term holds its divisor. The operations come from autograd's graph, or from a trace.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

Number = Any  # a float, or a scalar tensor that is left on its device

_SAME_VALUES = {
    *("tocopy", "clone", "alias", "detach", "contiguous"),
    *("view", "unsafeview", "reshape", "squeeze", "unsqueeze", "expand"),
}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1), "neg": (-1,)} | dict.fromkeys(_SAME_VALUES, (1,))
_TRANSPOSING = {"t", "transpose", "permute"}
_ON_EACH_VALUE = {
    *_SIGNS,
    *("mul", "div", "pow", "square", "abs", "sqrt", "exp", "log", "clamp"),
    *("relu", "softplus", "logsigmoid", "logsoftmax", "where", "maskedfill"),
}
_OVER_AXES = {"sum", "mean", "var", "std"}
# By these, data that has no gradient meets a parameter.
_LAYERS = ("linear", "addmm", "mm", "bmm", "mv", "einsum", "conv", "embedding", "index", "gather", "native", "cudnn")
_OF_SCALARS = ("stack", "cat")
_MOST_LOOKS = 32  # below a reduction


class Op(Protocol):
    """One operation on values that depend on the model's parameters."""

    name: str  # in lower case, such as "mul". A loss function that reduces is "loss", and a parameter is "leaf".

    @property
    def inputs(self) -> "list[Op | None]":
        """None stands for an operand that does not depend on the parameters."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of what a reduction is given, or of a leaf."""

    @property
    def axes(self) -> tuple[int, ...] | None:
        """Those that a reduction or a selection takes away. None means all."""

    def count(self) -> Number | None:
        """What a reduction divides by. None for a sum."""

    def operand(self, place: int) -> Number | None:
        """The value of an operand, if it is one number. In a graph, only one without a gradient is known."""


class Term(NamedTuple):
    """A part of a loss: `coefficient` times the value of `op`."""

    op: Any  # None where the term is the whole loss
    divisor: Number | None  # None for a sum
    coefficient: Number = 1.0
    is_over_batch: bool = True  # if not, it is a function of the parameters or of the batch as a whole
    reciprocal: float = 0.0  # it is a sum times one over this, which is its number of samples or values

    @property
    def adds_up(self) -> bool:
        """Whether it is a sum over the batch."""
        return self.is_over_batch and self.divisor is None


def terms_of(loss: Op, samples: int) -> list[Term]:
    """In the order in which the loss adds them."""
    terms: list[Term] = []
    pending: list[tuple[Op, Number]] = [(loss, 1.0)]
    while pending:
        op, coefficient = pending.pop()
        if (mean := _sum_times_reciprocal(op, samples)) is not None:
            terms.append(mean._replace(coefficient=coefficient * mean.coefficient))
        elif (weighted := _with_learnt_weight(op, samples)) is not None:
            terms.append(weighted._replace(coefficient=coefficient))
        elif (parts := _linear_parts(op)) is not None:
            pending += [(part, coefficient * factor) for part, factor in reversed(parts)]
        else:
            terms += [each._replace(coefficient=coefficient * each.coefficient) for each in _terms_at(op, samples)]
    return terms


def _sum_times_reciprocal(op: Op, samples: int) -> Term | None:
    """It may be a mean that is written as `1 / n * errors.sum()`."""
    places = [place for place, each in enumerate(op.inputs) if each is not None] if op.name == "mul" else []
    if len(places) != 1 or (source := op.inputs[places[0]]) is None or source.name not in ("sum", "loss"):
        return None
    factor, terms = op.operand(1 - places[0]), _terms_at(source, samples)
    if not isinstance(factor, float) or len(terms) != 1 or terms[0].divisor is not None:
        return None
    counts = (each for each in (samples, math.prod(source.sizes)) if math.isclose(abs(factor) * each, 1, rel_tol=1e-6))
    count = next(counts, None)
    return None if count is None else terms[0]._replace(reciprocal=float(count), coefficient=factor)


def _with_learnt_weight(op: Op, samples: int) -> Term | None:
    """The product is the term, so that the weight's gradient gets the same share."""
    if op.name != "mul" or len(op.inputs) != 2 or None in op.inputs or not (parts := _linear_parts(op)):
        return None
    terms = terms_of(parts[0][0], samples)
    return terms[0]._replace(op=op) if len(terms) == 1 else None


def _linear_parts(op: Op) -> list[tuple[Op, Number]] | None:
    """The scalars that this one is a weighted sum of, or None."""
    if op.name in _SIGNS:
        return [(each, sign) for each, sign in zip(op.inputs, _SIGNS[op.name], strict=False) if each is not None]
    if op.name == "mul":
        places = [place for place, each in enumerate(op.inputs) if each is not None]
        if len(places) == 2:  # one may be a learnt weight
            places = [place for place in places if not _is_of_parameters(op.inputs[place])]
        if len(places) == 1 and (source := op.inputs[places[0]]) is not None:
            factor = op.operand(1 - places[0])
            return [(source, 1.0 if factor is None else factor)]
    if op.name in ("sum", "mean") and not op.sizes and (source := op.inputs[0]) is not None:
        return [(source, 1.0)]
    return None


def _terms_at(op: Op, samples: int) -> list[Term]:
    opaque = [Term(op, None, is_over_batch=False)]
    if op.name == "loss":
        is_of_batch = not (_is_across_samples(op, samples) or _is_of_parameters(op.inputs[0], op.sizes))
        return [Term(op, op.count())] if is_of_batch else opaque
    if op.name not in ("div", "sum", "mean") or (source := op.inputs[0]) is None:
        return opaque
    if op.name == "div":
        number = op.operand(1)
        return opaque if number is None else _divided(terms_of(source, samples), op, number, samples)
    sizes = op.sizes
    below = _below(op) if len(sizes) == 1 else ()
    stacks = [each for each in below if each.name in _OF_SCALARS and len(each.inputs) == sizes[0]]
    if len(stacks) == 1:  # each may have a weight
        terms = [term for each in stacks[0].inputs if each is not None for term in terms_of(each, samples)]
        return _divided(terms, op, float(sizes[0]), samples) if op.name == "mean" else terms
    return _reduced(op, source, samples) or opaque


def _divided(terms: list[Term], op: Op, number: Number, samples: int) -> list[Term]:
    """A constant in a divisor does no harm: only its ratio from batch to batch counts."""
    is_known = isinstance(number, float)
    is_of_several = getattr(op.inputs[0], "name", "") in ("add", "stack", "cat")
    if is_known and number == samples and is_of_several and _has_one_for_each_sample(terms, samples):
        return [Term(op, number)]
    if is_known and number == len(terms) > 1:  # the mean of the terms
        return [each._replace(coefficient=each.coefficient / number) for each in terms]
    scale = float("nan") if is_known and not number else 1 / number
    return [
        Term(
            each.op,
            number if each.divisor is None else each.divisor * number,
            each.coefficient * scale,
            each.is_over_batch,
        )
        for each in terms
    ]


def _has_one_for_each_sample(terms: list[Term], samples: int) -> bool:
    """Whether the loss loops over the samples. A few terms of the whole batch may just be as many."""
    return bool(terms) and not len(terms) % samples and _are_of_single_samples(terms, samples)


def _are_of_single_samples(terms: list[Term], samples: int) -> bool:
    if samples == 1:
        return True
    is_taken_apart = (any(_is_sample(each) for each in _below(term.op)) for term in terms)
    spans_batch = (term.is_over_batch and term.op.sizes and term.op.sizes[0] % samples == 0 for term in terms)
    return all(is_taken_apart) or not any(spans_batch)


def _is_sample(op: Op) -> bool:
    return op.name in ("select", "unbind") and op.axes == (0,)


def _reduced(op: Op, source: Op | None, samples: int) -> list[Term] | None:
    """The batch may be reduced a little earlier, as in `errors.mean(0).sum()`, or divided before it is summed."""
    if _is_of_parameters(source, op.sizes):
        return None
    over_batch, number, is_scaled = op, None, False
    while source is not None:
        inputs = [each for each in source.inputs if each is not None]
        if source.name == "div" and (own := source.operand(1)) is not None:
            number = own if number is None else number * own
        elif source.name == "mul" and len(inputs) == 1:  # as by a mask
            is_scaled = True
        elif source.name in ("sum", "mean") and source.axes is not None and _takes_batch_away(source, samples):
            if is_scaled and source.name == "sum":
                return None
            over_batch = source
        elif source.name not in _SAME_VALUES and source.name != "neg":
            break
        source = next(iter(inputs), None)
    if _is_across_samples(over_batch, samples):
        return None
    counts = [each for each in (over_batch.count(), number) if each is not None]
    return [Term(op, counts[0] * counts[1] if len(counts) == 2 else next(iter(counts), None))]


def _takes_batch_away(op: Op, samples: int) -> bool:
    if (axes := op.axes) is None:
        return True
    sizes = op.sizes
    return 0 in axes and (
        sizes[0] == samples or all(size != samples for axis, size in enumerate(sizes) if axis not in axes)
    )


def _below(op: Op) -> Iterator[Op]:
    """The operations that give `op` its values, past those that treat each value by itself."""
    pending = [each for each in op.inputs if each is not None]
    for _ in range(_MOST_LOOKS):
        if not pending:
            return
        op = pending.pop()
        if op.name in _ON_EACH_VALUE:
            pending += [each for each in op.inputs if each is not None]
        else:
            yield op


def _is_across_samples(op: Op, samples: int) -> bool:
    """Whether it is given statistics of the batch, such as a mean or a covariance, and not values of its samples."""
    for each in _below(op):
        if each.name in _OVER_AXES and each.axes != () and _may_take_batch_away(each, samples):
            return True
        if each.name == "mm" and (first := each.inputs[0]) is not None and first.name in _TRANSPOSING:
            return True
        if each.name == "copyslices" and len(op.sizes) == 1 and _fills_in_terms(each, op.sizes[0], samples):
            return True
    return False


def _fills_in_terms(filling: Op, length: int, samples: int) -> bool:
    """Whether a vector is filled with terms of the whole batch, of which it may have as many as there are samples."""
    last = filling.inputs[-1]
    return length != samples or (last is not None and not _are_of_single_samples(terms_of(last, samples), samples))


def _may_take_batch_away(op: Op, samples: int) -> bool:
    """The first axis may hold each sample's tokens, and another may be as long as the batch by chance."""
    return _takes_batch_away(op, samples) or (0 in (op.axes or ()) and op.sizes[0] % samples == 0)


def _is_of_parameters(op: Op | None, sizes: tuple[int, ...] | None = None) -> bool:
    """Whether no data has a part in it, as in a penalty on the weights. `sizes` is its shape."""
    pending, has_own_shape = [op], sizes is None
    for _ in range(_MOST_LOOKS):
        if not pending:
            return has_own_shape
        if (op := pending.pop()) is None:
            continue
        if op.name == "leaf":
            has_own_shape |= op.sizes == sizes
        elif op.name.startswith(_LAYERS) and (op.name != "mm" or None in op.inputs):
            return False
        else:
            has_own_shape |= op.name not in _ON_EACH_VALUE or op.name in _SAME_VALUES
            pending += op.inputs
    return False
