"""An amount of training: tokens, samples, updates, epochs or time."""

import enum
import functools
import re
from fractions import Fraction
from typing import NamedTuple

from trainer.errors import SettingError

Amount = Fraction | float


class Unit(enum.StrEnum):
    """What a duration counts."""

    TOKENS = "tokens"
    SAMPLES = "samples"
    UPDATES = "updates"
    EPOCHS = "epochs"
    SECONDS = "seconds"


_FORM = re.compile(
    r"(?P<number>(?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?(?:e\+?\d\d?)?|\.\d+)\s*"
    r"(?:(?P<scale>[kmbgt])\s*(?=tok|sam|upd|epo))?(?P<word>[a-z]+)"
)
_SCALES = {None: 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_COUNTED = {unit.removesuffix("s"): unit for unit in (Unit.TOKENS, Unit.SAMPLES, Unit.UPDATES, Unit.EPOCHS)}
_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}


class Duration(NamedTuple):
    """The amount is exact, so that the tenth multiple of "0.1 epochs" is the epoch's end."""

    amount: Fraction
    unit: Unit

    @property
    def is_whole_epochs(self) -> bool:
        return self.unit is Unit.EPOCHS and self.amount.denominator == 1

    def crossed(self, before: Amount, after: Amount) -> bool:
        """Whether a multiple was reached or passed."""
        return after // self.amount > before // self.amount


@functools.lru_cache(maxsize=64)
def parse_duration(text: str) -> Duration:
    if match := _FORM.fullmatch(text.strip().lower()):
        amount = Fraction(re.sub("[,_]", "", match["number"])) * _SCALES[match["scale"]]
        word = match["word"] if match["word"] in ("s", "ms") else match["word"].removesuffix("s")
        if amount and word in _SECONDS:
            return Duration(amount * _SECONDS[word], Unit.SECONDS)
        if amount and word in _COUNTED and (amount.denominator == 1 or word == "epoch"):
            return Duration(amount, _COUNTED[word])
    raise SettingError(
        f"{text!r:.80} is no duration. Write an amount above 0 and a unit: '2B tokens', '50k samples', '500 updates', "
        "'3 epochs', '30 min' or '11 h'."
    )
