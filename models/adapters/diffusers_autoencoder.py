"""A diffusers autoencoder, as the map between images and the latents that a diffusion model sees."""

import hashlib
import inspect
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo.core.weights import load_exactly
from taskzoo.errors import UserError, import_extra
from taskzoo.io.downloads import fetch_hub
from taskzoo.io.images import LUMA
from taskzoo.io.tensor_files import read_weights
from taskzoo.io.tensor_names import under
from taskzoo.models.diffusers_folders import (
    AUTOENCODER_FOLDERS,
    AUTOENCODER_LEVELS,
    STEM,
    find_weights,
    read_config,
    read_tensors,
)

#: In an export with `embed=true`, the tensors' prefix, and the one among them that holds the config as JSON.
EMBEDDED = "autoencoder."
CONFIG = "config"
#: The entries of a config that change nothing in what is computed here.
IRRELEVANT = ("sample_size", "force_upcast")
STATISTICS = ("latents_mean", "latents_std")
#: What follows `STEM` in the names of each form of the weights, whole or in shards, in the order to try them.
HUB_FORMS = (
    (".safetensors", "-*.safetensors", ".safetensors.index.json"),
    (".bin", "-*.bin", ".bin.index.json"),
    (".*.safetensors", ".safetensors.*.json"),
    (".*.bin", ".bin.*.json"),
)


class Autoencoder(nn.Module):
    """Works in float32, on images in -1..1 and on latents that are scaled as its config says.

    Args:
        source: Its folder, the folder of a pipeline with a `vae`, `hf:owner/name`, or an export that embeds it.
    """

    #: Of each channel of the raw latents.
    mean: Tensor
    std: Tensor

    def __init__(self, source: str | Path) -> None:
        super().__init__()
        diffusers = import_extra("diffusers", "diffusers", "task.autoencoder")
        self.config, tensors = _read(source)
        self.config.pop("_name_or_path", None)  # a folder of its author's, which no export should hold
        kind = self.config["_class_name"]
        try:
            with torch.random.fork_rng(devices=[]):
                self.network = getattr(diffusers, kind).from_config(self.config)
            settings = self.network.config
            self.scale = float(settings.scaling_factor)
            self.shift = float(settings.get("shift_factor") or 0)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"task.autoencoder: the config of {source} makes no {kind} ({error}).") from error
        load_exactly(self.network, tensors, source)
        self.stride: int = 2 ** (len(settings[AUTOENCODER_LEVELS[kind]]) - 1)
        self.image_channels: int = settings.in_channels
        self.latent_channels: int = settings.get("vq_embed_dim") or settings.latent_channels
        if (
            self.image_channels not in (1, 3)
            or settings.out_channels != self.image_channels
            or not self.scale > 0
        ):
            raise UserError(
                f"task.autoencoder: {source} must take and give grey or RGB images, and have a scaling_factor above 0."
            )
        digest = hashlib.sha256(repr((self.scale, self.shift)).encode())
        for _, tensor in sorted(self.network.state_dict().items()):
            digest.update(tensor.contiguous().numpy().tobytes())
        #: Of the numbers alone, so that it is the same in every file format. Older runs record only this.
        self.weights_hash = digest.hexdigest()
        #: The same weights give other latents under another activation or grouping of norms.
        self.plain_hash = f"{self.weights_hash}-{_config_hash(self.network)}"
        self._set_statistics(source)

    def _set_statistics(self, source: str | Path) -> None:
        """As in diffusers' pipelines, they count only as a pair, and the mean replaces any `shift_factor`."""
        stated = [self.network.config.get(name) for name in STATISTICS]
        self.has_statistics = None not in stated
        if not self.has_statistics:
            self.drop_statistics()
            return
        try:
            mean, std = torch.tensor(stated, dtype=torch.float32).view(2, self.latent_channels, 1, 1)
            is_sound = mean.isfinite().all() and std.isfinite().all() and (std > 0).all()
        except (RuntimeError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise UserError(
                f"task.autoencoder: latents_mean and latents_std of {source} must have a number for each of "
                f"{self.latent_channels} channels, and the deviations must be above 0."
            )
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("std", std, persistent=False)
        self.hash = f"{self.plain_hash}-standardised"

    def drop_statistics(self) -> None:
        """Only shift and scale the latents."""
        if any(map(self.network.config.get, STATISTICS)):  # so that no pipeline applies them to an export
            self.network.register_to_config(**dict.fromkeys(STATISTICS))
        self.has_statistics = False
        self.register_buffer("mean", torch.tensor(self.shift), persistent=False)
        self.register_buffer("std", torch.tensor(1.0), persistent=False)
        self.hash = self.plain_hash

    def with_own_channels(self, image: Tensor) -> Tensor:
        if image.shape[1] > self.image_channels:
            return torch.stack(
                [weight * plane for weight, plane in zip(LUMA, image.split(1, 1), strict=True)]
            ).sum(0)
        return image.expand(-1, self.image_channels, -1, -1)

    @torch.no_grad()
    def encode(self, image: Tensor) -> Tensor:
        """Return B x 2 x C x h x w: the mean and the standard deviation of each image's latent."""
        with torch.autocast(image.device.type, enabled=False):
            encoded = self.network.encode(self.with_own_channels(image).float())
        if "latent_dist" in encoded:
            centre, spread = encoded.latent_dist.mean, encoded.latent_dist.std
        else:
            centre, spread = encoded.latents, torch.zeros_like(encoded.latents)
        return torch.stack([centre - self.mean, spread], 1) * self.scale / self.std

    @torch.no_grad()
    def decode(self, latent: Tensor) -> Tensor:
        with torch.autocast(latent.device.type, enabled=False):
            image: Tensor = self.network.decode(latent.float() * self.std / self.scale + self.mean).sample
        return image

    def as_tensors(self) -> dict[str, Tensor]:
        """Return all that an export needs to embed it."""
        return {
            CONFIG: torch.tensor(list(json.dumps(self.config).encode()), dtype=torch.uint8),
            **self.network.state_dict(),
        }


def _config_hash(network: Any) -> str:
    """Digest the arguments that differ from their defaults, so that those of a later diffusers change nothing."""
    chosen = {
        name: network.config[name]
        for name, argument in inspect.signature(type(network).__init__).parameters.items()
        if name in network.config
        and name not in IRRELEVANT
        and json.dumps(network.config[name]) != json.dumps(argument.default)  # to JSON, a tuple is a list
    }
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:16]


