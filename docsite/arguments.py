"""What a class says about its arguments: the meaning in its docstring, and the values that its annotations allow."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import docstring_parser
from pydantic import BaseModel, PydanticUserError, TypeAdapter

from taskzoo.engine.config.components import parameters_of

LOWER_CASE_NAMES = (
    "torch",
    "spandrel",
    "timm",
    "diffusers",
    "transformers",
    "rosinality",
    "pSp",
    "e4e",
    "mm ",
)
#: A greater bound only guards against a slip, and would not help anyone to choose.
GREATEST_SHOWN = 10**5
KINDS = {
    "integer": "integer",
    "number": "number",
    "boolean": "`true`, `false`",
    "string": "text",
    "null": "`null`",
}


@dataclass(frozen=True)
class Argument:
    default: Any
    annotation: Any
    meaning: str


def arguments_of(factory: Callable[..., Any]) -> dict[str, Argument]:
    if isinstance(factory, type) and issubclass(factory, BaseModel):
        found = {
            name: (None if each.is_required() else each.default, each.rebuild_annotation())
            for name, each in factory.model_fields.items()
        }
    else:
        found = {
            name: (None if each.default is each.empty else each.default, each.annotation)
            for name, each in parameters_of(factory).items()
        }
    meanings = _meanings(factory)
    return {name: Argument(*each, meanings.get(name, "")) for name, each in found.items()}


def _meanings(factory: Callable[..., Any]) -> dict[str, str]:
    """A class's own words beat those of its bases. Other libraries' words stay in their own manuals."""
    meanings: dict[str, str] = {}
    for owner in reversed(inspect.getmro(factory)) if isinstance(factory, type) else [factory]:
        if owner.__module__.startswith("taskzoo."):
            parsed = docstring_parser.parse(owner.__doc__ or "", docstring_parser.Style.GOOGLE)
            for entry in parsed.params:
                text = re.sub(r"\bNone\b", "`null`", " ".join((entry.description or "").split()))
                text = text if text.startswith(LOWER_CASE_NAMES) else text[:1].upper() + text[1:]
                meanings |= {name.strip(): text for name in entry.arg_name.split(",")}
    return meanings


def as_typed(value: Any) -> str:
    """Write a value as it is typed on the command line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {as_typed(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_typed, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def allowed(annotation: Any) -> str:
    """Say which values an annotation admits, or nothing if it names objects."""
    try:
        schema = TypeAdapter(annotation).json_schema()
    except PydanticUserError:
        return ""
    return _in_words(schema)


def _in_words(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        options = dict.fromkeys(map(_in_words, schema["anyOf"]))
        return ", ".join(each for each in options if each and not (each == "text" and "path" in options))
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return ", ".join(f"`{as_typed(each)}`" for each in choices)
    if schema.get("type") == "array":
        count = schema.get("minItems") if schema.get("minItems") == schema.get("maxItems") else None
        entries = _in_words(schema.get("items") or schema.get("prefixItems", [{}])[0])
        return "list" + (f" of {count}" if count else "") + (f" ({entries})" if entries else "")
    if schema.get("type") == "object" or "$ref" in schema:
        return "dict"
    if schema.get("format") == "path":
        return "path"
    return f"{KINDS.get(schema.get('type', ''), '')} {_range(schema)}".strip()


def _range(schema: Mapping[str, Any]) -> str:
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    bounds = {
        name: f"{schema[name]:g}" for name in signs.keys() & schema if abs(schema[name]) < GREATEST_SHOWN
    }
    if bounds.keys() == {"minimum", "maximum"}:
        return f"{bounds['minimum']} to {bounds['maximum']}"
    return " and ".join(f"{sign} {bounds[name]}" for name, sign in signs.items() if name in bounds)
