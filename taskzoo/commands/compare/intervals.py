"""A 95% interval for a mean of paired differences, from the spread over sources and over seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000


class Variance(NamedTuple):
    """The variance of an estimate, and the degrees of freedom that it is known with."""

    value: float
    freedom: int


def variance_over_sources(differences: Sequence[float], sources: Sequence[str]) -> Variance | None:
    """Bootstrap the mean by drawing whole sources, since the frames of one video are not independent."""
    _, places = np.unique(sources, return_inverse=True)
    sums = np.bincount(places, differences)
    sizes = np.bincount(places)
    count = len(sizes)
    if count < 2:
        return None
    random = np.random.default_rng(0)
    draws = (random.integers(0, count, count) for _ in range(RESAMPLES))
    means = [sums[drawn].sum() / sizes[drawn].sum() for drawn in draws]
    # The bootstrap understates the variance by this factor, which counts on a set of five images.
    return Variance(float(np.var(means)) * count / (count - 1), count - 1)


def variance_of_one_run(repeats: Sequence[Sequence[float]]) -> Variance | None:
    """Pool the variance within each list of scores, which are of runs that differ only in their seed."""
    freedom = sum(len(scores) - 1 for scores in repeats)
    if not freedom:
        return None
    return Variance(sum(float(np.var(scores)) * len(scores) for scores in repeats) / freedom, freedom)


def half_width(*parts: Variance) -> float:
    """Return half of Student's interval for independent `parts`, with Satterthwaite's degrees of freedom."""
    total = sum(part.value for part in parts)
    if not total:
        return 0.0
    freedom = 1 / sum((part.value / total) ** 2 / part.freedom for part in parts)
    return float(stats.t.ppf(0.975, freedom)) * math.sqrt(total)
