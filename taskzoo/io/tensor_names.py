"""Picks, counts and rewrites the dotted names of a state dict. It imports no torch."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

ValueT = TypeVar("ValueT")


def under(prefix: str, state: Mapping[str, ValueT]) -> dict[str, ValueT]:
    """Return the entries whose names start with `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def count_numbered(names: Iterable[str], prefix: str) -> int:
    """Return how many numbered modules lie under `prefix`."""
    return len({match[1] for name in names if (match := re.match(rf"{re.escape(prefix)}\.(\d+)\.", name))})


def renamed(state: Mapping[str, ValueT], rules: Iterable[tuple[str, str]]) -> dict[str, ValueT]:
    """Rewrite every name by each rule in turn. A rule is a pattern and its replacement, as for `re.sub`."""
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return dict(state)
