"""Finds the animals in whole frames: their centres at a small scale, and then the keypoints in a crop around each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.core.data.packed import to_unit
from taskzoo.core.tolerances import Limited
from taskzoo.datamodules.keypoints.animals.body import CENTRE_CROP, Body
from taskzoo.datamodules.keypoints.animals.crops import CENTRE_STRIDE
from taskzoo.datamodules.keypoints.batch import Tracked
from taskzoo.datamodules.keypoints.geometry import Size, padded_size
from taskzoo.datamodules.keypoints.settings import MOST_ANIMALS
from taskzoo.tasks.keypoints import decoding
from taskzoo.tasks.keypoints.finder import CONFIDENCE_LIMIT, Network
from taskzoo.tasks.keypoints.heatmaps import run_in_tiles
from taskzoo.tasks.keypoints.prediction import AnimalPrediction

#: With a count, so many more centres are tried, as some turn out to be on the same animal.
SPARE_CENTRES = 2
#: Two poses are of one animal if their points typically lie within this share of its size.
SAME_ANIMAL = 0.06
CROPS_PER_FRAME = 8
TINY = 1e-6


class Networks(NamedTuple):
    """The two halves of the model. `centres` gives its one heatmap at stride 4."""

    centres: Callable[[Tensor], Tensor]
    poses: Network
    batch_size: int  # in frames


@dataclass(frozen=True)
class AnimalFinder:
    """`pixels` is always N x H x W x C, as the frames are stored. The fields are the task's or its model's."""

    body: Body
    crop: Size
    keypoint_count: int
    count: int | None
    min_centre_confidence: float
    dot_sd: float
    tile: int

    def find(self, networks: Networks, pixels: Tensor) -> AnimalPrediction:
        """The host waits once, to learn how many crops there are."""
        most = MOST_ANIMALS if self.count is None else self.count + SPARE_CENTRES
        centres, heights = self._centres(*self._centre_maps(networks, pixels), most)
        is_found = (heights >= self.min_centre_confidence) & (heights > 0)
        counts = is_found.sum(1).tolist()
        slots = max(counts)
        points, confidence = self._poses(networks, pixels, centres[:, :slots], counts)
        score = heights.where(is_found, 0)[:, :slots]
        score, order = score.where(~self._are_repeats(points), 0).sort(dim=1, descending=True, stable=True)
        score, order = score[:, : self.count], order[:, : self.count]
        is_kept = score[..., None] > 0
        points = points.take_along_dim(order[..., None, None], 1) * is_kept[..., None]
        confidence = confidence.take_along_dim(order[..., None], 1) * is_kept
        return AnimalPrediction(points, confidence, score, torch.full_like(order, -1))

    def at_boxes(
        self, networks: Networks, pixels: Tensor, tracked: Sequence[Sequence[Tracked]]
    ) -> AnimalPrediction:
        """Find the keypoints of the animals that another tracker has found."""
        counts = list(map(len, tracked))
        rows = [[*each, *[Tracked(-1, 0, 0)] * (max(counts) - len(each))] for each in tracked]
        table = torch.tensor(rows, dtype=torch.float64).view(len(rows), max(counts), 3).to(pixels.device)
        individual = table[..., 0].long()
        points, _ = self._poses(networks, pixels, table[..., 1:].float(), counts)
        # A box's middle is not where the pose network has learnt to expect the centre, so it looks again.
        points, confidence = self._poses(networks, pixels, points[:, :, self.body.centre].mean(2), counts)
        return AnimalPrediction(points, confidence, (individual >= 0).float(), individual)

    def limited(self, networks: Networks, pixels: Tensor, min_confidence: float) -> list[Limited]:
        """Return results of a fixed shape: the centres' maps, and the pose at each frame's best centre."""
        maps, to_source = self._centre_maps(networks, pixels)
        centres, heights = self._centres(maps, to_source, 1)
        points, confidence = self._poses(networks, pixels, centres, [1] * len(pixels))
        is_animal = heights[..., None] >= self.min_centre_confidence
        return [
            Limited.positions(points, (is_animal & (confidence >= min_confidence))[..., None]),
            Limited(confidence, CONFIDENCE_LIMIT, "in confidence", is_animal),
            Limited(maps, CONFIDENCE_LIMIT, "in confidence"),
        ]

    def _centre_maps(self, networks: Networks, pixels: Tensor) -> tuple[Tensor, tuple[float, float]]:
        """Return N x 1 x h x w, and the source pixels per cell along x and y."""
        size = (pixels.shape[1], pixels.shape[2])
        height, width = (max(1, round(side * self.body.centre_scale)) for side in size)
        # One at a time, since a whole frame in float32 is the largest tensor that there is.
        small = [
            functional.interpolate(_image(frame), (height, width), mode="bilinear", antialias=True)
            for frame in pixels
        ]
        padded = padded_size((height, width), (CENTRE_CROP, CENTRE_CROP))
        images = functional.pad(torch.cat(small), (0, padded[1] - width, 0, padded[0] - height)) - 0.5
        maps = run_in_tiles(
            lambda tiles: {CENTRE_STRIDE: networks.centres(tiles)},
            images.expand(-1, 3, -1, -1),
            self.tile,
            networks.batch_size,
        )[CENTRE_STRIDE]
        on_frame = maps[..., : height // CENTRE_STRIDE + 1, : width // CENTRE_STRIDE + 1]
        return on_frame, (CENTRE_STRIDE * size[1] / width, CENTRE_STRIDE * size[0] / height)

    @staticmethod
    def _centres(maps: Tensor, cell: tuple[float, float], most: int) -> tuple[Tensor, Tensor]:
        """Return the highest peaks in source pixels (N x A x 2), and their heights (N x A) in falling order."""
        peaks = maps.where(maps >= functional.max_pool2d(maps, 3, 1, 1), 0).flatten(1)
        heights, cells = peaks.topk(min(most, peaks.shape[1]))
        width = maps.shape[3]
        x, y = cells % width, cells // width
        logs = functional.pad(maps, (1, 1, 1, 1), mode="replicate").clamp(min=TINY).log().flatten(1)
        middle = (y + 1) * (width + 2) + x + 1

        def shift(step: int) -> Tensor:
            """Return the top of the parabola through a peak's logarithm and its two neighbours'."""
            before, here, after = (logs.gather(1, middle + each) for each in (-step, 0, step))
            return ((after - before) / (2 * (2 * here - before - after)).clamp(min=TINY)).clamp(-0.5, 0.5)

        return torch.stack([(x + shift(1)) * cell[0], (y + shift(width + 2)) * cell[1]], 2), heights

    def _poses(
        self, networks: Networks, pixels: Tensor, centres: Tensor, counts: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return the points and confidences around the first `counts` of each frame's `centres`, and zeros after."""
        shape = (*centres.shape[:2], self.keypoint_count)
        points, confidence = centres.new_zeros(*shape, 2), centres.new_zeros(shape)
        if not any(counts):
            return points, confidence
        step = 1 / self.body.pose_scale(self.crop)
        corners = torch.stack([centres[..., axis] - step * self.crop[1 - axis] / 2 for axis in (0, 1)], 2)
        corners_by_frame = [each[:count] for each, count in zip(corners, counts, strict=True)]
        crops = torch.cat(
            [self._crops(*pair, step) for pair in zip(pixels, corners_by_frame, strict=True) if len(pair[1])]
        )
        per_call = CROPS_PER_FRAME * networks.batch_size
        found = [
            self._decode(networks.poses, some, their_corners, step, pixels)
            for some, their_corners in zip(
                crops.split(per_call), torch.cat(corners_by_frame).split(per_call), strict=True
            )
        ]
        for whole, parts in zip((points, confidence), zip(*found, strict=True), strict=True):
            for row, part in zip(whole, torch.cat(parts).split(list(counts)), strict=True):
                row[: len(part)] = part
        return points, confidence

    def _crops(self, frame: Tensor, corners: Tensor, step: float) -> Tensor:
        """Return a crop from each of the top left `corners` on, sampled as in training, at `step` source pixels."""
        pool = max(1, int(step))
        image = _image(frame)
        image = functional.avg_pool2d(image, pool, ceil_mode=True) if pool > 1 else image
        x, y = (
            (corners[:, axis, None] + step * (torch.arange(side, device=frame.device) + 0.5))
            * (2 / pool / cells)
            - 1
            for axis, (side, cells) in enumerate(zip(self.crop[::-1], image.shape[:1:-1], strict=True))
        )
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3)
        crops = functional.grid_sample(image, grid.flatten(0, 1)[None], align_corners=False)
        return crops.reshape(-1, len(corners), *self.crop).transpose(0, 1).expand(-1, 3, -1, -1) - 0.5

    def _decode(
        self, network: Network, crops: Tensor, corners: Tensor, step: float, pixels: Tensor
    ) -> tuple[Tensor, Tensor]:
        heatmaps = network(crops)
        stride = min(heatmaps)
        zoom = step * torch.eye(2, device=corners.device).expand(len(corners), -1, -1)
        to_source = torch.cat([zoom, corners[..., None]], 2)
        frame_size = torch.stack(
            [corners.new_full((len(corners),), side) for side in pixels.shape[2:0:-1]], 1
        )
        with torch.autocast(crops.device.type, enabled=False):
            fused = decoding.fuse(*heatmaps.values())
            return decoding.decode_points(fused, heatmaps[stride], to_source, frame_size, self.dot_sd, stride)

    def _are_repeats(self, points: Tensor) -> Tensor:
        """Return N x A: whether a pose is that of an earlier slot again."""
        distances = (
            (points[:, :, None] - points[:, None]).norm(dim=4).sort(3).values[..., points.shape[2] // 2]
        )
        return torch.tril(distances < SAME_ANIMAL * self.body.size, -1).any(2)


def _image(frame: Tensor) -> Tensor:
    """Return 1 x C x H x W in 0..1."""
    return to_unit(frame).float().permute(2, 0, 1)[None]
