"""Counts a sweep's jobs before Hydra lists them."""

import math
from collections.abc import Iterable

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, RangeSweep

from taskzoo.engine.config.request import Typed
from taskzoo.errors import UserError

MAX_JOBS = 10_000


def check_sweep_size(overrides: Iterable[Typed], is_grid: bool = True) -> None:
    """Refuse a sweep of no job, or of too many. A search, which is no grid, runs only some combinations."""
    counts = {}
    for each in overrides:
        if each.sweeps:
            counts[each.text] = _count(each)
        elif each.key == "hydra.sweeper.n_trials" and isinstance(each.value, int | float):
            counts[each.text] = each.value
    for text, count in counts.items():
        if not count > 0:
            raise UserError(f"{text} gives the sweep no value. A range is range(start,stop,step).")
    jobs = math.prod(counts.values()) if is_grid else max(counts.values(), default=1)
    if jobs > MAX_JOBS:
        keys = " and ".join(text.partition("=")[0] for text in counts)
        raise UserError(
            f"The sweep over {keys} has {jobs:,.0f} values, and the limit is {MAX_JOBS:,}. Take fewer, or "
            "search an interval(low,high) with hydra/sweeper=optuna."
        )


def _count(typed: Typed) -> float:
    sweep = OverridesParser.create().parse_override(typed.text).value()
    if isinstance(sweep, ChoiceSweep):
        return len(sweep.list)
    if isinstance(sweep, RangeSweep) and sweep.start is not None and sweep.stop is not None:
        steps = (sweep.stop - sweep.start) / sweep.step if sweep.step else 0
        return float(math.ceil(steps)) if math.isfinite(steps) else steps
    return 1  # an interval, or a glob over a group's few options
