"""Layers a command's config: the tree, a preset, weights, and last what the user typed."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from taskzoo.engine.config import tree
from taskzoo.engine.config.classes import NOT_ARGUMENTS, arguments_of, class_of, parameters_of
from taskzoo.engine.config.nested import Config, assign, leaves, select
from taskzoo.engine.config.request import Request, literal
from taskzoo.errors import UserError, check_choice

if TYPE_CHECKING:
    from taskzoo.engine.weights import Weights

DATA_SOURCE = re.compile(r"data\.(\w*root|dataset)")
OWN_FILES = ("weights", "task.generator", "task.config_file")
NEW_RUN_COMMANDS = ("train", "benchmark", "check")
PRESETS = ("auto", "demo", "full", "tiny")
#: What the DataModule base takes, as opposed to a task's preprocessing.
LOADER_KEYS = ("split", "batch_size", "global_batch_size", "val_batch_size", "num_workers", "on_error")


def configure(request: Request) -> tuple[Config, "Weights | None"]:
    """Return the resolved config, and the weights that it names. Only weights make this import torch."""
    choices = tree.group_choices(request)
    named = request.values.get("weights")
    if named is None and "experiment" in choices:
        named = tree.compose(request.command, choices, request.config_dirs)["weights"]
    weights = None
    if named is not None:
        from taskzoo.engine.weights import read_for

        weights = read_for(request, str(named))
    return layered(request, choices, weights), weights


def layered(request: Request, choices: dict[str, Any], weights: "Weights | None") -> Config:
    typed_groups = list(choices)
    if weights is not None:
        choices = _choices_for(weights, request, choices)
    config = tree.compose(request.command, choices, request.config_dirs)
    _check_recipe(config, choices, request)
    preset = _choose_preset(config, request, typed_groups)
    if preset != "full":
        name = config["task"]["name"]
        overlays = ("demo", "tiny") if preset == "tiny" else ("demo",)
        choices = choices | {
            each: name for each in overlays if name in tree.options(each, request.config_dirs)
        }
        config = tree.compose(request.command, choices, request.config_dirs)
    if weights is not None:
        _take_from_weights(config, weights, request, own_model="model" in typed_groups)
    tree.apply_values(config, request)
    _take_from_named_files(config, request)
    _drop_other_options_keys(config, choices, request)
    _let_typed_amounts_win(config, request.values)
    config["preset"] = preset
    if preset != "full":
        config["data"]["demo"] = True
    return tree.resolve(config)


def _choices_for(weights: "Weights", request: Request, choices: dict[str, Any]) -> dict[str, Any]:
    if "task" in choices or "experiment" in choices:
        asked = tree.compose(request.command, choices, request.config_dirs)["task"]["name"]
        if asked != weights.task:
            raise UserError(
                f"weights: {weights.path} holds a {weights.task} model, but the task is {asked}. "
                f"Use task={weights.task}, or other weights."
            )
    return with_named_options(request, {"task": weights.task} | choices, {"model": weights.model})


def with_named_options(request: Request, choices: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Add the options called `names` to `choices`, except where the task's own file already gives them."""
    _check_installed("task", choices["task"], request)
    config = tree.compose(request.command, choices, request.config_dirs)
    for group, name in names.items():
        if group not in choices and option_name(config, group) != name:
            _check_installed(group, name, request)
            choices = choices | {group: name}
    return choices


def option_name(config: Mapping[str, Any], group: str) -> Any:
    return select(config, "logger.backend" if group == "logger" else f"{group}.name")


def _check_installed(group: str, name: str, request: Request) -> None:
    if name not in tree.options(group, request.config_dirs):
        raise UserError(
            f"The file needs {group}={name}, which is not installed. Add the --config-dir that has it."
        )


def _check_recipe(config: Config, choices: Mapping[str, Any], request: Request) -> None:
    if "experiment" in choices and "task" in choices:
        recipe = tree.compose(request.command, {"experiment": choices["experiment"]}, request.config_dirs)
        default = tree.compose(request.command, {}, request.config_dirs)["task"]["name"]
        owner, prefix = recipe["task"]["name"], str(choices["experiment"]).split("_")[0]
        # An experiment that names no task composes with the default one, and suits any.
        if owner != config["task"]["name"] and (owner != default or prefix == default):
            raise UserError(f"experiment={choices['experiment']} belongs to task={owner}. Leave task= out.")
    for group in ("model", "data"):
        if group in choices:
            alone = tree.compose(
                request.command, {"task": choices.get("task", config["task"]["name"])}, request.config_dirs
            )
            if (inline := option_name(alone, group)) not in tree.options(group, request.config_dirs):
                raise UserError(
                    f"{group}={choices[group]} would have no effect, because the task's file spells out "
                    f"{group} ({inline}) itself. Move that block to {group}/{inline}.yaml."
                )


