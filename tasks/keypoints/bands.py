"""Finds the peaks of a large frame one row of tiles at a time, so that its heatmaps need never be whole."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from taskzoo.core.tiling import Window
from taskzoo.datamodules.keypoints.batch import Canvas
from taskzoo.tasks.keypoints import decoding
from taskzoo.tasks.keypoints.heatmaps import COARSEST, Folding, Heatmaps


class BandDecoder:
    """Gives for one sample what `decoding.decode_points` would find in its whole heatmaps.

    Args:
        to_source, frame_size: the sample's, as a batch of one.
        sd: the width of a point's target, in cells.
        traced: the channels whose fused maps `curve_maps` must keep.
    """

    def __init__(self, to_source: Tensor, frame_size: Tensor, sd: float, traced: Sequence[int]) -> None:
        self.to_source = to_source
        self.frame_size = frame_size
        self.sd = sd
        self.traced = traced
        #: One h x w map for each of `traced`, which is zero off the image.
        self.curve_maps = to_source.new_empty(0)
        self._folding = Folding()
        # Rows are counted at the coarsest stride.
        self._halo = math.ceil(2 * sd) + 2  # a peak's smoothing and its fit read no further
        self._height = 0
        self._decoded = 0
        self._pending: list[Tensor] = []  # the rows from a halo above the decoded ones onwards
        #: By channel: the strongest peak's strength, its x and y in cells, and its confidence.
        self._best: dict[int, Tensor] = {}

    @property
    def stride(self) -> int:
        return min(self._folding.channels)

    def run(
        self, network: Callable[[Tensor], Heatmaps], canvas: Canvas, tile: int, batch_size: int, keep: bool
    ) -> Heatmaps:
        """Run `network` over the canvas. Returns the whole heatmaps if `keep`, and otherwise none."""
        self._height = canvas.shape[0] // COARSEST

        def run_windows(windows: Sequence[Window]) -> Heatmaps:
            tiles = torch.stack([canvas.window(*each) for each in windows])
            return network(tiles.to(self.to_source.device, non_blocking=True))

        def take(rows: Tensor) -> Tensor:
            with torch.autocast(rows.device.type, enabled=False):
                self._decode(rows)
            return rows if keep else rows[:, :0]

        whole = self._folding.blend(run_windows, canvas.shape, tile, batch_size, take)
        return self._folding.unfold(whole) if keep else {}

    def points(self) -> tuple[Tensor, Tensor]:
        """Return the positions on the source image (1 x K x 2) and their confidences (1 x K)."""
        best = torch.stack(list(self._best.values()))[None]
        cells, confidence = best[..., 1:3], best[..., 3]
        return decoding.place_on_source(cells, self.to_source, self.frame_size, self.stride), confidence

    def _decode(self, rows: Tensor) -> None:
        band = torch.cat([*self._pending, rows], 2)
        top = max(0, self._decoded - self._halo)
        bottom = top + band.shape[2]
        stop = bottom if bottom == self._height else max(self._decoded, bottom - self._halo)
        if stop > self._decoded:
            self._search(band, top, stop)
        self._decoded = stop
        self._pending = [band[:, :, max(0, stop - self._halo) - top :].clone()]

    def _search(self, band: Tensor, top: int, stop: int) -> None:
        """Look for better peaks in the undecoded rows above `stop`. The band begins at row `top`."""
        zoom = COARSEST // self.stride
        size = torch.Size([zoom * band.shape[2], zoom * band.shape[3]])
        own = slice(zoom * (self._decoded - top), zoom * (stop - top))
        band_to_source = self.to_source.clone()
        band_to_source[:, :, 2] += self.to_source[:, :, 1] * top * COARSEST
        allowed = decoding.cells_in_frame(size, band_to_source, self.frame_size, self.stride)
        allowed[:, :, : own.start] = False
        allowed[:, :, own.stop :] = False
        if not self._decoded:
            self.curve_maps = band.new_empty(len(self.traced), zoom * self._height, size[1])
        for channel in range(self._folding.keypoint_count):
            maps = self._folding.unfold(band, channel)
            fused = decoding.fuse(*maps.values())
            strength, strongest = decoding.strongest_cells(fused, allowed, self.sd)
            cells, confidence = decoding.fit_peaks(fused, maps[self.stride], strongest, self.sd)
            cells[..., 1] += zoom * top
            peak = torch.cat([strength[0], cells[0, 0], confidence[0]])
            best = self._best.get(channel, peak)
            self._best[channel] = peak.where((peak[0] > best[0]) | peak[0].isnan(), best)
            if channel in self.traced:
                kept = self.curve_maps[self.traced.index(channel)]
                kept[zoom * self._decoded : zoom * stop] = (fused * allowed)[0, 0, own]
