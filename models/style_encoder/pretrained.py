"""Reads the checkpoints of pSp, e4e and ReStyle, and the original script's encoders."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile, strip_prefixes
from taskzoo.io.tensor_names import count_numbered, under
from taskzoo.models.style_encoder.network import TRUNK_STRIDE
from taskzoo.models.style_encoder.restyle import PASSES, ReStyle
from taskzoo.models.stylegan2.pretrained import find_generator, shape_of

log = logging.getLogger(__name__)


class Kind(NamedTuple):
    model: str  # an option of the `model` config group
    has_stages: bool = False
    iterates: bool = False


PSP_ENCODER = "GradualStyleEncoder"
#: By `opts["encoder_type"]`. Nothing else tells e4e's tensors from pSp's.
KINDS = {
    PSP_ENCODER: Kind("style_encoder"),
    "Encoder4Editing": Kind("e4e", has_stages=True),
    "BackboneEncoder": Kind("restyle", iterates=True),
    "ResNetBackboneEncoder": Kind("restyle", iterates=True),
    "ProgressiveBackboneEncoder": Kind("restyle_e4e", has_stages=True, iterates=True),
    "ResNetProgressiveBackboneEncoder": Kind("restyle_e4e", has_stages=True, iterates=True),
}
CAR_DATASETS = ("car", "cars", "cars_encode")


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Translate `file` if it holds an encoder."""
    tensors = file.tensors("model", "state_dict")
    inside = strip_prefixes(under("encoder.", tensors))
    options = file.contents.get("opts")
    options = dict(options) if isinstance(options, Mapping) else getattr(options, "__dict__", {})
    encoder_type = str(options.get("encoder_type", PSP_ENCODER))
    if inside and encoder_type not in KINDS:
        raise UserError(f"{file.path}: its encoder_type is {encoder_type}. Supported are {', '.join(KINDS)}.")
    if _is_encoder(inside):
        return _import_checkpoint(file, inside, options, KINDS[encoder_type])
    if _is_encoder(tensors):
        return _import_encoder(file.path, tensors, None, {}, KINDS[PSP_ENCODER])
    return None


def _is_encoder(state: Mapping[str, Tensor]) -> bool:
    return "styles.0.linear.weight" in state or "styles.0.convs.0.weight" in state


def _import_checkpoint(
    file: WeightsFile, state: dict[str, Tensor], options: Mapping[str, Any], kind: Kind
) -> Imported:
    # ReStyle starts from the average, whatever its options say.
    average = _added_average(file, {"start_from_latent_avg": True} if kind.iterates else options)
    task_args: dict[str, Any] = {"car_crop": options.get("dataset_type") in CAR_DATASETS}
    if (generator := find_generator(file)) is not None:
        task_args["generator"] = str(file.path.absolute())
    if generator is not None and kind.has_stages:
        state, average = _without_spare_heads(state, average, 2 + 2 * count_numbered(generator, "to_rgbs"))
    if kind.has_stages:
        state["active_deltas"] = torch.tensor(
            _stage_reached(file, options, count_numbered(state, "styles") - 1)
        )
    found = _import_encoder(file.path, state, average, task_args, kind)
    if kind.iterates:
        found.model_args["passes"] = options.get("n_iters_per_batch", PASSES)
    return found


def _added_average(file: WeightsFile, options: Mapping[str, Any]) -> Tensor | None:
    average = file.contents.get("latent_avg")
    if not options.get("start_from_latent_avg", average is not None):
        return None
    if not isinstance(average, Tensor):
        raise UserError(f"{file.path}: its encoder starts from the average code, but it holds no latent_avg.")
    if "start_from_latent_avg" not in options:
        raise UserError(
            f"{file.path}: it holds a latent_avg, but no opts['start_from_latent_avg'] that says whether "
            "to add it to the codes. Save the file again with that entry set to True or False."
        )
    return average


def _without_spare_heads(
    state: dict[str, Tensor], average: Tensor | None, n_styles: int
) -> tuple[dict[str, Tensor], Tensor | None]:
    """e4e's car encoder gives 18 styles, of which its generator reads the first 16."""
    heads = count_numbered(state, "styles")
    spare = tuple(f"styles.{head}." for head in range(n_styles, heads))
    if average is not None and average.shape[:-1] == (heads,):
        average = average[:n_styles]
    return {key: value for key, value in state.items() if not key.startswith(spare)}, average


def _stage_reached(file: WeightsFile, options: Mapping[str, Any], last: int) -> int:
    """Return how many deltas were trained. Only a file that training can resume from says so."""
    step = file.contents.get("global_step")
    starts = options.get("progressive_steps")  # of each stage, from stage 0
    if not (isinstance(step, int) and isinstance(starts, list) and starts):
        return last
    stage = sum(start <= step for start in starts[1:])
    if stage < last:
        log.warning(
            "%s has trained only %d of its %d deltas, so the others are left out.", file.path, stage, last
        )
    return min(stage, last)


def _import_encoder(
    source: Path, state: dict[str, Tensor], average: Tensor | None, task_args: Mapping[str, Any], kind: Kind
) -> Imported:
    args = _infer_encoder(state, source, ReStyle.channels if kind.iterates else 3)
    if kind.iterates:
        args["deltas"] = kind.has_stages
    shape = (args["n_styles"], args["style_dim"])
    if average is not None and average.shape not in (shape, shape[1:], (1, shape[1])):
        raise UserError(
            f"{source}: its latent_avg is {tuple(average.shape)}, but its encoder gives codes of {shape}."
        )
    start = torch.zeros(shape) if average is None else average.detach().float().expand(shape).clone()
    task_args = {"image_size": args["input_size"], "start_from_average": average is not None, **task_args}
    return Imported(kind.model, args, {"latent_avg": start} | state, task_args)


def _infer_encoder(state: Mapping[str, Tensor], source: Path, wanted_channels: int) -> dict[str, Any]:
    if "conv1.weight" in state:
        trunk = "resnet"
        stem = "conv1.weight"
        first_conv = "conv1.weight"
    else:
        trunk = "ir_se" if "body.0.res_layer.5.fc1.weight" in state else "ir"
        stem = "input_layer.0.weight"
        first_conv = "res_layer.1.weight"
    if (channels := shape_of(state, stem, 4, source)[1]) != wanted_channels:
        raise UserError(
            f"{source}: its encoder takes {channels} channel(s) (input_nc), not the {wanted_channels} of its kind. "
            "Encoders for sketches and label maps are not supported, nor ReStyle with a pyramid."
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
