"""Fits a network's first convolutions to another number of input channels."""

from collections.abc import Iterable, Mapping

from torch import Tensor


def adapt_stems(
    state: Mapping[str, Tensor], keys: Iterable[str], channels: int, frames: int = 1
) -> dict[str, Tensor]:
    """Return `state` with the kernels at `keys` reading `frames` stacked images of `channels` channels each.

    The new kernels answer grey images as the old ones did.
    """
    adapted = dict(state)
    for key in keys:
        if key in state and state[key].shape[1] != frames * channels:
            grey = state[key].unflatten(1, (frames, -1)).sum(2)
            adapted[key] = grey.repeat_interleave(channels, 1) / channels
    return adapted
