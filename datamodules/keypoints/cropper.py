"""Turns a frame or an object that has been read into a sample, augmented in training."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from taskzoo.datamodules.keypoints import samples
from taskzoo.datamodules.keypoints.augmentation import Augmentation
from taskzoo.datamodules.keypoints.framing import Framer
from taskzoo.datamodules.keypoints.geometry import Distortion
from taskzoo.datamodules.keypoints.labels import KeypointItem
from taskzoo.datamodules.keypoints.samples import Labeller, Scene
from taskzoo.datamodules.keypoints.views import PackedViews, view_of
from taskzoo.io.images import Pixels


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
            scene = samples.renamed(scene, self.mirror)
        has_neighbour = sum(frame is not None for frame in frames) > 1
        if self.augmentation and has_neighbour and rng.random() < self.augmentation.blank_middle:
            frames[1] = None
        view = view_of(frames, matrix, size, gamma)
        if self.augmentation:
            view = view._replace(degradation=self.augmentation.draw_degradation(size, rng))
        return PackedViews(*self.labeller.sample(item, seed, view, scene, matrix, self.train))
