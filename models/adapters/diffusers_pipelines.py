"""Reads a diffusers pipeline with a UNet2DModel or a DiT, or a checkpoint that its training script left."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.core.published import FOLDER_NOTES, Imported, TypedArgs
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.io.text import read_json
from taskzoo.models.adapters.diffusers_autoencoder import STATISTICS, Autoencoder
from taskzoo.models.adapters.diffusers_dit import CLASS_TABLE, own_name
from taskzoo.models.adapters.diffusers_schedulers import read_scheduler
from taskzoo.models.diffusers_folders import (
    AUTOENCODER_FOLDERS,
    AUTOENCODER_LEVELS,
    first_file,
    read_config,
    read_tensors,
)
from taskzoo.models.json_fields import Count, Fields, Number, Size
from taskzoo.models.unet import diffusers_layout
from taskzoo.models.unet.renaming import translate

log = logging.getLogger(__name__)

NETWORK_FOLDERS = ("unet_ema", "unet", "transformer")
SCHEDULER_FILES = ("scheduler/scheduler_config.json", "scheduler_config.json")
#: Options that we have only one value of, which is also diffusers' default.
FIXED_UNET = {"class_embed_type": None, "time_embedding_type": "positional"}
FIXED_DIT = {"norm_type": "ada_norm_zero"}
#: What diffusers assumes where an older file is silent.
DIT_DEFAULTS = {
    "activation_fn": "gelu-approximate",
    "attention_bias": True,
    "dropout": 0.0,
    "norm_elementwise_affine": False,
    "norm_eps": 1e-5,
}


def recognise(file: WeightsFile, typed: TypedArgs) -> Imported | None:
    """Translate a folder that holds a diffusers pipeline or network."""
    root = file.path
    if not root.is_dir():
        return None
    unaveraged = "ema_decay" in typed and not typed["ema_decay"]
    folders = [root / name for name in (*NETWORK_FOLDERS, "") if not (unaveraged and name == "unet_ema")]
    folder = next((each for each in folders if (each / "config.json").is_file()), root)
    config = read_config(folder)
    kind = config.get("_class_name")
    is_dit = kind == "DiTTransformer2DModel" or (kind == "Transformer2DModel" and config.get("patch_size"))
    if not (is_dit or kind == "UNet2DModel"):
        return None
    if folder == root / "unet_ema":
        log.info("Taking the averaged weights in %s. task.ema_decay=null takes the others.", folder)
    fixed = FIXED_DIT if is_dit else FIXED_UNET
    network = _fields(folder / "config.json", DIT_DEFAULTS if is_dit else diffusers_layout.DEFAULTS, fixed)
    home = _pipeline_folder(folder)
    notes = Fields(read_config(home, FOLDER_NOTES), home / FOLDER_NOTES, {"time_scale": 1})
    task_args, time_scale = _process_arguments(home, typed)
    task_args |= _image_condition(network, notes)
    task_args |= _space_arguments(home, network, notes)
    tensors = read_tensors(folder)
    task_args |= _settle_classes(tensors, home, notes, typed)
    model_args = {
        "channels": task_args["channels"],
        "num_classes": len(task_args.get("classes", ())),
        "condition_channels": task_args.get("condition_channels", 0),
        "time_scale": time_scale * notes.get("time_scale", Number),
    }
    return (_dit if is_dit else _unet)(network, tensors, model_args, task_args)


def _fields(file: Path, defaults: Mapping[str, Any], fixed: Mapping[str, Any]) -> Fields:
    fields = Fields(read_json(file), file, {**defaults, **fixed})
    for key, value in fixed.items():
        fields.choice(key, value)
    return fields


def _pipeline_folder(network: Path) -> Path:
    """Return where the scheduler belongs. A checkpoint has none, and lies in the folder of its run's pipeline."""
    is_inside = network.name in NETWORK_FOLDERS and not first_file(network, *SCHEDULER_FILES)
    home = network.parent if is_inside else network
    is_checkpoint = re.fullmatch(r"checkpoint-\d+", home.name) and not first_file(home, *SCHEDULER_FILES)
    return home.parent if is_checkpoint else home


def _process_arguments(home: Path, typed: TypedArgs) -> tuple[dict[str, Any], float]:
    """Return the task's arguments for the scheduler, and its times over those that the task gives a model."""
    if (file := first_file(home, *SCHEDULER_FILES)) is None:
        if "prediction" in typed or typed.get("process") in ("edm", "flow"):
            return {"process": typed.get("process", "ddpm")}, typed.get("timesteps", 1000) / 1000
        raise UserError(
            f"{home} lacks scheduler_config.json, which says what the network was trained for. Put the pipeline's "
            "scheduler folder there, or say it with task.prediction=noise or v, and task.schedule if not linear."
        )
    return read_scheduler(file)


def _image_condition(network: Fields, notes: Fields) -> dict[str, Any]:
    """Return the task's arguments for one that our own export notes, and take its channels off the network's."""
    if not notes.values.get("condition_channels"):
        return {}
    kinds = {"condition_channels": Count, "scale": Count, "target_depth": str | None, "label_dropout": Number}
    args = {key: notes.get(key, kind) for key, kind in kinds.items()}
    network.values["in_channels"] = network.get("in_channels", Count) - args["condition_channels"]
    return args | {"condition": "image"}


