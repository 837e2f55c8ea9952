"""Random draws as a function of each sample's seed, computed on the device where the seeds lie."""

import math

import torch
from torch import Tensor

# SplitMix64's constants, as signed integers.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
#: With more bits, the middle of the top bin would round to 1 in float32, where the inverse of erf is infinite.
UNIFORM_BITS = 23


def _top_bits(words: Tensor, count: int) -> Tensor:
    return (words >> (64 - count)) & ((1 << count) - 1)


def seeded_uniform(seeds: Tensor, count: int, start: int = 0) -> Tensor:
    """Return values `start` to `start + count` of each seed's stream, as N x `count` between 0 and 1.

    Seeding a torch.Generator for each sample would make the host wait for the GPU in every step.
    """
    words = seeds[:, None] + torch.arange(start + 1, start + count + 1, device=seeds.device) * INCREMENT
    for shift, multiplier in MIXERS:
        words = (words ^ _top_bits(words, 64 - shift)) * multiplier
    uniform: Tensor = (_top_bits(words, UNIFORM_BITS).float() + 0.5) / 2**UNIFORM_BITS
    return uniform


def seeded_normal(seeds: Tensor, count: int, start: int = 0) -> Tensor:
    """Return the same values as standard normal ones."""
    return seeded_uniform(seeds, count, start).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))
