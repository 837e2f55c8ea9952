"""The checkpoint layout of SwinIR's authors."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.models.swinir.attention import relative_positions
from taskzoo.models.swinir.network import SwinIR
from taskzoo.models.swinir.windows import shift_mask

FIRST_BLOCK = "layers.0.residual_group.blocks.0"
BIAS_TABLE = f"{FIRST_BLOCK}.attn.relative_position_bias_table"
UNLEARNED = ("relative_position_index", "attn_mask")
WINDOWS_PER_PATCH_SIDE = 8  # the authors' 64 px training patch; loaders read the size off the stored masks


def is_swinir(tensors: Mapping[str, Tensor]) -> bool:
    return "conv_first.weight" in tensors and BIAS_TABLE in tensors


def learned_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in tensors.items() if not key.endswith(UNLEARNED)}


def infer_arguments(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return SwinIR's arguments for these tensors. Raises KeyError where one that tells is missing."""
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
    if "conv_before_upsample.0.weight" not in tensors:
        scale = math.isqrt(tensors["upsample.0.weight"].shape[0] // channels)
        return arguments | {"tail": "pixelshuffledirect", "scale": scale}
    arguments["tail_width"] = tail_width = tensors["conv_before_upsample.0.weight"].shape[0]
    if "conv_up1.weight" in tensors:
        return arguments | {"tail": "nearest+conv", "scale": 4 if "conv_up2.weight" in tensors else 2}
    stages = [value for key, value in tensors.items() if re.fullmatch(r"upsample\.\d+\.weight", key)]
    scale = math.prod(math.isqrt(weight.shape[0] // tail_width) for weight in stages)
    return arguments | {"tail": "pixelshuffle", "scale": scale}


def published_checkpoint(model: SwinIR) -> dict[str, dict[str, Tensor]]:
    """Return `model` as its authors would save it, with the constant buffers that their loader expects."""
    tensors = {key: value.contiguous() for key, value in model.state_dict().items()}
    limits = {
        "model.bicubic_skip=true": model.bicubic_skip,
        f"model.img_range={model.img_range}": model.img_range != 1,
        "a model.tail_width other than 64": infer_arguments(tensors).get("tail_width", 64) != 64,
    }
    for setting, used in limits.items():
        if used:
            raise UserError(f"SwinIR's own layout cannot express {setting}. Export to .safetensors or .onnx.")
    side = WINDOWS_PER_PATCH_SIDE * model.window
    positions = relative_positions(model.window)
    mask = shift_mask(side, side, model.window, torch.device("cpu"))[:, 0].clamp(min=-100)
    for group, depth in enumerate(model.depths):
        for index in range(depth):
            block = f"layers.{group}.residual_group.blocks.{index}"
            tensors[f"{block}.attn.relative_position_index"] = positions
            if index % 2:
                tensors[f"{block}.attn_mask"] = mask
    return {"params": tensors}
