"""The figures of a cine, or of two views, from the contour in each frame. Research software, not a medical device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from taskzoo.measures import cardiac
from taskzoo.measures.beats import MIN_FOUND, Rhythm, find_beats
from taskzoo.measures.cardiac import Array, Discs

#: The long axes of two views of one chamber differ by less than this share, unless one is foreshortened.
AXES_AGREE = 0.1


class Size(NamedTuple):
    """A chamber in one frame. What was not measured is NaN."""

    area_mm2: float = math.nan
    wall_mm: float = math.nan
    volume_ml: float = math.nan
    diameter_mm: float = math.nan

    @classmethod
    def of(cls, contour: ArrayLike | None, diameter: float = math.nan) -> "Size":
        if contour is None:
            return cls(diameter_mm=diameter)
        return cls(
            cardiac.area(contour), cardiac.wall_length(contour), cardiac.disc_volume(contour), diameter
        )


class Figures(NamedTuple):
    """A beat's, or their means. What was not measured is NaN."""

    edv_ml: float = math.nan
    esv_ml: float = math.nan
    ef_percent: float = math.nan
    strain_percent: float = math.nan  # of this view alone
    fs_percent: float = math.nan

    @classmethod
    def between(cls, ed: Size, es: Size) -> "Figures":
        return cls(
            ed.volume_ml,
            es.volume_ml,
            cardiac.ejection_fraction(ed.volume_ml, es.volume_ml),
            cardiac.percent_change(ed.wall_mm, es.wall_mm),
            cardiac.fractional_shortening(ed.diameter_mm, es.diameter_mm),
        )

    def without_scale(self) -> "Figures":
        return self._replace(edv_ml=math.nan, esv_ml=math.nan)


@dataclass(frozen=True)
class Cine:
    """One chamber in one recording. `measure_cine` makes it."""

    contours: Sequence[ArrayLike | None]
    sizes: list[Size]
    rhythm: Rhythm
    in_mm: bool

    @property
    def beats(self) -> list[Figures]:
        """The figures of each of the rhythm's beats."""
        beats = [Figures.between(self.sizes[ed], self.sizes[es]) for ed, es in self.rhythm.beats]
        return beats if self.in_mm else [each.without_scale() for each in beats]

    @property
    def mean(self) -> Figures:
        """Each figure over the beats that have it."""
        columns = np.array(self.beats).reshape(-1, len(Figures._fields)).T
        return (
            Figures(*np.ma.masked_invalid(columns).mean(1).filled(math.nan).tolist())
            if columns.size
            else Figures()
        )


def measure_cine(
    contours: Sequence[ArrayLike | None] | None = None,
    diameters: Sequence[float] | None = None,
    in_mm: bool = True,
    min_found: float = MIN_FOUND,
) -> Cine:
    """Measure each frame and find the beats, by the contours if there are any.

    Args:
        contours: one for each frame, or None where the chamber was not found.
        diameters: one for each frame, or NaN.
        in_mm: whether these are in mm. Otherwise the figures have no volumes.
        min_found: the share of the frames in which the chamber must have been found.
    """
    count = len(contours if contours is not None else diameters if diameters is not None else ())
    outlines = [None] * count if contours is None else list(contours)
    across = [math.nan] * count if diameters is None else diameters
    sizes = [Size.of(*each) for each in zip(outlines, across, strict=True)]
    volumes = [each.diameter_mm**3 if contours is None else each.volume_ml for each in sizes]
    return Cine(outlines, sizes, find_beats(volumes, min_found), in_mm)


def biplane(four_chamber: Cine, two_chamber: Cine) -> tuple[Figures, str]:
    """Return the volumes and ejection fraction of two views, and a note if something is amiss.

    They are recorded one after the other, so each view's discs are the means over its own beats.
    """
    if not (four_chamber.rhythm.beats and two_chamber.rhythm.beats):
        return Figures(), "a view has no figures"
    first, second = _mean_discs(four_chamber), _mean_discs(two_chamber)
    ratio = first[0, 0] / second[0, 0]
    in_mm = four_chamber.in_mm and two_chamber.in_mm
    if not in_mm:  # the views may have different scales, but they share their long axis
        second = second * ratio
    edv, esv = (Discs(a[0], a[1:]).volume(Discs(b[0], b[1:])) for a, b in zip(first, second, strict=True))
    figures = Figures(edv, esv, cardiac.ejection_fraction(edv, esv))
    if not in_mm:
        return figures.without_scale(), ""
    difference = 1 - min(ratio, 1 / ratio)
    note = f"the long axes differ by {difference:.0%}, so one view may be foreshortened"
    return figures, note if difference > AXES_AGREE else ""


def _mean_discs(cine: Cine) -> Array:
    """Return a row for end-diastole and one for end-systole: the long axis, and then the widths."""
    rows = [
        [np.hstack(Discs.of(np.asarray(cine.contours[frame]))) for frame in beat]
        for beat in cine.rhythm.beats
    ]
    return np.asarray(np.mean(rows, 0))
