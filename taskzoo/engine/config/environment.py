"""Keeps values from `${oc.env:...}`, which may be secrets, out of what a run records."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from taskzoo.engine.config.expansion import references
from taskzoo.engine.config.nested import Config, as_text
from taskzoo.errors import UserError

#: In `config.yaml`, the keys that are still interpolations, each with the variables that it has read.
RECORD = "from_environment"
#: Our own logger's file reads it, and a resumed run must stay in its project.
PROJECT = "${oc.env:WANDB_PROJECT,taskzoo}"
_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?([^\s,}'"]*)""")

Place = tuple[str, ...]


class Reading(NamedTuple):
    """A value that depends on the environment."""

    expression: Any
    variables: frozenset[str]


Readings = dict[Place, Reading]


def _values(node: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Like `leaves`, but safe for names with dots."""
    if isinstance(node, Mapping):
        for name, each in node.items():
            yield from _values(each, (*place, str(name)))
    else:
        yield place, node


def _texts(value: Any, place: Place) -> Iterator[tuple[Place, str]]:
    if isinstance(value, Mapping | list):
        for name, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(each, (*place, str(name)))
    elif isinstance(value, str) and "${" in value and value != PROJECT:
        yield place, value


def _all_readings(config: Config) -> Readings:
    """Follow the interpolations from key to key."""
    values = {place: value for place, value in _values(config) if any(_texts(value, place))}
    variables: dict[Place, set[str]] = {place: set() for place in values}
    sources: dict[Place, set[Place]] = {place: set() for place in values}
    for place, value in values.items():
        for inner, text in _texts(value, place):
            variables[place].update(_VARIABLE.findall(text))
            for target in references(inner, text):
                sources[place].update(each for each in values if each[: len(target)] == target[: len(each)])
    while spreading := [
        (to, each) for to in values for each in sources[to] if variables[each] - variables[to]
    ]:
        for to, each in spreading:
            variables[to] |= variables[each]
    return {
        place: Reading(values[place], frozenset(variables[place])) for place in values if variables[place]
    }


def readings(config: Config) -> Readings:
    """Return the values that hold something of the environment. A default for an unset variable does not."""
    found = {}
    for place, (expression, variables) in _all_readings(config).items():
        # A name that is itself an interpolation may be any variable's.
        if read := frozenset(name for name in variables if name in os.environ or "$" in name):
            found[place] = Reading(expression, read)
    return found


def unresolved(config: Config, resolved: Config, read: Readings) -> Config:
    """Put the expressions back into `config`, wherever it still has the value that they `resolved` to."""
    record: dict[str, list[str]] = {}
    folder = config.get("run_dir") if ("run_dir",) in read else None

    def restored(value: Any, before: Any, place: Place) -> Any:
        if place in read and value == before:
            expression, variables = read[place]
        elif folder and isinstance(value, str) and Path(value).is_relative_to(folder):
            expression, variables = "${run_dir}" + as_text(value.removeprefix(folder)), frozenset()
        elif isinstance(value, Mapping):
            earlier = before if isinstance(before, Mapping) else {}
            return {
                name: restored(each, earlier.get(name), (*place, str(name))) for name, each in value.items()
            }
        else:
            return value
        record[".".join(place)] = sorted(variables)
        return expression

    recorded: Config = restored(config, resolved, ())
    return recorded | ({RECORD: record} if record else {})


def revived(saved: Any, record: Mapping[str, Any], place: Place) -> Any:
    """Return a part of a saved config in which only the recorded keys are interpolations, and the rest text."""
    if ".".join(place) in record:
        return saved
    if isinstance(saved, Mapping):
        return {name: revived(each, record, (*place, str(name))) for name, each in saved.items()}
    return as_text(saved)


def check_still_set(config: Config, record: Mapping[str, Any]) -> None:
    """Refuse to resume without a variable that the run has read, even where its key has a default."""
    for place, reading in _all_readings(config).items():
        key = ".".join(place)
        for name in sorted(reading.variables.intersection(record.get(key, ())) - os.environ.keys()):
            if "$" not in name:
                raise UserError(
                    f"The run took {key} from the environment variable {name}, which is not set now. "
                    "Its value is never saved, so set it again."
                )
