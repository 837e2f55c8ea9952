"""What the user typed, in Hydra's override grammar."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from taskzoo.engine.config.settings import PATH_KEYS
from taskzoo.errors import UserError, check_local
from taskzoo.io.urls import hide_secrets

#: The names of a W&B run, which are text whatever they look like.
RUN_NAME_KEY = re.compile(r"logger\.(\w+\.)?(name|group|project|entity|id)")
#: Whether one of these keys holds a path is known only once its class has been imported.
ARGUMENT_KEY = re.compile(r"(task|model|data|logger|callbacks)\..+")
#: One entry of a list of texts. Unlike Hydra's grammar, it needs quotes only around a comma.
_LISTED_TEXT = re.compile(r"""\s*('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^,]*?)\s*(?:,|\Z)""", re.DOTALL)
COPY_KEY = "checkpoint.copy_to"
#: The keys that take a URL.
URL_KEY = re.compile(r"data\.\w*root|input|sets(\..+)?|resume|checkpoint\.copy_to")


def quote(text: str) -> str:
    """Return `text` as a value that Hydra reads back unchanged."""
    return QuotedString(text, Quote.single).with_quotes()


def holds_path(key: str) -> bool:
    """Whether this is one of the commands' own path keys, or an entry of one."""
    return key.partition(".")[0] in (*PATH_KEYS, "ckpt_path") and key != "sets"


@dataclass(frozen=True)
class Typed:
    """One override."""

    text: str  # as it can be given to another command
    key: str
    value: Any  # None for a sweep
    adds: bool = False
    deletes: bool = False
    sweeps: bool = False
    #: The value is the user's own text, in which `${...}` and `???` mean nothing.
    verbatim: bool = False
    #: Why Hydra's grammar cannot read the value. That is no fault if the key turns out to hold a path.
    problem: str | None = None

    @property
    def raw(self) -> str:
        return self.text.partition("=")[2]

    def as_path(self, may_be_list: bool = False) -> "Typed":
        """Read the value as the shell gave it, unless it is null, quoted or an interpolation."""
        if self.deletes or self.sweeps:
            return self
        if not (self.problem or _exists(self.raw)):
            if self.value is None or self.raw.startswith("${"):
                return self
            if self.raw[:1] in ("'", '"'):
                return replace(self, verbatim=True)
            if "${oc.env:" in self.raw:
                return self
            if may_be_list and isinstance(self.value, list):
                return replace(self, value=list(map(str, self.value)), verbatim=True)
        return replace(self, value=self.raw, verbatim=True, problem=None)

    def as_texts(self) -> "Typed":
        """Read the value as a text or a list of them, where 007 and true are words. An interpolation stays one."""
        if self.deletes or self.sweeps or self.value is None or self.raw.startswith("${"):
            return self
        if not (self.raw.startswith("[") and self.raw.endswith("]")):
            return replace(self, value=_unquoted(self.raw), verbatim=True)
        listed = filter(None, _LISTED_TEXT.findall(self.raw[1:-1]))
        return replace(self, value=list(map(_unquoted, listed)), verbatim=True)


def _unquoted(text: str) -> str:
    override = _try_parse(f"text={text}") if text[:1] in ("'", '"') else None
    return text if override is None or override.is_sweep_override() else str(override.value())


def _exists(text: str) -> bool:
    return bool(text) and os.path.lexists(os.path.expanduser(text))


def _try_parse(argument: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        return None


def parse(argument: str, sweep: bool = False) -> Typed:
    left, equals, raw = argument.partition("=")
    key = left.lstrip("+~")
    if URL_KEY.fullmatch(key) and key != "sets" and "${oc.env:" not in raw:  # before anything can record it
        raw = hide_secrets(raw)
        argument = left + equals + raw
    is_text = holds_path(key) or bool(RUN_NAME_KEY.fullmatch(key)) or key == COPY_KEY
    may_be_text = bool(equals) and (is_text or bool(ARGUMENT_KEY.fullmatch(key)))
    may_sweep = sweep and key != "run_dir" and not _exists(raw)
    override = _try_parse(argument)
    if override is None and may_be_text and may_sweep and "," in raw and raw[0] not in "[{":
        argument = f"{left}={','.join(map(quote, raw.split(',')))}"
        override = _try_parse(argument)
    adds = left.startswith("+")
    if override is not None and override.is_sweep_override() and may_sweep:
        return Typed(argument, key, None, adds, sweeps=True)
    if override is not None and not override.is_sweep_override():
        typed = Typed(argument, key, override.value(), adds, override.is_delete())
    else:
        problem = _why_unreadable(argument, has_several_values=override is not None)
        if not may_be_text:
            raise UserError(problem)
        typed = Typed(argument, key, raw, adds, verbatim=True, problem=problem)
    return typed.as_path(may_be_list=key == "input") if is_text else typed


def _why_unreadable(argument: str, has_several_values: bool) -> str:
    if has_several_values:
        return f"{argument} has several values. Add -m to sweep, or write a list as [a,b]."
    advice = "Quote the value, as in key=\"'a value'\"." if "=" in argument else "Write it as key=value."
    return f"Cannot read the argument {argument}. {advice}"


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
        overrides = tuple(parse(argument, sweep) for argument in arguments)
        for each in overrides:  # some of these are opened before the config is composed
            is_path = holds_path(each.key) or each.key in ("hydra.run.dir", "hydra.sweep.dir")
            if is_path and not URL_KEY.fullmatch(each.key):
                check_local(each.key, each.value)
        return cls(command, overrides, folders)

    @property
    def values(self) -> dict[str, Any]:
        return {each.key: each.value for each in self.overrides}

    def without(self, *keys: str) -> "Request":
        return replace(self, overrides=tuple(each for each in self.overrides if each.key not in keys))

    def with_our_keys(self, sweep: bool = False) -> "Request":
        """Translate the keys that Hydra's and Lightning's users type by habit."""
        return replace(self, overrides=tuple(_ours(each, self.command, sweep) for each in self.overrides))


def _ours(typed: Typed, command: str, sweep: bool) -> Typed:
    if typed.key == ("hydra.sweep.dir" if sweep else "hydra.run.dir"):
        # In Hydra's own key, ${...} is an interpolation wherever it stands.
        verbatim = "${" not in typed.raw
        return replace(
            typed, key="run_dir", text=f"run_dir={typed.raw}", verbatim=verbatim, value=str(typed.value)
        )
    if typed.key != "ckpt_path" or typed.sweeps:
        return typed
    if command != "train":
        return parse(f"weights={typed.raw}")
    if typed.value is None:
        return parse("resume=null")
    file = Path(typed.value).expanduser()
    if file.name == "last.ckpt" and (file.parent.parent / "config.yaml").is_file():
        return parse(f"resume={quote(str(file.parent.parent))}")
    raise UserError(
        f"ckpt_path: {file} is not a run's last.ckpt. To continue a run, use resume=RUN_DIR; "
        f"to start a new one from this file, use {shlex.quote(f'weights={file}')}."
    )
