"""Opens a DICOM file in any transfer syntax, and has pydicom decode its stored values one frame at a time."""

import contextlib
import functools
import io
import logging
import os
import re
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from taskzoo.errors import DataError, UserError, import_extra
from taskzoo.io.dicom import plugin
from taskzoo.io.files import file_version, name_impostor, unreadable
from taskzoo.io.kinds import DICOM_START, START_BYTES, name_format
from taskzoo.io.limits import check_pixels

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
MOST_FRAMES = 10**6
COLOURS = ("Red", "Green", "Blue")
DETECTOR_SPACINGS = ("ImagerPixelSpacing", "NominalScannedPixelSpacing", "ImagePlanePixelSpacing")
_SHARED, _PER_FRAME = "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"
_FIELDS = (
    *("Rows", "Columns", "SamplesPerPixel", "PlanarConfiguration", "PhotometricInterpretation"),
    *("BitsAllocated", "BitsStored", "PixelRepresentation", "PixelPaddingValue", "PixelPaddingRangeLimit"),
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths", _SHARED, _PER_FRAME),
    *("NumberOfFrames", "FrameTime", "FrameTimeVector", "CineRate", "RecommendedDisplayFrameRate"),
    *("PixelSpacing", "SequenceOfUltrasoundRegions", *DETECTOR_SPACINGS),
    *("Modality", "PixelSpacingCalibrationType", "PixelAspectRatio"),
    *("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    *("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence", "PresentationLUTShape"),
    *(f"{colour}PaletteColorLookupTable{part}" for colour in COLOURS for part in ("Descriptor", "Data")),
    *(f"Segmented{colour}PaletteColorLookupTableData" for colour in COLOURS),
)
#: The colour spaces that pydicom hands back as they are stored.
_UNCONVERTED = ("YBR_PARTIAL_422", "YBR_PARTIAL_420", "HSV", "ARGB", "CMYK")
#: Warning filters and a logger's level belong to the process, so one thread at a time may change them.
_QUIET = threading.RLock()


def is_dicom(path: str | Path) -> bool:
    """Tell whether a file is named as DICOM or, as scanners often give no suffix, begins as it does."""
    if str(path).lower().endswith(DICOM_SUFFIXES):
        return True
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return bool(re.match(DICOM_START, file.read(START_BYTES), re.DOTALL))
    return False


@dataclass(frozen=True, eq=False)
class DicomFile:
    """A file's fields about its pixels, and the way to those."""

    path: str
    header: Any
    frames: int
    #: Where the pixel data begins, in the file or else in `inflated`.
    offset: int
    inflated: bytes | None
    decoders: list[Any]
    options: dict[str, Any]

    def stored(self, number: int) -> NDArray[Any]:
        """Return a frame's values, H x W or H x W x 3. pydicom turns YBR into RGB."""
        for decoder in self.decoders[:-1]:
            with contextlib.suppress(RuntimeError):
                return self._decode(decoder, number)
        return self._decode(self.decoders[-1], number)

    def _decode(self, decoder: Any, number: int) -> NDArray[Any]:
        with io.BytesIO(self.inflated) if self.inflated else open(self.path, "rb") as file:
            file.seek(self.offset)
            values: NDArray[Any] = decoder.as_array(file, index=number, **self.options)[0]
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    def holder(self, macro: str, number: int = 0) -> Any:
        """Return what holds a frame's fields: its own functional group, the shared one, or else the header."""
        groups = [
            *(self.header.get(_PER_FRAME) or ())[number : number + 1],
            *(self.header.get(_SHARED) or ()),
        ]
        return next((group.get(macro)[0] for group in groups if group.get(macro)), self.header)

    def holders(self, macro: str) -> list[Any]:
        """Return the `holder` of each frame, or the one that they share."""
        return [self.holder(macro, number) for number in range(len(self.header.get(_PER_FRAME) or ()) or 1)]


def numbers(holder: Any, name: str) -> NDArray[np.float64]:
    """Return a field that may hold no, one or several numbers."""
    value = holder.get(name)
    return np.atleast_1d(np.array([] if value in (None, "") else value, dtype=float))


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[DicomFile]:
    """Yield the file, and replace pydicom's warnings and errors, which may quote a field's value."""
    import_extra("pydicom", "dicom", f"Reading {path}")
    logger = logging.getLogger("pydicom")
    try:
        with _QUIET, warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as undo:
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
            yield _open(str(path), file_version(path))
    except UserError:
        raise
    except Exception as error:  # damaged bytes make the parser raise nearly anything
        if isinstance(error, OSError) and error.errno:
            raise unreadable(path, error) from None
        raise _damaged(path, type(error).__name__) from None


def _damaged(path: str | Path, cause: str) -> DataError:
    return DataError(f"{path}: the DICOM file is damaged or cut off ({cause}). Copy or export it again.")


@functools.lru_cache(maxsize=16)
def _open(path: str, _version: tuple[int, ...]) -> DicomFile:
    from pydicom import dcmread
    from pydicom.datadict import keyword_for_tag
    from pydicom.pixels.utils import as_pixel_options, get_expected_length

    with open(path, "rb") as file:
        _check_start(path, file.read(START_BYTES))
        file.seek(0)
        header: Any = dcmread(file, stop_before_pixels=True, force=True, specific_tags=list(_FIELDS))
        syntax = _transfer_syntax(path, header)
        source = header.buffer if syntax.is_deflated else file
        element = _pixel_element(source, header)
        size = source.seek(0, os.SEEK_END)
    if not header.get("Rows") or "PixelData" not in keyword_for_tag(element.tag if element else 0):
        if header.get("Rows") and header.get("BitsAllocated"):
            raise DataError(f"{path}: it ends before its pixels. Copy or export it again, with them.")
        raise DataError(f"{path}: this DICOM file holds no image. Leave it out.")
    check_pixels(path, header.Rows, header.Columns)
    frames = int(header.get("NumberOfFrames") or 1)
    if not 1 <= frames <= MOST_FRAMES:
        raise _damaged(path, f"its header claims {frames:,} frames")
    if not syntax.is_encapsulated and min(element.length, size - element.value_tell) < get_expected_length(
        header
    ):
        raise _damaged(path, "it has fewer pixels than its header says")
    decoders = _decoders(path, syntax)
    _check_colours(path, header)
    options = as_pixel_options(header, pixel_keyword=keyword_for_tag(element.tag), pixel_vr=element.VR)
    if syntax in plugin.INTERLEAVED:  # whatever the header says
        options["planar_configuration"] = 0
    inflated = header.buffer.getvalue() if syntax.is_deflated else None
    return DicomFile(path, header, frames, element.value_tell, inflated, decoders, options)


def _check_start(path: str, start: bytes) -> None:
    if cause := name_impostor(start):
        raise DataError(f"{path}: {cause}.")
    if not re.match(DICOM_START, start, re.DOTALL):
        kind = name_format(start) or "without the header of a DICOM file"
        raise DataError(f"{path}: it is {kind}. Correct its name, or export it again as DICOM.")


def _transfer_syntax(path: str, header: Any) -> Any:
    """Return the stated transfer syntax, or for old files that state none, the one that pydicom has detected."""
    from pydicom import uid

    is_implicit, is_little = header.original_encoding
    explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
    syntax = header.file_meta.get("TransferSyntaxUID") or (
        uid.ImplicitVRLittleEndian if is_implicit else explicit
    )
    if not syntax.is_transfer_syntax:
        raise DataError(f"{path}: pydicom does not know its transfer syntax. Export it uncompressed.")
    header.file_meta.TransferSyntaxUID = syntax
    return syntax


def _pixel_element(source: BinaryIO, header: Any) -> Any:
    """Return the element that the header stopped at, without its value. Compressed frames that are cut off raise."""
    from pydicom.filereader import data_element_generator

    is_implicit, is_little = header.original_encoding
    return next(data_element_generator(source, is_implicit, is_little, defer_size=0), None)


def _decoders(path: str, syntax: Any) -> list[Any]:
    """Return pydicom's decoder if it has a plugin installed, and then ours."""
    from pydicom.pixels.decoders.base import Decoder, get_decoder

    decoders = []
    with contextlib.suppress(NotImplementedError):
        decoders += [decoder] if (decoder := get_decoder(syntax)).is_available else []
    if plugin.is_available(syntax):
        decoders.append(Decoder(syntax))
        decoders[-1].add_plugin("imagecodecs", (plugin.__name__, "decode_frame"))
    if not decoders:
        raise DataError(
            f"{path}: pydicom has no decoder for {syntax.name}. Export it uncompressed, or as MP4."
        )
    return decoders


def _check_colours(path: str, header: Any) -> None:
    space = header.PhotometricInterpretation
    if space in _UNCONVERTED or (space.startswith("YBR_FULL") and header.BitsAllocated > 8):
        kind = space if space in _UNCONVERTED else "YBR of more than 8 bits"
        raise DataError(f"{path}: pydicom does not convert {kind} to RGB. Export it as RGB.")
