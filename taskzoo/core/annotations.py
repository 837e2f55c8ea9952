"""What a type annotation says about a config value, and the words for a value that does not fit."""

import json
import math
import os
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from taskzoo.errors import UserError, check_choice

#: By the type of pydantic's error.
KINDS = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "path_type": "a path",
    "none_required": "null",
    **dict.fromkeys(("list_type", "tuple_type"), "a list, as in [1,2]"),
    **dict.fromkeys(("dict_type", "model_type"), "a dict, as in {a:1}"),
}
#: The types of pydantic's errors for a value of the right kind that is out of its range.
BOUNDS = ("greater_than", "greater_than_equal", "less_than", "less_than_equal", "multiple_of")
LENGTHS = ("too_short", "too_long")
#: In `Annotated`, this marks an argument for which infinity has a meaning.
INFINITY_ALLOWED = "infinity is allowed"
#: And this marks the user's own words, which are read as they were typed and are never sent anywhere.
OWN_TEXT = "the user's own text"
CHARACTERS_SHOWN = 80


def takes_path(annotation: Any) -> bool:
    """Whether the annotation admits a path, or a list or dict of paths."""
    if isinstance(annotation, str):  # from a module that postpones its annotations
        return "Path" in annotation
    if isinstance(annotation, type) and issubclass(annotation, PurePath | os.PathLike):
        return True
    if typing.get_origin(annotation) is typing.Literal:
        return False
    return any(map(takes_path, typing.get_args(annotation)))


def check_kind(key: str, value: Any, annotation: Any) -> None:
    """Refuse a value of the wrong kind, out of range, or not among a Literal's. Objects are the constructor's."""
    # As JSON, because there a list is a valid tuple, and text a valid path.
    faults = _faults(
        annotation, lambda adapter: adapter.validate_json(json.dumps(value, default=_plain), strict=True)
    )
    choices = [each for each in faults if each["type"] == "literal_error"]
    if wrong := [each for each in faults if each["type"] in KINDS or _breaks_bound(each)]:
        raise misfit(key, value, choices + wrong)
    if faults and faults == choices:
        check_choice(*locate(key, value, faults[0]["loc"]), choices_of(annotation))


def _plain(value: Any) -> Any:
    """Return what a config would hold for one of NumPy's numbers, a range or a path."""
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return list(value) if isinstance(value, Sequence) else os.fspath(value)  # TypeError for any other object


def choices_of(annotation: Any) -> list[Any]:
    inner = typing.get_args(annotation)
    is_literal = typing.get_origin(annotation) is typing.Literal
    return list(inner) if is_literal else [choice for each in inner for choice in choices_of(each)]


def check_finite(key: str, value: Any, annotation: Any = None) -> None:
    """Refuse NaN at any depth of `value`, and infinity unless the annotation allows it."""
    if isinstance(value, Mapping | list | tuple):
        for name, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            check_finite(f"{key}.{name}", each, annotation)
    elif isinstance(value, float) and not math.isfinite(value):
        if value == math.inf and _allows_infinity(annotation):
            return
        raise UserError(f"{key}={value} must be a finite number.")


def _allows_infinity(annotation: Any) -> bool:
    return annotation is INFINITY_ALLOWED or any(map(_allows_infinity, typing.get_args(annotation)))


def _faults(annotation: Any, validate: Callable[[TypeAdapter[Any]], object]) -> list[ErrorDetails]:
    try:
        validate(TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)))
    except ValidationError as error:
        return error.errors()
    except (PydanticUserError, TypeError):
        pass  # pydantic cannot read the annotation, or the value is an object
    return []


def _breaks_bound(fault: ErrorDetails) -> bool:
    # A tuple's length is left alone, since much code writes tuple[int] for any number of them.
    return fault["type"] in BOUNDS or (fault["type"] in LENGTHS and fault["ctx"]["field_type"] != "Tuple")


def misfit(prefix: str, given: Any, faults: Sequence[ErrorDetails]) -> UserError:
    """Describe the innermost value of `given` that pydantic refused."""
    places = [locate(prefix, given, fault["loc"]) for fault in faults]
    key, value = max(places, key=lambda place: place[0].count("."))
    own = [fault for fault, place in zip(faults, places, strict=True) if place[0] == key]
    limits = [fault for fault in own if fault["type"] not in (*KINDS, "literal_error")]
    wanted = dict.fromkeys(map(_wanted, limits or own))
    shown = "null" if value is None else str(value)
    shown = shown if len(shown) <= CHARACTERS_SHOWN else f"{shown[:CHARACTERS_SHOWN]}..."
    return UserError(f"{key}={shown} must be {' or '.join(wanted)}.")


def locate(key: str, value: Any, location: Iterable[int | str]) -> tuple[str, Any]:
    """Follow an error's location into `value`. Its other parts name the members of a union."""
    for part in location:
        is_key = isinstance(value, Mapping) and part in value
        if is_key or (isinstance(value, list | tuple) and isinstance(part, int)):
            key = f"{key}.{part}".lstrip(".")
            value = value[part]
    return key, value


def _wanted(fault: ErrorDetails) -> str:
    if fault["type"] == "too_short":
        return f"a list of at least {fault['ctx']['min_length']}"
    if fault["type"] == "too_long":
        return f"a list of at most {fault['ctx']['max_length']}"
    message = fault["msg"].removeprefix("Input should be ").replace("greater than or equal to", "at least")
    return KINDS.get(fault["type"], message.replace("less than or equal to", "at most").replace("'", ""))
