"""Turns a batch into points and curves: runs the network in tiles, decodes its peaks and traces its ridges."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from taskzoo.core.tolerances import Limited
from taskzoo.datamodules.keypoints.batch import Canvas, KeypointBatch, KeypointInput
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.datamodules.keypoints.ultrasound import Mask, scanned_area
from taskzoo.tasks.keypoints import decoding
from taskzoo.tasks.keypoints.anatomy import Route
from taskzoo.tasks.keypoints.bands import BandDecoder
from taskzoo.tasks.keypoints.heatmaps import Heatmaps, run_in_tiles
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction, Ridges

Network = Callable[[Tensor], Heatmaps]
AnyBatch = KeypointBatch | KeypointInput

#: How far a fast path may move a heatmap's height.
CONFIDENCE_LIMIT = 0.005


class Shapes(NamedTuple):
    """The fields of `KeypointPrediction` that come from the heatmaps."""

    points: Tensor
    confidence: Tensor
    ridges: Sequence[Ridges]
    heatmaps: tuple[Tensor, ...]


@dataclass(frozen=True)
class ShapeFinder:
    """`routes` has an entry for each keypoint that is a curve. The other fields are the task's."""

    names: Sequence[str]
    routes: Mapping[str, Route]
    style: TargetStyle
    min_confidence: float

    def find(
        self, network: Network, batch: AnyBatch, tile: int, batch_size: int, keep_large_heatmaps: bool
    ) -> Shapes:
        """Return the shapes in each sample, without a host sync. Large frames may come without their heatmaps."""
        if isinstance(batch.image, Tensor):
            return self._in_whole(run_in_tiles(network, batch.image, tile, batch_size), batch)
        found = [
            self._in_bands(network, canvas, batch, index, tile, batch_size, keep_large_heatmaps)
            for index, canvas in enumerate(batch.image)
        ]
        points, confidence, ridges, heatmaps = zip(*found, strict=True)
        stacked = tuple(torch.cat(maps) for maps in zip(*heatmaps, strict=True))
        return Shapes(torch.cat(points), torch.cat(confidence), list(chain(*ridges)), stacked)

    def peaks(self, batch: AnyBatch, heatmaps: Heatmaps, fused: Tensor) -> tuple[Tensor, Tensor]:
        """Return each heatmap's peak on the source image, and its height."""
        stride = min(heatmaps)
        with torch.autocast(fused.device.type, enabled=False):
            return decoding.decode_points(
                fused, heatmaps[stride], batch.to_source, batch.frame_size, self.style.dot_sd, stride
            )

    def limited(self, shapes: Shapes) -> list[Limited]:
        """Return what a fast path must keep. A weak peak's place is arbitrary, as is that of a ridge's peak."""
        is_point = shapes.points.new_tensor([name not in self.routes for name in self.names]).bool()
        is_found = is_point & (shapes.confidence >= self.min_confidence)
        heights = (shapes.confidence, *(each.maps for each in shapes.ridges))
        return [
            Limited.positions(shapes.points, is_found[..., None]),
            *(Limited(each, CONFIDENCE_LIMIT, "in confidence") for each in heights),
        ]

    @property
    def _traced(self) -> dict[str, int]:
        """The channels that tracing reads, by name."""
        wanted = {*self.routes, *(route.bridge for route in self.routes.values())}
        return {name: channel for channel, name in enumerate(self.names) if name in wanted}

    def _in_whole(self, heatmaps: Heatmaps, batch: AnyBatch) -> Shapes:
        fused = decoding.fuse(*heatmaps.values())
        points, confidence = self.peaks(batch, heatmaps, fused)
        ridges = []
        if self.routes:
            stride = min(heatmaps)
            allowed = decoding.cells_in_frame(fused.shape[-2:], batch.to_source, batch.frame_size, stride)
            traced = torch.stack([fused[:, channel] for channel in self._traced.values()], 1)
            ridges = [Ridges(maps, stride) for maps in traced * allowed]
        return Shapes(points, confidence, ridges, tuple(heatmaps.values()))

    def _in_bands(
        self,
        network: Network,
        canvas: Canvas,
        batch: AnyBatch,
        index: int,
        tile: int,
        batch_size: int,
        keep: bool,
    ) -> Shapes:
        to_source = batch.to_source[index]
        traced = list(self._traced.values())
        decoder = BandDecoder(to_source[None], batch.frame_size[index, None], self.style.dot_sd, traced)
        heatmaps = decoder.run(network, canvas, tile, batch_size, keep)
        points, confidence = decoder.points()
        ridges = [Ridges(decoder.curve_maps, decoder.stride)] if self.routes else []
        return Shapes(points, confidence, ridges, tuple(heatmaps.values()))

    def finish(self, batch: AnyBatch, found: KeypointPrediction) -> KeypointPrediction:
        """Do the host's part: trace the curves, and drop what lies outside an ultrasound scan."""
        found = found._replace(curves=self.trace(batch, found), ridges=())
        files = batch.file if isinstance(batch, KeypointInput) else ()
        areas = {file: scanned_area(file) for file in set(files)}
        if all(area is None for area in areas.values()):
            return found
        is_outside = np.zeros(found.confidence.shape, bool)
        for row, file, points, curves in zip(
            is_outside, files, found.points.detach().double().cpu().numpy(), found.curves, strict=True
        ):
            if (area := areas[file]) is not None:
                row[:] = ~_within(area, points)
                outside = [name for name, curve in curves.items() if not _within(area, curve.points).all()]
                curves.update(dict.fromkeys(outside, Curve(np.full((1, 2), math.nan), 0.0)))
        dropped = torch.from_numpy(is_outside).to(found.points.device)
        return found._replace(
            points=found.points.masked_fill(dropped[..., None], math.nan),
            confidence=found.confidence.masked_fill(dropped, 0),
        )

    def trace(self, batch: AnyBatch, found: Shapes | KeypointPrediction) -> list[dict[str, Curve]]:
        """On the host, trace each sample's curves that show at all, and those with a label to be scored against."""
        if not self.routes:
            return [{} for _ in batch.name]
        from taskzoo.tasks.keypoints.tracing import CurveTracer  # SciPy and scikit-image are slow to import

        curves = []
        for index, (maps, stride) in enumerate(found.ridges):
            tracer = CurveTracer(
                dict(zip(self._traced, maps.detach().cpu().numpy(), strict=True)),
                dict(zip(self.names, found.points[index].double().tolist(), strict=True)),
                dict(zip(self.names, found.confidence[index].tolist(), strict=True)),
                decoding.as_square_matrix(batch.to_source[index]) @ np.diag([stride, stride, 1]),
                self.style.curve_sd,
            )
            labelled = batch.truth[index].shapes if isinstance(batch, KeypointBatch) else {}
            least = {name: 0 if name in labelled else self.min_confidence for name in self.routes}
            curves.append(
                {name: tracer.trace(name, route, least[name]) for name, route in self.routes.items()}
            )
        return curves


def _within(area: Mask, points: Array) -> Mask:
    x, y = np.nan_to_num(points).clip(0, np.array(area.shape[::-1]) - 1).astype(int).T
    return np.asarray(area[y, x])
