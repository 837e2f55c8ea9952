"""Finds and composes the files of the config groups. The Hydra tree is the only registry of options."""

import copy
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import hydra
from omegaconf import OmegaConf

import taskzoo.conf
from taskzoo.engine.config.components import is_node
from taskzoo.engine.config.hydra_session import (
    composing,
    declared_package,
    defaults_list,
    find_file,
    search_path,
)
from taskzoo.engine.config.nested import Config, merged
from taskzoo.engine.config.request import Request
from taskzoo.errors import UserError, suggestion

GROUPS = ("task", "model", "data", "optimizer", "scheduler", "strategy", "logger", "callbacks", "experiment")
#: Groups of which several options can be chosen at once.
LISTS = ("logger", "callbacks")
ROOT = Path(taskzoo.conf.__file__).parent
#: An option says which task it is for in a line `# @task NAME`, or by choosing that task in its defaults.
_TASK_LINE = re.compile(r"(?:^#\s*@task\s|^[^#\n]*/task:)\s*([\w/-]+)", re.MULTILINE)
_our_defaults_list = functools.cache(defaults_list)

#: The option of each group. A group of the user's own keeps the `+` that it was typed with.
Choices = dict[str, Any]


@dataclass(frozen=True)
class ConfigFile:
    name: str  # such as optimizer/lion
    values: Config  # under their places in the config
    parent: str  # the file whose defaults list brings it in
    is_users: bool

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]

    def defines(self, group: str) -> bool:
        """Whether it is an option of that group or names its class, and so sets that class's defaults."""
        return self.group == group or is_node(self.values.get(group))


@dataclass(frozen=True)
class Outline:
    """The files that some options bring in. It answers what must be known before the config is composed."""

    requested: Choices
    files: list[ConfigFile]  # a later one beats an earlier one

    @property
    def user_files(self) -> list[ConfigFile]:
        return [file for file in self.files if file.is_users]

    @property
    def choices(self) -> Choices:
        """The option of each group, whether it was requested or a file chose it."""
        return {file.group: file.name.partition("/")[2] for file in self._options()}

    @functools.cached_property
    def values(self) -> Config:
        """What the files set, with the interpolations still in place."""
        values: Config = functools.reduce(merged, (file.values for file in self.files), {})
        return self.with_named_members({key: each for key, each in values.items() if key != "hydra"})

    def with_named_members(self, config: Config) -> Config:
        """Give each of several loggers or callbacks a node of its own, where Hydra merges them into one."""
        config = dict(config)
        for group in LISTS:
            chosen = [file.name for file in self._options() if file.group == group]
            if len(chosen) > 1 or (group == "callbacks" and is_node(config.get(group))):
                members: Config = {}
                for name in chosen:
                    nodes = (file.values.get(group, {}) for file in self.files if self._serves(file, name))
                    node: Config = functools.reduce(merged, nodes)
                    members |= {name.rpartition("/")[2]: node} if is_node(node) else node
                for file in self.user_files:
                    if file.group != group:
                        members = merged(members, _for_members(file.values.get(group) or {}, members))
                config[group] = members
        return copy.deepcopy(config)

    def _options(self) -> list[ConfigFile]:
        """Leave out the files that an option of the same group only builds on."""
        grouped = (file for file in self.files if "/" in file.name and file.group != "hydra")
        return [file for file in grouped if file.parent.partition("/")[0] != file.group]

    def _serves(self, file: ConfigFile, option: str) -> bool:
        parents = (each for each in self.files if each.name == file.parent != file.name)
        return file.name == option or any(self._serves(each, option) for each in parents)


@dataclass(frozen=True)
class Composition(Outline):
    config: Config  # with its interpolations still in place


def options(group: str, config_dirs: Sequence[Path] = ()) -> list[str]:
    folders = [root / group for root in (ROOT, *config_dirs)]
    files = (file.relative_to(folder) for folder in folders for file in folder.rglob("*.yaml"))
    return sorted({file.as_posix().removesuffix(".yaml") for file in files})


def is_group(key: str, config_dirs: Sequence[Path]) -> bool:
    name = key.partition("@")[0]
    return key in GROUPS or any(any((folder / name).glob("*.yaml")) for folder in config_dirs)


def task_of(group: str, option: object, config_dirs: Sequence[Path] = ()) -> str | None:
    """Return the task that an option is for, or None if it suits any."""
    if group == "data" and option in options("task", config_dirs):
        return str(option)
    file = find_file(f"{group}/{option}", (ROOT, *config_dirs))
    match = file and _TASK_LINE.search(file.read_text(encoding="utf-8-sig", errors="replace"))
    return match[1] if match else None


