"""Sums a run's training values between two logged rows."""

import math

import torch
from torch import Tensor

from taskzoo.core.distributed import gather_objects

GRADIENT_NORM = "grad_norm"


class RunningSums:
    def __init__(self) -> None:
        #: This rank's newest values. They stay on the device, since reading one is a host sync.
        self.pending: list[dict[str, Tensor]] = []
        #: The sum and the count of each earlier value, over all ranks.
        self.totals: dict[str, tuple[float, int]] = {}

    def all_reduce(self) -> int:
        """On all ranks: add the pending values to the totals. Return how many of their steps were skipped."""
        own: dict[str, tuple[float, int]] = {}
        for name in dict.fromkeys(name for values in self.pending for name in values):
            stack = torch.stack([values[name].float() for values in self.pending if name in values])
            finite = stack[stack.isfinite()]  # a skipped step's NaN stays out of the mean
            own[name] = (float(finite.double().sum()), len(finite))
        for sums in gather_objects(own):
            for name, (total, count) in sums.items():
                earlier_total, earlier_count = self.totals.get(name, (0.0, 0))
                self.totals[name] = (earlier_total + total, earlier_count + count)
        steps = sum(GRADIENT_NORM in values for values in self.pending)
        self.pending = []
        return steps and steps - own[GRADIENT_NORM][1]  # the norm is the same on all ranks

    def take_means(self) -> dict[str, float]:
        """Return the means of the totals, and start anew. One without any finite value is NaN."""
        means = {name: total / count if count else math.nan for name, (total, count) in self.totals.items()}
        self.totals = {}
        return means
