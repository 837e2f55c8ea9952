"""Gets heatmaps from a network whole or in tiles."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.tiling import Window, blend_tiles, cut_tiles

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
        run_windows: Callable[[Sequence[Window]], Heatmaps],
        size: tuple[int, int],
        tile: int,
        windows_per_call: int,
        finish: Callable[[Tensor], Tensor] = lambda rows: rows,
    ) -> Tensor:
        """Return the folded maps of an input of `size`. `run_windows` gets windows in its pixels."""

        def run_folded(windows: Sequence[Window]) -> Tensor:
            heatmaps = run_windows([(_in_pixels(rows), _in_pixels(columns)) for rows, columns in windows])
            folded = [
                functional.pixel_unshuffle(maps, COARSEST // stride) for stride, maps in heatmaps.items()
            ]
            self.channels = {stride: maps.shape[1] for stride, maps in zip(heatmaps, folded, strict=True)}
            self.keypoint_count = heatmaps[min(heatmaps)].shape[1]
            return torch.cat(folded, 1)

        cells = (size[0] // COARSEST, size[1] // COARSEST)
        side = tile // COARSEST
        return blend_tiles(run_folded, cells, side, side // 4, 1, finish, windows_per_call)

    def unfold(self, folded: Tensor, keypoint: int | None = None) -> Heatmaps:
        """Return the maps of all keypoints, or of one, at their own strides."""
        heatmaps = {}
        for stride, maps in zip(self.channels, folded.split(list(self.channels.values()), 1), strict=True):
            zoom = COARSEST // stride
            chosen = maps if keypoint is None else maps.narrow(1, keypoint * zoom**2, zoom**2)
            heatmaps[stride] = functional.pixel_shuffle(chosen, zoom)
        return heatmaps


def _in_pixels(cells: slice) -> slice:
    return slice(cells.start * COARSEST, cells.stop * COARSEST)


def run_in_tiles(run: Callable[[Tensor], Heatmaps], image: Tensor, tile: int, batch_size: int) -> Heatmaps:
    """Return `run(image)`, blended from overlapping tiles if the image is larger than `tile`."""
    height, width = image.shape[-2:]
    if max(height, width) <= tile:
        return run(image)
    folding = Folding()
    per_call = max(1, batch_size // len(image))
    folded = folding.blend(lambda windows: run(cut_tiles(image, windows)), (height, width), tile, per_call)
    return folding.unfold(folded)


def by_stride(heatmaps: tuple[Tensor, ...], image: Tensor) -> Heatmaps:
    """Return a prediction's heatmaps for `image` with their strides."""
    return {image.shape[-1] // maps.shape[-1]: maps for maps in heatmaps}
