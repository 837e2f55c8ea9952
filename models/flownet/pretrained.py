"""Reads WindFlow's FlowNetS checkpoints, whose tensor names are ours."""

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.io.tensor_files import WeightsFile

STEM = "conv1.0.weight"
#: Other ports of FlowNetS share the first three names. They lack the last, and scale their input and output.
WINDFLOW_KEYS = {STEM, "conv1.1.running_mean", "conv6_1.0.weight", "predict_flow2.bias"}


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Return the file's network if it is WindFlow's FlowNetS, which reads two grey frames."""
    state = file.tensors("model", "state_dict")
    if not state.keys() >= WINDFLOW_KEYS:
        return None
    width, inputs = state[STEM].shape[:2]
    if inputs != 2:
        return None
    task_args = {"channels": 1, "wind_conversion": "windflow"}
    return Imported("flownets", {"channels": 1, "width": width}, state, task_args)
