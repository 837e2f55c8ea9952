"""Loads tensors into a network without passing any over."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile, read_weights

__all__ = ["WeightsFile", "load_exactly", "read_weights"]  # the first and last are released under this name

NAMES_SHOWN = 5


def load_exactly(module: nn.Module, state: Mapping[str, Tensor], source: str | Path) -> None:
    """Load `state` into `module`, or name the tensors that are missing, unused or of another shape."""
    own = module.state_dict()
    # Files from before PyTorch counted BatchNorm's batches lack the counter, which no output depends on.
    counters = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")}
    state = {**counters, **state}
    faults = {
        "missing": [key for key in own if key not in state],
        "unused": [key for key in state if key not in own],
        "of another shape": [
            f"{key} is {tuple(state[key].shape)}, not {tuple(value.shape)}"
            for key, value in own.items()
            if key in state and state[key].shape != value.shape
        ],
    }
    lines = [f"  {len(keys)} {fault}: {_some(keys)}" for fault, keys in faults.items() if keys]
    if lines:
        heading = f"{source}: its tensors do not fit this {type(module).__name__}."
        raise UserError("\n".join([heading, *lines, "Check that the file and the model's settings match."]))
    module.load_state_dict(state)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return "; ".join(names[:NAMES_SHOWN]) + more
