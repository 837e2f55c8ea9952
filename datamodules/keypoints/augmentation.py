"""The random changes that training makes to a sample."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from taskzoo.datamodules.keypoints.geometry import Distortion, Size
from taskzoo.datamodules.keypoints.labels import KeypointItem, Labels
from taskzoo.errors import check_within

log = logging.getLogger(__name__)

#: A logarithm of 4 is a factor of 55, and a shear of 90 degrees would flatten the image to a line.
LIMITS = dict(shift=4, scale=4, aspect=4, rotation=360, shear=89, gamma=4, blank_middle=1)
LIMITS |= dict(contrast=4, noise=1, occlusion=1, pasting=1)
#: Objects face any way if half of them are turned by more degrees than this against a typical one.
MOST_STEADY_TURN = 25
HEADINGS_COMPARED = 100


class Degradation(NamedTuple):
    """One draw of the changes that leave the labels where they are."""

    contrast: float = 1
    grain: Tensor | None = None  # H x W, standard normal
    noise: float = 0
    patch: Sequence[int] = ()  # its top, left, height and width
    patch_level: float = 0

    def apply(self, image: Tensor) -> Tensor:
        """Change the contrast of a network input, add noise and hide a patch, all in place."""
        if self.contrast != 1:
            level = image.mean()
            image.sub_(level).mul_(self.contrast).add_(level)
        if self.grain is not None:
            image.add_(self.grain, alpha=self.noise)
        if self.patch:
            top, left, height, width = self.patch
            image[:, top : top + height, left : left + width].fill_(self.patch_level)
        return image.clamp_(-0.5, 0.5)


@dataclass(frozen=True)
class Augmentation:
    """Limits of the random draws. `scale`, `aspect`, `gamma` and `contrast` limit natural logarithms."""

    shift: float = 0.25
    scale: float = 0.6
    aspect: float = 0.2
    rotation: float = 40.0
    shear: float = 20.0
    gamma: float = 0.8
    blank_middle: float = 0.3
    contrast: float = 0.0
    noise: float = 0.0  # the greatest standard deviation, as a share of white
    occlusion: float = 0.0  # the longest side of a patch that hides the image, as a share of the image's
    pasting: float = 0.0  # the chance of each of two copies of an animal beside the one that is cropped

    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            check_within(f"data.augmentation.{key}", value, 0, LIMITS[key])

    def draw(
        self, rng: np.random.Generator, flip: bool, any_heading: bool = False
    ) -> tuple[Distortion, float]:
        """Return a distortion and a gamma. With `any_heading`, every rotation is as likely as any other."""
        shift_y, shift_x = rng.uniform(-self.shift, self.shift, 2)
        limits = (self.scale, self.aspect, self.rotation, self.shear, self.gamma)
        scale, aspect, rotation, shear, gamma = rng.triangular(-1, 0, 1, len(limits)) * limits
        scale_y = math.exp(scale + aspect)
        scale_x = math.exp(scale)
        mirrored = flip and rng.random() < 0.5
        if any_heading:
            rotation = rng.uniform(-180, 180)
        return Distortion(shift_y, shift_x, scale_y, scale_x, rotation, shear, mirrored), math.exp(gamma)

    def draw_degradation(self, size: Size, rng: np.random.Generator) -> Degradation:
        """Draw the changes to a network input of `size`."""
        drawn = Degradation()
        if self.contrast:
            drawn = drawn._replace(contrast=math.exp(rng.triangular(-1, 0, 1) * self.contrast))
        if self.noise:
            grain = torch.from_numpy(rng.standard_normal(size, dtype=np.float32))
            drawn = drawn._replace(grain=grain, noise=rng.uniform(0, self.noise))
        if self.occlusion:
            height, width = (rng.uniform(0, self.occlusion, 2) * size).astype(int).tolist()
            top = int(rng.integers(size[0] - height + 1))
            left = int(rng.integers(size[1] - width + 1))
            drawn = drawn._replace(patch=(top, left, height, width), patch_level=rng.uniform(-0.5, 0.5))
        return drawn


def faces_any_way(items: Sequence[KeypointItem], names: Sequence[str]) -> bool:
    """Tell from their labels whether the objects lie at all angles, as animals seen from above do. Says which."""
    spread = items[:: math.ceil(len(items) / HEADINGS_COMPARED)]
    turn = typical_turn((item.all_labels() for item in spread), names)
    is_free = turn > MOST_STEADY_TURN
    log.info(
        "data.any_heading=auto: the labelled shapes typically differ by a turn of %.0f degrees, so training %s.",
        turn,
        "turns images all the way round" if is_free else "keeps images about upright",
    )
    return is_free


def typical_turn(samples: Iterable[Labels], names: Sequence[str]) -> float:
    """Return the median angle in degrees between the samples' shapes, or 0 if they have too few points to tell.

    A shape may also be matched by its mirror image, so that a side view that faces left or right is not turned.
    """
    shapes = np.array([[_position(labels, name) for name in names] for labels in samples])
    first = shapes[:, None]
    second = shapes[None]
    both = ~np.isnan(first) & ~np.isnan(second)
    counts = both.sum(2, keepdims=True)

    def centred(points: np.ndarray) -> np.ndarray:
        shared = np.where(both, points, 0)
        return np.where(both, shared - shared.sum(2, keepdims=True) / counts.clip(1), 0)

    # With positions as complex numbers, the angle of this sum is the rotation that fits best.
    turns = [np.angle((centred(first).conj() * centred(each)).sum(2)) for each in (second, -second.conj())]
    compared = (counts[..., 0] > 1) & ~np.eye(len(shapes), dtype=bool)
    angles = np.abs(turns).min(0)[compared]
    return math.degrees(np.median(angles)) if len(angles) else 0.0


def _position(labels: Labels, name: str) -> complex:
    strokes = labels.get(name)
    return complex(*strokes[0].points.mean(0)) if strokes else complex(math.nan)
