"""The files in a folder that diffusers has saved, read without diffusers."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights
from taskzoo.io.text import read_json

WEIGHTS = (
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.fp16.safetensors",
)
#: The autoencoders that can be read, each with the key that lists its levels.
AUTOENCODER_LEVELS = {"AutoencoderKL": "block_out_channels", "AutoencoderTiny": "encoder_block_out_channels"}
#: What the layers of attention were called in 2022.
OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """Return the object in a JSON file of `folder`. It is empty where there is none."""
    contents = read_json(folder / name) if (folder / name).is_file() else None
    return contents if isinstance(contents, dict) else {}


def first_file(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Return the weights of the network in `folder`, by today's names."""
    if (file := first_file(folder, *WEIGHTS)) is None:
        raise UserError(f"{folder} lacks {WEIGHTS[0]}. Download or copy the folder again.")
    old_name = re.compile(rf"(?<=\.)({'|'.join(OLD_NAMES)})(?=\.)")
    tensors = read_weights(file).tensors()
    return {old_name.sub(lambda match: OLD_NAMES[match[1]], key): value for key, value in tensors.items()}
