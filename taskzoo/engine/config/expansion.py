"""Refuses configs whose aliases or interpolations multiply, before anything writes them out."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from taskzoo.errors import UserError
from taskzoo.io.limits import MAX_EXPANSION, expands_too_far, members
from taskzoo.io.text import check_yaml_keys

#: The key that an interpolation reads, also through OmegaConf's own resolvers. It ends where another begins.
_REFERENCE = re.compile(
    r"""\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['"]?)?(\.*)([^\s${}:,'"]++)(?!:)"""
)


def read_yaml(file: Path) -> Any:
    """Return a YAML file's contents, as `yaml.safe_load` does, unless its aliases expand too far."""
    check_yaml(file)
    return yaml.safe_load(file.read_bytes())


def check_yaml(file: Path) -> None:
    """Refuse repeated keys, and aliases that expand too far. Nodes are counted, as loading already copies some."""
    try:
        with file.open("rb") as stream:
            root = yaml.compose(stream, yaml.SafeLoader)
    except RecursionError:
        raise UserError(f"{file}: its values are nested too deeply to be read.") from None
    check_yaml_keys(file, root)
    if expands_too_far(root, _inner_nodes):
        raise UserError(
            f"{file}: its aliases (*name) expand to over {MAX_EXPANSION:,} values, or without end. "
            "Look for one inside its own anchor, or for aliases of aliases."
        )


def _inner_nodes(node: yaml.Node | None) -> Iterable[Any]:
    if isinstance(node, yaml.MappingNode):
        return [each for pair in node.value for each in pair]
    return () if node is None else members(node.value)


def check_interpolations(config: Any, source: str = "The config") -> None:
    """Refuse a config whose `${...}` expand too far. Those that go round in a circle are OmegaConf's to name."""
    if expands_too_far(_linked(config), circle=0):
        raise UserError(
            f"{source}: its interpolations (${{...}}) expand to over {MAX_EXPANSION:,} values. "
            "Look for keys that each repeat the one before."
        )


def _linked(config: Any) -> Any:
    """Return a copy in which each text with interpolations is a list of the values that it refers to."""
    places: dict[tuple[str, ...], Any] = {}
    texts: dict[tuple[str, ...], str] = {}

    def copied(value: Any, place: tuple[str, ...]) -> Any:
        if isinstance(value, Mapping | list):
            entries = value.items() if isinstance(value, Mapping) else enumerate(value)
            value = [copied(each, (*place, str(name))) for name, each in entries]
        elif isinstance(value, str) and "${" in value:
            texts[place] = value
            value = list(members(value))
        places[place] = value
        return value

    root = copied(config, ())
    for place, text in texts.items():
        for target in references(place, text):
            # A key below another interpolation is part of what that one refers to.
            known = [target[:end] for end in range(1, len(target) + 1) if target[:end] in places]
            places[place] += [places[each] for each in known[-1:]]
    return root


def references(place: tuple[str, ...], text: str) -> Iterator[tuple[str, ...]]:
    """Yield the place of each key that the interpolations in `text` read."""
    for dots, key in _REFERENCE.findall(text):
        yield (*(place[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", key))
