"""Reads a DICOM image or cine: its pixels, its frames' times and its spacing. It needs the `dicom` extra.

No field about the patient, the study or the device is read, so none can reach an output or a message.
"""

import contextlib
import functools
import logging
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from taskzoo.errors import DataError, UserError, import_extra
from taskzoo.io.files import file_version, name_impostor, unreadable
from taskzoo.io.images import Pixels
from taskzoo.io.kinds import START_BYTES, name_format
from taskzoo.io.limits import check_pixels

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
MM_PER_CM = 10
MOST_FRAMES = 10**6
#: The spatial formats of ultrasound regions: a plane of tissue, and the M-mode and Doppler strips, whose x is time.
TWO_DIMENSIONAL = 1
STRIPS = (2, 3)
CENTIMETRES = 3
#: The modalities whose image is a shadow on a detector, and so is larger than the patient.
PROJECTIONS = ("CR", "DX", "IO", "MG", "PX", "RF", "RG", "XA")
#: Where an enhanced multi-frame file keeps the fields that other files have at the top.
_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_DETECTOR_SPACINGS = ("ImagerPixelSpacing", "NominalScannedPixelSpacing")
_FIELDS = (
    *("NumberOfFrames", "FrameTime", "FrameTimeVector", "CineRate", "RecommendedDisplayFrameRate"),
    *("Rows", "Columns", "PixelSpacing", "SequenceOfUltrasoundRegions", *_GROUPS),
    *("Modality", "PixelSpacingCalibrationType", "PixelAspectRatio", *_DETECTOR_SPACINGS),
    *("PhotometricInterpretation", "BitsStored", "PixelRepresentation"),
    *("RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth"),
    *(
        name.format(colour)
        for colour in ("Red", "Green", "Blue")
        for name in (
            "{}PaletteColorLookupTableDescriptor",
            "{}PaletteColorLookupTableData",
            "Segmented{}PaletteColorLookupTableData",
        )
    ),
)
#: Warning filters and a logger's level belong to the process, so one thread at a time may change them.
_QUIET = threading.RLock()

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


def is_dicom(path: str | Path) -> bool:
    """Tell whether a file is named as DICOM or, as scanners often give no suffix, begins as it does."""
    if str(path).lower().endswith(DICOM_SUFFIXES):
        return True
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return _has_magic(file.read(START_BYTES))
    return False


def _has_magic(start: bytes) -> bool:
    """The 128 bytes before it may be anything, and are often a TIFF header."""
    return start[128:132] == b"DICM"


def probe_dicom(path: str | Path) -> DicomInfo:
    """Return a file's size, times and spacing, without decoding it."""
    header = _header(path)
    with _quietly(path):
        if not header.get("Rows"):
            raise DataError(f"{path}: this DICOM file holds no image. Leave it out.")
        check_pixels(path, header.Rows, header.Columns)
        frames = int(header.get("NumberOfFrames") or 1)
        if not 1 <= frames <= MOST_FRAMES:
            raise DataError(f"{path}: its header claims {frames:,} frames, so the file is damaged.")
        spacing, regions, doubt = _calibration(header)
        aspect = _pixel_aspect(header, [spacing, *(each.spacing for each in regions)])
        return DicomInfo(
            header.Rows, header.Columns, _seconds(header, frames), spacing, regions, doubt, aspect
        )


def read_dicom(path: str | Path, number: int = 0) -> Pixels:
    """Return the frame with this `number` as a viewer shows it: H x W x (1 or 3), in 8 or 16 bits or in 0..1."""
    header = _header(path)
    with _quietly(path) as pydicom:
        # pydicom has turned YBR into RGB already, although the header still says YBR.
        pixels: Pixels = pydicom.pixels.pixel_array(path, index=number)
        if header.PhotometricInterpretation == "PALETTE COLOR":
            return np.asarray(pydicom.pixels.apply_color_lut(pixels, header))[..., :3]
        if pixels.ndim == 3:
            return pixels if header.BitsStored in (8, 16) else _between(pixels, 0, 2**header.BitsStored - 1)
        window = _window(header)
        if pixels.dtype != np.uint8 or window or header.get("WindowWidth"):
            pixels = _between(pixels, *window or _range(pydicom.pixels.pixel_array(path, index=0)))
        if header.PhotometricInterpretation == "MONOCHROME1":
            pixels = (255 if pixels.dtype == np.uint8 else 1) - pixels
        return pixels[..., None]


@contextlib.contextmanager
def _quietly(path: str | Path) -> Iterator[Any]:
    """Yield pydicom, and replace its warnings and errors, which may quote a field's value."""
    pydicom = import_extra("pydicom", "dicom", f"Reading {path}")
    logger = logging.getLogger("pydicom")
    try:
        with _QUIET, warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as undo:
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
            yield pydicom
    except UserError:
        raise
    except Exception as error:  # damaged bytes make the parser raise nearly anything
        if "missing dependencies" in str(error) or isinstance(error, NotImplementedError):
            raise DataError(
                f"{path}: pydicom has no decoder for its compression. Install one, with "
                "pip install pylibjpeg pylibjpeg-libjpeg, or export the file uncompressed."
            ) from None
        raise DataError(
            f"{path}: the DICOM file is damaged or cut off ({type(error).__name__}). Copy or export it again."
        ) from None


