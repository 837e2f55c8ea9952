"""What the GAN task needs of a model."""

from typing import Protocol

from torch import Tensor


class Generator(Protocol):
    """A style-based generator. A constructor argument named `image_size` gets the task's."""

    #: The length of z, of w and of each style.
    style_dim: int
    n_styles: int
    #: A buffer of `style_dim`, in which the task keeps the average w.
    latent_avg: Tensor

    def map(self, z: Tensor) -> Tensor:
        """Map N x `style_dim` normal draws to w, of the same shape."""

    def forward(self, codes: Tensor) -> Tensor:
        """Draw N x 3 x H x W in about -1..1, from N x `n_styles` x `style_dim`."""


class TakesNoise(Protocol):
    """A generator with random detail. Its `forward` takes the noise second, and has a fixed one without it."""

    def draw_noise(self, seeds: Tensor) -> list[Tensor]:
        """Return noise that follows from each sample's int64 seed alone."""
