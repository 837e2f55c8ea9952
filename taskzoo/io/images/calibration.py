"""The size of a pixel and the steps between planes, which ImageJ and OME keep in a TIFF's description."""

import contextlib
import math
from typing import Any, Literal, NamedTuple

import tifffile

_IMAGEJ_KEYS = (
    *("unit", "yunit", "zunit", "tunit", "spacing", "finterval", "fps"),
    *("mode", "min", "max", "Ranges", "LUTs", "Labels", "Info"),
)
_OME_KEYS = tuple(
    f"{step}{unit}"
    for step in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement")
    for unit in ("", "Unit")
)


class Calibration(NamedTuple):
    """What a microscope's file says of its axes."""

    dialect: Literal["imagej", "ome"]
    pixel_size: tuple[float, float] | None  # x, then y, in the unit that `metadata` names
    metadata: dict[str, Any]  # under tifffile's names

    def scaled(self, x: float, y: float) -> "Calibration":
        """Return this for an image of the same scene with so many times the pixels."""
        size = self.pixel_size
        return self._replace(pixel_size=size and (size[0] / x, size[1] / y))

    def as_keywords(self, axes: str) -> dict[str, Any]:
        """Return the keywords with which `tifffile.imwrite` writes it."""
        metadata = self.metadata | {"axes": axes}
        size = self.pixel_size
        if self.dialect == "imagej":
            return {"imagej": True, "metadata": metadata, "resolution": size and (1 / size[0], 1 / size[1])}
        sizes = {"PhysicalSizeX": size[0], "PhysicalSizeY": size[1]} if size else {}
        return {"ome": True, "metadata": metadata | sizes}


def calibration_of(tiff: tifffile.TiffFile) -> Calibration | None:
    """Return None for a plain TIFF, or one whose description cannot be read."""
    with contextlib.suppress(SyntaxError, LookupError, TypeError, ValueError):
        if tiff.is_ome:
            return _of_ome(tifffile.xml2dict(tiff.ome_metadata or "")["OME"])
    return _of_imagej(tiff) if tiff.is_imagej else None


def _of_ome(ome: dict[str, Any]) -> Calibration:
    pixels = _as_list(ome["Image"])[0]["Pixels"]
    metadata = {key: pixels[key] for key in _OME_KEYS if key in pixels}
    names = [channel.get("Name") for channel in _as_list(pixels.get("Channel") or [])]
    if len(names) == pixels["SizeC"] and names and None not in names:
        metadata["Channel"] = {"Name": list(map(str, names))}
    x = metadata.get("PhysicalSizeX")
    return Calibration("ome", _as_size(x, metadata.get("PhysicalSizeY", x)), metadata)


def _of_imagej(tiff: tifffile.TiffFile) -> Calibration:
    stated = tiff.imagej_metadata or {}
    metadata = {key: stated[key] for key in _IMAGEJ_KEYS if key in stated}
    for key in metadata.keys() & {"unit", "yunit", "zunit", "tunit"}:
        # The description is ASCII, with ImageJ's escapes.
        metadata[key] = "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in str(metadata[key]))
    size = None
    with contextlib.suppress(TypeError, ValueError, ZeroDivisionError):  # the tags are absent or malformed
        fractions = (tiff.pages.first.tags.valueof(f"{axis}Resolution") for axis in "XY")
        size = _as_size(*(units / pixels for pixels, units in fractions))
    is_stated = "unit" in metadata or size != (1, 1)
    return Calibration("imagej", size if is_stated else None, metadata)


def _as_size(x: Any, y: Any) -> tuple[float, float] | None:
    is_sound = all(isinstance(each, int | float) and 0 < each < math.inf for each in (x, y))
    return (float(x), float(y)) if is_sound else None


def _as_list(element: Any) -> list[Any]:
    return element if isinstance(element, list) else [element]
