"""Carries an HRNet's weights over to other keypoints, and from single frames to neighbouring ones."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor

log = logging.getLogger(__name__)

#: The last rows of these tensors belong to the keypoints, one each. The upsampler's first rows read the trunk.
PER_KEYPOINT = (
    "final_layers.0.weight",
    "final_layers.0.bias",
    "final_layers.1.weight",
    "final_layers.1.bias",
    "deconv_layers.0.0.0.weight",
)
STEM = "conv1.weight"


def carry_over(
    state: Mapping[str, Tensor], old: Sequence[str], fresh: Mapping[str, Tensor], new: Sequence[str]
) -> dict[str, Tensor]:
    """Return `state` in the shapes of `fresh`, with each keypoint's own weights moved to its new channel."""
    state = dict(state)
    if not state.keys() >= {*PER_KEYPOINT, STEM}:  # the weights are those of another network
        return state
    kept = [name for name in new if name in old]
    sources = [old.index(name) for name in kept]
    targets = [new.index(name) for name in kept]
    for key in PER_KEYPOINT:
        trunk = len(state[key]) - len(old)
        if state[key].shape[1:] == fresh[key].shape[1:] and trunk == len(fresh[key]) - len(new):
            tensor = fresh[key].detach().cpu().clone()
            tensor[:trunk] = state[key][:trunk]
            tensor[trunk:][targets] = state[key][trunk:][sources]
            state[key] = tensor
    if reset := [name for name in new if name not in old]:
        log.warning(
            "Kept the trunk and the heads of %d keypoint(s). Reset the heads (final_layers) of: %s.",
            len(kept),
            ", ".join(reset),
        )
    if dropped := [name for name in old if name not in new]:
        log.warning("Dropped the heads of keypoints that the labels lack: %s.", ", ".join(dropped))

    stem = state[STEM]
    if stem.shape[1] == 3 and fresh[STEM].shape == (len(stem), 9, 3, 3):
        state[STEM] = stem.new_zeros(fresh[STEM].shape)
        state[STEM][:, 3:6] = stem
        log.warning("The weights saw single frames, so conv1 starts at zero for the neighbouring ones.")
    return state
