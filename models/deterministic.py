"""Stand-ins for CUDA kernels whose backward pass torch refuses under `trainer.deterministic=true`."""

import torch
from torch import Tensor
from torch.nn import functional


def needs_stand_in(tensor: Tensor) -> bool:
    """Whether such a kernel must not be used on `tensor`. The CPU's own kernels are deterministic."""
    return tensor.is_cuda and torch.are_deterministic_algorithms_enabled()


def adaptive_average(images: Tensor, side: int) -> Tensor:
    """Return `adaptive_avg_pool2d(images, side)`."""
    if needs_stand_in(images):
        return average_by_products(images, side)
    return functional.adaptive_avg_pool2d(images, side)


def average_by_products(images: Tensor, side: int) -> Tensor:
    """Adaptive average pooling as two matrix products."""
    rows, columns = (_bins(length, side, images.device) for length in images.shape[2:])
    with torch.autocast(images.device.type, enabled=False):
        sums = rows @ images.float() @ columns.T
    return (sums / torch.outer(rows.sum(1), columns.sum(1))).to(images.dtype)


def _bins(length: int, count: int, device: torch.device) -> Tensor:
    """Return `count` x `length`, with a 1 where a pixel overlaps a bin."""
    pixels = torch.arange(length, device=device)
    bins = torch.arange(count, device=device)[:, None]
    return (((pixels + 1) * count > bins * length) & (pixels * count < (bins + 1) * length)).float()


def gather_windows(maps: Tensor, centres: Tensor, radius: int) -> Tensor:
    """Sample each of N x H x W `maps` bilinearly, at whole pixels around its own centre, with zeros outside.

    `centres` is N x 2, x then y. The result is N x (2 `radius` + 1) x (2 `radius` + 1), indexed by x and then y.
    """
    _, height, width = maps.shape
    corners = centres.floor()
    steps = torch.arange(-radius, radius + 2, device=maps.device)
    # All points of a window share one fraction, so a patch that is one pixel larger has all their neighbours.
    x = corners[:, 0, None, None].long() + steps[:, None]
    y = corners[:, 1, None, None].long() + steps
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    places = (y * width + x).where(is_inside, 0)
    patch = maps.flatten(1).gather(1, places.flatten(1)).view_as(places).where(is_inside, 0)
    across, down = (centres - corners)[:, :, None, None].unbind(1)
    patch = torch.lerp(patch[:, :-1], patch[:, 1:], across)
    return torch.lerp(patch[:, :, :-1], patch[:, :, 1:], down)
