"""Dropout that draws a quarter as many random numbers on a CPU, where torch draws them on one thread.

torch's dropout makes other masks from the same seed, so a run that began with this one resumes exactly only with it.
"""

import torch
from torch import Tensor, nn

LEVELS = 2**16


class Dropout(nn.Dropout):
    """On a CPU each 64-bit draw decides four elements, so `p` is rounded to a multiple of 1 / 65536."""

    def forward(self, input: Tensor) -> Tensor:
        if not applies(self, input):
            return super().forward(input)
        dropped = round(self.p * LEVELS)
        count = input.numel()
        draws = torch.empty((count + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        kept = torch.empty_like(input)
        # Filled in memory order, whichever layout the input has.
        torch.ge(draws[:count], dropped - LEVELS // 2, out=kept.as_strided((count,), (1,)))
        return (input * kept).mul_(LEVELS / (LEVELS - dropped))


def applies(dropout: nn.Dropout, features: Tensor) -> bool:
    return (
        features.is_cpu
        and dropout.training
        and 0 < round(dropout.p * LEVELS) < LEVELS
        and not torch.compiler.is_compiling()
    )
