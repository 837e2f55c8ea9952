"""Reads pSp checkpoints and the original script's encoders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.core.published import Imported
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.style_encoder.network import TRUNK_STRIDE
from taskzoo.models.stylegan2.pretrained import count_numbered, find_generator, shape_of, tensors_under

PSP_ENCODER = "GradualStyleEncoder"
CAR_DATASETS = ("car", "cars", "cars_encode")


def recognise(file: WeightsFile) -> Imported | None:
    """Translate `file` if it holds an encoder."""
    tensors = file.tensors("model", "state_dict")
    inside = tensors_under(tensors, "encoder.")
    options = file.contents.get("opts")
    options = dict(options) if isinstance(options, Mapping) else getattr(options, "__dict__", {})
    if inside and options.get("encoder_type", PSP_ENCODER) != PSP_ENCODER:
        raise UserError(
            f"{file.path}: its encoder_type is {options['encoder_type']}. Only {PSP_ENCODER} is supported."
        )
    if _is_encoder(inside):
        return _import_psp(file, inside, options)
    if _is_encoder(tensors):
        return _import_encoder(file.path, tensors, None, {})
    return None


def _is_encoder(state: Mapping[str, Tensor]) -> bool:
    return "styles.0.linear.weight" in state or "styles.0.convs.0.weight" in state


def _import_psp(file: WeightsFile, state: dict[str, Tensor], options: Mapping[str, Any]) -> Imported:
    average = file.contents.get("latent_avg")
    if not options.get("start_from_latent_avg", average is not None):
        average = None
    elif not isinstance(average, Tensor):
        raise UserError(f"{file.path}: its opts say start_from_latent_avg, but it holds no latent_avg.")
    elif "start_from_latent_avg" not in options:
        raise UserError(
            f"{file.path}: it holds a latent_avg, but no opts['start_from_latent_avg'] that says whether "
            "to add it to the codes. Save the file again with that entry set to True or False."
        )
    task_args: dict[str, Any] = {"car_crop": options.get("dataset_type") in CAR_DATASETS}
    if find_generator(file) is not None:
        task_args["generator"] = str(file.path.absolute())
    return _import_encoder(file.path, state, average, task_args)


def _import_encoder(
    source: Path, state: dict[str, Tensor], average: Tensor | None, task_args: Mapping[str, Any]
) -> Imported:
    args = _infer_encoder(state, source)
    shape = (args["n_styles"], args["style_dim"])
    if average is not None and average.shape not in (shape, shape[1:], (1, shape[1])):
        raise UserError(
            f"{source}: its latent_avg is {tuple(average.shape)}, but its encoder gives codes of {shape}."
        )
    start = torch.zeros(shape) if average is None else average.detach().float().expand(shape).clone()
    task_args = {"image_size": args["input_size"], "start_from_average": average is not None, **task_args}
    return Imported("style_encoder", args, {"latent_avg": start} | state, task_args)


def _infer_encoder(state: Mapping[str, Tensor], source: Path) -> dict[str, Any]:
    if "conv1.weight" in state:
        trunk = "resnet"
        stem = "conv1.weight"
        first_conv = "conv1.weight"
    else:
        trunk = "ir_se" if "body.0.res_layer.5.fc1.weight" in state else "ir"
        stem = "input_layer.0.weight"
        first_conv = "res_layer.1.weight"
    if (channels := shape_of(state, stem, 4, source)[1]) != 3:
        raise UserError(
            f"{source}: its encoder takes {channels} channel(s) (input_nc), as those for sketches and label "
            "maps do. Only RGB encoders are supported."
        )
    units = range(count_numbered(state, "body"))
    unit_widths = [shape_of(state, f"body.{unit}.{first_conv}", 4, source)[0] for unit in units]
    widths = list(dict.fromkeys(unit_widths))
    if len(widths) != 4:
        raise UserError(f"{source}: its encoder's trunk has {len(widths)} stage(s), not 4.")
    return {
        "trunk": trunk,
        "widths": widths,
        "depths": [unit_widths.count(width) for width in widths],
        "input_size": TRUNK_STRIDE * 2 ** count_numbered(state, "styles.0.convs"),
        "n_styles": count_numbered(state, "styles"),
        "style_dim": shape_of(state, "styles.0.linear.weight", 2, source)[0],
    }
