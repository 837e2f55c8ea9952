"""Plain nested dicts, which a config is until it has been checked."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_FENCE = "\ue000"  # from Unicode's private range
_FENCED = re.compile(f"{_FENCE}([0-9a-f]*){_FENCE}")


def select(config: Mapping[str, Any], key: str, default: Any = None) -> Any:
    node: Any = config
    for part in key.split("."):
        if isinstance(node, list) and part.isdigit() and int(part) < len(node):
            node = node[int(part)]
        elif isinstance(node, Mapping) and part in node:
            node = node[part]
        else:
            return default
    return node


def contains(config: Mapping[str, Any], key: str) -> bool:
    return select(config, key, ...) is not ...


def is_under(key: str, section: str) -> bool:
    """Whether `key` is `section` itself, or one of its entries."""
    return f"{key}.".startswith(f"{section}.")


def assign(config: Config, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for part in parents:
        if not isinstance(config.get(part), dict):
            config[part] = {}
        config = config[part]
    config[last] = value


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def is_same_value(one: Any, other: Any) -> bool:
    """A side stands for a square."""
    one, other = (list(each) if isinstance(each, tuple) else each for each in (one, other))
    return one in (other, [other] * 2) or [one] * 2 == other


def merged(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: merged(below.get(key), value) for key, value in above.items()}


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of `value` with `change` applied to its strings, at any depth."""
    if isinstance(value, Mapping):
        return {key: map_text(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def as_text(value: Any) -> Any:
    """Hide from OmegaConf the strings that it would take for an interpolation or a missing value."""

    def fence(text: str) -> str:
        is_plain = text != "???" and "${" not in text
        return text if is_plain else _FENCE + text.encode(errors="surrogatepass").hex() + _FENCE

    return map_text(value, fence)


def revealed(value: Any) -> Any:
    """Undo `as_text`, also where an interpolation has put the text inside another."""

    def decode(match: re.Match[str]) -> str:
        return bytes.fromhex(match[1]).decode(errors="surrogatepass")

    return map_text(value, lambda text: _FENCED.sub(decode, text))


def link_target(value: object) -> str | None:
    """Return the key that a value such as `${task.scale}` stands for."""
    match = re.fullmatch(r"\$\{([\w.]+)\}", value) if isinstance(value, str) else None
    return match[1] if match else None


def relocated(value: Any, old: str | None, new: Path, must_exist: bool = True) -> Any:
    """Return `value` with its paths into a run folder that has moved pointing at the new place."""

    def move(text: str) -> str:
        if not (old and Path(text).is_relative_to(old)):
            return text
        moved = new / Path(text).relative_to(old)
        return str(moved) if moved.exists() or not must_exist else text

    return map_text(value, move)
