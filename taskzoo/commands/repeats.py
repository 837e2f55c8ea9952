"""Runs that repeat one experiment with another seed or split, and the spread of their scores."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from taskzoo.engine.run import console

SPLIT_KEYS = ("data.fold", "data.split_seed")
#: Runs that differ only in these keys are repeats.
REPEAT_KEYS = ("seed", *SPLIT_KEYS)


class Spread(NamedTuple):
    """The mean and the sample standard deviation of `runs` scores."""

    mean: float | None
    sd: float | None
    runs: int

    @classmethod
    def of(cls, scores: Iterable[float | None]) -> "Spread":
        known = [each for each in scores if each is not None and math.isfinite(each)]
        return cls(
            statistics.fmean(known) if known else None,
            statistics.stdev(known) if len(known) > 1 else None,
            len(known),
        )

    def __str__(self) -> str:
        return console.number(self.mean) + ("" if self.sd is None else f" ± {self.sd:.2g}")


def spread_columns(spreads: dict[str, Spread]) -> dict[str, float | None]:
    """Return a table's cells for each score: `psnr`, `psnr_sd`, and so on."""
    return {
        column: value
        for name, spread in spreads.items()
        for column, value in ((name, spread.mean), (f"{name}_sd", spread.sd))
    }
