"""Composes the config groups. The Hydra tree is the only registry of tasks, models and the other options."""

import copy
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import OmegaConf

import taskzoo.conf
from taskzoo.engine.config.components import is_node
from taskzoo.engine.config.hydra_session import composing, declared_package, search_path
from taskzoo.engine.config.nested import Config, assign, leaves, merged
from taskzoo.engine.config.request import Request
from taskzoo.errors import UserError, suggestion

GROUPS = ("task", "model", "data", "optimizer", "scheduler", "strategy", "logger", "callbacks", "experiment")
#: Groups of which several options can be chosen at once.
LISTS = ("logger", "callbacks")
ROOT = Path(taskzoo.conf.__file__).parent
#: An option says which task it is for in a line `# @task NAME`, or by choosing that task in its defaults.
_TASK_LINE = re.compile(r"(?:^#\s*@task\s|^[^#\n]*/task:)\s*([\w/-]+)", re.MULTILINE)

#: The option of each group. A group of the user's own keeps the `+` that it was typed with.
Choices = dict[str, Any]


@dataclass(frozen=True)
class UserFile:
    """One of the user's own YAML files that went into a config."""

    name: str  # such as optimizer/lion
    values: Config  # under their places in the config

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]

    def defines(self, group: str) -> bool:
        """Whether it is an option of that group or names its class, and so sets that class's defaults."""
        return self.group == group or is_node(self.values.get(group))


@dataclass(frozen=True)
class Composition:
    config: Config  # with its interpolations still in place
    #: The options of each group, whether they were typed or a file chose them.
    chosen: dict[str, list[str]] = field(default_factory=dict)
    #: A later one beats an earlier one.
    user_files: list[UserFile] = field(default_factory=list)
    #: The user's files that Hydra passed over, because one of ours has the same name.
    shadowed: list[Path] = field(default_factory=list)
    #: The keys that an experiment of ours sets.
    experiment_keys: list[str] = field(default_factory=list)

    @property
    def choices(self) -> Choices:
        return {group: options[-1] for group, options in self.chosen.items()}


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
    files = (root / group / f"{option}.yaml" for root in (ROOT, *config_dirs))
    file = next(filter(os.path.isfile, files), None)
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


def compose(command: str, choices: Mapping[str, Any], config_dirs: Sequence[Path] = ()) -> Composition:
    """Return the config for these options of the groups."""
    _check_header(choices.get("experiment"), config_dirs)
    composition = _compose(command, choices, config_dirs)
    for group in LISTS:
        chosen = composition.chosen.get(group, [])
        # Hydra would merge the keys of several options into one node, unless each has a name of its own.
        if len(chosen) > 1 or (group == "callbacks" and is_node(composition.config.get(group))):
            members = _members(command, group, chosen, config_dirs)
            for file in composition.user_files:
                if file.group != group:
                    members = merged(members, _for_members(file.values.get(group) or {}, members))
            composition.config[group] = members
    return composition


def _members(command: str, group: str, chosen: Sequence[str], config_dirs: Sequence[Path]) -> Config:
    members: Config = {}
    for option in chosen:
        node = _compose(command, {group: option}, config_dirs).config[group]
        members |= {option.rpartition("/")[2]: node} if is_node(node) else node
    return members


def _for_members(values: Config, members: Config) -> Config:
    """Give a recipe's `logger.project` to the one of several loggers that has such a key."""
    placed: Config = {}
    for key, value in values.items():
        owners = [name for name, member in members.items() if key in (member or ()) and key not in members]
        placed = merged(placed, {name: {key: value} for name in owners} or {key: value})
    return placed


def _check_header(experiment: str | None, config_dirs: Sequence[Path]) -> None:
    for file in (folder / "experiment" / f"{experiment}.yaml" for folder in config_dirs):
        if file.is_file() and declared_package(file) is None:
            raise UserError(missing_header(str(file)))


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


def _compose(command: str, choices: Mapping[str, Any], config_dirs: Sequence[Path]) -> Composition:
    overrides = as_overrides(choices)
    if config_dirs:  # not cached, as the user's files may change while Python runs
        return _ask_hydra(command, (*overrides, search_path(config_dirs)), tuple(config_dirs))
    return copy.deepcopy(_ask_hydra_once(command, overrides, ()))


def _ask_hydra(command: str, overrides: tuple[str, ...], config_dirs: tuple[Path, ...]) -> Composition:
    with composing():
        config = cast(Config, OmegaConf.to_container(hydra.compose(command, list(overrides))))
        loader = GlobalHydra.instance().config_loader()
        entries = loader.compute_defaults_list(command, list(overrides), RunMode.RUN).defaults
    composition = Composition(config)
    for entry in entries:
        name = entry.config_path or ""
        group, _, option = name.partition("/")
        if option and group != "hydra" and (entry.parent or "").partition("/")[0] != group:
            composition.chosen.setdefault(group, []).append(
                option
            )  # and not just inherited by another option
        file_name = name.removesuffix(".yaml") + ".yaml"
        own = next((folder / file_name for folder in config_dirs if (folder / file_name).is_file()), None)
        ours = ROOT / file_name
        if own is not None and not ours.is_file():
            composition.user_files.append(UserFile(name, _values_of(own, entry.package)))
        elif own is not None and own.read_bytes() != ours.read_bytes():
            composition.shadowed.append(own)
        elif group == "experiment" and ours.is_file():
            composition.experiment_keys.extend(key for key, _ in leaves(_values_of(ours, entry.package)))
    return composition


_ask_hydra_once = functools.cache(_ask_hydra)


def _values_of(file: Path, package: str | None) -> Config:
    values = cast(Config, OmegaConf.to_container(OmegaConf.load(file)))
    values.pop("defaults", None)
    if not package:
        return values
    placed: Config = {}
    assign(placed, package, values)
    return placed
