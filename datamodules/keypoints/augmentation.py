"""The random changes that training makes to a sample."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from taskzoo.core.bounds import Fraction
from taskzoo.datamodules.keypoints.geometry import Distortion, Size
from taskzoo.datamodules.keypoints.labels import KeypointItem, Labels

log = logging.getLogger(__name__)

#: Objects face any way if half of them are turned by more degrees than this against a typical one.
MOST_STEADY_TURN = 25
HEADINGS_COMPARED = 100

#: As a natural logarithm, 4 is a factor of 55.
UpToFour = Annotated[float, Field(ge=0, le=4)]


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
    """The limits of the random changes.

    Args:
        shift: The largest move, as a share of half the crop.
        scale: The largest change of size, as a natural logarithm: 0.7 is from half to double.
        aspect: The largest stretch of the height against the width, as a natural logarithm.
        rotation: The largest turn, in degrees.
        shear: The largest shear, in degrees.
        gamma: The largest change of gamma, as a natural logarithm.
        blank_middle: With `task.neighbour_offset`, how often only the neighbouring frames are shown.
        contrast: The largest change of contrast, as a natural logarithm.
        noise: The largest standard deviation of added noise, as a share of white.
        occlusion: The longest side of a patch that hides part of the image, as a share of the image's.
        pasting: For several animals, the chance of each of two copies of an animal being pasted beside the cropped
            one. It teaches the networks to part animals that touch.
    """

    shift: UpToFour = 0.25
    scale: UpToFour = 0.6
    aspect: UpToFour = 0.2
    rotation: Annotated[float, Field(ge=0, le=360)] = 40.0
    shear: Annotated[float, Field(ge=0, le=89)] = 20.0
    gamma: UpToFour = 0.8
    blank_middle: Fraction = 0.3
    contrast: UpToFour = 0.0
    noise: Fraction = 0.0
    occlusion: Fraction = 0.0
    pasting: Fraction = 0.0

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
