"""The layers above the composed files: the arguments that weights have saved, and then the typed values."""

import copy
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from taskzoo.core.checkpoint import Description, Part, without_extra_losses
from taskzoo.engine.config import overrides, tree
from taskzoo.engine.config.components import INSTRUCTIONS, WITHHELD, Component, is_node, is_same_class
from taskzoo.engine.config.draft import SINGLE, ConfigDraft, with_typed_paths
from taskzoo.engine.config.nested import (
    Config,
    as_text,
    assign,
    is_same_value,
    is_under,
    leaves,
    link_target,
    select,
)
from taskzoo.engine.config.request import Request
from taskzoo.engine.config.tree import Composition, ConfigFile
from taskzoo.engine.config.trust import KnownCode
from taskzoo.engine.config.user_files import is_given
from taskzoo.errors import UserError
from taskzoo.io.urls import Url, is_url

if TYPE_CHECKING:
    from taskzoo.core.data import DataModule
    from taskzoo.core.task import Task
    from taskzoo.core.task.optional import ReadsSettings

log = logging.getLogger(__name__)

NEW_RUN_COMMANDS = ("train", "benchmark", "check")
#: The beginnings of the keys that only training reads.
TRAINING_KEYS = (
    "checkpoint.copy_to",
    "checkpoint.every",
    "checkpoint.keep_every",
    "optimizer.",
    "parameters.",
    "scheduler.",
    "trainer.accumulate_grad_batches",
    "trainer.check_val_every_n_epoch",
    "trainer.gradient_clip_",
    "trainer.limit_train_batches",
    "trainer.max_epochs",
    "trainer.max_steps",
    "trainer.min_",
    "trainer.val_check_interval",
)
#: What the DataModule base takes, as opposed to a task's preprocessing.
LOADER_KEYS = (
    "split",
    "batch_size",
    "global_batch_size",
    "val_batch_size",
    "num_workers",
    "on_error",
    "seed",
)
#: In these URLs, the server is one that the user's own settings choose.
HOSTLESS_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", "file", "memory")
#: The keys beside a node's arguments that the engine itself reads.
ENGINE_KEYS = dict.fromkeys(SINGLE, ("name",)) | {
    "data": ("name", "global_batch_size"),
    "logger": ("backend",),
}


def task_class(config: Config) -> "type[Task[Any, Any]]":
    from taskzoo.core.task import Task  # here, so that a typo is answered before torch is loaded

    return Component.of("task", config.get("task")).subclass_of(Task)


def _data_class(data: Component) -> "type[DataModule[Any, Any]]":
    from taskzoo.core.data import DataModule

    return data.subclass_of(DataModule)


def data_sources(data: Component) -> list[str]:
    """Return the arguments by which a user names their own data."""
    roots = [name for name in data.path_arguments() if name.endswith("root")]
    return [*roots, *_data_class(data).sources]


def names_data(data: Component) -> bool:
    return any(data.get(name) for name in data_sources(data))


# Weights.


def under_weights(
    draft: ConfigDraft, saved: Description, saved_in: Path, files: Iterable[ConfigFile]
) -> tuple[ConfigDraft, Config]:
    """Return the draft with what the weights say, and those arguments by group."""
    request = draft.request
    config = copy.deepcopy(draft.config)
    known = KnownCode(request, saved_in)
    asked = [
        key
        for key, given in draft.given.items()
        if not (given.is_default or _amends(saved.data, key, request))
    ]
    recipes = (file for file in files if file.group == "experiment" and not file.is_users)
    chosen = [*asked, *(key for file in recipes for key, _ in leaves(file.values))]
    taken: Config = {}
    is_new_run = request.command in NEW_RUN_COMMANDS
    names_recipe = bool(request.values.keys() & {"task", "experiment"})
    if saved.task is not None:
        if not names_recipe:
            _take_class(config, "task", saved.task, request, known)
        task = task_class(config)
        if is_new_run:
            inherited = {key: each for key, each in saved.task.args.items() if key in task.inherited}
            taken["task"] = _carried("task", task, saved.task, chosen) | inherited
        else:
            taken["task"] = saved.task.args
        if request.command != "eval":
            taken["task"] = without_extra_losses(taken["task"])
    if saved.data is not None and is_new_run:
        data = _data_class(Component.of("data", config.get("data")))
        taken["data"] = _carried("data", data, saved.data, chosen)
    elif saved.data is not None:
        if "data" not in request.values and not names_recipe:
            _take_class(config, "data", saved.data, request, known)
        taken["data"] = _preprocessing(config, saved.data, request, asked)
    if saved.model is not None and "model" not in request.values:
        _take_class(config, "model", saved.model, request, known)
        taken["model"] = saved.model.args
    for group in ("data", "model", "task"):
        arguments = {key: value for key, value in taken.get(group, {}).items() if key not in INSTRUCTIONS}
        for key, value in as_text(known.vetted(group, arguments)).items():
            if group == "model" and (link := link_target(config[group].get(key))):
                assign(config, link, value)
            else:
                config[group][key] = value
    _restore_secrets(config, draft, saved_in)
    return _check_overruled(draft, replace(draft, config=config), saved_in), taken


