"""Tells a model's code whether it is being exported."""

from typing import Any

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """True under `torch.export`, and false under `torch.compile`.

    torch 2.11 answers True to any traced call of its own function. The decorator makes it a real call.
    """
    return torch.compiler.is_exporting()


def larger(size: Any, least: Any) -> Any:
    """`max` that keeps an export's sizes symbolic. torch 2.11 cannot compile `sym_max` of plain numbers."""
    return torch.sym_max(size, least) if is_exporting() else max(size, least)