def _read(source: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    path = _download(str(source)) if str(source).startswith("hf:") else Path(source).expanduser()
    if path.is_file() and path.suffix == ".safetensors":
        tensors = under(EMBEDDED, read_weights(path).contents)
        if CONFIG in tensors:
            config = json.loads(tensors.pop(CONFIG).numpy().tobytes())
            if config.get("_class_name") in AUTOENCODER_LEVELS:
                return config, tensors
    if not path.is_dir():
        cause = "is a file" if path.exists() else "does not exist"
        raise UserError(
            f"task.autoencoder: {path} {cause}. Name the folder that holds its config.json, or hf:owner/name."
        )
    folder = next((path / name for name in AUTOENCODER_FOLDERS if (path / name).is_dir()), path)
    config = read_config(folder)
    if config.get("_class_name") not in AUTOENCODER_LEVELS:
        raise UserError(
            f"task.autoencoder: {folder} holds {config.get('_class_name') or 'no config.json of diffusers'}, "
            f"and only {' or '.join(AUTOENCODER_LEVELS)} can be read."
        )
    return config, read_tensors(folder)


def _download(name: str) -> Path:
    """Fetch one copy of the weights, and none of a pipeline's other networks."""
    folders = ["", *(f"{each}/" for each in AUTOENCODER_FOLDERS)]
    for endings in HUB_FORMS:
        files = ["config.json", *(STEM + ending for ending in endings)]
        root = fetch_hub(name, [folder + file for folder in folders for file in files])
        if any(find_weights(root / folder) for folder in folders):
            break
    return root
