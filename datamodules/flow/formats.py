"""Flow files: Middlebury's .flo, PFM, KITTI's 16-bit PNG and Spring's .flo5. In memory, unknown flow is NaN."""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskzoo.datamodules.flow.batch import Floats
from taskzoo.errors import DataError, import_extra
from taskzoo.io.files import atomic_write, name_impostor, unreadable
from taskzoo.io.images import probe_image, read_pixels
from taskzoo.io.kinds import START_BYTES, name_format
from taskzoo.io.limits import check_pixels

FLOW_SUFFIXES = (".flo", ".pfm", ".png")
FLO5 = ".flo5"
FLO_MAGIC = b"PIEH"
UNKNOWN_ABOVE = 1e9
_PFM_HEADER = re.compile(rb"P([Ff])\s+(\d{1,10})\s+(\d{1,10})\s+([-+.\deE]{1,30})[ \t]*\r?\n")


class _Raster(NamedTuple):
    """Where a .flo or PFM file keeps its floats."""

    height: int
    width: int
    channels: int
    offset: int
    dtype: str
    bottom_up: bool


def probe_flow(path: Path) -> tuple[int, int]:
    """Return a flow file's height and width from its header, refusing one that is cut off."""
    if path.suffix.lower() == FLO5:
        with _flo5(path) as stored:
            return stored.shape[0], stored.shape[1]
    raster = _read_header(path)
    if raster is not None:
        return raster.height, raster.width
    info = probe_image(path)
    if info.channels != 3 or np.dtype(info.dtype) != np.uint16:
        raise DataError(
            f"{path} is not a KITTI flow file, which is a 16-bit colour PNG. "
            "It may be a picture of the flow, or have been saved again in 8 bits."
        )
    return info.height, info.width


def read_flow(path: Path) -> Floats:
    """Return the H x W x 2 flow of a .flo5 file, or of one in another format, whatever its suffix says."""
    if path.suffix.lower() == FLO5:
        with _flo5(path) as stored:
            return np.asarray(stored[()], np.float32)
    raster = _read_header(path)
    if raster is None:
        probe_flow(path)
        pixels = read_pixels(path)
        flow: Floats = (pixels[..., :2].astype(np.float32) - np.float32(32768)) / np.float32(64)
        known = pixels[..., 2] > 0
    else:
        with path.open("rb") as file:
            file.seek(raster.offset)
            stored = np.empty(raster[:3], raster.dtype)
            file.readinto(stored.data)
        flow = np.ascontiguousarray(stored[:: -1 if raster.bottom_up else 1, :, :2], np.float32)
        if flow.min() >= -UNKNOWN_ABOVE and flow.max() <= UNKNOWN_ABOVE:  # far quicker than a mask
            return flow
        known = (np.abs(flow[..., 0]) <= UNKNOWN_ABOVE) & (np.abs(flow[..., 1]) <= UNKNOWN_ABOVE)
    flow[~known] = np.nan
    return flow


def write_flo(path: Path, flow: Floats) -> None:
    """Write H x W x 2 flow in Middlebury's format."""
    height, width, _ = flow.shape
    with atomic_write(path, durable=False) as temporary, temporary.open("wb") as file:
        file.write(FLO_MAGIC + struct.pack("<ii", width, height))
        # NumPy's own `tofile` can overlook a full disk.
        file.write(np.ascontiguousarray(np.where(np.isfinite(flow), flow, 10 * UNKNOWN_ABOVE), "<f4").data)


@contextmanager
def _flo5(path: Path) -> Iterator[Any]:
    """Yield the one array of a .flo5 file, which is HDF5."""
    h5py = import_extra("h5py", "hdf5", f"Reading {path}")
    try:
        with h5py.File(path, "r") as file:
            # A link or a virtual data set would have the library open other files.
            is_own = isinstance(file.get("flow", getlink=True), h5py.HardLink)
            stored: Any = file["flow"] if is_own else None
            is_flow = isinstance(stored, h5py.Dataset) and stored.ndim == 3 and stored.shape[2] == 2
            if not is_flow or stored.is_virtual or stored.external:
                raise DataError(f"{path} is not a .flo5 file: it must hold an H x W x 2 array called flow.")
            check_pixels(path, *stored.shape[:2])
            yield stored
    except OSError as error:
        raise DataError(f"{path} is cut off, damaged or not HDF5 ({error}). Copy it again.") from None


def _read_header(path: Path) -> _Raster | None:
    """Describe a .flo or PFM file and check its length. Return None for a PNG."""
    try:
        with path.open("rb") as file:
            head = file.read(START_BYTES)
            size = path.stat().st_size
    except OSError as error:
        raise unreadable(path, error) from None
    if head.startswith(b"\x89PNG"):
        return None
    if head.startswith(FLO_MAGIC) and len(head) >= 12:
        width, height = struct.unpack_from("<ii", head, len(FLO_MAGIC))
        raster = _Raster(height, width, 2, 12, "<f4", bottom_up=False)
    elif match := _PFM_HEADER.match(head):
        raster = _pfm_raster(path, match)
    elif name := name_format(head):
        raise DataError(f"{path}: it is {name}, which is not read as flow. Convert it to .flo.")
    else:
        cause = name_impostor(head) or "it has no .flo, PFM or PNG header. Copy it again from its source"
        raise DataError(f"{path}: {cause}.")
    shape = f"{raster.width} x {raster.height}"
    check_pixels(path, raster.height, raster.width)
    expected = raster.offset + 4 * math.prod(raster[:3])
    if size != expected:
        raise DataError(
            f"{path} is {'cut off' if size < expected else 'damaged'}: {shape} pixels of flow take "
            f"{expected} bytes, but it has {size}. Copy it again from its source."
        )
    return raster


def _pfm_raster(path: Path, header: re.Match[bytes]) -> _Raster:
    if header[1] == b"f":
        raise DataError(f"{path} is a one-channel PFM, such as a disparity map. Flow needs three channels.")
    try:
        scale = float(header[4])
    except ValueError:
        scale = 0.0
    if scale == 0:
        raise DataError(f"{path} is damaged: its PFM header gives no byte order. Copy it again.")
    dtype = "<f4" if scale < 0 else ">f4"
    return _Raster(int(header[3]), int(header[2]), 3, header.end(), dtype, bottom_up=True)
