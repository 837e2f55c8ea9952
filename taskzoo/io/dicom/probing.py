"""Finds a DICOM file's size, its frames' times and its spacing in its header."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskzoo.io.dicom.file import DETECTOR_SPACINGS, DicomFile, numbers, opened

MM_PER_CM = 10
#: The spatial formats of ultrasound regions: a plane of tissue, and the M-mode and Doppler strips, whose x is time.
TWO_DIMENSIONAL = 1
STRIPS = (2, 3)
CENTIMETRES = 3
#: The modalities whose image is a shadow on a detector, and so is larger than the patient.
PROJECTIONS = ("CR", "DX", "IO", "MG", "PX", "RF", "RG", "XA")
#: The functional group that holds an enhanced X-ray's `ImagerPixelSpacing`.
_DETECTOR = "FramePixelDataPropertiesSequence"

#: Millimetres per pixel along x and y.
Spacing = tuple[float, float]


class Region(NamedTuple):
    """A part of an ultrasound frame with a scale of its own. Its edges are in pixels from the top left corner."""

    left: float
    top: float
    right: float
    bottom: float
    spacing: Spacing | None  # None for a strip over time


def spacing_within(regions: Sequence[Region], points: NDArray[np.float64]) -> Spacing | None:
    """Return the spacing of a region that holds all n x 2 `points`, unless one of another scale holds any."""
    inside = {each: ((points >= each[:2]) & (points <= each[2:4])).all(1) for each in regions}
    scales = {each.spacing for each, held in inside.items() if held.any()}
    return scales.pop() if len(scales) == 1 and any(held.all() for held in inside.values()) else None


class DicomInfo(NamedTuple):
    """What a file's header says about its pixels."""

    height: int
    width: int
    #: When each frame was taken, counted from the first. NaN if the file does not say.
    seconds: NDArray[np.float64]
    #: Of the whole frame, in the patient. An ultrasound frame has `regions` instead.
    spacing: Spacing | None
    regions: tuple[Region, ...]
    #: Why no part of the frame has a spacing.
    doubt: str
    #: A pixel's width over its height.
    pixel_aspect: float

    @property
    def frames(self) -> int:
        return len(self.seconds)


def probe_dicom(path: str | Path) -> DicomInfo:
    """Return a file's size, times and spacing, without decoding it."""
    with opened(path) as file:
        spacing, regions, doubt = _calibration(file)
        aspect = _pixel_aspect(file, [spacing, *(each.spacing for each in regions)])
        return DicomInfo(
            file.header.Rows, file.header.Columns, _seconds(file), spacing, regions, doubt, aspect
        )


def _seconds(file: DicomFile) -> NDArray[np.float64]:
    header = file.header
    for steps in (numbers(header, "FrameTimeVector")[1:] / 1000, _steps_between_groups(file)):
        if len(steps) == file.frames - 1 > 0 and (steps > 0).all():
            return np.asarray(np.cumsum([0, *steps]), np.float64)
    rates = (*numbers(header, "CineRate"), *numbers(header, "RecommendedDisplayFrameRate"))
    periods = [*numbers(header, "FrameTime") / 1000, *(1 / rate for rate in rates if rate)]
    period = next((each for each in periods if 0 < each < math.inf), math.nan)
    return np.asarray(np.arange(file.frames) * period, np.float64)


def _steps_between_groups(file: DicomFile) -> NDArray[np.float64]:
    """Return the seconds from frame to frame, which an enhanced file gives by each one's time of day."""
    from pydicom.valuerep import DT

    contents = file.holders("FrameContentSequence")
    stated = [each.get("FrameReferenceDateTime") or each.get("FrameAcquisitionDateTime") for each in contents]
    try:
        times: list[Any] = [DT(each) for each in stated]
        return np.array([(later - earlier).total_seconds() for earlier, later in pairwise(times)])
    except (TypeError, ValueError):  # they are absent, or anonymised
        return np.zeros(0)


def _valid(sizes: Sequence[float]) -> Spacing | None:
    return (sizes[0], sizes[1]) if len(sizes) == 2 and all(0 < each < math.inf for each in sizes) else None


def _along_x_and_y(holder: Any, name: str) -> Spacing | None:
    """DICOM gives the distance between rows first."""
    return _valid(numbers(holder, name)[::-1].tolist())


def _calibration(file: DicomFile) -> tuple[Spacing | None, tuple[Region, ...], str]:
    """Return the `spacing`, `regions` and `doubt` of `DicomInfo`."""
    header = file.header
    if stated := header.get("SequenceOfUltrasoundRegions"):
        regions = tuple(filter(None, (_region(each, header) for each in stated)))
        planes = [each for each in regions if each.spacing]
        if any(each.right > header.Columns + 1 or each.bottom > header.Rows + 1 for each in planes):
            return None, (), "the ultrasound region overruns the frame, which may have been resized since"
        return None, regions, "" if planes else "no ultrasound region is a plane in centimetres"
    holders = file.holders("PixelMeasuresSequence")
    spacing, *others = {_along_x_and_y(each, "PixelSpacing") for each in holders}
    if others:
        return None, (), "the frames have different spacings"
    if field := _detectors_field(file, spacing):
        return None, (), f"{field} is measured on the detector, where the patient is magnified"
    return spacing, (), "" if spacing else "the header states none"


def _region(stated: Any, header: Any) -> Region | None:
    """Return a calibrated plane or a strip. Traces and graphics are drawn over those, and do not count."""
    edges = (
        stated.get("RegionLocationMinX0", 0),
        stated.get("RegionLocationMinY0", 0),
        stated.get("RegionLocationMaxX1", header.Columns) + 1,
        stated.get("RegionLocationMaxY1", header.Rows) + 1,
    )
    kind = stated.get("RegionSpatialFormat")
    if kind in STRIPS:
        return Region(*edges, None)
    is_in_cm = all(stated.get(f"PhysicalUnits{axis}Direction") == CENTIMETRES for axis in "XY")
    spacing = _valid([MM_PER_CM * abs(stated.get(f"PhysicalDelta{axis}") or 0) for axis in "XY"])
    return Region(*edges, spacing) if kind == TWO_DIMENSIONAL and is_in_cm and spacing else None


def _detectors_field(file: DicomFile, spacing: Spacing | None) -> str | None:
    """Name the field that gives an X-ray's spacing, unless `spacing` has been calibrated to the patient.

    It has been if the header says how, or if it differs from the detector's (DICOM PS3.3, 10.7.1.1).
    """
    header = file.header
    if spacing and header.get("PixelSpacingCalibrationType"):
        return None
    for name in DETECTOR_SPACINGS:
        if detector := _along_x_and_y(file.holder(_DETECTOR), name):
            return None if spacing and not np.allclose(spacing, detector, rtol=1e-3) else name
    return (
        "an uncalibrated X-ray's PixelSpacing" if spacing and header.get("Modality") in PROJECTIONS else None
    )


def _pixel_aspect(file: DicomFile, spacings: Sequence[Spacing | None]) -> float:
    holders = (file.holder("PixelMeasuresSequence"), file.holder(_DETECTOR), file.header)
    names = ("PixelSpacing", *DETECTOR_SPACINGS, "PixelAspectRatio")
    stated = (_along_x_and_y(holder, name) for holder in holders for name in names)
    width, height = next(filter(None, (*spacings, *stated)), (1, 1))
    return width / height
