"""Reads a DICOM image or cine: its pixels, its frames' times and its spacing. It needs the `dicom` extra.

No field about the patient, the study or the device is read, so none can reach an output or a message.
"""

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Iterator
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
#: The values of an ultrasound region that shows a plane of tissue, and of one that is measured in centimetres.
TWO_DIMENSIONAL = 1
CENTIMETRES = 3
_FIELDS = (
    *("NumberOfFrames", "FrameTime", "FrameTimeVector", "CineRate", "RecommendedDisplayFrameRate"),
    *("Rows", "Columns", "PixelSpacing", "SequenceOfUltrasoundRegions"),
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


class DicomInfo(NamedTuple):
    """What a file's header says about its pixels."""

    height: int
    width: int
    #: When each frame was taken, counted from the first. NaN if the file does not say.
    seconds: NDArray[np.float64]
    #: Millimetres per pixel along x and y, where they can be trusted.
    spacing: tuple[float, float] | None
    #: Why there is no `spacing`.
    doubt: str = ""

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
        return DicomInfo(header.Rows, header.Columns, _seconds(header, frames), *_spacing(header))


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
        if pixels.dtype != np.uint8 or header.get("WindowWidth"):
            pixels = _between(pixels, *_window(header) or _range(pydicom.pixels.pixel_array(path, index=0)))
        if header.PhotometricInterpretation == "MONOCHROME1":
            pixels = (255 if pixels.dtype == np.uint8 else 1) - pixels
        return pixels[..., None]


@contextlib.contextmanager
def _quietly(path: str | Path) -> Iterator[Any]:
    """Yield pydicom, and replace its warnings and errors, which may quote a field's value."""
    pydicom = import_extra("pydicom", "dicom", f"Reading {path}")
    logger = logging.getLogger("pydicom")
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        with warnings.catch_warnings(action="ignore"):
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
    finally:
        logger.setLevel(level)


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


def _spacing(header: Any) -> tuple[tuple[float, float] | None, str]:
    regions = header.get("SequenceOfUltrasoundRegions") or []
    planes = [
        region
        for region in regions
        if region.get("RegionSpatialFormat") == TWO_DIMENSIONAL
        and region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == CENTIMETRES
    ]
    for region in planes:
        if (
            region.get("RegionLocationMaxX1", 0) > header.Columns
            or region.get("RegionLocationMaxY1", 0) > header.Rows
        ):
            return None, "the ultrasound region overruns the frame, which may have been resized since"
    stated = {
        (
            MM_PER_CM * abs(region.get("PhysicalDeltaX") or 0),
            MM_PER_CM * abs(region.get("PhysicalDeltaY") or 0),
        )
        for region in planes
    }
    if not regions and len(between := _numbers(header, "PixelSpacing").tolist()) == 2:
        stated = {(between[1], between[0])}  # it gives the distance between rows first
    if len(stated) > 1:
        return None, "the ultrasound regions have different scales"
    if not stated or not all(0 < each < math.inf for each in min(stated)):
        return None, "the header states none"
    return min(stated), ""


def _window(header: Any) -> tuple[float, float] | None:
    """Return the stored values that the header wants shown as black and white."""
    centres = _numbers(header, "WindowCenter")
    widths = _numbers(header, "WindowWidth")
    if not (len(centres) and len(widths) and widths[0] > 1):
        return None
    slope = float(header.get("RescaleSlope") or 1)
    black = centres[0] - widths[0] / 2 - float(header.get("RescaleIntercept") or 0)
    return black / slope, (black + widths[0] - 1) / slope


def _range(pixels: Pixels) -> tuple[float, float]:
    return float(pixels.min()), max(float(pixels.max()), float(pixels.min()) + 1)


def _between(pixels: Pixels, black: float, white: float) -> Pixels:
    return ((pixels.astype(np.float32) - black) / (white - black)).clip(0, 1).astype(np.float32)