def _choose_preset(config: Config, request: Request, typed_groups: list[str]) -> str:
    values = dict(leaves(config)) | request.values
    check_choice("preset", values["preset"], PRESETS)
    if values["preset"] != "auto":
        return str(values["preset"])
    own = [key for key, value in values.items() if value and (DATA_SOURCE.fullmatch(key) or key in OWN_FILES)]
    return "full" if own or {"experiment", "model"} & set(typed_groups) else "demo"


def names_data(config: Config) -> bool:
    return any(value and DATA_SOURCE.fullmatch(key) for key, value in leaves(config))


def link_target(value: object) -> str | None:
    match = re.fullmatch(r"\$\{([\w.]+)\}", value) if isinstance(value, str) else None
    return match[1] if match else None


def _take_from_weights(config: Config, weights: "Weights", request: Request, own_model: bool) -> None:
    task_args = weights.task_args
    if request.command in NEW_RUN_COMMANDS:
        inherited = class_of("task", config["task"]).inherited
        task_args = {key: value for key, value in task_args.items() if key in inherited}
    else:
        _take_data_from_weights(config, weights, request)
    if not own_model:
        for key, value in weights.model_args.items():
            if key not in NOT_ARGUMENTS:
                assign(config, link_target(config["model"].get(key)) or f"model.{key}", literal(value))
    config["task"] |= {key: literal(value) for key, value in task_args.items() if key not in NOT_ARGUMENTS}


def _take_data_from_weights(config: Config, weights: "Weights", request: Request) -> None:
    """Preprocessing always carries over; the data's place only when the user names no other."""
    locations = class_of("data", config["data"]).locations
    other_data = request.command == "predict" or any(
        DATA_SOURCE.fullmatch(key) or key.startswith("sets") for key in request.values
    )
    for key, value in weights.data_args.items():
        is_location = key in locations or key.endswith(("root", "_file"))
        if key in (*NOT_ARGUMENTS, *LOADER_KEYS) or link_target(config["data"].get(key)):
            continue
        if not (is_location and other_data):
            config["data"][key] = literal(value)


def _take_from_named_files(config: Config, request: Request) -> None:
    # A checkpoint already holds what the file that it was trained from said.
    remembered = request.command not in NEW_RUN_COMMANDS and "task.config_file" not in request.values
    if config["task"].get("config_file") is None or remembered:
        return
    resolved = tree.resolve(config)["task"]
    for key, value in class_of("task", resolved).settings(arguments_of(resolved)).items():
        assign(config, link_target(select(config, key)) or key, literal(value))
    tree.apply_values(config, request.without(*(each.key for each in request.overrides if each.deletes)))


def _drop_other_options_keys(config: Config, choices: Mapping[str, Any], request: Request) -> None:
    """A recipe's `scheduler.pct_start` means nothing once the user, or an experiment, has chosen `cosine`."""
    beneath = config
    if "experiment" in choices:
        others = {group: option for group, option in choices.items() if group in ("demo", "tiny")}
        task = choices.get("task", config["task"]["name"])
        if task in tree.options("task", request.config_dirs):
            beneath = tree.compose(request.command, {"task": task} | others, request.config_dirs)
    for group in ("model", "optimizer", "scheduler"):
        if group in choices:
            suspects = list(config[group])
        elif option_name(beneath, group) != option_name(config, group):
            suspects = list(beneath[group])  # not the experiment's own keys, where a typo must show
        else:
            continue
        keep = {*parameters_of(class_of(group, config[group])), *NOT_ARGUMENTS}
        for key in suspects:
            if key not in keep and f"{group}.{key}" not in request.values:
                config[group].pop(key, None)


def _let_typed_amounts_win(config: Config, typed: Mapping[str, Any]) -> None:
    replace_length(config, typed)
    sets_batch = "data.batch_size" in typed or "trainer.accumulate_grad_batches" in typed
    if sets_batch and "data.global_batch_size" not in typed:
        config["data"]["global_batch_size"] = None


def replace_length(config: Config, typed: Mapping[str, Any]) -> None:
    """A typed length replaces the one in the other unit."""
    for given, other in (("max_steps", "max_epochs"), ("max_epochs", "max_steps")):
        if typed.get(f"trainer.{given}") is not None and f"trainer.{other}" not in typed:
            config["trainer"][other] = None


def relocated(value: Any, old: str | None, new: Path) -> Any:
    """Return `value`, at any depth, with paths inside a run folder that has moved pointing at its new place."""
    if isinstance(value, dict):
        return {key: relocated(each, old, new) for key, each in value.items()}
    if old and isinstance(value, str) and Path(value).is_relative_to(old):
        moved = new / Path(value).relative_to(old)
        return str(moved) if moved.exists() else value
    return value