def options_for(group: str, task: str | None, config_dirs: Sequence[Path] = ()) -> list[str]:
    """Return the options that suit a task. A user's own task may build on any of our models and data."""
    known = options(group, config_dirs)
    if task not in options("task", config_dirs if group == "experiment" else ()):
        return known
    return [each for each in known if task_of(group, each, config_dirs) in (None, task)]


def check_option(group: str, option: object, config_dirs: Sequence[Path], task: str | None = None) -> None:
    """Refuse an option that does not exist, and suggest one of those that suit `task`."""
    name = group.partition("@")[0]
    if str(option) in (known := options(name, config_dirs)):
        return
    suitable = options_for(name, task, config_dirs)
    whose = "" if suitable == known else f" of task={task}"
    advice = suggestion(str(option), suitable) if suitable else "That task has none."
    raise UserError(f"{group}={option} is not an option{whose}. {advice}")


def typed_task(request: Request) -> str | None:
    """Return the task that was typed, or that of the typed experiment."""
    values = request.values
    return values.get("task") or task_of("experiment", values.get("experiment"), request.config_dirs)


def typed_choices(request: Request, implied_task: str | None = None) -> Choices:
    """Return the typed options of config groups, having checked that they exist."""
    choices: Choices = {}
    for each in request.overrides:
        if each.sweeps or not is_group(each.key, request.config_dirs):
            continue
        group = f"+{each.key}" if each.adds and each.key not in GROUPS else each.key
        choice: Any = None if each.deletes else each.value
        if choice in (None, []) and group in LISTS:
            choice = "none"
        if choice is None and (group == "experiment" or group not in GROUPS):
            choices.pop(group, None)
            continue
        may_be_list = isinstance(choice, list) and (group in LISTS or group not in GROUPS)
        for option in choice if may_be_list else [choice]:
            check_option(each.key, option, request.config_dirs, typed_task(request) or implied_task)
        choices[group] = choice
    return choices


def outline(request: Request, choices: Mapping[str, Any]) -> Outline:
    """Return the files of these options, from Hydra's defaults list."""
    experiment = find_file(f"experiment/{choices.get('experiment')}", request.config_dirs)
    if experiment and declared_package(experiment) is None:
        raise UserError(missing_header(str(experiment)))
    files = []
    # Ours alone can be cached, as the user's files may change while Python runs.
    listed = defaults_list if request.config_dirs else _our_defaults_list
    for entry, contents in listed(request.command, as_overrides(choices), request.config_dirs):
        name = entry.config_path or ""
        is_users = bool(find_file(name, request.config_dirs)) and not find_file(name, [ROOT])
        if is_users or not name.startswith("hydra/"):
            values = cast(Config, OmegaConf.to_container(contents))
            for key in reversed(entry.package.split(".") if entry.package else ()):
                values = {key: values}
            files.append(ConfigFile(name, values, entry.parent or "", is_users))
    return Outline(dict(choices), files)


def compose(command: str, choices: Mapping[str, Any], config_dirs: Sequence[Path] = ()) -> Composition:
    """Have Hydra compose the config for these options of the groups."""
    found = outline(Request(command, config_dirs=tuple(config_dirs)), choices)
    for file in found.files:
        own, ours = find_file(file.name, config_dirs), find_file(file.name, [ROOT])
        if own and ours and own.read_bytes() != ours.read_bytes():
            raise UserError(f"{own} would not be used, because taskzoo has a file of that name. Rename it.")
    config = _composed(command, (*as_overrides(choices), search_path(config_dirs)), repr(found.files))
    return Composition(found.requested, found.files, found.with_named_members(config))


@functools.lru_cache(maxsize=256)
def _composed(command: str, overrides: tuple[str, ...], _contents: str) -> Config:
    """The files' contents are part of the cache's key, as the user's may change while Python runs."""
    with composing():
        return cast(Config, OmegaConf.to_container(hydra.compose(command, list(overrides))))


def _for_members(values: Config, members: Config) -> Config:
    """Give a recipe's `logger.project` to the one of several loggers that has such a key."""
    placed: Config = {}
    for key, value in values.items():
        owners = [name for name, member in members.items() if key in (member or ()) and key not in members]
        placed = merged(placed, {name: {key: value} for name in owners} or {key: value})
    return placed


def missing_header(file: str) -> str:
    return f"{file} sets keys of the whole config, so its first line must be: # @package _global_"


def as_overrides(choices: Mapping[str, Any]) -> tuple[str, ...]:
    """Our groups come in a fixed order, which the cache relies on. The user's own follow as they were typed."""
    ordered = [
        *(group for group in GROUPS if group in choices),
        *(group for group in choices if group not in GROUPS),
    ]
    return tuple(
        f"{group}=[{','.join(choices[group])}]"
        if isinstance(choices[group], list)
        else f"{group}={choices[group]}"
        for group in ordered
    )
