"""Where the noise is added: to the pixels, or to the latents of a frozen autoencoder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from taskzoo.core.seeds import derive_seed
from taskzoo.datamodules.diffusion.batch import DiffusionBatch
from taskzoo.errors import UserError
from taskzoo.models.adapters.diffusers_autoencoder import Autoencoder
from taskzoo.tasks.diffusion.model_checks import check_hash
from taskzoo.tasks.diffusion.sampling import SeededNoise


class Pixels:
    """`shape` is that of what the network denoises. Images are in -1..1."""

    meaning = "an image in -1..1"

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.shape = shape

    def clean_and_noise(self, batch: DiffusionBatch) -> tuple[Tensor, Tensor]:
        return batch.image, batch.noise

    def as_decoded(self, image: Tensor) -> Tensor:
        """Give `image` the channels that `decode` gives."""
        return image

    def encode(self, image: Tensor) -> Tensor:
        return image

    def decode(self, clean: Tensor) -> Tensor:
        return clean


class Latents(Pixels):
    """The network denoises the latents of `autoencoder`."""

    meaning = "a scaled latent"

    def __init__(self, shape: tuple[int, int, int], autoencoder: Autoencoder) -> None:
        super().__init__(shape)
        if shape[0] != autoencoder.latent_channels:
            raise UserError(
                f"task.autoencoder has latents of {autoencoder.latent_channels} channels, but the network "
                f"takes {shape[0]}. Name the autoencoder that it was trained with."
            )
        self.autoencoder = autoencoder

    def clean_and_noise(self, batch: DiffusionBatch) -> tuple[Tensor, Tensor]:
        if batch.latent is not None:
            return batch.latent, batch.noise
        # Only outside a Trainer, or with a user's own DataModule, are there no cached latents.
        seeds = [derive_seed(seed, "latent") for seed in batch.seed.tolist()]
        noise = SeededNoise(seeds, self.shape, batch.image.device)
        mean, deviation = self.autoencoder.encode(batch.image).unbind(1)
        return mean + deviation * noise(), noise()

    def as_decoded(self, image: Tensor) -> Tensor:
        return self.autoencoder.with_own_channels(image)

    def encode(self, image: Tensor) -> Tensor:
        return self.autoencoder.encode(image)[:, 0]

    def decode(self, clean: Tensor) -> Tensor:
        return self.autoencoder.decode(clean)


def open_autoencoder(source: str | Path, known_hash: str | None) -> Autoencoder:
    """Read the autoencoder, and refuse another one than the weights were trained with."""
    autoencoder = Autoencoder(source)
    if known_hash in (autoencoder.plain_hash, autoencoder.weights_hash):
        autoencoder.drop_statistics()  # these weights were trained without any
    else:
        check_hash("autoencoder", source, known_hash, autoencoder.hash)
    return autoencoder


def describe_autoencoder(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of the task and the model that follow from `task.autoencoder`."""
    if not args.get("autoencoder"):
        return {}
    autoencoder = open_autoencoder(args["autoencoder"], args.get("autoencoder_hash"))
    return {"autoencoder_hash": autoencoder.hash, "channels": autoencoder.latent_channels}
