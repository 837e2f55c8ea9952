"""What decides how an image looks, besides its visible pixels: its profile, its size, and hidden colours."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags

from taskzoo.io.images.calibration import Calibration
from taskzoo.io.images.levels import Levels
from taskzoo.io.images.orientation import exif_in
from taskzoo.io.images.pixels import Pixels, white

#: How many of each of TIFF's and EXIF's units of resolution make an inch.
UNITS_PER_INCH = {2: 1.0, 3: 2.54}
INCHES_PER_METRE = 1 / 0.0254
#: PNG's chunks that describe colours without a profile.
PNG_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_COLOUR_SPACE = slice(16, 20)  # in an ICC profile


class Appearance(NamedTuple):
    """What viewers and printers read from a file, and an output that stands for it must keep."""

    profile: bytes | None = None  # ICC
    dpi: tuple[float, float] | None = None  # x, then y
    png_chunks: bytes = b""  # any of `PNG_COLOUR_CHUNKS`, as they are stored
    calibration: Calibration | None = None  # of an ImageJ or OME TIFF
    levels: Levels | None = None  # if the pixels were normalised by their percentiles

    def scaled(self, x: float, y: float) -> "Appearance":
        """Return this for an image with so many times the pixels, which then prints and measures the same."""
        return self._replace(
            dpi=self.dpi and (self.dpi[0] * x, self.dpi[1] * y),
            calibration=self.calibration and self.calibration.scaled(x, y),
        )

    @property
    def usual_suffix(self) -> str:
        """That of PNG, unless the levels are of floats, which only TIFF holds."""
        return ".tif" if self.levels and self.levels.dtype.kind == "f" else ".png"

    @property
    def is_for_inks(self) -> bool:
        """Whether the profile describes CMYK, which no output holds."""
        return self.profile is not None and self.profile[_COLOUR_SPACE] == b"CMYK"

    def profile_for(self, channels: int) -> bytes | None:
        """Return the profile if it describes pixels of that many colours. Viewers reject any other."""
        space = b"GRAY" if channels == 1 else b"RGB "
        return self.profile if self.profile and self.profile[_COLOUR_SPACE] == space else None


def as_dpi(x: Any, y: Any, units_per_inch: float | None = 1.0) -> tuple[float, float] | None:
    """Return a stored resolution in dots per inch, or None if it has no unit or makes no sense."""
    try:
        dpi = float(x) * (units_per_inch or 0), float(y) * (units_per_inch or 0)
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    return dpi if all(0 < each < math.inf for each in dpi) else None


def appearance_in(metadata: dict[Any, Any]) -> Appearance:
    """Return the appearance in Pillow's `info`."""
    # For a JPEG without a resolution in its own header, Pillow makes up 72 dpi.
    is_stated = "dpi" in metadata and ("exif" not in metadata or metadata.get("jfif_unit") in (1, 2))
    if is_stated:
        dpi = as_dpi(*metadata["dpi"])
    else:
        tags = ExifTags.Base
        x, y, unit = exif_in(metadata, tags.XResolution, tags.YResolution, tags.ResolutionUnit)
        dpi = as_dpi(x, y, UNITS_PER_INCH.get(unit or 2))
    return Appearance(metadata.get("icc_profile") or None, dpi)


def fill_hidden(pixels: Pixels, alpha: Pixels | None) -> Pixels:
    """Continue the visible colours of H x W x C `pixels` under their wholly transparent ones.

    Files keep anything there, often black, which resampling or a network would mix into the visible edge.
    """
    if alpha is None or alpha.all() or not alpha.any():
        return pixels
    hidden = alpha == 0
    weights = alpha / np.float32(white(alpha.dtype))
    filled = pixels.copy()
    for channel in range(pixels.shape[2]):
        values = _spread(pixels[..., channel] * weights, weights)[hidden].clip(0, white(pixels.dtype))
        filled[..., channel][hidden] = np.rint(values) if pixels.dtype.kind == "u" else values
    return filled


def _spread(weighted: Pixels, weights: Pixels) -> Pixels:
    """Divide by the weights. Where there is none, take the value from a copy of half the size."""
    if weights.all() or weights.size == 1:
        return np.asarray(weighted / np.maximum(weights, np.finfo(np.float32).tiny))
    coarse = _spread(cv2.pyrDown(weighted), cv2.pyrDown(weights))
    values = cv2.resize(coarse, weights.shape[::-1], interpolation=cv2.INTER_LINEAR)
    return np.divide(weighted, weights, out=values, where=weights > 0)
