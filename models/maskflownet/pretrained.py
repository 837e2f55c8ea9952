"""Reads MaskFlowNet weights as WindFlow and MaskFlownet-Pytorch save them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.pwcnet.layers import LEVELS
from taskzoo.models.pwcnet.pretrained import authors_names, imported, with_layer_names
from taskzoo.models.stems import adapt_stems

FIRST_STAGE = "MaskFlownet_S."
FIRST_STEM = "first_stage.pyramid.0.0.weight"
#: It reads a frame, and then the mask as one more channel.
SECOND_STEM = "second_stage.pyramid.0.0.weight"
TELLTALE = "pred_mask6.weight"


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Return the file's network if it is a MaskFlowNet, or only the first stage of one."""
    state = file.tensors("model", "state_dict")
    has_second_stage = FIRST_STAGE + TELLTALE in state
    if not (has_second_stage or TELLTALE in state):
        return None
    prefix = FIRST_STAGE if has_second_stage else ""
    names = {prefix + theirs: f"first_stage.{ours}" for theirs, ours in _names("a", "b", "c").items()}
    if has_second_stage:
        names |= {theirs: f"second_stage.{ours}" for theirs, ours in _names("x", "y", "z").items()}
    state = with_layer_names(state, names)
    channels = state[FIRST_STEM].shape[1]
    # WindFlow's files differ from the published ones only in reading grey frames.
    arithmetic = "windflow" if channels == 1 else "published"
    return imported(
        "maskflownet",
        {"channels": channels, "arithmetic": arithmetic, "second_stage": has_second_stage},
        state,
    )


def adapt(state: Mapping[str, Tensor], channels: int) -> dict[str, Tensor]:
    """Fit the weights to frames of `channels` channels."""
    adapted = adapt_stems(state, [FIRST_STEM], channels)
    if SECOND_STEM in state:
        of_frame = adapt_stems({SECOND_STEM: state[SECOND_STEM][:, :-1]}, [SECOND_STEM], channels)
        adapted[SECOND_STEM] = torch.cat([of_frame[SECOND_STEM], state[SECOND_STEM][:, -1:]], 1)
    return adapted


def _names(*pyramid_suffixes: str) -> dict[str, str]:
    """Map the authors' names for the layers of one stage to ours."""
    names = authors_names(pyramid_suffixes, "pred_flow")
    for level in LEVELS:
        names[f"deform{level}"] = f"warps.{level}.conv"
        names[f"upfeat{level}"] = f"feature_doublers.{level}"
        names[f"pred_mask{level + 1}"] = f"masks.{level}"
        names[f"conv{level}f.0"] = f"fillers.{level}"
    return names
