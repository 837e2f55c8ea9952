"""The Hydra tree, which is the only registry of tasks, models and the other options."""

import copy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import taskzoo.conf
from taskzoo.engine.config.nested import Config, assign, contains, leaves, remove, select
from taskzoo.engine.config.request import PATH_KEY, Request, Typed, literal, quote
from taskzoo.errors import UserError, suggestion

GROUPS = ("task", "model", "data", "optimizer", "scheduler", "strategy", "logger", "callbacks", "experiment")
ROOT = Path(taskzoo.conf.__file__).parent

_composed: dict[tuple[Any, ...], Config] = {}


def options(group: str, config_dirs: Sequence[Path] = ()) -> list[str]:
    return sorted({file.stem for root in (ROOT, *config_dirs) for file in (root / group).glob("*.yaml")})


def group_choices(request: Request) -> dict[str, Any]:
    """Return the typed options of config groups, having checked that they exist."""
    choices = {each.key: each.value for each in request.overrides if each.key in GROUPS and not each.sweeps}
    for group, choice in choices.items():
        if choice is None and group in ("logger", "callbacks"):
            choices[group] = "none"
        elif choice is not None or group != "experiment":
            for option in choice if isinstance(choice, list) and group == "callbacks" else [choice]:
                check_option(group, option, request.config_dirs)
    return {group: choice for group, choice in choices.items() if choice is not None}


def check_option(group: str, option: object, config_dirs: Sequence[Path]) -> None:
    known = options(group, config_dirs)
    if option not in known:
        raise UserError(f"{group}={option} is not an option. {suggestion(str(option), known)}")


def allow_imports_beside(config_dirs: Sequence[Path]) -> None:
    """Let a `_target_` name the user's own modules, in a config folder or next to it."""
    for folder in config_dirs:
        sys.path += [path for path in (str(folder), str(folder.parent)) if path not in sys.path]


def search_path(config_dirs: Sequence[Path]) -> str:
    return f"hydra.searchpath=[{','.join(quote(f'file://{folder}') for folder in config_dirs)}]"


def compose(command: str, choices: Mapping[str, Any], config_dirs: Sequence[Path] = ()) -> Config:
    """Return the config for these options of the groups, with its interpolations still in place."""
    allow_imports_beside(config_dirs)
    overrides = [
        f"{group}={'[' + ','.join(choice) + ']' if isinstance(choice, list) else choice}"
        for group, choice in choices.items()
    ]
    key = (command, *sorted(overrides))
    if config_dirs or key not in _composed:
        composed = _compose(command, [*overrides, search_path(config_dirs)])
        if config_dirs:  # the user's files may change while Python runs
            return composed
        _composed[key] = composed
    return copy.deepcopy(_composed[key])


def _compose(command: str, overrides: list[str]) -> Config:
    callers = GlobalHydra.instance().hydra  # a program that uses Hydra itself may be calling
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("taskzoo.conf", version_base="1.3"):
            return cast(Config, OmegaConf.to_container(hydra.compose(command, overrides)))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        reason = str(error).split("Config search path")[0].strip()
        raise UserError(f"The config files do not compose: {reason}") from None
    finally:
        GlobalHydra.instance().hydra = callers


def apply_values(config: Config, request: Request) -> None:
    """Put the typed values into `config`, refusing keys that it lacks."""
    for each in request.overrides:
        if each.key in GROUPS:
            continue
        if each.key.startswith(("hydra.", "hydra/")):
            raise UserError(
                f"{each.key} applies to sweeps only, with -m. To choose the folder, set run_dir=DIR."
            )
        if not (contains(config, each.key) or each.adds or each.key.startswith("sets.")):
            raise UserError(_unknown_key(config, each))
        current, value = select(config, each.key), each.value
        if each.deletes and contains(compose("train", {}), each.key):  # keys that the engine itself reads
            assign(config, each.key, None)
        elif each.deletes:
            remove(config, each.key)
        elif isinstance(current, dict) and isinstance(value, dict):
            current.update(value)
        elif not each.sweeps:
            is_link = isinstance(value, str) and value.startswith("${") and not Path(value).exists()
            assign(
                config, each.key, literal(value) if PATH_KEY.fullmatch(each.key) and not is_link else value
            )


def _unknown_key(config: Config, typed: Typed) -> str:
    known = [key for key, _ in leaves(config) if not key.endswith("_target_")] + list(GROUPS)
    parent, _, last = typed.key.rpartition(".")
    elsewhere = [key for key in known if key.rpartition(".")[2] == last]
    if isinstance(node := select(config, parent), dict) and parent:
        known = [f"{parent}.{name}" for name in node if name != "_target_"]
    advice = f"Did you mean {elsewhere[0]}?" if elsewhere else suggestion(typed.key, known)
    option = select(config, f"{parent}.backend") or select(config, f"{parent}.name")
    return f"{typed.key} is not a key{f' of {parent}={option}' if option else ''}. {advice}"


def resolve(config: Config) -> Config:
    """Return `config` with its interpolations filled in and its paths absolute."""
    try:
        resolved = cast(
            Config, OmegaConf.to_container(OmegaConf.create(config), resolve=True, throw_on_missing=True)
        )
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    for key, value in list(leaves(resolved)):
        if PATH_KEY.fullmatch(key) and value not in (None, {}):
            paths = (
                [_absolute(key, each) for each in value] if isinstance(value, list) else _absolute(key, value)
            )
            assign(resolved, key, paths)
    return resolved


def _absolute(key: str, value: object) -> str:
    text = str(value)
    if not text:
        raise UserError(f"{key} is empty. Give a path, or leave the key out.")
    if text.startswith("hf:") or (key == "resume" and text == "auto"):
        return text
    return str(Path(text).expanduser().absolute())
