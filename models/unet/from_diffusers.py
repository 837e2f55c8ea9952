"""The folder of a diffusers DDPMPipeline or DDIMPipeline, read without diffusers."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.core.published import Imported
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile, read_weights
from taskzoo.io.text import read_json
from taskzoo.models.unet.json_fields import Fields
from taskzoo.models.unet.renaming import translate

#: Options that we have only one value of, which is also diffusers' default.
FIXED_NETWORK = {
    "act_fn": "silu",
    "add_attention": True,
    "center_input_sample": False,
    "class_embed_type": None,
    "downsample_type": "conv",
    "mid_block_scale_factor": 1,
    "mid_block_type": "UNetMidBlock2D",
    "num_class_embeds": None,
    "time_embedding_type": "positional",
    "upsample_type": "conv",
}
FIXED_SCHEDULE = {"rescale_betas_zero_snr": False, "trained_betas": None}
#: What diffusers assumes where an older file is silent.
NETWORK_DEFAULTS = {
    "attention_head_dim": 8,
    "downsample_padding": 1,
    "dropout": 0.0,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "norm_eps": 1e-5,
    "norm_num_groups": 32,
    "resnet_time_scale_shift": "default",
}
SCHEDULE_DEFAULTS = {"beta_schedule": "linear", "clip_sample": True, "prediction_type": "epsilon"}
RESIDUAL = {
    "norm1": "norm1",
    "conv1": "conv1",
    "time": "time_emb_proj",
    "norm2": "norm2",
    "conv2": "conv2",
    "skip": "conv_shortcut",
}
ATTENTION = {"norm": "group_norm", "qkv": "qkv", "out": "to_out.0"}
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
WEIGHTS = (
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.fp16.safetensors",
)


def recognise(file: WeightsFile) -> Imported | None:
    """Translate the folder `file.path` if it holds a pipeline with a UNet2DModel."""
    root = file.path
    config = _first(root, "unet/config.json", "config.json")
    contents = read_json(config) if config else None
    if config is None or not isinstance(contents, dict) or contents.get("_class_name") != "UNet2DModel":
        return None
    if (root / "vqvae").is_dir() or (root / "vae").is_dir():
        raise UserError(
            f"{root} is a latent diffusion model. Only pipelines that denoise pixels can be read."
        )
    weights = _first(config.parent, *WEIGHTS)
    schedule = _first(root, "scheduler/scheduler_config.json", "scheduler_config.json")
    if weights is None or schedule is None:
        raise UserError(
            f"{root} lacks {'scheduler_config.json' if weights else WEIGHTS[0]}. "
            "Name the whole pipeline's folder: the one with model_index.json."
        )
    network = Fields(contents, config, NETWORK_DEFAULTS | FIXED_NETWORK)
    task_args = _task_args(Fields(read_json(schedule), schedule, SCHEDULE_DEFAULTS | FIXED_SCHEDULE))
    # Their network takes the step t and ours 1000 t / T, so `time_scale` converts back.
    model_args = _model_args(network) | {"time_scale": task_args["timesteps"] / 1000}
    task_args |= {"channels": model_args["channels"], "image_size": network.size("sample_size")}
    tensors = _join_projections(read_weights(weights).tensors(), model_args["head_width"])
    state = translate(tensors, _module_names(model_args), model_args, weights, config)
    return Imported("unet", model_args, state, task_args)


def _first(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _choose(fields: Fields, key: str, *options: Any) -> int:
    """Return which of `options` the file has."""
    value = fields.values.get(key)
    if value not in options:
        readable = " or ".join(map(str, options))
        raise UserError(f"{fields.file}: {key} is {str(value)[:80]}, and only {readable} can be read.")
    return options.index(value)


def _model_args(fields: Fields) -> dict[str, Any]:
    for key, value in FIXED_NETWORK.items():
        _choose(fields, key, value)
    widths = fields.counts("block_out_channels")
    groups = fields.count("norm_num_groups")
    attends = [kind == "AttnDownBlock2D" for kind in fields.get("down_block_types", list)]
    _choose(fields, "down_block_types", ["Attn" * attend + "DownBlock2D" for attend in attends])
    _choose(fields, "up_block_types", ["Attn" * attend + "UpBlock2D" for attend in reversed(attends)])
    _choose(fields, "out_channels", fields.count("in_channels"))
    _choose(fields, "attn_norm_num_groups", None, groups)
    return {
        "channels": fields.count("in_channels"),
        "num_classes": 0,
        "widths": widths,
        "depth": fields.count("layers_per_block"),
        "attention_levels": [level for level, attend in enumerate(attends) if attend],
        "heads": 1,
        "head_width": fields.count("attention_head_dim") if fields.has("attention_head_dim") else None,
        "groups": groups,
        "dropout": fields.get("dropout", float),
        "scale_shift": bool(_choose(fields, "resnet_time_scale_shift", "default", "scale_shift")),
        "norm_eps": fields.get("norm_eps", float),
        "sin_first": not fields.get("flip_sin_to_cos", bool),
        "frequency_shift": fields.get("freq_shift", float),
        "symmetric_padding": bool(_choose(fields, "downsample_padding", 0, 1)),
    }


def _task_args(fields: Fields) -> dict[str, Any]:
    for key, value in FIXED_SCHEDULE.items():
        _choose(fields, key, value)
    timesteps = fields.count("num_train_timesteps")
    args: dict[str, Any] = {
        "timesteps": timesteps,
        "schedule": ("linear", "cosine")[_choose(fields, "beta_schedule", "linear", "squaredcos_cap_v2")],
        "prediction": ("noise", "v")[_choose(fields, "prediction_type", "epsilon", "v_prediction")],
        "clip": fields.get("clip_sample", bool),
    }
    if args["schedule"] == "linear":
        first = fields.get("beta_start", float)
        last = fields.get("beta_end", float)
        if not (math.isclose(first * timesteps, 0.1) and math.isclose(last * timesteps, 20)):
            args["beta_range"] = [first, last]
    return args


def _join_projections(tensors: Mapping[str, Tensor], head_width: int | None) -> dict[str, Tensor]:
    """Interleave each attention's three projections by head. Any that do not fit are left to be reported."""
    old_name = re.compile(rf"(?<=\.)({'|'.join(OLD_NAMES)})(?=\.)")
    joined = {old_name.sub(lambda match: OLD_NAMES[match[1]], key): value for key, value in tensors.items()}
    for key in [key for key in joined if ".to_q." in key]:
        names = [key.replace("to_q", part) for part in ("to_q", "to_k", "to_v")]
        shape = joined[key].shape
        if shape and all(name in joined and joined[name].shape == shape for name in names):
            rows = head_width or shape[0]
            if rows and shape[0] % rows == 0:
                parts = [joined.pop(name).unflatten(0, (-1, rows)) for name in names]
                joined[key.replace("to_q", "qkv")] = torch.stack(parts, 1).flatten(0, 2)
    return joined


def _module_names(model_args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Pair each of our modules with theirs."""
    yield from (("time_in", "time_embedding.linear_1"), ("time_out", "time_embedding.linear_2"))
    yield from (("stem", "conv_in"), ("out_norm", "conv_norm_out"), ("out_conv", "conv_out"))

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