def _header(path: str | Path) -> Any:
    try:
        return _read_header(str(path), file_version(path))
    except OSError as error:
        raise unreadable(path, error) from None


@functools.lru_cache(maxsize=16)
def _read_header(path: str, _version: tuple[int, ...]) -> Any:
    with open(path, "rb") as file:
        start = file.read(START_BYTES)
    if cause := name_impostor(start):
        raise DataError(f"{path}: {cause}.")
    if not _has_magic(start):
        kind = name_format(start) or "without the header of a DICOM file"
        raise DataError(f"{path}: it is {kind}. Correct its name, or export it again as DICOM.")
    with _quietly(path) as pydicom:
        return pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(_FIELDS))


def _numbers(header: Any, name: str) -> NDArray[np.float64]:
    """Return a field that may hold no, one or several numbers."""
    value = header.get(name)
    return np.atleast_1d(np.array([] if value in (None, "") else value, dtype=float))


def _seconds(header: Any, frames: int) -> NDArray[np.float64]:
    steps = _numbers(header, "FrameTimeVector")
    if len(steps) == frames and (steps[1:] > 0).all():
        return np.asarray(np.cumsum([0, *steps[1:]]) / 1000, np.float64)
    rates = (*_numbers(header, "CineRate"), *_numbers(header, "RecommendedDisplayFrameRate"))
    periods = [*_numbers(header, "FrameTime") / 1000, *(1 / rate for rate in rates if rate)]
    return np.arange(frames, dtype=float) * next((each for each in periods if 0 < each < math.inf), math.nan)


def _holders(header: Any, macro: str) -> list[Any]:
    """Return the items of a functional group: the one that the frames share, or each frame's. Else the header."""
    groups = (group for name in _GROUPS for group in header.get(name) or ())
    return [item for group in groups for item in group.get(macro) or ()] or [header]


def _valid(sizes: Sequence[float]) -> Spacing | None:
    return (sizes[0], sizes[1]) if len(sizes) == 2 and all(0 < each < math.inf for each in sizes) else None


def _along_x_and_y(holder: Any, name: str) -> Spacing | None:
    """DICOM gives the distance between rows first."""
    return _valid(_numbers(holder, name)[::-1].tolist())


def _calibration(header: Any) -> tuple[Spacing | None, tuple[Region, ...], str]:
    """Return the `spacing`, `regions` and `doubt` of `DicomInfo`."""
    if stated := header.get("SequenceOfUltrasoundRegions"):
        regions = tuple(filter(None, (_region(each, header) for each in stated)))
        planes = [each for each in regions if each.spacing]
        if any(each.right > header.Columns + 1 or each.bottom > header.Rows + 1 for each in planes):
            return None, (), "the ultrasound region overruns the frame, which may have been resized since"
        return None, regions, "" if planes else "no ultrasound region is a plane in centimetres"
    holders = _holders(header, "PixelMeasuresSequence")
    spacing, *others = {_along_x_and_y(each, "PixelSpacing") for each in holders}
    if others:
        return None, (), "the frames have different spacings"
    if field := _detectors_field(header, spacing):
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


def _detectors_field(header: Any, spacing: Spacing | None) -> str | None:
    """Name the field that gives an X-ray's spacing, unless `spacing` has been calibrated to the patient.

    It has been if the header says how, or if it differs from the detector's (DICOM PS3.3, 10.7.1.1).
    """
    if spacing and header.get("PixelSpacingCalibrationType"):
        return None
    for name in _DETECTOR_SPACINGS:
        if detector := _along_x_and_y(header, name):
            return None if spacing and not np.allclose(spacing, detector, rtol=1e-3) else name
    return (
        "an uncalibrated X-ray's PixelSpacing" if spacing and header.get("Modality") in PROJECTIONS else None
    )


def _pixel_aspect(header: Any, spacings: Sequence[Spacing | None]) -> float:
    stated = (
        _along_x_and_y(header, name) for name in ("PixelSpacing", *_DETECTOR_SPACINGS, "PixelAspectRatio")
    )
    width, height = next(filter(None, (*spacings, *stated)), (1, 1))
    return width / height


def _window(header: Any) -> tuple[float, float] | None:
    """Return the stored values that the header wants shown as black and white in the first frame."""
    shown = _holders(header, "FrameVOILUTSequence")[0]
    centres = _numbers(shown, "WindowCenter")
    widths = _numbers(shown, "WindowWidth")
    if not (len(centres) and len(widths) and widths[0] > 1):
        return None
    rescale = _holders(header, "PixelValueTransformationSequence")[0]
    slope = float(rescale.get("RescaleSlope") or 1)
    black = centres[0] - widths[0] / 2 - float(rescale.get("RescaleIntercept") or 0)
    return black / slope, (black + widths[0] - 1) / slope


def _range(pixels: Pixels) -> tuple[float, float]:
    return float(pixels.min()), max(float(pixels.max()), float(pixels.min()) + 1)


def _between(pixels: Pixels, black: float, white: float) -> Pixels:
    return ((pixels.astype(np.float32) - black) / (white - black)).clip(0, 1).astype(np.float32)
