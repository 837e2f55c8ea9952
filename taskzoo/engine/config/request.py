"""What the user typed, in Hydra's override grammar."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from taskzoo.errors import UserError

PATH_KEY = re.compile(
    r"weights|resume|run_dir|input|output|task\.generator|sets\..+|(task|data|model)\..*(root|_file)"
)
FREE_TEXT_KEY = re.compile(r"logger\.(name|group|project|entity|id)")


def quote(text: str) -> str:
    """Return `text` as a value that Hydra reads back unchanged."""
    return QuotedString(text, Quote.single).with_quotes()


def literal(value: Any) -> Any:
    """Escape strings, at any depth, so that OmegaConf finds no interpolation in them."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", value)
    if isinstance(value, dict):
        return {key: literal(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [literal(each) for each in value]
    return value


def _try_parse(argument: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        return None


def quote_paths(argument: str, sweep: bool = False) -> str:
    """Quote a path or name that Hydra's grammar would misread. Applying this twice changes nothing."""
    key, equals, value = argument.partition("=")
    name = key.lstrip("+~")
    if not equals or not (PATH_KEY.fullmatch(name) or FREE_TEXT_KEY.fullmatch(name)):
        return argument
    if value and os.path.lexists(os.path.expanduser(value)):
        return f"{key}={quote(value)}"
    parsed = _try_parse(argument)
    if parsed is not None and not parsed.is_sweep_override():
        is_list = name == "input" and isinstance(parsed.value(), list)
        if is_list or parsed.value() is None or value[:1] in ("'", '"') or value.startswith("${"):
            return argument
    elif sweep and name != "run_dir" and "," in value:
        return argument if parsed else f"{key}={','.join(map(quote, value.split(',')))}"
    return f"{key}={quote(value)}"


@dataclass(frozen=True)
class Typed:
    """One override."""

    text: str
    key: str
    value: Any  # None for a sweep
    adds: bool
    deletes: bool
    sweeps: bool


def parse(argument: str, sweep: bool = False) -> Typed:
    text = quote_paths(argument, sweep)
    override = _try_parse(text)
    if override is None:
        advice = "Quote the value, as in key=\"'a value'\"." if "=" in text else "Write it as key=value."
        raise UserError(f"Cannot read the argument {argument}. {advice}")
    if override.is_sweep_override() and not sweep:
        raise UserError(f"{argument} has several values. Add -m to sweep, or write a list as [a,b].")
    sweeps, adds = override.is_sweep_override(), override.is_add() or override.is_force_add()
    return Typed(
        text, override.key_or_group, None if sweeps else override.value(), adds, override.is_delete(), sweeps
    )


@dataclass(frozen=True)
class Request:
    """A command with its overrides. Where a key is given twice, the later one counts."""

    command: str
    overrides: tuple[Typed, ...] = ()
    config_dirs: tuple[Path, ...] = ()

    @classmethod
    def of(
        cls,
        command: str,
        arguments: Iterable[str],
        config_dirs: Sequence[str | Path] = (),
        sweep: bool = False,
    ) -> "Request":
        folders = tuple(Path(folder).expanduser().absolute() for folder in config_dirs)
        for folder in folders:
            if not folder.is_dir():
                raise UserError(f"--config-dir: {folder} is not a folder.")
        return cls(command, tuple(parse(argument, sweep) for argument in arguments), folders)

    @property
    def values(self) -> dict[str, Any]:
        return {each.key: each.value for each in self.overrides}

    def plus(self, *arguments: str) -> "Request":
        return replace(self, overrides=(*self.overrides, *map(parse, arguments)))

    def without(self, *keys: str) -> "Request":
        return replace(self, overrides=tuple(each for each in self.overrides if each.key not in keys))
