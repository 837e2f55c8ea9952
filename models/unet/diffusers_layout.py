"""Our UNet in the terms of diffusers' UNet2DModel, both ways. Only writing needs diffusers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo.errors import UserError, import_extra
from taskzoo.models.json_fields import Count, Fields, Number

#: Options that our UNet has only one value of, which is also diffusers' default.
FIXED = {
    "act_fn": "silu",
    "add_attention": True,
    "center_input_sample": False,
    "downsample_type": "conv",
    "mid_block_scale_factor": 1,
    "mid_block_type": "UNetMidBlock2D",
    "time_embedding_dim": None,
    "upsample_type": "conv",
}
#: What diffusers assumes where an older file is silent.
DEFAULTS = FIXED | {
    "attention_head_dim": 8,
    "attn_norm_num_groups": None,
    "downsample_padding": 1,
    "dropout": 0.0,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "norm_eps": 1e-5,
    "norm_num_groups": 32,
    "resnet_time_scale_shift": "default",
}
RESIDUAL = {
    "norm1": "norm1",
    "conv1": "conv1",
    "time": "time_emb_proj",
    "norm2": "norm2",
    "conv2": "conv2",
    "skip": "conv_shortcut",
}
ATTENTION = {"norm": "group_norm", "qkv": "qkv", "out": "to_out.0"}
PROJECTIONS = ("to_q", "to_k", "to_v")


def block_config(
    widths: Sequence[int],
    depth: int,
    attention_levels: Sequence[int],
    head_width: int | None,
    groups: int,
    dropout: float,
    scale_shift: bool,
) -> dict[str, Any]:
    """Return the arguments of UNet2DModel that say the same as these of ours. No `head_width` is one head."""
    kinds = ["Attn" * (level in attention_levels) for level in range(len(widths))]
    return {
        "block_out_channels": list(widths),
        "layers_per_block": depth,
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
        "attention_head_dim": head_width,
        "norm_num_groups": groups,
        "attn_norm_num_groups": groups,  # or else, with `scale_shift`, the middle's attention has no norm
        "dropout": dropout,
        "resnet_time_scale_shift": "scale_shift" if scale_shift else "default",
    }


def block_arguments(fields: Fields) -> dict[str, Any]:
    """Return the arguments of `block_config` that come nearest to a config file."""
    kinds = fields.get("down_block_types", list)
    return {
        "widths": fields.get("block_out_channels", list[Count]),
        "depth": fields.get("layers_per_block", Count),
        "attention_levels": [level for level, kind in enumerate(kinds) if kind == "AttnDownBlock2D"],
        "head_width": fields.get("attention_head_dim", Count | None),
        "groups": fields.get("norm_num_groups", Count),
        "dropout": fields.get("dropout", Number),
        "scale_shift": fields.values["resnet_time_scale_shift"] == "scale_shift",
    }


def own_arguments(fields: Fields) -> dict[str, Any] | None:
    """Return the arguments of our UNet for a config file, or None if that describes some other function."""
    blocks = block_arguments(fields)
    ours = FIXED | block_config(**blocks)
    if not (blocks["scale_shift"] or fields.values["attn_norm_num_groups"] is not None):
        ours["attn_norm_num_groups"] = None
    if any(fields.values.get(key) != value for key, value in ours.items()):
        return None
    return blocks | {
        "heads": 1,
        "norm_eps": fields.get("norm_eps", Number),
        "sin_first": not fields.get("flip_sin_to_cos", bool),
        "frequency_shift": fields.get("freq_shift", Number),
        "symmetric_padding": bool(fields.choice("downsample_padding", 0, 1)),
    }


def join_projections(tensors: Mapping[str, Tensor], head_width: int | None) -> dict[str, Tensor]:
    """Interleave each attention's three projections by head. Any that do not fit are left to be reported."""
    joined = dict(tensors)
    for key in [key for key in joined if ".to_q." in key]:
        names = [key.replace("to_q", part) for part in PROJECTIONS]
        shape = joined[key].shape
        if shape and all(name in joined and joined[name].shape == shape for name in names):
            rows = head_width or shape[0]
            if rows and shape[0] % rows == 0:
                parts = [joined.pop(name).unflatten(0, (-1, rows)) for name in names]
                joined[key.replace("to_q", "qkv")] = torch.stack(parts, 1).flatten(0, 2)
    return joined


