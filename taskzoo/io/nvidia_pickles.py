"""Reads the `.pkl` snapshots of NVIDIA's StyleGAN code as plain data.

Each module in such a file carries its own Python source, which NVIDIA's loader runs. Here every name that the pickle
may call has a stand-in, and a module comes back as the dict that describes it.
"""

import io
import math
import pickle
import pickletools
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.errors import UserError

#: What `torch.save` wrote first before torch 1.6. Such a file may mention NVIDIA's modules, but is no snapshot.
TORCH_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
NUMPY_NAMES = re.compile(r"numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))")
TENSORFLOW_NAMES = ("dnnlib.tflib.network.Network", "tfutil.Network")
NAME_SHOWN = 100


def is_nvidia_pickle(start: bytes) -> bool:
    """Tell by the first bytes of a pickle."""
    return TORCH_MAGIC not in start[:32] and bool(
        re.search(rb"dnnlib|torch_utils\.persistence|tfutil", start)
    )


def read_nvidia_pickle(path: Path) -> dict[str, Any]:
    """Return the snapshot's entries. A module is a dict whose `state` has its attributes, tensors and children."""
    data = path.read_bytes()
    try:
        _check_memo(data)
        with warnings.catch_warnings(action="ignore"):
            contents = _Unpickler(io.BytesIO(data)).load()
    except UserError as refusal:
        raise UserError(f"{path}: {refusal}") from None
    except Exception:  # damaged bytes make the unpickler raise nearly anything
        raise UserError(
            f"{path}: this NVIDIA pickle is cut off or damaged. Download or copy it again."
        ) from None
    if not isinstance(contents, dict):
        raise UserError(
            f"{path}: it is not a snapshot of stylegan2-ada-pytorch, which holds a dict with G_ema."
        )
    return contents


def _check_memo(data: bytes) -> None:
    """The unpickler makes room for as many objects as an index says, and a damaged one can say billions."""
    with warnings.catch_warnings(action="ignore"):
        for opcode, index, position in pickletools.genops(data):
            if opcode.name.endswith("PUT") and (index or 0) > (position or 0):
                raise pickle.UnpicklingError


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever it is given, so each stand-in is a new object.
        named = f"{module}.{name}"
        if named in _FUNCTIONS:
            return lambda *arguments: _FUNCTIONS[named](*arguments)
        if named == "dnnlib.util.EasyDict":
            return type("EasyDict", (dict,), {})
        if NUMPY_NAMES.fullmatch(named):
            return type("Ignored", (), {"__init__": _ignore, "__setstate__": _ignore})
        if named in TENSORFLOW_NAMES:
            raise UserError(
                "it is an NVIDIA StyleGAN pickle for TensorFlow, which is not supported. If you trust it, convert "
                "it with legacy.py of NVlabs/stylegan2-ada-pytorch, and name the .pkl that this writes."
            )
        raise UserError(
            f"loading it would run code ({named[:NAME_SHOWN]!a}) that is no part of a stylegan2-ada-pytorch "
            "snapshot, so it is refused. It is damaged, altered, or from another project."
        )


def _ignore(*_: object) -> None:
    """Takes NumPy's values, none of which a generator needs."""


def _load_storage(data: bytes) -> Tensor:
    """Return a storage's values as a flat tensor. Torch's own function would run any pickle that `data` holds."""
    try:
        storage = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            "one of its tensors is damaged, or is a nested pickle that could run code, so it is refused."
        ) from None
    if not isinstance(storage, torch.TypedStorage) or storage.untyped().nbytes() > len(data):
        raise pickle.UnpicklingError
    return torch.empty(0, dtype=storage.dtype).set_(storage.untyped())


def _view(values: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: object) -> Tensor:
    last = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    count = math.prod(size)
    if min((offset, *size, *stride)) < 0 or count > values.numel() or (count and last >= values.numel()):
        raise UserError("one of its tensors reaches beyond its storage, so it is damaged or altered.")
    return values.as_strided(size, stride, offset)


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "torch_utils.persistence._reconstruct_persistent_obj": lambda description: description,
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "torch.storage._load_from_bytes": _load_storage,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}
