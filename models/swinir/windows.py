"""Cuts a map into windows, shifted or not, as one reordering of its pixels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# The authors use -100, whose exponential is a denormal number that slows many processors down.
MASKED = -1e4


class Windows(NamedTuple):
    """Where a batch's pixels go. All blocks of one shift share it."""

    order: Tensor  # for each place in the windows, its pixel
    inverse: Tensor  # for each pixel, its place in the windows
    mask: Tensor | None  # only shifted windows have one

    def split(self, pixels: Tensor) -> Tensor:
        return _reorder(pixels, self.order, self.inverse)

    def join(self, pixels: Tensor) -> Tensor:
        return _reorder(pixels, self.inverse, self.order)


def plan_windows(tokens: Tensor, window: int, shifted: bool) -> Windows:
    """Return the windows of N x H x W x C `tokens`."""
    batch, height, width, _ = tokens.shape
    places = torch.arange(batch * height * width, device=tokens.device)
    order = places.view(batch, height, width)
    inverse = places.view(batch, height // window, width // window, window, window).transpose(2, 3)
    inverse = inverse.reshape(batch, height, width)
    mask = None
    if shifted:
        shift = window // 2
        order = order.roll((-shift, -shift), (1, 2))
        inverse = inverse.roll((shift, shift), (1, 2))
        mask = shift_mask(height, width, window, tokens.device)
    return Windows(_by_window(order, window).flatten(), inverse.flatten(), mask)


def shift_mask(height: int, width: int, window: int, device: torch.device) -> Tensor:
    """Return windows x 1 x tokens x tokens logits that keep pixels from attending across the map's edges."""
    wrapped_rows = torch.arange(height, device=device) >= height - window // 2
    wrapped_columns = torch.arange(width, device=device) >= width - window // 2
    regions = _by_window((2 * wrapped_rows[:, None].int() + wrapped_columns.int())[None], window)
    return ((regions[:, :, None] != regions[:, None]) * MASKED)[:, None]


def _by_window(maps: Tensor, window: int) -> Tensor:
    batch, height, width = maps.shape
    tiles = maps.reshape(batch, height // window, window, width // window, window)
    return tiles.transpose(2, 3).reshape(-1, window * window)


def _reorder(pixels: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    rows = pixels.flatten(0, -2)
    if not rows.requires_grad:
        return rows.index_select(0, order)
    reordered: Tensor = _Permute.apply(rows, order, inverse)
    return reordered


class _Permute(torch.autograd.Function):
    """Reorders rows. Its gradient is the inverse reordering, which is quicker than autograd's scatter."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0].index_select(0, context.saved_tensors[0]), None, None
