"""Reads NumPy's files of plain numbers."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from taskzoo.errors import DataError
from taskzoo.io.files import unreadable

ARRAY_SUFFIXES = (".npy", ".npz")


def read_arrays(path: Path, bare_as: str) -> dict[str, Tensor]:
    """Return the arrays of a `.npz` file by name, or that of a `.npy` file under `bare_as`, in float32."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        with file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {bare_as: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return {
            name: torch.from_numpy(array.astype(np.float32, casting="same_kind"))
            for name, array in arrays.items()
        }
    except Exception:  # a damaged header or archive fails in many ways
        raise DataError(
            f"{path}: it is cut off, damaged, or not a NumPy file of plain numbers. Save it again with numpy.save."
        ) from None
