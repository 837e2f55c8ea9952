"""Decides whether a fast path's loss and gradients are the plain path's, within the precision's own error.

That error is measured, since it differs by orders of magnitude between networks and between their layers. The plain
path runs again on weights that are off by one rounding, which makes every later rounding fall anew.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

#: The loss under this name, and each gradient under its parameter's.
Results = Mapping[str, Tensor]

LOSS = "the loss"
#: A fast path may differ by this many times the plain path's own error.
MARGIN = 5
#: And by this share of a tensor, since one ReLU that tips over can move a small network's gradient that much.
LEAST_SHARE = 1e-3
#: A gradient below this share of all gradients may be rounding alone, as that of a bias before a norm is.
NEGLIGIBLE = 0.01


def disagreement(fast: Results, plain: Results, nudged: Sequence[Results]) -> str | None:
    """Name what `fast` gets most wrong, or return None. `nudged` are the plain path's results on nudged weights."""
    if missing := sorted(plain.keys() ^ fast.keys()):
        return f"only one of the two paths gives a gradient for {missing[0]}"
    sizes = {name: _norm(each) for name, each in plain.items()}
    own_errors = {name: max(_norm(each[name] - plain[name]) for each in nudged) for name in plain}
    whole = math.hypot(*(sizes[name] for name in plain if name != LOSS))
    whole_error = math.hypot(*(own_errors[name] for name in plain if name != LOSS))
    if not 0 < whole + whole_error < math.inf or not math.isfinite(sizes[LOSS]):
        return "the plain path's gradients are zero or not finite, so nothing can be shown"

    def excess(name: str) -> float:
        own_error = own_errors[name]
        if name != LOSS:  # a few draws can understate a small tensor's error
            own_error = max(own_error, whole_error * max(sizes[name] / (whole or 1), NEGLIGIBLE))
        allowed = MARGIN * own_error + LEAST_SHARE * sizes[name]
        error = _norm(fast[name] - plain[name])
        return math.inf if math.isnan(error) else error - allowed

    worst = max(plain, key=lambda name: excess(name) / (sizes[name] or 1))
    if excess(worst) <= 0:
        return None
    share = _norm(fast[worst] - plain[worst]) / (sizes[worst] or 1)
    return f"{LOSS if worst == LOSS else f'the gradient of {worst}'} is off by {100 * share:.3g}%"


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))
