"""Opens and creates NetCDF files, and says why one cannot be."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from taskzoo.errors import DataError, UserError, import_extra
from taskzoo.io.files import atomic_write, unreadable
from taskzoo.io.kinds import format_of

NETCDF_SUFFIXES = (".nc", ".nc4")
#: The NetCDF and HDF5 libraries crash if two threads call them at once, as a reader and a writer would.
_LIBRARY_LOCK = threading.RLock()


def is_netcdf(file: Path) -> bool:
    return file.suffix.lower() in NETCDF_SUFFIXES


def netcdf4() -> Any:
    return import_extra("netCDF4", "netcdf", "Reading NetCDF")


@contextmanager
def created(path: Path) -> Iterator[Any]:
    library = netcdf4()
    try:
        with (
            _LIBRARY_LOCK,
            atomic_write(path) as temporary,
            library.Dataset(temporary, "w", format="NETCDF4") as dataset,
        ):
            yield dataset
    except (RuntimeError, OSError) as error:  # a full disk is an "HDF error" or "Permission denied"
        cause = getattr(error, "strerror", None) or error
        raise UserError(
            f"{path}: the winds could not be written ({cause}). See if the disk is full."
        ) from None


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    library = netcdf4()
    try:
        with _LIBRARY_LOCK, library.Dataset(path) as dataset:
            if dataset.disk_format == "NETCDF3" and path.stat().st_size < _least_classic_size(dataset):
                raise DataError(f"{path} is cut off. Copy it again from its source.")
            yield dataset
    except UserError:
        raise
    except (OSError, RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise _explain(path, error) from error


def _explain(path: Path, error: Exception) -> DataError:
    if isinstance(error, FileNotFoundError | PermissionError):
        return unreadable(path, error)
    if name := format_of(path):
        return DataError(f"{path} is {name}, not NetCDF. Unpack or convert it.")
    cause = getattr(error, "strerror", None) or error
    if not isinstance(error, OSError | RuntimeError) or "filter" in str(cause).lower():
        return DataError(
            f"{path} holds data of a kind that cannot be read ({cause}). Save it as plain numbers."
        )
    return DataError(f"{path} is cut off, damaged or not NetCDF ({cause}). Copy it again.")


def _least_classic_size(dataset: Any) -> int:
    """Add up a NetCDF-3 file's header and values, because the library reads zeros past a file's end."""
    count = 8 if dataset.data_model == "NETCDF3_64BIT_DATA" else 4
    offset = 4 if dataset.data_model == "NETCDF3_CLASSIC" else 8

    def counted(value: Any) -> int:
        size = len(value) if isinstance(value, str) else np.asarray(value).nbytes
        return count + 4 * math.ceil(size / 4)

    def attributes(owner: Any) -> int:
        return 4 + count + sum(counted(name) + 4 + counted(owner.getncattr(name)) for name in owner.ncattrs())

    size = 12 + 3 * count + sum(counted(name) + count for name in dataset.dimensions) + attributes(dataset)
    for name, variable in dataset.variables.items():
        size += counted(name) + count * (variable.ndim + 2) + attributes(variable) + 4 + offset
        size += math.prod(variable.shape) * variable.dtype.itemsize
    return size
