"""Bounds on what a file may ask us to allocate, checked before the memory is."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from taskzoo.errors import DataError, UserError

DEFAULTS = {
    "max_pixels": 500_000_000,  # a geostationary full disk at 0.5 km is 22,000 x 22,000
    "max_label_bytes": 2**31,  # COCO's largest label file is under 0.5 GB
}
#: How many values a config may gain when its aliases or interpolations are written out.
MAX_EXPANSION = 100_000
CHARACTERS_PER_VALUE = 100


def set_limits(max_pixels: float | None = None, max_label_bytes: float | None = None) -> None:
    """Set the limits for this process and those it starts. None means the default."""
    for name, value in zip(DEFAULTS, (max_pixels, max_label_bytes), strict=True):
        if value is None:
            os.environ.pop(_variable(name), None)
        elif isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < 2**63:
            raise UserError(f"limits.{name}={value} must be a number from 1 up, or null for the default.")
        else:
            os.environ[_variable(name)] = str(int(value))


def limit(name: str) -> int:
    """Return the value in force for one of the keys under `limits`."""
    return int(os.environ.get(_variable(name), DEFAULTS[name]))


def check_pixels(path: str | Path, height: int, width: int) -> None:
    """Refuse a size from the header of `path` that is impossible or above the limit."""
    height = int(height)  # the product of NumPy's integers could overflow
    width = int(width)
    if height < 1 or width < 1:
        raise DataError(f"{path}: its header claims {width} x {height} pixels, so the file is damaged.")
    if height * width > limit("max_pixels"):
        raise DataError(
            f"{path}: its header claims {width:,} x {height:,} pixels, more than "
            f"limits.max_pixels={limit('max_pixels')}. Raise that key if the size is real."
        )


def check_label_bytes(path: str | Path, size: int) -> None:
    """Refuse a label file or table of `size` bytes if that is above the limit."""
    if size > limit("max_label_bytes"):
        raise DataError(
            f"{path}: it holds {size:,} bytes, more than limits.max_label_bytes={limit('max_label_bytes')}. "
            "Raise that key if this is the right file."
        )


def members(value: Any) -> Iterable[Any]:
    """Return what a dict or list holds. Long text counts as several values."""
    if isinstance(value, str):
        return [None] * (len(value) // CHARACTERS_PER_VALUE)
    return value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()


def expands_too_far(
    root: Any, inside: Callable[[Any], Iterable[Any]] = members, circle: float = math.inf
) -> bool:
    """Whether `root` grows beyond the limit once each part that it shares is written out wherever it is used.

    `inside` lists a part's members, and `circle` is the size of a part that is met inside itself.
    """
    sizes: dict[int, float] = {}
    written = 1

    def size(part: Any) -> float:
        nonlocal written
        if id(part) not in sizes:
            sizes[id(part)] = circle
            parts = list(inside(part))
            written += len(parts)
            sizes[id(part)] = 1.0 + sum(map(size, parts))
        return sizes[id(part)]

    try:
        return size(root) - written > MAX_EXPANSION
    except RecursionError:
        return True


def _variable(name: str) -> str:
    # Limits are kept in the environment, because spawned loader workers inherit nothing else.
    return f"_TASKZOO_{name.upper()}"