def _amends(data: Part | None, key: str, request: Request) -> bool:
    """Whether `key` is a typed entry of a dict that the data has saved, whose other entries then stay.

    That holds for a `_target_` that is typed only to allow the saved one, and not for another.
    """
    if data is None or key not in request.values or not key.startswith("data.") or key.count(".") < 2:
        return False
    name = key.split(".")[1]
    if not isinstance(saved := data.args.get(name), dict):
        return False
    return bool(request.values.get(f"data.{name}._target_", target := saved.get("_target_")) == target)


def _restore_secrets(config: Config, own: ConfigDraft, saved_in: Path) -> None:
    """A saved file may not read the environment, so what it withholds must come from the user's own config."""
    for key in [key for key, value in leaves(config) if value == WITHHELD]:
        is_typed = any(is_under(key, each) for each in own.request.values if "." in each)
        if not (is_typed or "${" in str(select(own.config, key))):
            raise UserError(
                f"{saved_in} does not hold {key}, which its run took from the environment. "
                f"Give it again, as in '++{key}=${{oc.env:NAME}}'."
            )
        assign(config, key, select(own.config, key))


def _check_overruled(own: ConfigDraft, loaded: ConfigDraft, saved_in: Path) -> ConfigDraft:
    """Return `loaded` without the given keys that the weights replaced, and refuse any that was no mere default."""
    replaced = [
        key
        for key, given in own.given.items()
        if given.file and select(own.config, key) != select(loaded.config, key)
    ]
    if asked := [key for key in replaced if not own.given[key].is_default]:
        # Paths and interpolations compare only when they are resolved.
        wanted, found = (with_typed_values(each).resolved() for each in (own, loaded))
        for key in asked:
            if not is_same_value(select(wanted, key), value := select(found, key)):
                raise UserError(
                    f"{own.given[key].in_words(key)} has no effect, because {saved_in} says {value}. "
                    "Type the key to overrule the weights, or leave it out of the file."
                )
    return replace(loaded, given={key: own.given[key] for key in own.given if key not in replaced})


def _carried(group: str, owner: type, part: Part, chosen: Collection[str]) -> Config:
    """Return the saved arguments that a new run keeps, since none of the `chosen` keys says otherwise."""
    names = set(getattr(owner, "carried", ())) - _set_aside(group, owner, chosen)
    return {
        name: each
        for name, each in part.args.items()
        if name in names and not is_given(f"{group}.{name}", chosen)
    }


def _set_aside(group: str, owner: type, chosen: Collection[str]) -> set[str]:
    """Return the arguments that belong with one of the `chosen` keys, and so not with the weights."""
    leaders: Mapping[str, Collection[str]] = getattr(owner, "belongs_with", {})
    return {
        each for name in leaders if is_given(f"{group}.{name}", chosen) for each in (name, *leaders[name])
    }


def _take_class(config: Config, group: str, part: Part, request: Request, known: KnownCode) -> None:
    if part.target is None or is_same_class(part, config.get(group)) or f"{group}._target_" in request.values:
        return
    target = known.vetted(
        group, {**part.args, "_target_": part.target} if group == "model" else {"_target_": part.target}
    )["_target_"]
    node = config.get(group) or {}
    # Another model's arguments mean nothing to this one, but for those that follow the task's.
    kept = {
        key: value
        for key, value in node.items()
        if group != "model" or (link_target(value) and key in part.args)
    }
    config[group] = kept | {"_target_": target} | ({"name": as_text(part.name)} if part.name else {})


