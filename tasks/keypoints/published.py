"""Reads the Unity project's checkpoints, and carries weights over to another set of keypoints."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from taskzoo.core.published import Imported
from taskzoo.datamodules.keypoints.labels import Schema
from taskzoo.datamodules.keypoints.unity import read_keys
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile

log = logging.getLogger(__name__)

CODE_NAME = "HRNetV2M7"
NEIGHBOUR_OFFSET = 5
HEADS = [f"final_layers.{head}.{part}" for head in (0, 1) for part in ("weight", "bias")]
UPSAMPLER = "deconv_layers.0.0.0.weight"


def recognise(file: WeightsFile, args: Mapping[str, Any]) -> Imported | None:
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
    schema = _schema(
        file, args.get("keypoint_names") or extras.get("keypoint_names"), model_args["keypoint_count"]
    )
    task_args = {
        "keypoint_names": schema.names,
        "curve_names": [name for name in schema.names if name in schema.curves],
        "colours": schema.colours,
        "framing": "frame",
        "neighbour_offset": NEIGHBOUR_OFFSET if model_args["in_channels"] == 9 else 0,
    }
    return Imported("hrnet", model_args, state, task_args)


def _architecture(state: Mapping[str, Tensor]) -> dict[str, Any]:
    def count(prefix: str) -> int:
        pattern = re.compile(re.escape(prefix) + r"\.(\d+)\.")
        return len({match[1] for key in state if (match := pattern.match(key))})

    stages = [modules for stage in (2, 3, 4) if (modules := count(f"stage{stage}"))]
    last = f"stage{len(stages) + 1}.0.branches"
    return {
        "keypoint_count": len(state["final_layers.0.weight"]),
        "in_channels": state["conv1.weight"].shape[1],
        "widths": [len(state[f"{last}.{branch}.0.conv3.weight"]) for branch in range(len(stages) + 1)],
        "stage_modules": stages,
        "branch_blocks": count("stage2.0.branches.0"),
        "stem_width": len(state["conv1.weight"]),
        "stem_blocks": count("layer1"),
        "head_width": state[UPSAMPLER].shape[1],
        "head_blocks": count("deconv_layers.0") - 1,
    }


def _schema(file: WeightsFile, names: Sequence[str] | None, count: int) -> Schema:
    keys_file = file.path.with_name("keys.json")
    keys = read_keys(keys_file) if keys_file.is_file() else Schema()
    listed = [str(name) for name in names or keys.names]
    if not listed:
        log.warning(
            "%s names no keypoints and has no keys.json beside it, so they are numbered 1 to %d.",
            file.path,
            count,
        )
        listed = [str(number + 1) for number in range(count)]
    if len(set(listed)) != count or len(listed) != count:
        source = "the list of keypoint names" if names else keys_file
        raise UserError(
            f"{file.path} has {count} keypoints, but {source} has {len(set(listed))}. Put its own "
            "keys.json beside it, or list its names in channel order with task.keypoint_names=[a,b]."
        )
    schema = Schema(colours={name: colour for name, colour in keys.colours.items() if name in listed})
    for name in listed:
        schema.add(name, name in keys.curves)
    return schema


def carry_over(
    state: Mapping[str, Tensor], old: Sequence[str], fresh: Mapping[str, Tensor], new: Sequence[str]
) -> dict[str, Tensor]:
    """Return `state` in the shapes of `fresh`, with each keypoint's own weights moved to its new channel."""
    state = dict(state)
    kept = [name for name in new if name in old]
    sources, targets = [old.index(name) for name in kept], [new.index(name) for name in kept]
    for key in (*HEADS, UPSAMPLER):
        # The upsampler reads the trunk's channels and then the keypoints'.
        trunk = len(state[key]) - len(old)
        if state[key].shape[1:] == fresh[key].shape[1:] and trunk == len(fresh[key]) - len(new):
            tensor = fresh[key].detach().cpu().clone()
            tensor[:trunk] = state[key][:trunk]
            tensor[trunk:][targets] = state[key][trunk:][sources]
            state[key] = tensor
    if reset := [name for name in new if name not in old]:
        log.warning(
            "Kept the trunk and the heads of %d keypoint(s). Reset the heads (final_layers) of: %s.",
            *(len(kept), ", ".join(reset)),
        )
    if dropped := [name for name in old if name not in new]:
        log.warning("Dropped the heads of keypoints that the labels lack: %s.", ", ".join(dropped))

    first, wanted = state["conv1.weight"], fresh["conv1.weight"].shape
    if first.shape[1] == 3 and wanted == (len(first), 9, 3, 3):
        state["conv1.weight"] = first.new_zeros(wanted)
        state["conv1.weight"][:, 3:6] = first
        log.warning("The weights saw single frames, so conv1 starts at zero for the neighbouring ones.")
    return state
