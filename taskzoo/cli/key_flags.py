"""Reads `--key=value`, with the value as Python prints it. That is how `wandb agent` passes parameters."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from taskzoo.engine.config.request import quote

#: No key has a hyphen, so `--config-dir=DIR` is none. The others are the options that take a value.
KEY_FLAG = re.compile(r"--(?!(?:cfg|package|info)=)([+~]*[\w./@]+)=(.*)", re.DOTALL)


def with_flags_as_overrides(arguments: Iterable[str]) -> list[str]:
    """Rewrite each `--key=value` in Hydra's grammar, and leave every other argument as it is."""
    words = []
    for argument in arguments:
        flag = KEY_FLAG.fullmatch(argument)
        words += _overrides(flag[1], flag[2]) if flag else [argument]
    return words


def _overrides(key: str, text: str) -> list[str]:
    if text != "None" and not text.startswith(("[", "{")):
        return [f"{key}={text}"]
    try:
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # such as Hydra's own [a,b]
        return [f"{key}={text}"]
    if isinstance(value, dict) and "." not in key:  # nested parameters: a section, not the choice of a group
        return [f"{key}.{name}={_for_hydra(each)}" for name, each in value.items()]
    return [f"{key}={_for_hydra(value)}"]


def _for_hydra(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_for_hydra(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_for_hydra, value)) + "]"
    if isinstance(value, str):
        return quote(value)
    return "null" if value is None else str(value)
