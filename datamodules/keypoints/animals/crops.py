"""Turns a labelled frame into a sample: a crop of one animal for the pose network, and a wider one for the centres."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from taskzoo.datamodules.keypoints import geometry
from taskzoo.datamodules.keypoints.animals.body import CENTRE_CROP, Body, poses_of
from taskzoo.datamodules.keypoints.animals.pasting import paste, turn_and_move
from taskzoo.datamodules.keypoints.batch import FrameLabels
from taskzoo.datamodules.keypoints.geometry import Size, transform
from taskzoo.datamodules.keypoints.labels import Array, KeypointItem, Stroke
from taskzoo.datamodules.keypoints.samples import Cropper
from taskzoo.datamodules.keypoints.scenes import Scene, renamed
from taskzoo.datamodules.keypoints.targets import render
from taskzoo.datamodules.keypoints.views import PackedViews, View, view_of
from taskzoo.io.images import Pixels

CENTRE_STRIDE = 4
#: The share of the centre network's crops that lie anywhere in the frame, so that it learns what is no animal.
ANYWHERE = 1 / 3
#: The others have an animal within this share of their side from the middle.
OFF_THE_MIDDLE = 0.35
MOST_PASTED = 2
#: A pasted animal's centre is this far from its neighbour's, in animal sizes.
PASTED_DISTANCES = (0.2, 0.6)


@dataclass(frozen=True)
class AnimalCropper:
    """Stands in for the `Cropper` of one animal, whose settings it takes."""

    single: Cropper
    body: Body

    def sample(self, item: KeypointItem, seed: int, frames: list[Pixels | None], scene: Scene) -> PackedViews:
        """Outside training, the crops are of the first animal, and the sample has the whole frame too."""
        (pixels,) = frames
        assert pixels is not None
        single, train = self.single, self.single.train
        rng = np.random.default_rng(seed)
        poses = poses_of([each.labels for each in scene.animals], single.labeller.names)
        centres = self.body.centres(poses)
        extent = np.array(scene.size[::-1], float)
        if scene.animals:
            chosen = int(rng.integers(len(poses))) if train else 0
            animal, middle = scene.animals[chosen], centres[chosen]
        else:
            animal, middle = scene, extent * (rng.random(2) if train else 0.5)
        if single.augmentation and scene.animals:
            pixels, centres = self._crowded(pixels, poses, centres, middle, single.augmentation.pasting, rng)

        crop = single.framer.crop
        view, matrix = self._view(pixels, middle, self.body.pose_scale(crop), crop, rng)
        if single.mirror is not None and np.linalg.det(matrix) < 0:
            animal = renamed(animal, single.mirror)
        sample: Any = single.labeller.sample(item, seed, view, animal, matrix, train)

        scale = self.body.centre_scale
        if train:
            near = middle + rng.uniform(-1, 1, 2) * OFF_THE_MIDDLE * CENTRE_CROP / scale
            middle = extent * rng.random(2) if rng.random() < ANYWHERE else near
        view, matrix = self._view(pixels, middle, scale, (CENTRE_CROP, CENTRE_CROP), rng)
        unlabelled = np.array([each.box for each in scene.ignored]).reshape(-1, 4)
        sample = sample._replace(
            centre_image=view, centre_targets=self._centre_targets(centres, unlabelled, matrix)
        )
        if not train:
            individuals = [each.individual for each in item.animals]
            sample.truth.frame = FrameLabels(poses, individuals, item.video, _frame_number(item), unlabelled)
            sample = sample._replace(frame=torch.from_numpy(pixels.copy()))
        return PackedViews(*sample)

    def _crowded(
        self,
        pixels: Pixels,
        poses: Array,
        centres: Array,
        beside: Array,
        chance: float,
        rng: np.random.Generator,
    ) -> tuple[Pixels, Array]:
        """Return the frame with copies of its animals pasted around `beside`, and the centres of all."""
        count = rng.binomial(MOST_PASTED, chance)
        canvas = pixels.copy() if count else pixels
        for guest in rng.integers(len(poses), size=count):
            direction, angle = rng.uniform(-math.pi, math.pi, 2)
            distance = rng.uniform(*PASTED_DISTANCES) * self.body.size
            place = beside + distance * np.array([math.cos(direction), math.sin(direction)])
            is_free = np.linalg.norm(centres - place, axis=1).min() >= PASTED_DISTANCES[0] * self.body.size
            if is_free and (place > 0).all() and (place < pixels.shape[1::-1]).all():
                move = turn_and_move(centres[guest], place, angle if self.single.any_heading else 0)
                paste(canvas, pixels, poses[guest], move, self.body.size)
                centres = np.vstack([centres, place])
        return canvas, centres

    def _view(
        self, pixels: Pixels, middle: Array, scale: float, size: Size, rng: np.random.Generator
    ) -> tuple[View, Array]:
        augmentation = self.single.augmentation
        distortion, gamma = self.single.draw(rng)
        centred = geometry.translation(size[1] / 2, size[0] / 2) @ geometry.scaling(scale, scale)
        matrix = geometry.distort(size, size, distortion) @ centred @ geometry.translation(*-middle)
        view = view_of([pixels], matrix, size, gamma)
        if augmentation:
            view = view._replace(degradation=augmentation.draw_degradation(size, rng))
        return view, matrix

    def _centre_targets(self, centres: Array, unlabelled: Array, matrix: Array) -> Tensor:
        """Return the centres' heatmap, and a map that is 0 in the boxes of crowds and animals without points."""
        dots = [Stroke(centre[None]) for centre in transform(matrix, centres)]
        (targets,), _ = render(
            [dots], (CENTRE_CROP, CENTRE_CROP), CENTRE_STRIDE, self.single.labeller.style, False
        )
        cells: Array = np.indices(targets.shape, float)[::-1].reshape(2, -1).T * CENTRE_STRIDE
        is_unknown = in_boxes(transform(np.linalg.inv(matrix), cells), unlabelled).reshape(targets.shape)
        return torch.from_numpy(np.stack([targets, ~is_unknown | (targets > 0)]))


def in_boxes(points: Array, boxes: Array) -> np.ndarray:
    """Tell which of n x 2 `points` lie in any of the `boxes`, each x, y, width and height."""
    offsets = points[:, None] - boxes[:, :2]
    is_inside = np.asarray(((offsets >= 0) & (offsets <= boxes[:, 2:])).all(2))
    return np.asarray(is_inside.any(1))


def _frame_number(item: KeypointItem) -> int | None:
    """Frames that were saved from a video, as DeepLabCut's are, end their names in it."""
    if item.frame is None and item.video and (digits := re.search(r"\d{1,9}$", item.files[0].stem)):
        return int(digits[0])
    return item.frame
