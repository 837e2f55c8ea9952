"""Checked access to the JSON files that describe a published diffusion model."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from taskzoo.errors import UserError

T = TypeVar("T")

KINDS = {dict: "an object", list: "a list", bool: "true or false", float: "a number", str: "text"}
#: Above any real width, side or schedule, and low enough that a damaged file cannot ask for all memory.
LARGEST_COUNT = 1_000_000


class Fields:
    """One object of a JSON file, whose getters name the file and key of a wrong value."""

    def __init__(self, values: object, file: Path, defaults: Mapping[str, Any] | None = None) -> None:
        if not isinstance(values, dict):
            raise UserError(f"{file} is not a diffusion configuration: it should hold a JSON object.")
        self.values = {**(defaults or {}), **values}
        self.file = file

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[T]) -> T:
        if key not in self.values:
            raise UserError(f"{self.file} is not a whole diffusion configuration: it lacks the key {key}.")
        value: Any = _as_number(self.values[key]) if kind is float else self.values[key]
        if not isinstance(value, kind):
            raise self._wrong(key, KINDS[kind])
        return value

    def section(self, key: str) -> "Fields":
        return Fields(self.get(key, dict), self.file)

    def count(self, key: str) -> int:
        return self._as_count(key, self.get(key, float))

    def counts(self, key: str) -> list[int]:
        return [self._as_count(key, _as_number(value)) for value in self.get(key, list)]

    def choice(self, key: str, *options: Any) -> int:
        """Return which of `options` the file has."""
        value = self.values.get(key)
        if value not in options:
            readable = " or ".join(map(str, options))
            raise UserError(f"{self.file}: {key} is {str(value)[:80]}, and only {readable} can be read.")
        return options.index(value)

    def size(self, key: str) -> int | list[int]:
        if not isinstance(self.values.get(key), list):
            return self.count(key)
        sides = self.counts(key)
        if len(sides) != 2:
            raise self._wrong(key, "[height, width]")
        return sides

    def _as_count(self, key: str, value: float | None) -> int:
        if value is None or not value.is_integer() or not 1 <= value <= LARGEST_COUNT:
            raise self._wrong(key, f"made of whole numbers from 1 to {LARGEST_COUNT:,}")
        return int(value)

    def _wrong(self, key: str, expected: str) -> UserError:
        return UserError(f"{self.file}: {key} is {str(self.values[key])[:60]}, and should be {expected}.")


def _as_number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
