"""Checks a config node against its class's constructor, and calls that constructor."""

import inspect
import types
import typing
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from taskzoo.errors import UserError, suggestion

NOT_ARGUMENTS = ("name", "backend", "_target_")


def class_of(key: str, node: Mapping[str, Any] | None) -> Any:
    """Import the class of a node that comes from the installed tree or the user's own YAML."""
    if not node or "_target_" not in node:
        raise UserError(f"{key} has no _target_. Name its class in the YAML file, as _target_: module.Class.")
    module, _, name = node["_target_"].rpartition(".")
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"{key}._target_: cannot import {node['_target_']} ({error}).") from error


def arguments_of(node: Mapping[str, Any]) -> dict[str, Any]:
    identity = "backend" if "backend" in node else "name"
    return {key: value for key, value in node.items() if key not in (identity, "_target_")}


def parameters_of(cls: type) -> dict[str, Any]:
    """Return the constructor's argument names and annotations, following **kwargs to the base classes."""
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        if (constructor := base.__dict__.get("__init__")) is None or base is object:
            continue
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        for each in parameters:
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                found.setdefault(each.name, each.annotation)
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return found


def check_node(key: str, values: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
    """Refuse names that are not among `parameters`, and values of the wrong kind."""
    prefix = f"{key}." if key else ""
    for name, value in values.items():
        if name not in parameters:
            nearest = suggestion(prefix + name, (prefix + known for known in parameters))
            raise UserError(f"{prefix}{name} is not a key. {nearest}")
        if not _fits(value, parameters[name]):
            raise UserError(f"{prefix}{name}={value} must be {_in_words(parameters[name])}.")


KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
    **dict.fromkeys((list, tuple, Sequence), "a list, as in [1,2]"),
    **dict.fromkeys((dict, Mapping), "a dict, as in {a:1}"),
}


def _members(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return [member for member in typing.get_args(annotation) if _kind(member) in KINDS] or [Any]
    return [annotation]


def _kind(annotation: Any) -> Any:
    return typing.get_origin(annotation) or annotation


def _fits(value: Any, annotation: Any) -> bool:
    return any(_fits_member(value, member) for member in _members(annotation))


def _fits_member(value: Any, annotation: Any) -> bool:
    kind, inner = _kind(annotation), typing.get_args(annotation)
    if kind not in KINDS:
        return True
    if kind in (list, tuple, Sequence):
        return isinstance(value, list | tuple) and (
            len(inner) != 1 or all(_fits(each, inner[0]) for each in value)
        )
    if kind in (dict, Mapping):
        return isinstance(value, dict) and (
            not inner or all(_fits(each, inner[1]) for each in value.values())
        )
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, int | float if kind is float else kind)


def _in_words(annotation: Any) -> str:
    return " or ".join(KINDS[_kind(member)] for member in _members(annotation))


def construct(key: str, node: Mapping[str, Any], *positional: Any, **extra: Any) -> Any:
    """Call the node's class with its plain values. Nothing nested in them is instantiated."""
    cls, arguments = class_of(key, node), arguments_of(node)
    check_node(key, arguments, parameters_of(cls))
    return cls(*positional, **arguments | extra)
