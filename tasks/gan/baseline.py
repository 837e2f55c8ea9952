"""A generator without a network: a normal distribution fitted to thumbnails of the training images."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.models.stylegan2.noise import seeded_normal

SIDE = 8


def fit_normal(batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return the thumbnails' mean, and the symmetric root of their covariance."""
    rows = torch.cat([_resized(images, SIDE).flatten(1).cpu() for images in batches]).double()
    variances, axes = torch.linalg.eigh(rows.T.cov(correction=0))
    root = axes * variances.clamp(min=0).sqrt() @ axes.T
    return {"mean": rows.mean(0).float(), "root": root.float()}


def draw_normal(normal: Mapping[str, Tensor], side: int, seeds: Tensor) -> Tensor:
    """Return the image of each seed, in -1..1."""
    mean, root = (normal[name].to(seeds.device) for name in ("mean", "root"))
    thumbnails = (mean + seeded_normal(seeds, len(mean)) @ root).view(-1, 3, SIDE, SIDE)
    return _resized(thumbnails, side).clamp(-1, 1)


def _resized(images: Tensor, side: int) -> Tensor:
    resized: Tensor = functional.interpolate(images, (side, side), mode="bicubic", antialias=True)
    return resized
