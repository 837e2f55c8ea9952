"""What two particle images say about their motion, with nothing learned. Maps are N x C x h x w, in float32."""

import torch
from torch import Tensor
from torch.nn import functional

#: The side in pixels of the cells at which the flow is kept.
CELL = 4


def blur(maps: Tensor, sigma: float) -> Tensor:
    """Average under a Gaussian window, of which only the part inside the map counts."""
    rows, columns = (_window(side, sigma, maps.device) for side in maps.shape[2:])
    with torch.autocast(maps.device.type, enabled=False):
        return rows @ maps.float() @ columns.T


def _window(side: int, sigma: float, device: torch.device) -> Tensor:
    places = torch.arange(side, device=device) / sigma
    squares = (places[:, None] - places).square()
    # The tails are cut off, since a CPU multiplies denormal numbers very slowly.
    return (-squares / 2).masked_fill(squares > 16, -torch.inf).softmax(1)


def enlarged(maps: Tensor, factor: int = CELL) -> Tensor:
    return functional.interpolate(maps, scale_factor=factor, mode="bilinear")


def softened(images: Tensor, share: float) -> Tensor:
    """Give `share` of each pixel to each neighbour along both axes."""
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = torch.lerp(padded[:, :, 1:-1], (padded[:, :, :-2] + padded[:, :, 2:]) / 2, 2 * share)
    return torch.lerp(rows[..., 1:-1], (rows[..., :-2] + rows[..., 2:]) / 2, 2 * share)


def halved(images: Tensor) -> Tensor:
    return functional.avg_pool2d(softened(images, 0.25), 2)


def normalised(images: Tensor) -> Tensor:
    """Remove the background and even out the contrast, so that neither exposure nor bit depth matters."""
    detail = softened(images, 0.15)  # sharper particles cannot be interpolated
    detail = detail - detail.mean((2, 3), keepdim=True)
    detail = detail - enlarged(blur(functional.avg_pool2d(detail, CELL), 1))
    power = blur(functional.avg_pool2d(detail.square(), CELL), 2)
    # The floors keep empty areas, and empty frames, from being amplified without end.
    return detail * enlarged(power + 0.02 * power.mean((2, 3), keepdim=True) + 1e-12).rsqrt()


def correlations(first: Tensor, second: Tensor, radius: int, cell: int) -> Tensor:
    """Return each cell's mean product at every shift up to `radius`, with the shifts row by row as channels."""
    height, width = first.shape[2:]
    padded = functional.pad(second, (radius,) * 4)
    steps = range(2 * radius + 1)
    shifted = torch.stack([padded[:, 0].narrow(2, step, width) for step in steps], 3).permute(0, 3, 1, 2)
    products = (shifted.narrow(2, step, height) * first for step in steps)
    return torch.cat([functional.avg_pool2d(each, cell) for each in products], 1)


def coarse_flow(first: Tensor, second: Tensor, reach: int) -> Tensor:
    """Return each cell's flow to about a pixel, from the correlation's peak in wide windows at half size."""
    radius = (reach + 1) // 2
    products = correlations(halved(first), halved(second), radius, CELL)
    shifts = 2 * torch.arange(-radius, radius + 1, device=first.device)[:, None, None]
    lengths = (shifts[:, None].square() + shifts.square()).flatten(0, 1).sqrt()
    # The wide window is for sparse seeding. Along a wall, where all shifts fit alike, the shortest wins.
    scores = blur(products, 1.5) + 0.5 * blur(products, 4) - 0.002 * lengths
    chances = (40 * (scores - scores.amax(1, keepdim=True))).clamp(min=-40).exp()
    # Neighbours vote, so that a window whose own peak is false takes theirs.
    votes = blur(chances / chances.sum(1, keepdim=True), 1).clamp(min=1e-6) ** 4
    shares = (votes / votes.sum(1, keepdim=True)).unflatten(1, (2 * radius + 1, -1))
    flow = torch.stack([(shares.sum(axis) * shifts).sum(1) for axis in (1, 2)], 1)
    return enlarged(blur(flow, 0.7), 2)


def normal_equations(first: Tensor, second: Tensor, inside: Tensor, cell: int) -> Tensor:
    """Return each cell's terms of Lucas and Kanade's least squares: xy, xt, yt, xx, yy and tt."""
    both = functional.pad(first + second, (1, 1, 1, 1), mode="replicate")
    x = (both[:, :, 1:-1, 2:] - both[:, :, 1:-1, :-2]) / 4
    y = (both[:, :, 2:, 1:-1] - both[:, :, :-2, 1:-1]) / 4
    t = first - second
    terms = torch.stack([each[:, 0] for each in (x * y, x * t, y * t, x * x, y * y, t * t)], 3)
    return functional.avg_pool2d(terms.permute(0, 3, 1, 2) * inside, cell)


def least_squares_step(terms: Tensor, sigma: float) -> Tensor:
    """Solve those equations in windows of `sigma` cells. The damping makes the step 0 where there is no texture."""
    xy, xt, yt, xx, yy = blur(terms[:, :5], sigma).unbind(1)
    xx, yy = xx + 0.01, yy + 0.01
    return torch.stack([yy * xt - xy * yt, xx * yt - xy * xt], 1) / (xx * yy - xy * xy)[:, None]
