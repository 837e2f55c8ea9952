"""The checkpoints and JSON configuration of andreasfloros/diffusion."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.errors import UserError
from taskzoo.io.kinds import some
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.io.tensor_names import under
from taskzoo.io.text import read_json
from taskzoo.models.json_fields import Count, Fields, Number, Size
from taskzoo.models.noise_schedules import make_betas
from taskzoo.models.unet.renaming import translate

log = logging.getLogger(__name__)

RESIDUAL = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "skip": "skip_connection",
}
ATTENTION = {"norm": "norm", "qkv": "qkv", "out": "proj_out"}


def read_settings(file: str | Path) -> dict[str, Any]:
    """Return what a JSON configuration asks for, by our dotted keys."""
    file = Path(file).expanduser()
    top = Fields(read_json(file), file)
    diffuser = Fields(top.get("diffuser", dict), file)
    unet = Fields(diffuser.get("unet", dict), file)
    multipliers = [1, *unet.get("channel_mults", list[Count])]
    attends = unet.get("is_attn", list[bool])
    if len(attends) != len(multipliers):
        raise UserError(
            f"{file}: is_attn needs true or false for each of {len(multipliers)} levels: the first, which "
            "channel_mults leaves out, and then those that it lists."
        )
    settings = {
        "task.channels": top.get("num_channels", Count),
        "task.image_size": top.get("image_size", Size),
        "task.timesteps": diffuser.get("T", Count),
        "task.schedule": "linear" if diffuser.get("linear", bool) else "cosine",
        "model.widths": [unet.get("base_channels", Count) * multiplier for multiplier in multipliers],
        "model.depth": unet.get("num_res_attn_blocks", Count),
        "model.attention_levels": [level for level, attend in enumerate(attends) if attend],
        "model.heads": unet.get("num_heads", Count),
        "model.dropout": unet.get("dropout", Number),
        "model.scale_shift": unet.get("use_scale_shift_norm", bool),
        "optimizer.lr": top.get("learning_rate", Number | None),
        "trainer.gradient_clip_val": top.get("grad_clip", Number | None),
        "task.ema_decay": top.get("ema_decay", Number | None),
        "data.flip": top.get("horizontal_flip", bool | None),
    }
    return {key: value for key, value in settings.items() if value is not None}


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Take the averaged weights, unless the user turned the EMA off."""
    wrappers = ["ema_state_dict", "model_state_dict"]
    if "ema_decay" in args and not args["ema_decay"]:
        wrappers.reverse()
    tensors = {key.removeprefix("module."): value for key, value in file.tensors(*wrappers).items()}
    if "unet.time_embed.0.weight" not in tensors:
        return None
    if args.get("config_file"):
        return _import(file, tensors, Path(args["config_file"]))
    return _import(file, tensors, _config_beside(file, tensors))


def _config_beside(file: WeightsFile, tensors: dict[str, Tensor]) -> Path:
    configs = [path for path in sorted(file.path.parent.glob("*.json")) if _is_config(path)]
    if file.path.with_suffix(".json") in configs:
        return file.path.with_suffix(".json")
    if len(configs) > 1:
        configs = [path for path in configs if _fits(file, tensors, path)] or configs
    if not configs:
        raise UserError(
            f"{file.path} is a diffusion checkpoint, which does not record its heads, dropout or image size. "
            "Put the JSON that it was trained with beside it, or name it with task.config_file=FILE."
        )
    if len(configs) > 1 and any(read_json(path) != read_json(configs[0]) for path in configs):
        raise UserError(
            f"{file.path} has several configurations beside it ({some([path.name for path in configs])}). "
            "Name the one that it was trained with: task.config_file=FILE."
        )
    return configs[0]


def _is_config(path: Path) -> bool:
    try:
        contents = None if path.name.startswith(".") else read_json(path)
    except UserError as error:
        log.warning("Not taken as the checkpoint's configuration: %s", error)
        return False
    return isinstance(contents, dict) and "diffuser" in contents


def _fits(file: WeightsFile, tensors: dict[str, Tensor], config: Path) -> bool:
    try:
        _convert(file, tensors, config)
    except UserError:
        return False
    return True


def _import(file: WeightsFile, tensors: dict[str, Tensor], config: Path) -> Imported:
    imported = _convert(file, tensors, config)
    if "n_averaged" in tensors and 0 < (decay := imported.task_args.get("ema_decay", 0)) < 1:
        updates = int(tensors["n_averaged"])
        if (untrained := decay**updates) > 0.05:
            log.warning(
                "%s: after %d updates its EMA is still %.0f%% the starting weights, and may sample noise. "
                "task.ema_decay=null takes the unaveraged weights, if the file has them.",
                file.path,
                updates,
                100 * untrained,
            )
    return imported


def _convert(file: WeightsFile, tensors: dict[str, Tensor], config: Path) -> Imported:
    settings = read_settings(config)
    model_args, task_args = under("model.", settings), under("task.", settings)
    model_args |= {"channels": task_args["channels"], "num_classes": 0}
    state = translate(under("unet.", tensors), _module_names(model_args), model_args, file.path, config)
    if "betas" in tensors:
        stored = tensors["betas"].double()
        expected = make_betas(task_args["schedule"], task_args["timesteps"])
        # The tolerance allows for a file in half precision. The linear and cosine schedules differ far more.
        if stored.shape != expected.shape or not torch.allclose(stored, expected, rtol=0.02, atol=1e-6):
            raise UserError(
                f"{file.path} was trained with another schedule (T = {stored.numel()}) than T and linear "
                f"in {config} describe. Name its own JSON with task.config_file=FILE."
            )
    return Imported("unet", model_args, state, task_args)


def _module_names(model_args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Pair each of our modules with theirs."""
    yield from (("time_in", "time_embed.0"), ("time_out", "time_embed.2"), ("stem", "input_blocks.0.0"))
    yield from (("out_norm", "out.0"), ("out_conv", "out.2"))

    def stage(ours: str, theirs: str, first: int = 0) -> Iterator[tuple[str, str]]:
        for part, names, index in (("residual", RESIDUAL, first), ("attention", ATTENTION, first + 1)):
            yield from ((f"{ours}.{part}.{our}", f"{theirs}.{index}.{their}") for our, their in names.items())

    yield from stage("middle.0", "middle_block")
    yield from stage("middle.1", "middle_block", 2)
    levels = len(model_args["widths"])
    depth = model_args["depth"]
    for level in range(levels):
        start = level * (depth + 1)
        for index in range(depth):
            yield from stage(f"down.{level * depth + index}", f"input_blocks.{start + index + 1}")
        for index in range(start, start + depth + 1):
            yield from stage(f"up.{index}", f"output_blocks.{index}")
        yield f"downsample.{level}", f"input_blocks.{start + depth + 1}.0.op"
        after = 2 if levels - 1 - level in model_args["attention_levels"] else 1
        yield f"upsample.{level}", f"output_blocks.{start + depth}.{after}.conv"
