"""Runs a flow network on frames of any size: in tiles, or on smaller copies."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.tiling import run_tiled
from taskzoo.datamodules.flow.batch import FlowBatch, FlowInput
from taskzoo.datamodules.flow.winds import equalise
from taskzoo.models.warping import resize_flow

#: From two frames to their flow, which further maps may follow as channels.
Network = Callable[[Tensor, Tensor], Tensor]


def run_on_frames(
    network: Network,
    batch: FlowBatch | FlowInput,
    tile: int | None,
    overlap: int,
    frame_scale: float,
    batch_size: int,
) -> Tensor:
    """Return what `network` gives, at the size of the batch's frames."""
    height, width = batch.first.shape[2:]
    size = (max(1, round(frame_scale * height)), max(1, round(frame_scale * width)))
    frames = [_resized(frame, size) for frame in (batch.first, batch.second)]
    if tile is None or size[0] * size[1] <= tile**2:
        maps = network(*frames)
    else:
        on_tiles = network if batch.wind_scale is None else partial(_equalised, network)
        maps = run_tiled(on_tiles, frames, tile, overlap, batch_size=batch_size)
    if size == (height, width):
        return maps
    others = [_resized(each[:, None], (height, width)) for each in maps.unbind(1)[2:]]
    return torch.cat([resize_flow(maps[:, :2], height, width), *others], 1)


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return functional.interpolate(images, size, mode="bilinear", antialias=True)


def _equalised(network: Network, first: Tensor, second: Tensor) -> Tensor:
    """Training equalises each patch, so a tile of a global frame gets its own contrast as well."""
    pairs = torch.stack([first[:, 0], second[:, 0]], 1).cpu().numpy()
    images = torch.stack([torch.from_numpy(equalise(pair)) for pair in pairs], 1).to(first)
    return network(*images[:, :, None].expand(-1, -1, first.shape[1], -1, -1))