def _space_arguments(home: Path, network: Fields, notes: Fields) -> dict[str, Any]:
    """Return the channels, the images' size, and any autoencoder."""
    size = network.get("sample_size", Size)
    args: dict[str, Any] = {"channels": network.get("in_channels", Count), "image_size": size}
    folder = next((home / name for name in AUTOENCODER_FOLDERS if (home / name).is_dir()), None)
    if folder is None:
        return args
    fields = Fields(read_json(folder / "config.json"), folder / "config.json")
    fields.choice("_class_name", *AUTOENCODER_LEVELS)
    stride = 2 ** (len(fields.get(AUTOENCODER_LEVELS[fields.values["_class_name"]], list[Count])) - 1)
    size = [side * stride for side in size] if isinstance(size, list) else size * stride
    has_statistics = all(map(fields.values.get, STATISTICS))
    if has_statistics and notes.file.is_file() and not notes.values.get("uses_latent_statistics"):
        # This is our export of weights that were trained without the statistics.
        args["autoencoder_hash"] = Autoencoder(folder).plain_hash
    return args | {"image_size": size, "autoencoder": str(folder)}


def _settle_classes(
    tensors: dict[str, Tensor], home: Path, notes: Fields, typed: TypedArgs
) -> dict[str, Any]:
    """Give the tables in `tensors` a row for each class and a last one for none. Return the task's arguments."""
    tables = [key for key in tensors if key.endswith((CLASS_TABLE, "class_embedding.weight"))]
    if not tables:
        return {}
    rows = len(tensors[tables[0]])
    args: dict[str, Any] = {}
    if (names := notes.get("classes", list | None)) is not None:
        args["label_dropout"] = notes.get("label_dropout", Number)
    else:
        # A DiT always has a row for no class. A UNet's config does not say whether it has.
        counts = [rows - 1] if tables[0].endswith(CLASS_TABLE) else [rows, rows - 1]
        given = typed.get("classes") or ()
        names = list(given) if given and len(given) in counts else _class_names(home, counts[0])
    if len(names) > rows:
        raise UserError(f"{notes.file} names {len(names)} classes, but the network has {rows} at most.")
    for key in tables:
        table = tensors[key]
        tensors[key] = torch.cat(
            [table[: len(names)], table[-1:] if len(names) < rows else table.mean(0, True)]
        )
    if len(names) == rows:
        log.info(
            "The weights do not say that one of their %d labels means no class, so there is no guidance. If the "
            "last one does, name the others with task.classes.",
            rows,
        )
        args["label_dropout"] = 0.0
    return args | {"conditional": True, "classes": [str(name) for name in names]} if names else {}


def _class_names(home: Path, count: int) -> list[str]:
    """Return the first words of the pipeline's `id2label`. The number stands in where they are absent or repeated."""
    labels = read_config(home, "model_index.json").get("id2label")
    known = labels if isinstance(labels, dict) else {}
    names = [str(known.get(str(index), index)).partition(",")[0].strip() for index in range(count)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}_{index}" for index, name in enumerate(names)]


def _drop_variance(tensors: dict[str, Tensor], network: Fields, layer: str) -> None:
    """Cut a learned variance, which follows each pixel's channels, off the last layer."""
    channels = network.get("in_channels", Count)
    if network.get("out_channels", Count | None) and network.choice("out_channels", channels, 2 * channels):
        log.info("The network's learned variance is left out. Only task.sampler=ddpm would have used it.")
        for key in tensors.keys() & {f"{layer}.weight", f"{layer}.bias"}:
            if len(tensors[key]) % (2 * channels) == 0:  # any other shape is reported on loading
                tensors[key] = tensors[key].unflatten(0, (-1, 2, channels))[:, 0].flatten(0, 1)


def _unet(
    network: Fields, tensors: dict[str, Tensor], model_args: dict[str, Any], task_args: dict[str, Any]
) -> Imported:
    """Take our own UNet where it computes the same, since it is faster and needs no extra."""
    _drop_variance(tensors, network, "conv_out")
    if own := diffusers_layout.own_arguments(network):
        model_args |= own
        joined = diffusers_layout.join_projections(tensors, own["head_width"])
        names = diffusers_layout.module_names(model_args)
        state = translate(joined, names, model_args, network.file.parent, network.file)
        return Imported("unet", model_args, state, task_args)
    blocks = diffusers_layout.block_arguments(network)
    implied = diffusers_layout.DEFAULTS | diffusers_layout.block_config(**blocks)
    options = {key: network.values.get(key) for key in implied if network.values.get(key) != implied[key]}
    state = {f"unet.{key}": tensor for key, tensor in tensors.items()}
    return Imported("diffusers_unet", model_args | blocks | {"options": options}, state, task_args)


def _dit(
    network: Fields, tensors: dict[str, Tensor], model_args: dict[str, Any], task_args: dict[str, Any]
) -> Imported:
    _drop_variance(tensors, network, "proj_out_2")
    layers = network.get("num_layers", Count)
    # A DiT that was converted from the paper's has one embedder, copied into each block.
    shared = {own_name(key, 1): tensor for key, tensor in tensors.items()}
    is_shared = all(torch.equal(shared[own_name(key, 1)], tensors[key]) for key in tensors if ".emb." in key)
    if not is_shared and "classes" in task_args and "label_dropout" not in task_args:
        log.info(
            "This DiT was trained in diffusers, which never hides a label from all blocks: there is no guidance."
        )
        task_args["label_dropout"] = 0.0
    heads = network.get("num_attention_heads", Count)
    model_args |= {
        "width": heads * network.get("attention_head_dim", Count),
        "layers": layers,
        "heads": heads,
        "patch_size": network.get("patch_size", Count),
        "dropout": network.get("dropout", Number),
        "norm_eps": network.get("norm_eps", Number),
        "shared_embedder": is_shared,
        "activation": network.get("activation_fn", str),
        "attention_bias": network.get("attention_bias", bool),
        "affine_norms": network.get("norm_elementwise_affine", bool),
    }
    state = shared if is_shared else {own_name(key, layers): tensor for key, tensor in tensors.items()}
    return Imported("dit", model_args, state, task_args)
