"""Turns a scene into a labelled sample: crops it, augments it in training, and draws its targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from taskzoo.datamodules.keypoints.augmentation import Augmentation
from taskzoo.datamodules.keypoints.batch import KeypointBatch, Truth
from taskzoo.datamodules.keypoints.framing import Framer
from taskzoo.datamodules.keypoints.geometry import Distortion, Size, transform
from taskzoo.datamodules.keypoints.labels import Array, KeypointItem, Labels, sample_stroke
from taskzoo.datamodules.keypoints.scenes import Scene, renamed
from taskzoo.datamodules.keypoints.targets import STRIDES, TargetStyle, render
from taskzoo.datamodules.keypoints.views import PackedViews, View, view_fields, view_of
from taskzoo.io.images import Pixels


def count_cut(labels: Labels, matrix: Array, size: Size) -> int:
    """How many labels lie wholly or partly outside an input of this size."""
    strokes = [np.concatenate([stroke.points for stroke in each]) for each in labels.values() if each]
    if not strokes:
        return 0
    moved = transform(matrix, np.concatenate(strokes))
    outside = ((moved < 0) | (moved > size[::-1])).any(1)
    starts = np.cumsum([0, *map(len, strokes[:-1])])
    return int(np.logical_or.reduceat(outside, starts).sum())


@dataclass(frozen=True)
class Labeller:
    """Adds the labels and targets to a network input."""

    names: Sequence[str]
    curves: frozenset[str]
    trained: Sequence[str]
    style: TargetStyle
    weighted: bool

    @cached_property
    def points(self) -> frozenset[str]:
        return frozenset(self.names) - self.curves

    def sample(
        self, item: KeypointItem, seed: int, image: Tensor | View, scene: Scene, matrix: Array, train: bool
    ) -> KeypointBatch:
        size = (image.shape[1], image.shape[2])
        labels = {name: scene.labels[name] for name in self.names if name in scene.labels}
        channels = [
            [stroke._replace(points=transform(matrix, stroke.points)) for stroke in labels.get(name, ())]
            for name in self.trained
        ]
        maps = [render(channels, size, stride, self.style, self.weighted) for stride in STRIDES]
        points = np.full((len(self.names), 2), np.nan, np.float32)
        for row, name in zip(points, self.names, strict=True):
            if name not in self.curves and labels.get(name) and len(labels[name][0].points) == 1:
                row[:] = labels[name][0].points[0]
        truth = Truth({})
        if not train:
            shapes = {name: list(map(sample_stroke, strokes)) for name, strokes in labels.items() if strokes}
            truth = Truth(shapes, str(item.image), scene.annotation, scene.ignored, item.cine)
        fields: list[Any] = [
            *(item.name, seed, image, *view_fields(scene, matrix)),
            torch.from_numpy(scene.region).float(),
            torch.from_numpy(points),
            torch.tensor([labels.get(name) == () for name in self.names]),
            torch.tensor(float(count_cut(labels, matrix, size))),
            torch.tensor([name in labels for name in self.trained]),
            *(torch.from_numpy(targets) for targets, _ in maps),
            *(torch.from_numpy(weights) for _, weights in maps),
            truth,
        ]
        return KeypointBatch(*fields)


@dataclass(frozen=True)
class Cropper:
    """`augmentation` and `mirror` are None where they are off, as they are outside training."""

    framer: Framer
    labeller: Labeller
    train: bool
    augmentation: Augmentation | None
    mirror: Mapping[str, str] | None
    any_heading: bool

    def draw(self, rng: np.random.Generator) -> tuple[Distortion, float]:
        """Return a distortion and a gamma."""
        if self.augmentation is None:
            return Distortion(), 1.0
        return self.augmentation.draw(rng, self.mirror is not None, self.any_heading)

    def sample(self, item: KeypointItem, seed: int, frames: list[Pixels | None], scene: Scene) -> PackedViews:
        rng = np.random.default_rng(seed)
        distortion, gamma = self.draw(rng)
        if self.train:
            matrix, size = self.framer.training_view(scene, distortion, rng if self.augmentation else None)
        else:
            matrix, size = self.framer.whole_view(scene)
        if distortion.mirrored and self.mirror is not None:
            scene = renamed(scene, self.mirror)
        has_neighbour = sum(frame is not None for frame in frames) > 1
        if self.augmentation and has_neighbour and rng.random() < self.augmentation.blank_middle:
            frames[1] = None
        view = view_of(frames, matrix, size, gamma)
        if self.augmentation:
            view = view._replace(degradation=self.augmentation.draw_degradation(size, rng))
        return PackedViews(*self.labeller.sample(item, seed, view, scene, matrix, self.train))
