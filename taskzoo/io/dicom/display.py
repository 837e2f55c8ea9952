"""Turns a DICOM frame's stored values into what a viewer shows, by its palette, tables and window."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from taskzoo.io.dicom.file import COLOURS, DicomFile, numbers, opened
from taskzoo.io.files import file_version
from taskzoo.io.images import Pixels

_RESCALE, _VIEW = "PixelValueTransformationSequence", "FrameVOILUTSequence"


def read_dicom(path: str | Path, number: int = 0) -> Pixels:
    """Return the frame with this `number` as a viewer shows it: H x W x (1 or 3), in 8 or 16 bits or in 0..1."""
    with opened(path) as file:
        header, stored = file.header, file.stored(number)
        if header.PhotometricInterpretation == "PALETTE COLOR":
            return _coloured(file, stored)
        fills_type = stored.dtype in (np.uint8, np.uint16) and header.BitsStored == 8 * stored.itemsize
        if stored.ndim == 3:
            return (
                stored if fills_type else (stored / (2**header.BitsStored - 1)).clip(0, 1).astype(np.float32)
            )
        if fills_type and stored.itemsize == 1 and not _is_mapped(file, number):
            grey = stored
        elif stored.itemsize <= 2:  # a frame has fewer levels than pixels
            levels, places = _levels(stored)
            grey = _shown(file, number, levels).take(places)
        else:
            grey = _shown(file, number, stored)
        if (
            header.PhotometricInterpretation == "MONOCHROME1"
            or header.get("PresentationLUTShape") == "INVERSE"
        ):
            grey = (255 if grey.dtype == np.uint8 else 1) - grey
        return grey[..., None]


def _levels(stored: NDArray[Any]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the integers from a frame's least to its greatest, and each pixel's place among them."""
    least = np.int32(stored.min())
    return np.arange(least, int(stored.max()) + 1, dtype=np.int32), stored - least


def _entries(file: DicomFile, descriptor: Sequence[int], data: bytes | Sequence[int]) -> NDArray[Any]:
    """Return a lookup table. pydicom ignores a palette's byte order, and miscounts tables of 8 bits."""
    count = descriptor[0] or 2**16
    if not isinstance(data, bytes):
        return np.array(data, np.uint16)
    words = np.frombuffer(data, "<u2" if file.header.original_encoding[1] else ">u2").astype("<u2")
    return (words if len(words) >= count else words.view(np.uint8))[:count]


def _look_up(file: DicomFile, table: Any, values: NDArray[Any]) -> NDArray[Any]:
    places = np.rint(values).astype(np.int64) - table.LUTDescriptor[1]
    return np.asarray(_entries(file, table.LUTDescriptor, table.LUTData).take(places, mode="clip"))


def _coloured(file: DicomFile, stored: NDArray[Any]) -> Pixels:
    from pydicom.pixels.processing import apply_color_lut

    count, first, _ = descriptor = file.header.RedPaletteColorLookupTableDescriptor
    tables = [file.header.get(f"{colour}PaletteColorLookupTableData") for colour in COLOURS]
    if all(tables):
        colours = np.stack([_entries(file, descriptor, table) for table in tables], axis=1)
    else:  # they are segmented
        colours = apply_color_lut(first + np.arange(count or 2**16), file.header)[:, :3]
    if colours.max() < 256:  # some scanners keep 8-bit colours in words of 16
        colours = colours.astype(np.uint8)
    return np.asarray(colours.take(stored - np.int32(first), axis=0, mode="clip"))


def _is_mapped(file: DicomFile, number: int) -> bool:
    """Tell whether the header asks for other grey levels than the stored ones."""
    rescale, view = file.holder(_RESCALE, number), file.holder(_VIEW, number)
    tables = rescale.get("ModalityLUTSequence") or view.get("VOILUTSequence")
    return bool(tables or view.get("WindowWidth") or (numbers(rescale, "RescaleSlope") < 0).any())


def _measured(file: DicomFile, number: int, stored: NDArray[Any]) -> NDArray[Any]:
    """Return stored values in the modality's unit, such as Hounsfield's."""
    rescale = file.holder(_RESCALE, number)
    if tables := rescale.get("ModalityLUTSequence"):
        return _look_up(file, tables[0], stored).astype(float)
    slope, intercept = float(rescale.get("RescaleSlope") or 1), float(rescale.get("RescaleIntercept") or 0)
    return np.asarray(stored * slope + intercept, float)


def _shown(file: DicomFile, number: int, stored: NDArray[Any]) -> Pixels:
    """Return stored values in 0..1: through the first window or else the first table, or over the file's range."""
    from pydicom.pixels.processing import apply_windowing

    values, view = _measured(file, number, stored), file.holder(_VIEW, number)
    if window := _window(view):
        shown = apply_windowing(values, window)
    elif tables := view.get("VOILUTSequence"):
        shown = _look_up(file, tables[0], values) / (2 ** tables[0].LUTDescriptor[2] - 1)
    else:
        black, white = _range(file.path, file_version(file.path))
        shown = (values - black) / (white - black or 1)
    return np.asarray(np.nan_to_num(shown).clip(0, 1), np.float32)


def _window(view: Any) -> Any:
    """Return the first window as pydicom takes it, with an output from 0 to 1. None if there is none."""
    from pydicom import Dataset

    centres, widths = numbers(view, "WindowCenter"), numbers(view, "WindowWidth")
    function = view.get("VOILUTFunction")
    function = function if function in ("LINEAR_EXACT", "SIGMOID") else "LINEAR"
    if not (len(centres) and len(widths) and widths[0] > (1 if function == "LINEAR" else 0)):
        return None
    window: Any = Dataset()
    window.update({"PhotometricInterpretation": "MONOCHROME2", "BitsStored": 1, "PixelRepresentation": 0})
    window.update({"WindowCenter": centres[0], "WindowWidth": widths[0], "VOILUTFunction": function})
    return window


@functools.lru_cache(maxsize=4096)
def _range(path: str, _version: tuple[int, ...]) -> tuple[float, float]:
    """Return the least and the greatest value of all frames, since any one may be blank. Padding does not count."""
    ends: list[float] = []
    with opened(path) as file:
        padding = [
            *numbers(file.header, "PixelPaddingValue"),
            *numbers(file.header, "PixelPaddingRangeLimit"),
        ]
        for number in range(file.frames):
            stored = file.stored(number)
            is_padding = (stored >= min(padding, default=np.inf)) & (stored <= max(padding, default=-np.inf))
            values = _measured(file, number, stored[np.isfinite(stored) & ~is_padding])
            ends += [values.min(), values.max()] if values.size else []
    return float(min(ends, default=0)), float(max(ends, default=1))
