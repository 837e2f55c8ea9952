"""From heatmaps to sub-pixel points: the inverse of the targets' mapping. Nothing here waits for a GPU."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.datamodules.keypoints.labels import Array

#: How strongly the targets' width steers the fit of a blob that the border cuts off.
WIDTH_PRIOR = 0.05
#: What targets lose, on average, by being rounded down to 8 bits.
HALF_LEVEL = 0.5 / 255


def enlarge(maps: Tensor) -> Tensor:
    """Return the maps at half their stride, where cell i becomes cell 2 i."""
    height, width = maps.shape[-2:]
    padded = functional.pad(maps, (0, 1, 0, 1), mode="replicate")
    enlarged: Tensor = functional.interpolate(
        padded, (2 * height + 1, 2 * width + 1), mode="bilinear", align_corners=True
    )
    return enlarged[..., :-1, :-1]


def fuse(*heatmaps: Tensor) -> Tensor:
    """Average the maps at strides 4 and 2 at the finer stride. Those of a model with one stride stay as they are."""
    if len(heatmaps) == 1:
        return heatmaps[0]
    coarse, fine = heatmaps
    return (enlarge(coarse) + fine) / 2


def as_square_matrix(to_source: Tensor) -> Array:
    """Return one sample's 2 x 3 mapping as a 3 x 3 array, which can be inverted and chained."""
    return np.vstack([to_source.double().cpu().numpy(), [0, 0, 1]])


def cells_to_source(cells: Tensor, to_source: Tensor, stride: int) -> Tensor:
    """Map N x M x (x, y) positions in cells to source pixels, without a matmul, which TF32 would round."""
    return (to_source[:, None, :, :2] * (cells[:, :, None] * stride)).sum(3) + to_source[:, None, :, 2]


def cells_in_frame(size: torch.Size, to_source: Tensor, frame_size: Tensor, stride: int) -> Tensor:
    """Return N x 1 x h x w: whether a cell is on the source image or next to it, rather than on padding."""
    rows, columns = (torch.arange(side, device=to_source.device) * stride for side in size)
    across, down, origin = (each[..., None, None] for each in to_source.unbind(2))
    source = across * columns + (down * rows[:, None] + origin)
    margin = stride * (across.abs() + down.abs())
    return ((source >= -margin) & (source <= frame_size[..., None, None] + margin)).all(1, keepdim=True)


def smooth(maps: Tensor, sd: float) -> Tensor:
    """Blur each map with a Gaussian. Edges are repeated, since zeros would push peaks inwards."""
    radius = math.ceil(2 * sd)
    channels = maps.shape[1]
    kernel = torch.exp(-((torch.arange(-radius, radius + 1, device=maps.device) / sd) ** 2) / 2)
    kernel = (kernel / kernel.sum()).repeat(channels, 1, 1, 1)
    # With the channels last, a CPU pads and does these grouped convolutions several times as fast.
    maps = maps.contiguous(memory_format=torch.channels_last)
    padded = functional.pad(maps, (radius,) * 4, mode="replicate")
    return functional.conv2d(functional.conv2d(padded, kernel, groups=channels), kernel.mT, groups=channels)


def strongest_cells(fused: Tensor, allowed: Tensor, sd: float) -> tuple[Tensor, Tensor]:
    """Return the height of each smoothed map's strongest blob, and its cell in the flattened map (both N x K)."""
    strength, cell = smooth(fused, sd / 2).masked_fill_(~allowed, -1).flatten(2).max(2)
    return strength, cell


def fit_peaks(fused: Tensor, finest: Tensor, best: Tensor, sd: float) -> tuple[Tensor, Tensor]:
    """Return the peak of the blob at each of the cells `best`, in cells (N x K x 2), and its height (N x K).

    A Gaussian fitted to the finest maps places it, which is exact for a target even where the border cuts it
    in half.
    """
    height, width = finest.shape[-2:]
    centre = torch.stack([best % width, best // width], 2)
    radius = math.ceil(2 * sd)
    steps = torch.arange(-radius, radius + 1, device=finest.device)
    offsets = torch.cartesian_prod(steps, steps)
    x, y = (centre[:, :, None] + offsets).unbind(3)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    window = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
    values = (finest.flatten(2).gather(2, window) + HALF_LEVEL) * inside
    # Half a blob hardly shows how wide it is, so at a border the fit is pulled towards the targets' width.
    prior_weight = WIDTH_PRIOR * sd**2 * (1 - inside.double().mean(2))
    shift = _gaussian_centre(values, offsets / radius, sd / radius, prior_weight) * radius
    # Where the fit has no maximum, or has it outside the blob, the best cell is kept.
    trusted = (shift.abs() <= max(sd, 2)).all(2, keepdim=True)
    confidence = fused.flatten(2).gather(2, window).amax(2)
    cells = centre + torch.where(trusted, shift, 0)
    return torch.where(confidence.isnan()[..., None], math.nan, cells), confidence


def _gaussian_centre(values: Tensor, places: Tensor, sd: float, prior_weight: Tensor) -> Tensor:
    """Fit a quadratic to the logarithm by weighted least squares, and return its top; NaN if it has none."""
    x, y = places.double().unbind(1)
    terms = torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y], 1)
    values = values.double() / values.amax(2, keepdim=True)
    # The logarithm magnifies the noise in small values, so each cell is weighted by its value squared.
    weighted = (terms * values.square()[..., None]).mT
    normal = weighted @ terms
    moments = weighted @ values.clamp(min=HALF_LEVEL).log()[..., None]
    normal.diagonal(dim1=2, dim2=3)[..., 3:].add_(prior_weight[..., None])
    moments[:, :, 3:5, 0].sub_(prior_weight[..., None] / (2 * sd**2))
    solution = torch.linalg.solve_ex(normal, moments).result
    _, slope_x, slope_y, xx, yy, xy = solution[..., 0].unbind(2)
    determinant = torch.where((xx < 0) & (4 * xx * yy > xy * xy), 4 * xx * yy - xy * xy, math.nan)
    top = torch.stack([xy * slope_y - 2 * yy * slope_x, xy * slope_x - 2 * xx * slope_y], 2)
    return (top / determinant[..., None]).float()


def decode_points(
    fused: Tensor, finest: Tensor, to_source: Tensor, frame_size: Tensor, sd: float, stride: int = 2
) -> tuple[Tensor, Tensor]:
    """Return each keypoint's position on the source image and its confidence."""
    allowed = cells_in_frame(finest.shape[-2:], to_source, frame_size, stride)
    _, strongest = strongest_cells(fused, allowed, sd)
    cells, confidence = fit_peaks(fused, finest, strongest, sd)
    return place_on_source(cells, to_source, frame_size, stride), confidence


def place_on_source(cells: Tensor, to_source: Tensor, frame_size: Tensor, stride: int) -> Tensor:
    """Map N x K x 2 cells to source pixels, within the image."""
    return cells_to_source(cells, to_source, stride).clamp(min=0).minimum(frame_size[:, None])
