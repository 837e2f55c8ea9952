"""Carries an HRNet's weights over to other keypoints, and from single frames to neighbouring ones."""

import logging
from collections.abc import Mapping, Sequence

from torch import Tensor

from taskzoo.models.keypoint_rows import move_rows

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
    if not state.keys() >= {*PER_KEYPOINT, STEM}:  # the weights are those of another network
        return dict(state)
    state = move_rows(state, old, fresh, new, PER_KEYPOINT)
    stem = state[STEM]
    if stem.shape[1] == 3 and fresh[STEM].shape == (len(stem), 9, 3, 3):
        state[STEM] = stem.new_zeros(fresh[STEM].shape)
        state[STEM][:, 3:6] = stem
        log.warning("The weights saw single frames, so conv1 starts at zero for the neighbouring ones.")
    return state
