"""Tells apart the weights of WindFlow, Princeton and torchvision."""

from torch import Tensor

from taskzoo.core.published import Imported
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.raft import published as raft

FLOWNET_STEM = "conv1.0.weight"


def recognise(file: WeightsFile) -> Imported | None:
    """WindFlow's networks are the ones with one input channel. Their flow follows its wind conversion."""
    state = file.tensors("model", "state_dict")
    if authors := raft.AUTHORS_STEM in state:
        state = raft.to_torchvision_names(state)
    if raft.TORCHVISION_STEM in state:
        channels = state[raft.TORCHVISION_STEM].shape[1]
        windflow = authors and channels == 1
        option = "raft_small" if raft.is_small(state) else "raft"
        model_args = {"channels": channels, "centre_input": not windflow}
        return Imported(option, model_args, raft.from_torchvision(state), _task_args(channels, windflow))
    # Other FlowNetS ports share these names, but have no bias here, and scale their input and output.
    if {FLOWNET_STEM, "conv1.1.running_mean", "conv6_1.0.weight", "predict_flow2.bias"} <= state.keys():
        width, inputs = state[FLOWNET_STEM].shape[:2]
        if inputs == 2:
            return Imported("flownets", {"channels": 1, "width": width}, state, _task_args(1, windflow=True))
    return None


def _task_args(channels: int, windflow: bool) -> dict[str, int | str]:
    return {"channels": channels, "wind_conversion": "windflow" if windflow else "spherical"}


def adapt_channels(state: dict[str, Tensor], channels: int) -> dict[str, Tensor]:
    """Fit the first convolutions to `channels` a frame, so that they answer grey images as before."""
    stems = {raft.TORCHVISION_STEM: 1, "context_encoder.convnormrelu.0.weight": 1, FLOWNET_STEM: 2}
    adapted = dict(state)
    for key, frames in stems.items():
        if key in state and state[key].shape[1] != frames * channels:
            grey = state[key].unflatten(1, (frames, -1)).sum(2)
            adapted[key] = grey.repeat_interleave(channels, 1) / channels
    return adapted
