"""Reads and writes the checkpoint layout of SwinIR's authors."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.swinir.attention import relative_positions
from taskzoo.models.swinir.windows import shift_mask

FIRST_BLOCK = "layers.0.residual_group.blocks.0"
BIAS_TABLE = f"{FIRST_BLOCK}.attn.relative_position_bias_table"
ENLARGING = ("conv_before_upsample.0.weight", "upsample.0.weight", "conv_up1.weight")
UNLEARNED = ("relative_position_index", "attn_mask")
#: The layers of a SwinIR. Relatives such as HAT have these and more.
LAYER = re.compile(
    r"(conv_(first|after_body|before_upsample|up\d|hr|last)|upsample|patch_embed\.norm|norm|layers\.\d+\.conv)"
    r"(\.\d+)?\.\w+|layers\.\d+\.residual_group\.blocks\.\d+\.(norm\d|attn\.(qkv|proj)|attn|mlp\.fc\d)?\.?\w+"
)
#: The authors' networks for JPEG, alone, have this window, and they work on 0..255.
JPEG_WINDOW = 7
#: The authors train on patches of 8 x 8 windows, and loaders read that size off the stored masks.
WINDOWS_PER_PATCH_SIDE = 8


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Return the file's network if it is a SwinIR, with the variant inferred from its tensors."""
    tensors = file.tensors("params_ema", "params", "state_dict")
    if "conv_first.weight" not in tensors or BIAS_TABLE not in tensors:
        return None
    if not all(map(LAYER.fullmatch, tensors)):
        return None
    try:
        model_args = _infer_arguments(tensors)
    except KeyError as missing:
        raise UserError(f"{file.path} is not a whole SwinIR: it lacks {missing}.") from None
    learned = {key: value for key, value in tensors.items() if not key.endswith(UNLEARNED)}
    task_args = {"scale": model_args["scale"], "channels": model_args["channels"]}
    return Imported("swinir", model_args, learned, task_args)


def _infer_arguments(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return SwinIR's arguments for these tensors. Raises KeyError if a tensor that it reads is missing."""
    width, channels = tensors["conv_first.weight"].shape[:2]
    offsets, heads = tensors[BIAS_TABLE].shape
    blocks = (
        re.fullmatch(r"layers\.(\d+)\.residual_group\.blocks\.\d+\.norm1\.weight", key) for key in tensors
    )
    depths = Counter(int(match[1]) for match in blocks if match)
    arguments = {
        "channels": channels,
        "width": width,
        "depths": [depths[group] for group in range(len(depths))],
        "heads": heads,
        "window": (math.isqrt(offsets) + 1) // 2,
        "mlp_ratio": tensors[f"{FIRST_BLOCK}.mlp.fc1.weight"].shape[0] / width,
        "group_conv": "1conv" if "conv_after_body.weight" in tensors else "3conv",
        "bicubic_skip": False,
    }
    if "conv_last.weight" in tensors and tensors.keys().isdisjoint(ENLARGING):
        img_range = 255.0 if arguments["window"] == JPEG_WINDOW else 1.0
        return arguments | {"tail": "residual", "scale": 1, "img_range": img_range}
    if "conv_before_upsample.0.weight" not in tensors:
        scale = math.isqrt(tensors["upsample.0.weight"].shape[0] // channels)
        return arguments | {"tail": "pixelshuffledirect", "scale": scale}
    tail_width = tensors["conv_before_upsample.0.weight"].shape[0]
    arguments["tail_width"] = tail_width
    if "conv_up1.weight" in tensors:
        return arguments | {"tail": "nearest+conv", "scale": 4 if "conv_up2.weight" in tensors else 2}
    stages = [value for key, value in tensors.items() if re.fullmatch(r"upsample\.\d+\.weight", key)]
    scale = math.prod(math.isqrt(weight.shape[0] // tail_width) for weight in stages)
    return arguments | {"tail": "pixelshuffle", "scale": scale}


def export(state: Mapping[str, Tensor], bicubic_skip: bool, img_range: float) -> dict[str, Any]:
    """Return `state` as the authors would save it, with the constant buffers that their loader expects.

    The other arguments are the model's two settings that its tensors do not show.
    """
    tensors = {key: value.contiguous() for key, value in state.items()}
    arguments = _infer_arguments(tensors)
    limits = {
        "model.bicubic_skip=true": bicubic_skip,
        f"model.img_range={img_range}": img_range != arguments.get("img_range", 1),
        "a model.tail_width other than 64": arguments.get("tail_width", 64) != 64,
    }
    for setting, used in limits.items():
        if used:
            raise UserError(f"SwinIR's own layout cannot express {setting}. Export to .safetensors or .onnx.")
    window = arguments["window"]
    side = WINDOWS_PER_PATCH_SIDE * window
    positions = relative_positions(window)
    mask = shift_mask(side, side, window, torch.device("cpu"))[:, 0].clamp(min=-100)
    for group, depth in enumerate(arguments["depths"]):
        for index in range(depth):
            block = f"layers.{group}.residual_group.blocks.{index}"
            tensors[f"{block}.attn.relative_position_index"] = positions
            if index % 2:
                tensors[f"{block}.attn_mask"] = mask
    return {"params": tensors}
