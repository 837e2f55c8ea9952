"""What a torch file may hold besides tensors: stand-ins that keep the data and run none of its code."""

import argparse
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np


class _Dtype:
    """Stands in for `numpy.dtype`, which would let a file ask for object arrays, that is, raw pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufcUS":
            raise ValueError(f"it holds NumPy values of type {self.dtype}, which are not plain data")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __new__(cls, *_: object) -> "_Array":
        return super().__new__(cls, (0,), np.uint8)

    def __setstate__(self, state: Any) -> None:
        version, shape, kind, is_fortran, data = state
        super().__setstate__((version, shape, kind.dtype, is_fortran, data))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _scalar(kind: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, kind.dtype)[0].item() if data else ""


def safe_globals() -> list[Any]:
    """Return the entries for `torch.serialization.safe_globals`."""
    entries: list[Any] = [argparse.Namespace, (_Dtype, "numpy.dtype"), (_Array, "numpy.ndarray")]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        entries += [(_scalar, f"{module}.scalar"), (_Array, f"{module}._reconstruct")]
    for module in ("pathlib", "pathlib._local"):
        entries += [(PurePosixPath, f"{module}.PosixPath"), (PureWindowsPath, f"{module}.WindowsPath")]
    return entries
