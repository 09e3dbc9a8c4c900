"""Finding out whether a step's loss goes across samples, before a batch is cut that nobody has asked to cut."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from trainer.core import rng
from trainer.data.batch import Batch
from trainer.engine import results
from trainer.parallel.processes import Processes
from trainer.scoring.averages import Averages
from trainer.weighing.reader import Noted, reweighed
from trainer.weighing.trace import Trace

if TYPE_CHECKING:
    from trainer.engine.engine import Engine

ACROSS_SAMPLES = (
    "the loss of a batch is not that of its parts, so it goes across samples. Lower the batch size, or write the loss "
    "as a JointTask"
)
_MOST_SAMPLES = 4
_TOLERANCES = (1e-3, 3e-2)  # in full and in half precision


class _Measured(NamedTuple):
    """The loss of some pieces together, and the shapes of what the first one's step has computed."""

    loss: float
    shapes: list[torch.Size]


def goes_across_samples(engine: "Engine", batch: Batch, piece_size: int, step: Callable[[Any], object]) -> bool:
    """A few of the batch's samples are compared with their two halves. A step that cannot be tried gets the benefit."""
    for size in sorted({min(max(piece_size, 2), _MOST_SAMPLES), 2}, reverse=True):
        try:
            return _differs_from_halves(engine, batch, size, step)
        except Exception:  # even these do not fit, or the step needs gradients or train mode
            continue
    return False


def _differs_from_halves(engine: "Engine", batch: Batch, size: int, step: Callable[[Any], object]) -> bool:
    def measure(seed: int, is_halved: bool) -> tuple[_Measured, int]:
        with engine.trying():
            rng.seed_all(seed, engine.run.device)
            few = engine.cutter.cut(batch, size)[0]
            pieces = engine.cutter.cut(few, -(-few.size() // 2)) if is_halved else [few]
            return _measure(engine, pieces, step), pieces[0].size()

    (whole, samples), (again, _), (halves, half) = measure(0, False), measure(1, False), measure(0, True)
    if not math.isfinite(whole.loss + again.loss + halves.loss):
        return False
    if whole.loss != again.loss:  # its random draws would differ between the two, so only a tensor of pairs tells
        pairs = zip(whole.shapes, halves.shapes, strict=False)
        return half < samples and any(_is_of_pairs(own, other, samples, half) for own, other in pairs)
    tolerance = _TOLERANCES[engine.optimization.has_half_precision]
    return not math.isclose(whole.loss, halves.loss, rel_tol=tolerance, abs_tol=1e-7)


def _is_of_pairs(shape: torch.Size, of_half: torch.Size, samples: int, half: int) -> bool:
    """A matrix both of whose axes grow with the samples."""
    grows = [own * half == other * samples for own, other in zip(shape, of_half, strict=False)]
    return len(shape) == len(of_half) == 2 and all(grows) and max(shape) <= 4 * samples


def _measure(engine: "Engine", pieces: list[Batch], step: Callable[[Any], object]) -> _Measured:
    averages, shapes = Averages(), []
    for piece in pieces:
        weight, prepared = engine.windows.weigh(piece), engine.prepare(piece, step)
        with engine.packing.without_cache(), Trace() as trace:
            loss = results.from_step(step(prepared), "The step")["loss"]
        value = results.scalar_loss(loss)
        noted: Noted = {id(value): (value, engine.losses.reader.terms(loss, piece, trace))}
        averages.add(reweighed([("loss", value, weight, False)], {"loss": value}, noted))
        shapes.append(trace.shapes)
    return _Measured(sum(averages.means(Processes()).values()), shapes[0])
