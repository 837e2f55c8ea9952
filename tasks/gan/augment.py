"""DiffAugment (Zhao et al., 2020): differentiable changes to every image that the discriminator sees.

Each transform takes N x 3 x S x S images and N x 3 uniform draws.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from taskzoo.models.stylegan2.noise import seeded_uniform

Transform = Literal["colour", "shift", "cutout"]


def colour(images: Tensor, draws: Tensor) -> Tensor:
    """Add up to 0.5 either way, multiply the saturation by 0 to 2, and the contrast by 0.5 to 1.5."""
    brightness, saturation, contrast = draws[:, :, None, None, None].unbind(1)
    images = images + (brightness - 0.5)
    images = torch.lerp(images.mean(1, keepdim=True), images, 2 * saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, 0.5 + contrast)


def shift(images: Tensor, draws: Tensor) -> Tensor:
    """Move by whole pixels, up to an eighth of the side each way. Zeros fill the gap."""
    side = images.shape[-1]
    most = (side + 4) // 8
    offsets = (draws * (2 * most + 1)).long() - most
    for axis in (0, 1):
        source = (torch.arange(side, device=images.device) + offsets[:, axis, None])[:, None, None]
        inside = source.clamp(0, side - 1)
        images = (images.gather(3, inside.expand_as(images)) * (source == inside)).mT
    return images


def cutout(images: Tensor, draws: Tensor) -> Tensor:
    """Zero a square of half the side, whose centre is anywhere in the image."""
    side = images.shape[-1]
    pixels = torch.arange(side, device=images.device) + 0.5
    is_near = (pixels - (draws[:, :2, None] * (side + 1)).floor()).abs() < side / 4
    return images * ~(is_near[:, 0, None, :, None] & is_near[:, 1, None, None, :])


TRANSFORMS = {"colour": colour, "shift": shift, "cutout": cutout}


def augmented(images: Tensor, seeds: Tensor, names: Sequence[str]) -> Tensor:
    """Apply the named transforms. What happens to an image follows from its seed."""
    for index, (name, transform) in enumerate(TRANSFORMS.items()):
        if name in names:
            images = transform(images.float(), seeded_uniform(seeds, 3, start=3 * index))
    return images
