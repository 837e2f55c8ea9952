"""Dotted keys on plain nested dicts."""

from collections.abc import Iterator, Mapping
from typing import Any

Config = dict[str, Any]


def select(config: Mapping[str, Any], key: str, default: Any = None) -> Any:
    node: Any = config
    for part in key.split("."):
        if not isinstance(node, Mapping) or part not in node:
            return default
        node = node[part]
    return node


def contains(config: Mapping[str, Any], key: str) -> bool:
    return select(config, key, ...) is not ...


def assign(config: Config, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for part in parents:
        if not isinstance(config.get(part), dict):
            config[part] = {}
        config = config[part]
    config[last] = value


def remove(config: Config, key: str) -> None:
    parent, _, last = key.rpartition(".")
    (select(config, parent) if parent else config).pop(last)


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