def _preprocessing(config: Config, part: Part, request: Request, asked: Collection[str]) -> Config:
    """Preprocessing carries over unless the user asks for another, and the data's place likewise."""
    data = Component.of("data", config.get("data"))
    sources = {f"data.{name}" for name in data_sources(data)}
    skipped = {*LOADER_KEYS, *(key for key, value in config["data"].items() if link_target(value))}
    skipped |= _set_aside("data", _data_class(data), asked)
    if request.command == "predict":
        skipped |= {name for name in _data_class(data).unused_by_predict if is_node(part.args.get(name))}
    if request.command == "predict" or any(
        key in sources or key.startswith("sets") for key in (*request.values, *asked)
    ):
        skipped |= {*_data_class(data).locations, *data.path_arguments()}
    kept = {key: value for key, value in part.args.items() if key not in skipped}
    for key, value in kept.items() if request.command == "eval" else ():
        if f"data.{key}" in sources and is_url(value) and Url.of(value).scheme not in HOSTLESS_SCHEMES:
            raise UserError(
                f"The weights had data.{key}={value}, and a saved file may not choose a server to call. "
                "Type that key yourself, or name other data."
            )
    return kept


# Typed values.


def yield_to_typed_amounts(config: Config, typed: Mapping[str, Any], batch: bool = True) -> None:
    """A typed length replaces the one in the other unit, and a typed batch size the global one."""
    for given, other in (("max_steps", "max_epochs"), ("max_epochs", "max_steps")):
        if typed.get(f"trainer.{given}") is not None:
            assign(config, f"trainer.{other}", None)
    if batch and (
        typed.get("data.batch_size", "auto") != "auto" or "trainer.accumulate_grad_batches" in typed
    ):
        assign(config, "data.global_batch_size", None)


def with_typed_values(draft: ConfigDraft) -> ConfigDraft:
    request, below = draft.request, copy.deepcopy(draft.config)

    def on_top() -> ConfigDraft:
        yield_to_typed_amounts(below, request.values)
        size = select(below, "data.batch_size")
        config = with_typed_paths(overrides.apply(below, request), request)
        if select(config, "data.batch_size") == "auto" and select(config, "data.global_batch_size") is None:
            assign(config, "data.batch_size", size)  # it makes the global batch, and is fitted later
        return replace(draft, config=config)

    typed = on_top()
    task = task_class(typed.config)
    key = f"task.{task.settings_argument}"
    # A checkpoint already holds what the file that it was trained from said.
    is_unread = request.command in NEW_RUN_COMMANDS or key in request.values
    if select(typed.config, key) is None or not is_unread:
        return typed
    arguments = Component.of("task", typed.resolved()["task"]).arguments
    for name, value in cast("ReadsSettings", task).settings(arguments).items():
        assign(below, link_target(select(below, name)) or name, as_text(value))
    return on_top()


# Keys that no longer apply.


def drop_inherited_keys(config: Config, composition: Composition, request: Request, saved: Config) -> None:
    """Remove what was written for another class, such as a recipe's `scheduler.pct_start` under `cosine`.

    Keys that are typed or `saved` in a file of weights stay, so that a misspelt one is refused. So do those in
    the user's files, but for the arguments of a class that has been replaced.
    """
    for group, engine_keys in ENGINE_KEYS.items():
        if not is_node(node := config.get(group)):
            continue
        component = Component.of(group, node)
        typed = {key.split(".")[1] for key in request.values if key.startswith(f"{group}.")}
        for key in list(node):
            if key in (*engine_keys, *INSTRUCTIONS, *typed, *saved.get(group, ())) or component.takes(key):
                continue
            writers = [file for file in composition.user_files if key in (file.values.get(group) or ())]
            if all(_was_for_replaced_class(file, group, key, composition, request) for file in writers):
                del node[key]
                for file in writers[-1:]:
                    reason = f"{component.target} has no such argument"
                    log.info("%s.%s of %s.yaml is left out: %s.", group, key, file.name, reason)


def _was_for_replaced_class(
    file: ConfigFile, group: str, key: str, composition: Composition, request: Request
) -> bool:
    """Whether the group's class was chosen on top of this file, in place of one that takes `key`."""
    on_top = {group, "experiment" if file.group == "task" else group} - {file.group}
    is_chosen = group in request.values or (file.group == "task" and "experiment" in composition.choices)
    if not (f"{group}._target_" in request.values or (is_chosen and file.group != group)):
        return False
    on_top |= {"demo", "tiny", "experiment_demo"}
    below = {name: each for name, each in composition.requested.items() if name not in on_top}
    node = tree.outline(request, below).values.get(group)
    return is_node(node) and Component.of(group, node).takes(key)


def for_inference(draft: ConfigDraft) -> ConfigDraft:
    """Hold only typed keys to account, since the user's YAML files serve training too."""
    typed = {key: given for key, given in draft.given.items() if given.file is None}
    command = draft.request.command
    for key, given in typed.items():
        if key.startswith(TRAINING_KEYS):
            raise UserError(f"{given.in_words(key)} has no effect: {command} does not train. Leave it out.")
    return replace(draft, given=typed)
