"""Takes values out of parsed JSON as tools really write them. Callers add the file to each DataError."""

import math
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import yaml

from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.errors import DataError
from taskzoo.io.limits import expands_too_far
from taskzoo.io.text import check_yaml_keys, parse_number, read_text

#: How tables say that a cell has no value, in lower case.
BLANKS = ("", "na", "n/a", "nan", "null", "none")


def read_yaml(file: Path) -> Any:
    """Parse YAML into dicts, lists and text, so that a keypoint named `no` or `1.10` keeps its name."""
    try:
        source = read_text(file)
        check_yaml_keys(file, yaml.compose(source, yaml.BaseLoader))
        contents = yaml.load(source, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{file}: it is not valid YAML ({' '.join(str(error).split())[:200]}).") from None
    if expands_too_far(contents):
        raise DataError(f"{file}: its aliases expand without end. Write the values out.")
    return contents


def composed(name: object) -> str:
    """Return a name with each accent joined to its letter, so that files from macOS and from elsewhere agree."""
    return normalize("NFC", str(name))


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def fields(value: Any, what: str) -> dict[str, Any]:
    """A JSON object with its keys in lower case."""
    if not isinstance(value, dict):
        raise DataError(f"{what} must be a JSON object, not {brief(value)}.")
    return {key.lower(): each for key, each in value.items()}


def sequence(value: Any, what: str) -> list[Any]:
    """A JSON list; null counts as an empty one."""
    if not isinstance(value, list | None):
        raise DataError(f"{what} must be a JSON list, not {brief(value)}.")
    return value or []


def text(value: Any, what: str) -> str:
    """A name or id, which may have been written as a number."""
    if not isinstance(value, str | int | float) or value == "":
        raise DataError(f"{what} must be text or a number, not {brief(value)}.")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def numbers(value: Any, what: str) -> Array:
    """Read a number, a list of them, or a string of them between spaces. Null in a list is NaN."""
    if isinstance(value, str):
        value = value.split()
    elif not isinstance(value, list):
        value = [] if value is None else [value]
    try:
        array = np.array(value, dtype=float)
    except (ValueError, TypeError, OverflowError):
        array = np.array([_number(each, what) for each in value])
    if array.ndim != 1:
        raise DataError(f"{what} must be a flat list of numbers, not {brief(value)}.")
    return array


def _number(value: Any, what: str) -> float:
    if value is None or isinstance(value, float):
        return math.nan if value is None else value
    if not isinstance(value, str | int):
        raise DataError(f"{what} holds {brief(value)}, which is not a number.")
    return parse_number(str(value), what)


def stated_size(entry: dict[str, Any]) -> tuple[int, int] | None:
    """An entry's (height, width), unless it gives none."""
    if "height" not in entry:
        return None
    size = np.concatenate([numbers(entry.get(key), key) for key in ("height", "width")])
    if len(size) != 2 or not (np.isfinite(size) & (size > 0)).all():
        return None
    return round(size[0]), round(size[1])
