"""Moves images along a flow. Flows are N x 2 x H x W in pixels, x then y, and positions are always float32."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.models.deterministic import needs_stand_in


def destinations(flow: Tensor) -> Tensor:
    """Return p + flow(p) for every pixel p."""
    height, width = flow.shape[2:]
    columns = torch.arange(width, device=flow.device)
    rows = torch.arange(height, device=flow.device)
    return torch.stack([flow[:, 0].float() + columns, flow[:, 1].float() + rows[:, None]], 1)


def warp(images: Tensor, flow: Tensor) -> Tensor:
    """Read `images` at p + flow(p), with zeros outside."""
    return sample(images, destinations(flow))


def sample(images: Tensor, positions: Tensor) -> Tensor:
    """Read `images` bilinearly at N x 2 x h x w `positions`, with zeros outside."""
    if needs_stand_in(images):
        return sample_by_gathering(images, positions)
    height, width = images.shape[2:]
    x, y = positions.unbind(1)
    # grid_sample's coordinates run from -1 to 1 between the outer edges.
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return functional.grid_sample(images.float(), grid, align_corners=False).to(images.dtype)


def sample_by_gathering(images: Tensor, positions: Tensor) -> Tensor:
    """`sample`, with a backward pass that is deterministic on CUDA."""
    pixels = images.float().flatten(2)
    parts = [
        weight * pixels.gather(2, place.expand(-1, pixels.shape[1], -1))
        for place, weight in _neighbours(positions, *images.shape[2:])
    ]
    return torch.stack(parts).sum(0).view(*images.shape[:2], *positions.shape[2:]).to(images.dtype)


def share_inside(flow: Tensor) -> Tensor:
    """Return what `warp` makes of an image of ones: N x 1 x H x W, and 1 where the flow stays in the frame."""
    height, width = flow.shape[2:]
    x, y = destinations(flow.detach()).split(1, 1)
    return torch.minimum(x + 1, width - x).clamp(0, 1) * torch.minimum(y + 1, height - y).clamp(0, 1)


def arrivals(flow: Tensor) -> Tensor:
    """Return how many pixels the flow carries to each pixel, shared out bilinearly, as N x 1 x H x W."""
    count, _, height, width = flow.shape
    total = torch.zeros(count, 1, height * width, device=flow.device)
    for place, weight in _neighbours(destinations(flow.detach()), height, width):
        total.scatter_add_(2, place, weight)
    return total.view(count, 1, height, width)


def resize_flow(flow: Tensor, height: int, width: int) -> Tensor:
    """Resample a flow bilinearly, and measure it in the new pixels."""
    x, y = functional.interpolate(flow, (height, width), mode="bilinear").unbind(1)
    return torch.stack([x * width / flow.shape[3], y * height / flow.shape[2]], 1)


def _neighbours(positions: Tensor, height: int, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the four pixels around each position as flat indices, with weights that are 0 outside the frame."""
    x, y = positions.flatten(2).split(1, 1)
    left = x.detach().floor()
    top = y.detach().floor()
    for column, across in ((left, left + 1 - x), (left + 1, x - left)):
        for row, down in ((top, top + 1 - y), (top + 1, y - top)):
            is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            yield (
                (row.long() * width + column.long()).where(is_inside, 0),
                (across * down).where(is_inside, 0),
            )
