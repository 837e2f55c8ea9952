"""Looks up attention's position bias head by head, for compiled code.

The compiler would fuse a single look-up into the loop over windows, and so repeat it for every window.
It computes a stack only once.
"""

import torch
from torch import Tensor

from taskzoo.core.tracing import is_exporting


def look_up(table: Tensor, positions: Tensor) -> Tensor:
    """Return the columns at `positions` of a heads x offsets `table`."""
    if not applies(table):
        return table.index_select(1, positions)
    return torch.stack([head[positions] for head in table.unbind(0)])


def applies(table: Tensor) -> bool:
    return table.is_cpu and torch.compiler.is_compiling() and not is_exporting()
