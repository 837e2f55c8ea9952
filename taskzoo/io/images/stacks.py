"""Reads and writes the stacks of ImageJ, OME and tifffile plane by plane, so that their size does not matter."""

import contextlib
import functools
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from taskzoo.errors import DataError, UserError
from taskzoo.io.files import atomic_write, file_version
from taskzoo.io.images.calibration import Calibration, calibration_of
from taskzoo.io.images.header import BadImage
from taskzoo.io.images.levels import SAMPLED_PIXELS, Levels, Normalise, find_levels, thinned
from taskzoo.io.images.pixels import Pixels
from taskzoo.io.images.reading import CUT_OFF_ADVICE, ImageInfo, explained
from taskzoo.io.images.tiff import check_finite, depth_of, within_unit
from taskzoo.io.limits import check_pixels

TIFF_SUFFIXES = (".tif", ".tiff")
#: What holds for a whole channel of a stack is taken from this many of its planes.
SAMPLED_PLANES = 16


@dataclass(frozen=True, eq=False)
class Stack:
    """Planes are numbered as they are stored. Each channel of a hyperstack has planes of its own."""

    file: Path
    axes: str  # those that count planes, such as TZC
    shape: tuple[int, ...]  # along these
    plane: ImageInfo
    calibration: Calibration | None
    #: Where the pixels begin, and their type with its byte order, if they lie in one uncompressed block.
    block: tuple[int, np.dtype[Any]] | None
    #: Otherwise, where each plane's page is.
    pages: tuple[int, ...]

    def __len__(self) -> int:
        return math.prod(self.shape)

    def read(self, number: int) -> Pixels:
        """Return a plane's counts as H x W x (1 or 3)."""
        shape = self.plane[:3]
        with explained(f"{self.file}, plane {number}"):
            if self.block is None:
                with self.file.open("rb") as file, tifffile.TiffFile(file, is_ome=False) as tiff:
                    tiff.filehandle.seek(self.pages[number])
                    counts = tifffile.TiffPage(tiff, number).asarray(maxworkers=1)
            else:
                start, stored = self.block
                size = math.prod(shape) * stored.itemsize
                with self.file.open("rb") as file:
                    file.seek(start + number * size)
                    counts = np.frombuffer(file.read(size), stored)
            counts = counts.reshape(shape).astype(self.plane.dtype)
            check_finite(counts)
        return counts

    def read_in_range(self, number: int) -> Pixels:
        """As `read`, but floats must lie in 0..1."""
        with explained(str(self.file)):
            return within_unit(self.read(number))

    def channel_of(self, number: int) -> int:
        return int(np.unravel_index(number, self.shape)[self.axes.index("C")]) if "C" in self.axes else 0

    def position_of(self, number: int) -> int:
        """Return the plane's number among those of its channel."""
        place = np.unravel_index(number, self.shape)
        kept = [index for index, axis in enumerate(self.axes) if axis != "C"]
        return sum(int(place[i]) * math.prod(self.shape[j] for j in kept if j > i) for i in kept)

    def with_neighbours(self, number: int, reach: int) -> list[int]:
        """Return a plane's number, and then those of the `reach` planes before and after it, nearest first.

        They lie along Z, or else in time. Beyond an end, the last plane stands in.
        """
        if not (others := self.axes.replace("C", "")):
            return [number] * (1 + 2 * reach)
        axis = self.axes.index("Z" if "Z" in others else others[-1])
        stride, length = math.prod(self.shape[axis + 1 :]), self.shape[axis]
        at = number // stride % length
        steps = [0, *(sign * distance for distance in range(1, reach + 1) for sign in (-1, 1))]
        return [number + (min(max(at + step, 0), length - 1) - at) * stride for step in steps]

    def sampled_planes(self, channel: int) -> list[int]:
        """Return the numbers of a few evenly spread planes of a channel."""
        numbers = np.arange(len(self)).reshape(self.shape)
        numbers = (numbers.take(channel, self.axes.index("C")) if "C" in self.axes else numbers).ravel()
        return list(numbers[:: math.ceil(len(numbers) / SAMPLED_PLANES)].tolist())

    def levels(self, number: int, normalise: Normalise) -> Levels | None:
        """Return the levels that a plane shares with its whole channel, so that an empty one stays dark."""
        return _levels(self, self.channel_of(number), normalise)


