"""Reads RAFT weights as Princeton, WindFlow and torchvision save them."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.io.tensor_names import renamed

AUTHORS_STEM = "fnet.conv1.weight"
#: The first convolutions, under the names that we share with torchvision.
FEATURE_STEM = "feature_encoder.convnormrelu.0.weight"
CONTEXT_STEM = "context_encoder.convnormrelu.0.weight"

#: From the names of Princeton and WindFlow to torchvision's, applied in order.
_RENAMES = (
    (r"^(.net)\.conv1\.", r"\1.convnormrelu.0."),
    (r"^(.net)\.norm1\.", r"\1.convnormrelu.1."),
    (r"^(.net)\.conv2\.", r"\1.conv."),
    (r"(layer\d\.\d)\.conv(\d)\.", r"\1.convnormrelu\2.0."),
    (r"(layer\d\.\d)\.norm(\d)\.", r"\1.convnormrelu\2.1."),
    (r"^fnet\.", "feature_encoder."),
    (r"^cnet\.", "context_encoder."),
    (r"\.encoder\.convc(\d)\.", r".motion_encoder.convcorr\1.0."),
    (r"\.encoder\.convf(\d)\.", r".motion_encoder.convflow\1.0."),
    (r"\.encoder\.conv\.", ".motion_encoder.conv.0."),
    (r"\.gru\.conv([zrq])\.", r".gru.conv\g<1>1."),
    (r"\.gru\.conv([zrq])(\d)\.", r".recurrent_block.convgru\2.conv\1."),
    (r"^update_block\.mask\.0\.", "mask_predictor.convrelu.0."),
    (r"^update_block\.mask\.2\.", "mask_predictor.conv."),
)


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Return the file's network if it is a RAFT."""
    state = file.tensors("model", "state_dict")
    has_authors_names = AUTHORS_STEM in state
    if has_authors_names:
        state = to_torchvision_names(state)
    if FEATURE_STEM not in state:
        return None
    channels = state[FEATURE_STEM].shape[1]
    # WindFlow's files differ from Princeton's only in reading grey frames.
    is_windflow = has_authors_names and channels == 1
    option = "raft_small" if _is_small(state) else "raft"
    model_args = {"channels": channels, "centre_input": not is_windflow}
    task_args = {"channels": channels, "wind_conversion": "windflow" if is_windflow else "spherical"}
    return Imported(option, model_args, from_torchvision(state), task_args)


def _is_small(state: Mapping[str, Tensor]) -> bool:
    """Whether weights in torchvision's layout or ours are RAFT-small's."""
    return "feature_encoder.layer1.0.convnormrelu3.0.weight" in state


def to_torchvision_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of a Princeton or WindFlow file."""
    # The shortcut's norm is stored under both names.
    twins = {key for key in state if ".norm3." in key and key.replace(".norm3.", ".downsample.1.") in state}
    return renamed({key: tensor for key, tensor in state.items() if key not in twins}, _RENAMES)


def from_torchvision(published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return our state dict for the same function. What does not fit is left for the loader to name."""
    state = {re.sub(r"^(?=mask_predictor\.)", "upsampler.", key): value for key, value in published.items()}
    absorb_biases(state, instance_normed=("feature_encoder.",))
    for index in range(2):
        _split_gru(state, index, context_width=64 if _is_small(state) else 128)
    return state


def absorb_biases(state: dict[str, Tensor], instance_normed: tuple[str, ...]) -> None:
    """BatchNorm takes a convolution's bias into its running mean. Under these prefixes, instance norm cancels it."""
    for key in [key for key in state if re.search(r"(convnormrelu\d?|downsample)\.0\.bias$", key)]:
        mean = key.removesuffix("0.bias") + "1.running_mean"
        if key.startswith(instance_normed):
            del state[key]
        elif mean in state and state[mean].shape == state[key].shape:
            state[mean] = state[mean] - state.pop(key)


def _split_gru(state: dict[str, Tensor], index: int, context_width: int) -> None:
    """Published GRUs convolve hidden state, context and motion together, once for each gate."""
    prefix = f"update_block.recurrent_block.convgru{index + 1}.conv"
    keys = [f"{prefix}{gate}.{kind}" for gate in "zrq" for kind in ("weight", "bias")]
    if any(key not in state for key in keys) or len({state[key].shape for key in keys}) != 2:
        return
    hidden = len(state[keys[0]])
    for part, (name, gates) in enumerate({"gates": "zr", "candidate": "q"}.items()):
        weight = torch.cat([state.pop(f"{prefix}{gate}.weight") for gate in gates])
        recurrent, context, motion = weight.tensor_split([hidden, hidden + context_width], 1)
        share = f"context_shares.{2 * index + part}"
        state[f"update_block.grus.{index}.{name}.weight"] = torch.cat([recurrent, motion], 1)
        state[f"{share}.weight"] = context.contiguous()
        state[f"{share}.bias"] = torch.cat([state.pop(f"{prefix}{gate}.bias") for gate in gates])
