"""Reads the Unity project's checkpoints."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.io.tensor_names import count_numbered

CODE_NAME = "HRNetV2M7"
NEIGHBOUR_OFFSET = 5


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Translate `file` if it holds a Unity HRNet. Its `keypoint_names` are None where the file has none."""
    extras = file.contents if isinstance(file.contents, Mapping) else {}
    code_name = extras.get("MODEL_CODE_NAME", CODE_NAME)
    if code_name != CODE_NAME:
        raise UserError(f"{file.path} holds the Unity network {code_name}. Only {CODE_NAME} can be read.")
    state = file.tensors("model_state_dict", "state_dict")
    if not {"conv1.weight", "transition1.0.0.weight", "final_layers.0.weight"} <= state.keys():
        return None
    if "stage2.0.branches.0.0.conv3.weight" not in state:
        raise UserError(
            f"{file.path} holds a stock HigherHRNet. Only Unity's, with bottleneck branches, fits."
        )
    try:
        model_args = _architecture(state)
    except KeyError as error:
        raise UserError(f"{file.path} looks like a Unity HRNet, but lacks the tensor {error}.") from None
    if model_args["in_channels"] not in (3, 9):
        raise UserError(f"{file.path} takes {model_args['in_channels']} channels. Only 3 and 9 can be fed.")
    task_args = {
        "keypoint_names": extras.get("keypoint_names"),
        "framing": "frame",
        "neighbour_offset": NEIGHBOUR_OFFSET if model_args["in_channels"] == 9 else 0,
    }
    return Imported("hrnet", model_args, state, task_args)


def _architecture(state: Mapping[str, Tensor]) -> dict[str, Any]:
    stages = [modules for stage in (2, 3, 4) if (modules := count_numbered(state, f"stage{stage}"))]
    last = f"stage{len(stages) + 1}.0.branches"
    return {
        "keypoint_count": len(state["final_layers.0.weight"]),
        "in_channels": state["conv1.weight"].shape[1],
        "widths": [len(state[f"{last}.{branch}.0.conv3.weight"]) for branch in range(len(stages) + 1)],
        "stage_modules": stages,
        "branch_blocks": count_numbered(state, "stage2.0.branches.0"),
        "stem_width": len(state["conv1.weight"]),
        "stem_blocks": count_numbered(state, "layer1"),
        "head_width": state["deconv_layers.0.0.0.weight"].shape[1],
        "head_blocks": count_numbered(state, "deconv_layers.0") - 1,
    }