def stock_unet(arguments: Mapping[str, Any], state: Mapping[str, Tensor], size: tuple[int, int]) -> nn.Module:
    """Return the UNet2DModel that computes what our UNet does with these arguments and weights."""
    diffusers = import_extra("diffusers", "diffusers", "format=diffusers")
    head_width = _one_head_width(arguments)
    blocks = {
        key: arguments[key]
        for key in ("widths", "depth", "attention_levels", "groups", "dropout", "scale_shift")
    }
    network: nn.Module = diffusers.UNet2DModel(
        **block_config(**blocks, head_width=head_width),
        sample_size=size[0] if size[0] == size[1] else list(size),
        in_channels=arguments["channels"] + arguments["condition_channels"],
        out_channels=arguments["channels"],
        num_class_embeds=arguments["num_classes"] + 1 if arguments["num_classes"] else None,
        norm_eps=arguments["norm_eps"],
        flip_sin_to_cos=not arguments["sin_first"],
        freq_shift=arguments["frequency_shift"],
        downsample_padding=int(arguments["symmetric_padding"]),
    )
    names = dict(module_names(arguments))
    tensors: dict[str, Tensor] = {}
    for key, tensor in state.items():
        module, _, kind = key.rpartition(".")
        name = f"{names[module]}.{kind}"
        if module.endswith("qkv"):
            parts = tensor.unflatten(0, (-1, 3, head_width or len(tensor) // 3)).unbind(1)
            tensors |= {
                name.replace("qkv", each): part.flatten(0, 1)
                for each, part in zip(PROJECTIONS, parts, strict=True)
            }
        else:
            tensors[name] = tensor
    if arguments["widths"][0] % 2:  # diffusers pads the time's embedding to the first width
        first = "time_embedding.linear_1.weight"
        tensors[first] = nn.functional.pad(tensors[first], (0, 1))
    network.load_state_dict(tensors)
    return network


def _one_head_width(arguments: Mapping[str, Any]) -> int | None:
    if arguments["head_width"] or arguments["heads"] == 1:
        return arguments["head_width"] or None
    found: set[int] = {
        arguments["widths"][level] // arguments["heads"] for level in (*arguments["attention_levels"], -1)
    }
    if len(found) > 1:
        raise UserError(
            f"format=diffusers: UNet2DModel has one width of head, and this network has {sorted(found)}. Only one "
            "that is trained with model.head_width fits. Export this one to .safetensors or .onnx."
        )
    return found.pop()


def module_names(model_args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Pair each of our modules with theirs."""
    yield from (("time_in", "time_embedding.linear_1"), ("time_out", "time_embedding.linear_2"))
    yield from (("stem", "conv_in"), ("out_norm", "conv_norm_out"), ("out_conv", "conv_out"))
    yield "class_embedding", "class_embedding"

    def stages(ours: str, first: int, theirs: str, count: int) -> Iterator[tuple[str, str]]:
        for index in range(count):
            for part, kind, names in (
                ("residual", "resnets", RESIDUAL),
                ("attention", "attentions", ATTENTION),
            ):
                for our, their in names.items():
                    yield f"{ours}.{first + index}.{part}.{our}", f"{theirs}.{kind}.{index}.{their}"

    yield from stages("middle", 0, "mid_block", 2)
    depth = model_args["depth"]
    for level in range(len(model_args["widths"])):
        yield from stages("down", level * depth, f"down_blocks.{level}", depth)
        yield from stages("up", level * (depth + 1), f"up_blocks.{level}", depth + 1)
        yield f"downsample.{level}", f"down_blocks.{level}.downsamplers.0.conv"
        yield f"upsample.{level}", f"up_blocks.{level}.upsamplers.0.conv"
