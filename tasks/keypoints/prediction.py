"""What the keypoints task answers. Positions are (x, y) in pixels of the upright source image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from taskzoo.datamodules.keypoints.labels import Array


class Curve(NamedTuple):
    points: Array  # n x 2
    confidence: float

    def reaches(self, least: float) -> bool:
        """Tell whether it counts as found. What lay outside an ultrasound scan has no position."""
        return self.confidence >= least and not math.isnan(self.points[0, 0])


class Ridges(NamedTuple):
    """The fused heatmaps of one sample that its curves are traced in. They are zero off the image."""

    maps: Tensor
    stride: int


class KeypointPrediction(NamedTuple):
    points: Tensor  # N x K x 2: each heatmap's peak, however weak; NaN if it lies outside an ultrasound scan
    confidence: Tensor  # N x K in 0..1
    lengths: Tensor  # N x M in the order of the task's `lengths`: mm or px, as `length_units` says
    length_confidence: Tensor  # N x M: that of the weaker end
    curves: list[dict[str, Curve]]  # for each sample, those that were traced
    heatmaps: tuple[Tensor, ...]  # the model's, at stride 4, 2 or both in that order; a baseline has none
    #: N x M: mm where the spacing between the ends is known, else px.
    length_units: Sequence[Sequence[str]] = ()
    #: In the `predict` command these stand in for `curves` and the lengths, which the writer's threads work out.
    ridges: Sequence[Ridges] = ()


class AnimalPrediction(NamedTuple):
    """The answer under `task.animals`. Each frame has A slots, the surest first. Empty ones hold zeros."""

    points: Tensor  # N x A x K x 2
    confidence: Tensor  # N x A x K in 0..1
    score: Tensor  # N x A: the height of the animal's centre, which is 0 only in an empty slot
    individual: Tensor  # N x A: its identity, from 0; -1 in an empty slot, and until the frames are linked

    @classmethod
    def of_one(cls, answer: KeypointPrediction) -> "AnimalPrediction":
        score = torch.ones_like(answer.confidence[:, :1])
        return cls(answer.points[:, None], answer.confidence[:, None], score, -score.long())

    @classmethod
    def joined(cls, parts: Sequence["AnimalPrediction"]) -> "AnimalPrediction":
        """Return the frames of several predictions as one, with as many slots as the widest has."""
        slots = max(each.score.shape[1] for each in parts)

        def widened(values: Tensor) -> Tensor:
            margins = (0, 0) * (values.ndim - 2) + (0, slots - values.shape[1])
            return functional.pad(values, margins, value=0 if values.is_floating_point() else -1)

        return cls(*(torch.cat(list(map(widened, field))) for field in zip(*parts, strict=True)))

    def peaks(self) -> list[Array]:
        """Return each frame's animals on the host, as a x K x (x, y, confidence)."""
        slots = torch.cat([self.points, self.confidence[..., None]], 3).double().cpu().numpy()
        return [each[is_used] for each, is_used in zip(slots, (self.score > 0).cpu().numpy(), strict=True)]


def joined(parts: Sequence[KeypointPrediction]) -> KeypointPrediction:
    """Return the rows of several predictions as one, without their heatmaps."""
    return KeypointPrediction(
        torch.cat([each.points for each in parts]),
        torch.cat([each.confidence for each in parts]),
        torch.cat([each.lengths for each in parts]),
        torch.cat([each.length_confidence for each in parts]),
        [traced for each in parts for traced in each.curves],
        heatmaps=(),
        length_units=[units for each in parts for units in each.length_units],
    )
