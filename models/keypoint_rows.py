"""Carries the weights that belong to single keypoints over to a network with other keypoints."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor

log = logging.getLogger(__name__)


def move_rows(
    state: Mapping[str, Tensor],
    old: Sequence[str],
    fresh: Mapping[str, Tensor],
    new: Sequence[str],
    keys: Sequence[str],
) -> dict[str, Tensor]:
    """Return `state`, which learnt the keypoints `old`, with each one's weights in its place among `new`.

    `keys` name the tensors whose last rows belong to the keypoints, one each. `fresh` has them in their new shapes.
    """
    state = dict(state)
    if not state.keys() >= set(keys):  # the weights are those of another network
        return state
    kept = [name for name in new if name in old]
    sources = [old.index(name) for name in kept]
    targets = [new.index(name) for name in kept]
    for key in keys:
        trunk = len(state[key]) - len(old)
        if state[key].shape[1:] == fresh[key].shape[1:] and trunk == len(fresh[key]) - len(new):
            tensor = fresh[key].detach().cpu().clone()
            tensor[:trunk] = state[key][:trunk]
            tensor[trunk:][targets] = state[key][trunk:][sources]
            state[key] = tensor
    if reset := [name for name in new if name not in old]:
        log.warning(
            "Kept the trunk and the heads of %d keypoint(s). Reset the heads (%s) of: %s.",
            len(kept),
            keys[0].partition(".")[0],
            ", ".join(reset),
        )
    if dropped := [name for name in old if name not in new]:
        log.warning("Dropped the heads of keypoints that the labels lack: %s.", ", ".join(dropped))
    return state
