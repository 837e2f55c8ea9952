"""The files in a folder that diffusers has saved, read without diffusers."""

import logging
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.io.kinds import some
from taskzoo.io.tensor_files import read_weights
from taskzoo.io.text import read_json

log = logging.getLogger(__name__)

STEM = "diffusion_pytorch_model"
#: The variants of the weights to take first. The plain ones have the name "".
VARIANTS = ("", "fp32", "fp16", "bf16", "ema")
AUTOENCODER_FOLDERS = ("vae", "vqvae")
#: The autoencoders that can be read, each with the key that lists its levels.
AUTOENCODER_LEVELS = {
    "AutoencoderKL": "block_out_channels",
    "AutoencoderTiny": "encoder_block_out_channels",
    "VQModel": "block_out_channels",
}
#: What the layers of attention were called in 2022.
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """Return the object in a JSON file of `folder`. It is empty where there is none."""
    contents = read_json(folder / name) if (folder / name).is_file() else None
    return contents if isinstance(contents, dict) else {}


def first_file(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def find_weights(folder: Path) -> Path | None:
    """Return the file with a network's weights, or the index of their shards."""
    found: dict[str, Path] = {}
    # As in diffusers, safetensors go before a pickle, and an index before a whole file.
    for pattern in ("*.safetensors.*json", "*.safetensors", "*.bin.*json", "*.bin"):
        for file in sorted(folder.glob(STEM + pattern)):
            if not re.search(r"-\d+-of-\d+", file.name):
                words = file.name.split(".")[1:]
                variant = ".".join(
                    each for each in words if each not in ("safetensors", "bin", "index", "json")
                )
                found.setdefault(variant, file)
    usual = next((found[variant] for variant in VARIANTS if variant in found), None)
    if usual is None and len(found) > 1:
        raise UserError(f"{folder} has the variants {some(found)} of its weights. Remove all but one.")
    return usual or next(iter(found.values()), None)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Return the weights of the network in `folder`, by today's names."""
    if (file := find_weights(folder)) is None:
        raise UserError(
            f"{folder} lacks {STEM}.safetensors or the index of its shards. Copy the folder again."
        )
    if file.name.removesuffix(".index.json").count(".") > 1:
        log.info("Taking the variant in %s.", file)
    old_name = re.compile(rf"(?<=\.)({'|'.join(OLD_NAMES)})(?=\.)")
    return {
        old_name.sub(lambda match: OLD_NAMES[match[1]], key): value
        for part in (_shards(file) if file.suffix == ".json" else [file])
        for key, value in read_weights(part).tensors().items()
    }


def _shards(index: Path) -> list[Path]:
    places = read_config(index.parent, index.name).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise UserError(f"{index} lacks the weight_map that names its shards. Copy the folder again.")
    names = sorted(set(map(str, places.values())))
    beside = {file.name for file in index.parent.iterdir() if file.is_file()}
    if missing := [name for name in names if name not in beside]:
        raise UserError(f"{index.parent} lacks the shard(s) {some(missing)}. Copy the folder again.")
    return [index.with_name(name) for name in names]
