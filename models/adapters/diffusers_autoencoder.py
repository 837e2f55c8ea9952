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
from taskzoo.models.diffusers_folders import AUTOENCODER_LEVELS, WEIGHTS, read_config, read_tensors

#: In an export with `embed=true`, the tensors' prefix, and the one among them that holds the config as JSON.
EMBEDDED = "autoencoder."
CONFIG = "config"
#: The entries of a config that change nothing in what is computed here.
IRRELEVANT = ("sample_size", "force_upcast")


class Autoencoder(nn.Module):
    """Works in float32, on images in -1..1 and on latents that are scaled as its config says.

    Args:
        source: Its folder, the folder of a pipeline with a `vae`, `hf:owner/name`, or an export that embeds it.
    """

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
            self.shift = float(settings.shift_factor or 0)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"task.autoencoder: the config of {source} makes no {kind} ({error}).") from error
        load_exactly(self.network, tensors, source)
        self.stride: int = 2 ** (len(settings[AUTOENCODER_LEVELS[kind]]) - 1)
        self.image_channels: int = settings.in_channels
        self.latent_channels: int = settings.latent_channels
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
        self.hash = f"{self.weights_hash}-{_config_hash(self.network)}"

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
            return (
                torch.stack([encoded.latent_dist.mean - self.shift, encoded.latent_dist.std], 1) * self.scale
            )
        return torch.stack([encoded.latents - self.shift, torch.zeros_like(encoded.latents)], 1) * self.scale

    @torch.no_grad()
    def decode(self, latent: Tensor) -> Tensor:
        with torch.autocast(latent.device.type, enabled=False):
            image: Tensor = self.network.decode(latent.float() / self.scale + self.shift).sample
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
        contents = read_weights(path).contents
        tensors = {key.removeprefix(EMBEDDED): contents[key] for key in contents if key.startswith(EMBEDDED)}
        if CONFIG in tensors:
            config = json.loads(tensors.pop(CONFIG).numpy().tobytes())
            if config.get("_class_name") in AUTOENCODER_LEVELS:
                return config, tensors
    if not path.is_dir():
        cause = "is a file" if path.exists() else "does not exist"
        raise UserError(
            f"task.autoencoder: {path} {cause}. Name the folder that holds its config.json, or hf:owner/name."
        )
    folder = path / "vae" if (path / "vae").is_dir() else path
    config = read_config(folder)
    if config.get("_class_name") not in AUTOENCODER_LEVELS:
        raise UserError(
            f"task.autoencoder: {folder} holds {config.get('_class_name') or 'no config.json of diffusers'}, "
            f"and only {' or '.join(AUTOENCODER_LEVELS)} can be read."
        )
    return config, read_tensors(folder)


def _download(name: str) -> Path:
    """Fetch one copy of the weights, and none of a pipeline's other networks."""
    for weights in WEIGHTS:
        root = fetch_hub(
            name, [prefix + file for prefix in ("", "vae/") for file in ("config.json", weights)]
        )
        if (root / weights).is_file() or (root / "vae" / weights).is_file():
            break
    return root
