"""Gets heatmaps from a network whole or in tiles."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.tiling import run_tiled

#: N x K x h x w maps by their stride, 4 or 2, the coarsest first. Cell i at stride s is position s * i.
Heatmaps = dict[int, Tensor]

COARSEST = 4


class Folding:
    """Blends heatmaps from overlapping tiles. Tiling takes one size, so finer maps become channels at stride 4."""

    def __init__(self) -> None:
        #: How many folded channels each stride has, once a tile has been run.
        self.channels: dict[int, int] = {}
        self.keypoint_count = 0

    def blend(
        self,
        run_window: Callable[[int, int, tuple[int, int]], Heatmaps],
        size: tuple[int, int],
        tile: int,
        finish: Callable[[Tensor], Tensor] = lambda rows: rows,
    ) -> Tensor:
        """Return the folded maps of an input of `size`. `run_window` takes a tile's top, left and size."""

        def run_folded(rows: Tensor, columns: Tensor) -> Tensor:
            height, width = rows.shape
            heatmaps = run_window(int(rows[0, 0]), int(columns[0, 0]), (height * COARSEST, width * COARSEST))
            folded = [
                functional.pixel_unshuffle(maps, COARSEST // stride) for stride, maps in heatmaps.items()
            ]
            self.channels = {stride: maps.shape[1] for stride, maps in zip(heatmaps, folded, strict=True)}
            self.keypoint_count = heatmaps[min(heatmaps)].shape[1]
            return torch.cat(folded, 1)

        # Each cell's place stands in for the image, which need not exist as a whole. These views take no memory.
        places = torch.meshgrid(*(torch.arange(0, side, COARSEST) for side in size), indexing="ij")
        side = tile // COARSEST
        return run_tiled(run_folded, places, side, side // 4, finish=finish)

    def unfold(self, folded: Tensor, keypoint: int | None = None) -> Heatmaps:
        """Return the maps of all keypoints, or of one, at their own strides."""
        heatmaps = {}
        for stride, maps in zip(self.channels, folded.split(list(self.channels.values()), 1), strict=True):
            zoom = COARSEST // stride
            chosen = maps if keypoint is None else maps.narrow(1, keypoint * zoom**2, zoom**2)
            heatmaps[stride] = functional.pixel_shuffle(chosen, zoom)
        return heatmaps


def run_in_tiles(run: Callable[[Tensor], Heatmaps], image: Tensor, tile: int) -> Heatmaps:
    """Return `run(image)`, blended from overlapping tiles if the image is larger than `tile`."""
    height, width = image.shape[-2:]
    if max(height, width) <= tile:
        return run(image)

    def run_window(top: int, left: int, size: tuple[int, int]) -> Heatmaps:
        return run(image[..., top : top + size[0], left : left + size[1]].contiguous())

    folding = Folding()
    return folding.unfold(folding.blend(run_window, (height, width), tile))


def by_stride(heatmaps: tuple[Tensor, ...], image: Tensor) -> Heatmaps:
    """Return a prediction's heatmaps for `image` with their strides."""
    return {image.shape[-1] // maps.shape[-1]: maps for maps in heatmaps}
