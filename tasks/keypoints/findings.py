"""Puts names to a prediction's channels, and draws the result."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from taskzoo.datamodules.keypoints import drawing
from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.notes import printable
from taskzoo.io.dicom import Region, Spacing, spacing_within
from taskzoo.tasks.keypoints.prediction import Curve, KeypointPrediction

LONGEST_CAPTION = 60


class Length(NamedTuple):
    value: float | None  # None where an end was not found
    unit: str
    confidence: float
    ends: Array


class Scale(NamedTuple):
    """What is known of one image's mm per pixel."""

    whole_frame: Spacing | None = None
    regions: Sequence[Region] = ()

    @classmethod
    def of(cls, spacing: Sequence[float], regions: Sequence[Region] = ()) -> "Scale":
        x, y = spacing
        return cls(None if math.isnan(x + y) else (x, y), regions)

    def along(self, line: Array) -> Spacing | None:
        """Return the spacing that holds for all of n x 2 positions, if one is trusted to."""
        return spacing_within(self.regions, line) if self.regions else self.whole_frame


class Findings(NamedTuple):
    """One sample's answer by name. A point is a curve with one vertex."""

    shapes: dict[str, Curve]
    found: dict[str, list[Array]]  # the confident ones
    lengths: dict[str, Length]
    individual: int | None = None  # among several animals

    def positions(self, names: Sequence[str]) -> Array:
        """Return these points as n x 2, with NaN for those that were not found."""
        return np.array(
            [self.found[name][0][0] if name in self.found else (np.nan, np.nan) for name in names]
        )

    def captions(self) -> list[tuple[str, Array]]:
        return [
            (f"{printable(name)[:LONGEST_CAPTION]} {value:.{decimals(value) - 1}f} {unit}", ends)
            for name, (value, unit, _, ends) in self.lengths.items()
            if value is not None
        ]


class Namer(NamedTuple):
    """What the task knows about its keypoints."""

    names: Sequence[str]
    curves: Sequence[str]
    lengths: Mapping[str, Sequence[str]]
    min_confidence: float
    colours: Mapping[str, tuple[int, ...]]
    skeleton: Sequence[Sequence[str]] = ()

    @property
    def points(self) -> list[str]:
        return [name for name in self.names if name not in self.curves]

    def findings(self, batch: KeypointBatch, prediction: KeypointPrediction, index: int) -> Findings:
        """Return one sample of a labelled batch."""
        points, confidence, spacing = (
            each[index].double().cpu().numpy()
            for each in (prediction.points, prediction.confidence, batch.spacing)
        )
        return self.name(points, confidence, prediction.curves[index], Scale.of(spacing.tolist()))

    def name(self, points: Array, confidence: Array, curves: Mapping[str, Curve], scale: Scale) -> Findings:
        """Return one sample, given its K x 2 peaks, their heights, its traced curves and its mm per pixel."""
        shapes = {
            name: curves.get(name) or Curve(point[None], height)
            for name, point, height in zip(self.names, points, confidence.tolist(), strict=True)
        }
        found = {name: [each.points] for name, each in shapes.items() if each.reaches(self.min_confidence)}
        lengths = {}
        for name, ends in self.lengths.items():
            line = np.concatenate([shapes[end].points for end in ends])
            spacing = scale.along(line)
            unit = "mm" if spacing else "px"
            value = math.hypot(*(line[1] - line[0]) * (spacing or 1))
            weakest = float(np.min([shapes[end].confidence for end in ends]))
            lengths[name] = Length(value if found.keys() >= set(ends) else None, unit, weakest, line)
        return Findings(shapes, found, lengths)

    def draw(
        self, picture: Image.Image, objects: Iterable[Findings], legend: drawing.Legend = ()
    ) -> Image.Image:
        """Draw each object's points, curves, skeleton and lengths on `picture`, or on an enlarged copy."""
        shapes: dict[str, list[Array]] = {}
        captions = []
        bones = []
        animals = []
        for each in objects:
            for name, lines in each.found.items():
                shapes.setdefault(name, []).extend(lines)
            captions += each.captions()
            if each.individual is None:
                bones += drawing.bones(each.found, self.skeleton)
            else:
                colour = drawing.animal_colour(each.individual)
                animals.append(
                    drawing.Animal(
                        colour, each.positions(list(each.found)), drawing.bones(each.found, self.skeleton)
                    )
                )
        return drawing.annotate(
            picture, shapes, self.colours, captions, bones=bones, animals=animals, legend=legend
        )


def decimals(length: float) -> int:
    """Return two decimals, or as many as give a very small length three significant digits."""
    return 2 - math.floor(math.log10(length)) if 0 < length < 1 else 2