@functools.lru_cache(maxsize=4096)
def _levels(stack: Stack, channel: int, normalise: Normalise) -> Levels | None:
    if normalise == "range":
        return None
    planes = map(stack.read, stack.sampled_planes(channel))
    sample = np.concatenate([thinned(each, SAMPLED_PIXELS // 4).copy() for each in planes])
    levels = find_levels(sample, normalise)
    # Planes that were not sampled may leave 0..1, which must not stop a stack halfway.
    return Levels.of_type(sample.dtype) if levels is None and sample.dtype.kind == "f" else levels


def probe_stack(file: Path) -> Stack | None:
    """Describe a stack from its headers. Return None for any other file, which `probe_image` then judges."""
    if file.suffix.lower() not in TIFF_SUFFIXES:
        return None
    try:
        version = file_version(file)
    except DataError:  # it is gone, or only in memory
        return None
    return _probe(file, version)


@functools.lru_cache(maxsize=4096)
def _probe(file: Path, _version: tuple[int, ...]) -> Stack | None:
    with contextlib.ExitStack() as opened, explained(str(file)):
        try:
            stream = opened.enter_context(file.open("rb"))
            tiff = opened.enter_context(tifffile.TiffFile(stream, name=file.name, _multifile=False))
        except Exception:
            return None
        if not (tiff.pages and (tiff.is_imagej or tiff.is_ome or tiff.is_shaped)):
            return None
        series, page = tiff.series[0], tiff.pages.first
        stated = (tiff.imagej_metadata or {}).get("images", 1)
        count = series.size // max(1, page.size)
        if max(count, stated) < 2 or page.imagedepth > 1:
            return None
        if len(tiff.series) > 1:
            raise BadImage(f"it holds {len(tiff.series)} series of images. Save each as its own file")
        if count < stated and not tiff.is_ome:
            raise BadImage(CUT_OFF_ADVICE)
        is_rgb = (
            page.axes == "YXS" and page.samplesperpixel == 3 and page.photometric == tifffile.PHOTOMETRIC.RGB
        )
        if not (page.axes == "YX" or is_rgb) or page.bitspersample < 8 or not series.axes.endswith(page.axes):
            raise BadImage("its planes are neither grey nor plain RGB. Save it as a hyperstack of channels")
        check_pixels(file, page.imagelength, page.imagewidth)
        plane = ImageInfo(page.imagelength, page.imagewidth, page.samplesperpixel, depth_of(page), False, 1)
        outer = slice(-page.ndim)
        layout = _layout(tiff, series)
        return Stack(file, series.axes[outer], series.shape[outer], plane, calibration_of(tiff), *layout)


def _layout(
    tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries
) -> tuple[tuple[int, np.dtype[Any]] | None, tuple[int, ...]]:
    """Return a stack's `block` and `pages`, having checked that the file holds all of them."""
    if (start := series.dataoffset) is not None:
        if start + series.nbytes > tiff.filehandle.size:
            raise BadImage(CUT_OFF_ADVICE)
        return (start, series.dtype.newbyteorder(tiff.byteorder)), ()
    pages = [page for page in series if page is not None]
    if len(pages) * tiff.pages.first.size != series.size:
        raise BadImage("some of its planes are cut off, or in other files. Save the whole stack as one file")
    if max(page.dataoffsets[-1] + page.databytecounts[-1] for page in pages) > tiff.filehandle.size:
        raise BadImage(CUT_OFF_ADVICE)
    return None, tuple(page.offset for page in pages)


class StackWriter:
    """Writes a stack like `source`, whose planes are `scale` times as large. The file appears once it is whole."""

    def __init__(self, path: Path, source: Stack, scale: int) -> None:
        self.path = path
        self.source = source
        self.scale = scale
        self._open = contextlib.ExitStack()
        self._file: Any = None

    def write(self, plane: Pixels) -> None:
        """Add the next H x W x (1 or 3) plane."""
        try:
            self._file = self._file or self._begin(plane)
            self._file.write(np.ascontiguousarray(plane).data)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"{self.path}: the stack could not be written ({error.strerror or error})."
            ) from None

    def _begin(self, plane: Pixels) -> Any:
        """Have tifffile lay out an empty stack, and return the file at the place of its pixels."""
        is_rgb = plane.shape[2] == 3
        axes = self.source.axes + ("YXS" if is_rgb else "YX")
        keywords = {"metadata": {"axes": axes}, "ome": False}
        if calibration := self.source.calibration:
            keywords |= calibration.scaled(self.scale, self.scale).as_keywords(axes)
        temporary = self._open.enter_context(atomic_write(self.path, durable=False))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*truncating ImageJ")  # above 4 GB, as ImageJ itself does
            place = tifffile.imwrite(
                temporary,
                shape=(*self.source.shape, *plane.shape[: 3 if is_rgb else 2]),
                dtype=plane.dtype,
                photometric="rgb" if is_rgb else "minisblack",
                returnoffset=True,
                **keywords,  # type: ignore[arg-type]
            )
        assert place is not None
        file = self._open.enter_context(temporary.open("r+b"))
        file.seek(place[0])
        return file

    def finish(self) -> None:
        self._open.close()

    def discard(self) -> None:
        with contextlib.suppress(OSError), self._open:
            raise InterruptedError  # on which `atomic_write` removes the file
