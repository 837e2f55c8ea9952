"""What a type annotation says about a config value, and the words for a value that does not fit."""

import json
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from taskzoo.errors import UserError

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
    """Refuse a number where text belongs, and the like. Other types are left to the constructor."""
    try:
        adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
        # As JSON, because there a list is a valid tuple, and text a valid path.
        adapter.validate_json(json.dumps(value), strict=True)
    except ValidationError as error:
        if faults := [each for each in error.errors() if each["type"] in KINDS]:
            raise misfit(key, value, faults) from None
    except (PydanticUserError, TypeError):  # an annotation that pydantic cannot read
        pass


def misfit(prefix: str, given: Any, faults: Sequence[ErrorDetails]) -> UserError:
    """Describe the innermost value of `given` that pydantic refused."""
    places = [locate(prefix, given, fault["loc"]) for fault in faults]
    key, value = max(places, key=lambda place: place[0].count("."))
    own = [fault for fault, place in zip(faults, places, strict=True) if place[0] == key]
    limits = [fault for fault in own if fault["type"] not in (*KINDS, "literal_error")]
    wanted = dict.fromkeys(map(_wanted, limits or own))
    return UserError(f"{key}={'null' if value is None else value} must be {' or '.join(wanted)}.")


def locate(key: str, value: Any, location: Iterable[int | str]) -> tuple[str, Any]:
    """Follow an error's location into `value`. Its other parts name the members of a union."""
    for part in location:
        is_key = isinstance(value, Mapping) and part in value
        if is_key or (isinstance(value, list) and isinstance(part, int)):
            key = f"{key}.{part}".lstrip(".")
            value = value[part]
    return key, value


def _wanted(fault: ErrorDetails) -> str:
    message = fault["msg"].removeprefix("Input should be ").replace("greater than or equal to", "at least")
    return KINDS.get(fault["type"], message.replace("less than or equal to", "at most").replace("'", ""))
